// TMA descriptors, made from a call's tensors and cached by address and shape.
#pragma once

#include <algorithm>
#include <optional>

#include "checks/tensor_maps.h"
#include "driver.h"
#include "signature.h"

namespace launcher {

using tl_host::Descriptor, tl_host::TmaTensor;

class TensorMap {
 public:
  // `box` has its outermost axis first, as the buffer does.
  TensorMap(Buffer buffer, int element_bytes, int data_type, const std::vector<uint32_t> &box, int swizzle,
            std::optional<tl_host::Im2col> im2col)
      : buffer_(std::move(buffer)),
        element_bytes_(element_bytes),
        box_{int(box.size()), {}, data_type, swizzle, im2col} {
    if (box.empty() || box.size() > tl_host::kMaxTmaRank || box.size() != buffer_.shape.size())
      throw py::value_error("a tensor map has 1 to 5 axes, as many as its buffer");
    if (im2col && box.size() != 4) throw py::value_error("an im2col tensor map has 4 axes");
    std::copy(box.rbegin(), box.rend(), box_.extents.begin());
    if (buffer_.is_fixed()) fixed_ = describe_at(0, {});
  }

  const std::string &name() const { return buffer_.name; }

  // Nothing, where TMA cannot address this call's tensor.
  std::optional<TmaTensor> describe(const Values &values) const {
    const uint64_t address = values[buffer_.slot].bits;
    if (!fixed_ || !tl_host::is_tma_aligned(address)) return describe_at(address, values);
    return TmaTensor{address, fixed_->extents, fixed_->byte_strides};
  }

  // The reference lasts until the next call.
  const Descriptor &encode(const TmaTensor &tensor, const Module &module) {
    for (const Entry &entry : cache_)
      if (entry.module == &module && entry.tensor == tensor) return entry.descriptor;
    Entry entry{{}, &module, tensor};
    const uintptr_t encoder = box_.im2col ? module.encode_im2col : module.encode_tensor_map;
    module.check(tl_host::encode_tensor_map(encoder, entry.descriptor, tensor, box_));
    if (module.driver_version)
      tl_host::mend_small_tensor_map(entry.descriptor, tensor, box_.rank, module.driver_version);
    if (cache_.size() < kCached) return cache_.emplace_back(entry).descriptor;
    return (cache_[oldest_++ % kCached] = entry).descriptor;
  }

 private:
  static constexpr size_t kCached = 16;

  struct Entry {
    Descriptor descriptor;
    const Module *module;
    TmaTensor tensor;
  };

  std::optional<TmaTensor> describe_at(uint64_t address, const Values &values) const {
    int64_t shape[tl_host::kMaxTmaRank], strides[tl_host::kMaxTmaRank];
    for (int axis = 0; axis < box_.rank; ++axis) {
      shape[axis] = int64_t(buffer_.shape[axis](values));
      strides[axis] = shape[axis] > 1 ? int64_t(buffer_.strides[axis](values)) : 0;
    }
    const tl_host::Tensor tensor{address, box_.rank, element_bytes_, shape, strides};
    const auto result = tl_host::describe_for_tma(tensor, buffer_.is_written, box_.im2col);
    if (const auto *described = std::get_if<TmaTensor>(&result)) return *described;
    return {};
  }

  Buffer buffer_;
  int element_bytes_;
  tl_host::TmaBox box_;
  std::optional<TmaTensor> fixed_;  // all but the address, if no size can change it
  std::vector<Entry> cache_;
  size_t oldest_ = 0;
};

}  // namespace launcher
