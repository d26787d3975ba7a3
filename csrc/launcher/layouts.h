// Keys for the operators' caches of plans. In Python, reading one tensor's geometry takes as long as all of this.
#pragma once

#include <vector>

#include "torch.h"

namespace launcher {

class Layouts {
 public:
  // The arguments, with each tensor replaced by bytes that hold its device, dtype, alignment, shape and strides.
  py::object call(const py::tuple &arguments) {
    py::tuple result(arguments.size());
    for (size_t i = 0; i < arguments.size(); ++i) {
      const py::handle argument = PyTuple_GET_ITEM(arguments.ptr(), i);
      result[i] = torch_.is_tensor(argument) ? describe(argument) : py::reinterpret_borrow<py::object>(argument);
    }
    return result;
  }

 private:
  static constexpr int kVectorBytes = 16;

  py::object describe(py::handle object) {
    dlpack::Tensor tensor;
    // A new object equals no earlier key, so the plan's own checks get to name the fault.
    if (!torch_.try_view(object, tensor)) return py::module_::import("builtins").attr("object")();
    words_ = {tensor.device.type, tensor.device.index, tensor.type_code, tensor.type_bits, tensor.type_lanes,
              int64_t(tensor.address() % kVectorBytes)};
    for (const int64_t *sizes : {tensor.shape, tensor.strides}) words_.insert(words_.end(), sizes, sizes + tensor.rank);
    return py::bytes(reinterpret_cast<const char *>(words_.data()), words_.size() * sizeof(int64_t));
  }

  Torch torch_;
  std::vector<int64_t> words_;  // kept, to save an allocation
};

}  // namespace launcher
