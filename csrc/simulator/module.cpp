#include <pybind11/pybind11.h>

#include "block.h"

PYBIND11_MODULE(_simulator, module) {
  using namespace tl::sim;
  module.doc() = "Runs GPU kernels on the CPU, and checks their synchronisation.";
  module.attr("LAUNCH") = reinterpret_cast<uintptr_t>(launch_kernel);
  module.attr("ENCODE_TENSOR_MAP") = reinterpret_cast<uintptr_t>(encode_tensor_map);
  module.def("take_fault", [] {
    const Fault fault = std::exchange(last_fault, {});
    return std::tuple(fault.cause, fault.hint, fault.line, reinterpret_cast<uintptr_t>(fault.kernel));
  });
}
