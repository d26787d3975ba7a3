// Errors in a call's arguments.
#pragma once

#include <pybind11/pybind11.h>

namespace launcher {

namespace py = pybind11;
using namespace py::literals;

// Launcher::call turns it into an ArgumentError, located at the function unless it has a place of its own.
struct Refusal {
  py::str cause;
  py::str hint = "";
  py::object location = py::none();
};

}  // namespace launcher
