// What TMA needs of a tensor, and the driver's call that makes its descriptor.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <optional>
#include <variant>

#include "tensors.h"

namespace tl_host {

constexpr int kMaxTmaRank = 5;

// CUtensorMap.
struct alignas(64) Descriptor {
  uint64_t opaque[16];
};

// A tensor as the driver takes it, with the innermost axis first.
struct TmaTensor {
  uint64_t address = 0;
  std::array<uint64_t, kMaxTmaRank> extents{}, byte_strides{};

  bool operator==(const TmaTensor &other) const {
    return address == other.address && extents == other.extents && byte_strides == other.byte_strides;
  }
};

// The im2col mode, for a tensor of NHWC images: a box is a run of pixels. They lie `stride` apart within a bounding box
// whose corners are these distances from an image's, along both of its axes.
struct Im2col {
  int lower, upper;
  uint32_t stride;
};

inline bool is_tma_aligned(uint64_t bytes) { return bytes % 16 == 0; }

// Where TMA cannot address the tensor, this gives what it would need to have.
inline std::variant<TmaTensor, const char *> describe_for_tma(const Tensor &tensor, bool is_written,
                                                              const std::optional<Im2col> &im2col) {
  if (!is_tma_aligned(tensor.address)) return "an address that is a multiple of 16";
  TmaTensor found{tensor.address};
  for (int i = 0, axis = tensor.rank - 1; axis >= 0; ++i, --axis) {
    const int64_t extent = tensor.shape[axis], stride = tensor.strides[axis], size = tensor.element_bytes;
    // An int32 coordinate that overflows must stay out of bounds.
    if (extent < 1 || extent > INT32_MAX - 15) return "1 to 2**31 - 16 elements along each axis";
    __int128 bytes = __int128(stride) * size;
    // An axis of one element may have any stride, but the driver checks it all the same.
    if (extent == 1) bytes = i ? (__int128(found.extents[i - 1]) * found.byte_strides[i - 1] + 15) & ~15 : size;
    if (i == 0 && bytes != size) return "contiguous rows";
    if (i > 0 && (bytes <= 0 || bytes >> 40 || !is_tma_aligned(bytes))) return "strides of 16 * n bytes, below 2**40";
    found.extents[i] = extent;
    found.byte_strides[i] = uint64_t(bytes);
  }
  // A store writes whole 16-byte chunks, even the one in which a row ends.
  if (is_written && !is_tma_aligned(found.extents[0] * tensor.element_bytes))
    return "rows that are multiples of 16 bytes";
  if (im2col && int64_t(std::min(found.extents[1], found.extents[2])) + im2col->upper <= im2col->lower)
    return "images in which, once padded, the convolution's kernel fits";
  return found;
}

// The part of a descriptor that is known when the kernel is compiled.
struct TmaBox {
  int rank;
  std::array<uint32_t, kMaxTmaRank> extents;  // the innermost first
  int data_type, swizzle;                     // a CUtensorMapDataType and a CUtensorMapSwizzle
  std::optional<Im2col> im2col = {};          // then `extents` start with the channels and the pixels
};

// Drivers up to CUDA 13.1 may set a bit that lets Blackwell's TMA reach outside a tensor of under 128 KiB, and fault.
// NVIDIA's remedy is to clear it. Earlier GPUs ignore the bit.
inline void mend_small_tensor_map(Descriptor &descriptor, const TmaTensor &tensor, int rank, int driver_version) {
  constexpr int kLastFaultyDriver = 13010, kSmallBytes = 128 << 10, kBit = 21;
  __int128 bytes = tensor.byte_strides[0];
  for (int axis = 0; axis < rank; ++axis) bytes += __int128(tensor.extents[axis] - 1) * tensor.byte_strides[axis];
  if (driver_version <= kLastFaultyDriver && bytes < kSmallBytes) descriptor.opaque[1] &= ~(uint64_t(1) << kBit);
}

// `entry_point` is cuTensorMapEncodeIm2col or cuTensorMapEncodeTiled, as the box needs. The result is its status.
inline int encode_tensor_map(uintptr_t entry_point, Descriptor &descriptor, const TmaTensor &tensor,
                             const TmaBox &box) {
  using Encode = int(Descriptor *, int data_type, uint32_t rank, uint64_t address, const uint64_t *extents,
                     const uint64_t *byte_strides, const uint32_t *box, const uint32_t *steps, int interleave,
                     int swizzle, int l2_promotion, int fill);
  using EncodeIm2col = int(Descriptor *, int data_type, uint32_t rank, uint64_t address, const uint64_t *extents,
                           const uint64_t *byte_strides, const int *lower, const int *upper, uint32_t channels,
                           uint32_t pixels, const uint32_t *steps, int interleave, int swizzle, int l2_promotion,
                           int fill);
  constexpr int kNoInterleave = 0, kPromote128Bytes = 2, kPromote256Bytes = 3, kFillZeros = 0;
  if (const auto &mode = box.im2col) {
    const int lower[] = {mode->lower, mode->lower}, upper[] = {mode->upper, mode->upper};
    const uint32_t steps[] = {1, mode->stride, mode->stride, 1};
    return reinterpret_cast<EncodeIm2col *>(entry_point)(
        &descriptor, box.data_type, box.rank, tensor.address, tensor.extents.data(), tensor.byte_strides.data() + 1,
        lower, upper, box.extents[0], box.extents[1], steps, kNoInterleave, box.swizzle, kPromote256Bytes, kFillZeros);
  }
  constexpr uint32_t steps[kMaxTmaRank] = {1, 1, 1, 1, 1};
  // With rows that start inside a 32-byte sector, the larger promotion slows a GEMM by a tenth.
  const int promotion = box.rank > 1 && tensor.byte_strides[1] % 32 ? kPromote128Bytes : kPromote256Bytes;
  return reinterpret_cast<Encode *>(entry_point)(&descriptor, box.data_type, box.rank, tensor.address,
                                                 tensor.extents.data(), tensor.byte_strides.data() + 1,
                                                 box.extents.data(), steps, kNoInterleave, box.swizzle,
                                                 promotion, kFillZeros);
}

}  // namespace tl_host
