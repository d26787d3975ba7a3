// What the launcher needs from torch, with none of its headers, so that one build serves every torch release.
#pragma once

#include <string>

#include "allocator.h"
#include "checks/tensors.h"
#include "dlpack.h"
#include "reader.h"
#include "refusal.h"

namespace launcher {

inline tl_host::Tensor memory_of(const dlpack::Tensor &tensor) {
  return {tensor.address(), tensor.rank, tensor.element_bytes(), tensor.shape, tensor.strides};
}

class Torch {
 public:
  // While it lives, torch skips __torch_function__. Under torch.set_default_device that hook costs microseconds a call.
  class WithoutHooks {
   public:
    WithoutHooks(const Torch &torch, bool has_hooks) : torch_(torch) {
      if (!has_hooks) return;
      guard_ = torch.guard_type_();
      torch.enter_(guard_);
    }
    ~WithoutHooks() {
      if (guard_) torch_.exit_(guard_);
    }

   private:
    const Torch &torch_;
    py::object guard_;
  };

  const Allocator allocator;

  bool is_tensor(py::handle object) const {
    return PyObject_TypeCheck(object.ptr(), reinterpret_cast<PyTypeObject *>(tensor_type_.ptr()));
  }

  bool try_view(py::handle object, dlpack::Tensor &tensor) const { return reader_.view(object, tensor); }

  // Refuses a tensor whose memory does not hold its values.
  dlpack::Tensor view(py::handle object, const std::string &name) const {
    if (!is_tensor(object))
      throw Refusal{"{} must be a torch tensor, not {}"_s.format(name, Py_TYPE(object.ptr())->tp_name)};
    const py::handle type = py::type::handle_of(object);
    if (!type.is(tensor_type_) && !py::getattr(type, dispatch_name_).is(plain_dispatch_))
      throw Refusal{"{} is a {}, which has no memory that a kernel can use"_s.format(name, type.attr("__name__"))};
    dlpack::Tensor tensor;
    if (!reader_.view(object, tensor))
      throw Refusal{"{} must be a dense tensor on the CPU or a CUDA device, but it is {} on {}"_s.format(
          name, object.attr("layout"), object.attr("device"))};
    if (reader_.is_negated(object))
      throw Refusal{"{} is a negated view, whose memory has the opposite sign"_s.format(name),
                    "pass {}.resolve_neg()"_s.format(name)};
    if (tensor.type_code == dlpack::kComplex && object.attr("is_conj")().cast<bool>())
      throw Refusal{"{} is a conjugated view, whose memory has the opposite imaginary parts"_s.format(name),
                    "pass {}.resolve_conj()"_s.format(name)};
    if (const int64_t bytes = memory_of(tensor).spanned_bytes()) {
      const Reader::Storage storage = reader_.storage(object);
      const int64_t skipped = storage.offset * tensor.element_bytes();
      if (const int64_t needed = skipped + bytes; needed > storage.bytes)
        throw Refusal{"{} needs {} bytes of storage, and has {}"_s.format(name, needed, storage.bytes),
                      "its storage was freed or shrunk, as FSDP does to a parameter that is not gathered"};
      if (tensor.address() == 0 || tensor.address() == uint64_t(skipped))
        throw Refusal{"{} has no memory behind it"_s.format(name)};
    }
    return tensor;
  }

  void bump_version(py::handle object) const { reader_.bump_version(object); }

  bool has_hooks(const py::tuple &arguments) const {
    for (const py::handle object : arguments)
      if (!py::type::handle_of(object).is(tensor_type_) && is_tensor(object)) return true;
    return is_true(PyObject_CallNoArgs(is_mode_enabled_.ptr()));
  }

  // False if no tracer watches this thread. Those that work before the dispatcher all have a hook.
  bool may_be_traced(bool has_hooks) const {
    return reader_.may_be_watched() || (has_hooks && reader_.may_be_watched_before_dispatch());
  }

  // Of a tensor that the allocator made, which needs fewer checks.
  dlpack::Tensor view_own(py::handle object, const std::string &name) const {
    dlpack::Tensor tensor;
    if (py::type::handle_of(object).is(tensor_type_) && reader_.view(object, tensor)) return tensor;
    return view(object, name);
  }

  void *current_stream(dlpack::Device device) const {
    void *stream = nullptr;
    if (device.type == dlpack::kCpu) return stream;
    if (device.type == dlpack::kRocm || !api_) return current_raw_stream(device.index);
    if (api_->current_stream(device.type, device.index, &stream)) throw py::error_already_set();
    return stream;
  }

 private:
  // Torch's own generated code asks this way. DLPack's way may give no stream under ROCm.
  [[gnu::noinline]] void *current_raw_stream(int gpu) const {
    return reinterpret_cast<void *>(raw_stream_(gpu).cast<uintptr_t>());
  }

  // Takes over the result of a call. pybind11's own calls build a tuple, which costs as much as the callee.
  static bool is_true(PyObject *result) {
    if (!result) throw py::error_already_set();
    return py::reinterpret_steal<py::object>(result).ptr() == Py_True;
  }

  const dlpack::ExchangeApi *find_exchange_api() const {
    const py::object api = py::getattr(tensor_type_, "__dlpack_c_exchange_api__", py::none());
    return api.is_none() ? nullptr : py::capsule(api).get_pointer<dlpack::ExchangeApi>();
  }

  py::object tensor_type_ = py::module_::import("torch").attr("Tensor");
  const dlpack::ExchangeApi *api_ = find_exchange_api();
  py::str dispatch_name_ = "__torch_dispatch__";
  py::object plain_dispatch_ = tensor_type_.attr(dispatch_name_);
  Reader reader_{tensor_type_, api_};
  py::object is_mode_enabled_ = py::module_::import("torch._C").attr("_is_torch_function_mode_enabled");
  py::object raw_stream_ = py::getattr(py::module_::import("torch._C"), "_cuda_getCurrentRawStream", py::none());
  py::object guard_type_ = py::module_::import("torch._C").attr("DisableTorchFunction");
  py::object enter_ = guard_type_.attr("__enter__"), exit_ = guard_type_.attr("__exit__");
};

}  // namespace launcher
