pybind11_add_module(_launcher NO_EXTRAS launcher.cpp)
install(TARGETS _launcher DESTINATION pytile/runtime)
