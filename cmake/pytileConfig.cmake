# find_package(pytile) gives pytile::headers: the tl:: headers, which the output of `pytile emit` includes.
# They lie beside this folder, both in a checkout and in an installed package.
get_filename_component(pytile_INCLUDE_DIR "${CMAKE_CURRENT_LIST_DIR}/../cpp_templates" ABSOLUTE)

if(NOT TARGET pytile::headers)
  add_library(pytile::headers INTERFACE IMPORTED)
  set_target_properties(pytile::headers PROPERTIES
    INTERFACE_INCLUDE_DIRECTORIES "${pytile_INCLUDE_DIR}"
    INTERFACE_COMPILE_FEATURES cuda_std_17)
endif()
