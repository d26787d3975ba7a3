#include "tensor_map.h"

#include <algorithm>
#include <cstring>

#include "fault.h"

namespace tl::sim {
namespace {

// By CUtensorMapDataType.
std::optional<Format> addend_of(int data_type) {
  switch (data_type) {
    case 2:
    case 3: return Format::s32;
    case 6: return Format::f16;
    case 7: return Format::f32;
    case 9: return Format::bf16;
    default: return {};
  }
}

int refuse_map(const std::string &cause) {
  return refuse("invalid tensor map: " + cause, "pad or realign the tensor, or copy it without TMA");
}

using Point = std::array<i64, 5>;

// Steps to the next row of a box. In the im2col mode, x wraps into y, and y into the next image.
void advance(Point &at, const Box &box) {
  const TensorMap &map = box.map;
  if (map.is_im2col()) {
    for (int axis : {1, 2}) {
      if ((at[axis] += map.traversals[axis - 1].stride) <= map.last_pixel(axis)) return;
      at[axis] = map.traversals[axis - 1].lower;
    }
    ++at[3];
    return;
  }
  for (u32 axis = 1; axis < map.rank && ++at[axis] == i64(box.origin[axis]) + map.box[axis]; ++axis)
    at[axis] = box.origin[axis];
}

}  // namespace

void Box::for_each_row(bool stores, const std::function<void(u32, char *, u32)> &visit) const {
  const u32 unit = stores ? 16 : 1;
  const i64 width = (map.extents[0] * map.strides[0] + unit - 1) / unit * unit / map.strides[0];
  const i64 left = origin[0], first = std::max<i64>(left, 0), end = std::min<i64>(left + map.box[0], width);
  if (first >= end) return;
  Point point;
  std::ranges::copy(origin, point.begin());
  for (u32 row = 0, rows = map.box_bytes() / map.row_bytes(); row < rows; ++row, advance(point, *this)) {
    u64 offset = first * map.strides[0];
    bool inside = true;
    for (u32 axis = 1; axis < map.rank; ++axis) {
      const u64 at = point[axis] + shift[axis];
      inside &= at < map.extents[axis];
      offset += at * map.strides[axis];
    }
    if (inside)
      visit(row * map.row_bytes() + (first - left) * map.strides[0], map.base + offset, (end - first) * map.strides[0]);
  }
}

int encode_tensor_map(void *to, int data_type, u32 rank, void *base, const u64 *extents, const u64 *strides,
                      const u32 *box, const u32 *element_strides, int interleave, int swizzle, int l2_promotion,
                      int fill) {
  constexpr u32 element_sizes[] = {1, 2, 4, 4, 8, 8, 2, 4, 8, 2};  // by CUtensorMapDataType
  if (u64(to) % 64) return refuse_map("the map itself is not aligned to 64 bytes");
  if (rank < 1 || rank > 5) return refuse_map(text("its rank is ", rank, ", not 1 to 5"));
  if (u32(swizzle) > 3 || u32(l2_promotion) > 3) return refuse_map("its swizzle or L2 promotion is unknown");
  const bool skips = std::any_of(element_strides, element_strides + rank, [](u32 stride) { return stride != 1; });
  if (u32(data_type) >= std::size(element_sizes) || interleave || fill || skips)
    return refuse_map("rounding or packed types, interleaving, NaN fill and element strides are not simulated");
  if (u64(base) % 16) return refuse_map("the tensor's address is not a multiple of 16 bytes");

  TensorMap map{static_cast<char *>(base), {}, {}, {1, 1, 1, 1, 1}, u8(rank), u8(16 << swizzle), TensorMap::encoded};
  map.addend = addend_of(data_type);
  u64 box_bytes = element_sizes[data_type];
  for (u32 axis = 0; axis < rank; ++axis) {
    const u64 stride = axis ? strides[axis - 1] : element_sizes[data_type];
    if (extents[axis] < 1 || extents[axis] > 1ull << 32)
      return refuse_map(text("axis ", axis, " has an extent of ", extents[axis], ", not 1 to 2**32"));
    if (axis && (stride % 16 || stride >> 40))
      return refuse_map(text("axis ", axis, " has a stride of ", stride, " bytes, not a multiple of 16 below 2**40"));
    if (box[axis] < 1 || box[axis] > 256)
      return refuse_map(text("the box has ", box[axis], " elements along axis ", axis, ", not 1 to 256"));
    map.extents[axis] = extents[axis], map.strides[axis] = stride, map.box[axis] = box[axis];
    box_bytes *= box[axis];
  }
  const u32 row = map.row_bytes();
  if (row % 16) return refuse_map(text("the box's rows have ", row, " bytes, not a multiple of 16"));
  if (swizzle && row > map.swizzle_width)
    return refuse_map(text("the box's rows have ", row, " bytes, more than the swizzle's ", map.swizzle_width));
  if (box_bytes > 228 << 10) return refuse_map(text("the box has ", box_bytes, " bytes, more than shared memory"));
  std::memset(to, 0, 128);
  std::memcpy(to, &map, sizeof map);
  return 0;
}

int encode_im2col(void *to, int data_type, u32 rank, void *base, const u64 *extents, const u64 *strides,
                  const int *lower, const int *upper, u32 channels, u32 pixels, const u32 *element_strides,
                  int interleave, int swizzle, int l2_promotion, int fill) {
  if (rank != 4 || pixels > 256 || element_strides[3] != 1)
    return refuse_map("im2col is simulated only for four axes, up to 256 pixels, and every image");
  const u32 box[] = {channels, pixels, 1, 1}, ones[] = {1, 1, 1, 1};
  if (const int status = encode_tensor_map(to, data_type, rank, base, extents, strides, box, ones, interleave, swizzle,
                                           l2_promotion, fill))
    return status;
  TensorMap &map = *static_cast<TensorMap *>(to);
  for (int axis : {1, 2}) {
    const int first = lower[axis - 1], last = upper[axis - 1];
    const u32 stride = element_strides[axis];
    if (std::min(first, last) < -128 || std::max(first, last) > 127)
      return refuse_map(text("its corners along axis ", axis, " are ", first, " and ", last, ", not -128 to 127"));
    if (stride < 1 || stride > 8) return refuse_map(text("it steps by ", stride, " pixels, not 1 to 8"));
    map.traversals[axis - 1] = {static_cast<signed char>(first), static_cast<signed char>(last), u8(stride)};
    if (map.last_pixel(axis) < first) return refuse_map("its bounding box is empty");
  }
  return 0;
}

}  // namespace tl::sim
