#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "grid.h"
#include "poison.h"

namespace py = pybind11;

namespace tl::sim {
namespace {

thread_local std::optional<py::error_already_set> interruption;

}  // namespace

bool is_interrupted() {
  const py::gil_scoped_acquire acquire;
  if (PyErr_CheckSignals() == 0) return false;
  interruption.emplace();
  return true;
}

PYBIND11_MODULE(_simulator, module) {
  module.doc() = "Runs GPU kernels on the CPU, and checks their synchronisation.";
  module.attr("LAUNCH") = reinterpret_cast<uintptr_t>(launch_kernel);
  module.attr("ENCODE_TENSOR_MAP") = reinterpret_cast<uintptr_t>(encode_tensor_map);
  module.attr("ENCODE_IM2COL") = reinterpret_cast<uintptr_t>(encode_im2col);
  module.def("take_fault", [] {
    if (interruption) throw *std::exchange(interruption, {});
    const Fault fault = std::exchange(last_fault, {});
    return std::tuple(fault.cause, fault.hint, fault.line, reinterpret_cast<uintptr_t>(fault.kernel));
  });
  py::class_<CallMemory>(module, "CallMemory")
      .def(py::init<bool>())
      .def("add", [](CallMemory &call, std::string name, u64 address, u32 element_bytes, std::vector<u64> shape,
                     std::vector<u64> strides, bool is_written) {
        call.tensors.emplace_back(name, address, element_bytes, shape, strides, is_written);
      });
  py::class_<FilledMemory>(module, "FilledMemory", py::buffer_protocol())
      .def(py::init<size_t, unsigned char>())
      .def_buffer([](FilledMemory &memory) { return py::buffer_info(memory.begin, memory.bytes); });
}

}  // namespace tl::sim
