// Uninitialised tensors, for outputs and workspaces.
#pragma once

#include <algorithm>
#include <array>

#include "dlpack.h"
#include "refusal.h"

namespace launcher {

// Torch's argument parser and dispatcher cost twice what the allocation does. It has private functions that skip both,
// for the code that it generates. These are used only where they exist and would give the same as the public way.
class Allocator {
 public:
  // `request` holds the shape, the strides and the dtype. `like` is a tensor on `device`.
  py::object allocate(const py::tuple &request, py::handle like, dlpack::Device device) const {
    PyObject *tensor = nullptr;
    if (const py::handle direct = direct_function(device)) tensor = PyObject_Call(direct.ptr(), request.ptr(), nullptr);
    if (!tensor) {
      PyErr_Clear();  // the public way words its errors better
      PyObject *const *items = PySequence_Fast_ITEMS(request.ptr());
      PyObject *arguments[] = {like.ptr(), items[0], items[1], items[2]};
      tensor = PyObject_Vectorcall(new_empty_strided_.ptr(), arguments, 3, dtype_keyword_.ptr());
    }
    if (!tensor) throw py::error_already_set();
    return py::reinterpret_steal<py::object>(tensor);
  }

 private:
  static py::object find_private(std::initializer_list<const char *> path) {
    py::object found = py::module_::import("torch._C");
    for (const char *name : path) found = py::getattr(found, name, py::none());
    return found;
  }

  // Whether a function of no arguments exists and gives this number.
  static bool gives(const py::object &function, long expected) {
    if (function.is_none()) return false;
    const auto result = py::reinterpret_steal<py::object>(PyObject_CallNoArgs(function.ptr()));
    return result && PyLong_AsLong(result.ptr()) == expected;
  }

  py::handle direct_function(dlpack::Device device) const {
    const bool is_cpu = device.type == dlpack::kCpu;
    const py::object &direct = is_cpu ? on_cpu_ : on_current_gpu_;
    const auto is_off = [](const py::object &setting) { return gives(setting, 0); };
    if (direct.is_none() || !std::all_of(needs_dispatcher_.begin(), needs_dispatcher_.end(), is_off)) return {};
    return is_cpu || gives(current_gpu_, device.index) ? py::handle(direct) : py::handle();
  }

  py::object new_empty_strided_ = py::module_::import("torch").attr("Tensor").attr("new_empty_strided");
  py::object dtype_keyword_ = py::make_tuple(py::reinterpret_steal<py::str>(PyUnicode_InternFromString("dtype")));
  py::object on_cpu_ = find_private({"_dynamo", "guards", "_empty_strided_cpu"});
  py::object on_current_gpu_ = find_private({"_dynamo", "guards", "_empty_strided_cuda"});
  py::object current_gpu_ = find_private({"_cuda_getDevice"});
  // Dispatch modes and the tracer watch allocations, and deterministic algorithms fill them.
  std::array<py::object, 3> needs_dispatcher_ = {find_private({"_len_torch_dispatch_stack"}),
                                                 find_private({"_is_tracing"}),
                                                 find_private({"_get_deterministic_algorithms"})};
};

}  // namespace launcher
