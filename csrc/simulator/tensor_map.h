// Tensor maps, and the boxes that TMA moves with them.
#pragma once

#include <array>
#include <functional>
#include <optional>

#include "sim/calls.h"

namespace tl::sim {

// Permutes the 16-byte chunks of rows that are `width` bytes long. A width of 16 leaves them alone.
inline u32 swizzled(u32 address, u32 width) { return address ^ (address >> 3 & (width - 16)); }

// Along x or y, in the im2col mode: the pixels of a box lie `stride` apart, from `lower` to the last pixel plus `upper`.
struct Traversal {
  signed char lower, upper;
  u8 stride;
};

// The simulator's contents for the 128 opaque bytes. Axes come innermost first.
struct TensorMap {
  static constexpr u32 encoded = 0x70616d74;
  char *base;
  std::array<u64, 5> extents, strides;  // strides are in bytes
  std::array<u16, 5> box;
  u8 rank, swizzle_width;
  u32 mark;
  std::optional<Format> addend = {};  // unless TMA cannot add its elements
  std::array<Traversal, 2> traversals = {};

  bool is_im2col() const { return traversals[0].stride; }
  i64 last_pixel(int axis) const { return i64(extents[axis]) - 1 + traversals[axis - 1].upper; }
  u32 row_bytes() const { return box[0] * strides[0]; }
  u32 box_bytes() const { return row_bytes() * box[1] * box[2] * box[3] * box[4]; }
};
static_assert(sizeof(TensorMap) <= 128);

// A box of a tensor, and where it lies in shared memory.
struct Box {
  TensorMap map;
  std::array<int, 5> origin;
  u32 offset;
  std::array<int, 5> shift = {};  // the im2col offsets, which move each pixel once it has been chosen

  // Calls `visit(offset in the rows packed end to end, address in the tensor, bytes)` for the part of each row that is
  // inside. A store writes whole 16-byte chunks, even the one in which a row ends.
  void for_each_row(bool stores, const std::function<void(u32, char *, u32)> &visit) const;
};

// Has the signature of cuTensorMapEncodeTiled.
int encode_tensor_map(void *map, int data_type, u32 rank, void *base, const u64 *extents, const u64 *strides,
                      const u32 *box, const u32 *element_strides, int interleave, int swizzle, int l2_promotion,
                      int fill);
// Has that of cuTensorMapEncodeIm2col.
int encode_im2col(void *map, int data_type, u32 rank, void *base, const u64 *extents, const u64 *strides,
                  const int *lower, const int *upper, u32 channels, u32 pixels, const u32 *element_strides,
                  int interleave, int swizzle, int l2_promotion, int fill);

}  // namespace tl::sim
