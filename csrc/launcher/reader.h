// Reads the address, the geometry and the sign of a torch tensor.
#pragma once

#include <dlfcn.h>

#include <optional>

#include "dlpack.h"
#include "refusal.h"

namespace launcher {

// Each public way is a wrapper that costs several times the C++ function in it. Those functions are called directly
// where torch exports them, under names that spell out their parameters, and its objects are laid out as expected.
class Reader {
 public:
  Reader(py::handle tensor_type, const dlpack::ExchangeApi &api) : api_(api), is_neg_(tensor_type.attr("is_neg")) {
    Dl_info owner;
    if (!dladdr(reinterpret_cast<void *>(api.view), &owner)) return;
    void *library = dlopen(owner.dli_fname, RTLD_LAZY | RTLD_NOLOAD);
    if (!library) return;
    native_view_ = reinterpret_cast<View *>(dlsym(library, "_ZN2at17toDLPackNonOwningERKNS_6TensorEP8DLTensor"));
    native_is_neg_ = reinterpret_cast<IsNeg *>(dlsym(library, "_ZN2at6native6is_negERKNS_6TensorE"));
    dlclose(library);
  }

  // False if DLPack cannot describe it.
  bool view(py::handle object, dlpack::Tensor &tensor) const {
    if (native_view_ && has_known_layout(object)) {
      try {
        native_view_(native(object), &tensor);
        return true;
      } catch (const std::exception &) {
        // The public way has the last word.
      }
    }
    if (!api_.view(object.ptr(), &tensor)) return true;
    PyErr_Clear();
    return false;
  }

  bool is_negated(py::handle object) const {
    if (native_is_neg_ && has_known_layout(object)) return native_is_neg_(native(object));
    const auto answer = py::reinterpret_steal<py::object>(PyObject_CallOneArg(is_neg_.ptr(), object.ptr()));
    if (!answer) throw py::error_already_set();
    return answer.ptr() == Py_True;
  }

 private:
  // An at::Tensor, and the start of the Python object that holds it.
  struct NativeTensor {
    uintptr_t implementation;
  };
  struct TensorObject {
    PyObject head;
    NativeTensor tensor;
  };
  using View = void(const NativeTensor &, dlpack::Tensor *);
  using IsNeg = bool(const NativeTensor &);

  static const NativeTensor &native(py::handle object) {
    return reinterpret_cast<const TensorObject *>(object.ptr())->tensor;
  }

  // All tensors have one layout, so the first settles it.
  bool has_known_layout(py::handle object) const {
    if (!has_known_layout_)
      has_known_layout_ = py::getattr(object, "_cdata", py::none()).equal(py::int_(native(object).implementation));
    return *has_known_layout_;
  }

  const dlpack::ExchangeApi &api_;
  py::object is_neg_;
  View *native_view_ = nullptr;
  IsNeg *native_is_neg_ = nullptr;
  mutable std::optional<bool> has_known_layout_;
};

}  // namespace launcher
