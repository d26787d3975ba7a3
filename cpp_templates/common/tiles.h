// Which tile a block takes, and which stage of a ring a thread is at.
#pragma once

namespace tl {

// Blocks start in panels that are `Size` tiles thick along axis `Across`, and cross each panel before they move along it.
template <int Size, int Across> struct Panels {
  template <int Axis> static TL_INLINE int index(int columns, int rows) {
    const u32 length = Across ? columns : rows, thickness = Across ? rows : columns;
    const u32 block = u32(block_index<1>()) * columns + block_index<0>();
    const u32 first = block / (Size * length) * Size, within = block % (Size * length);
    const u32 size = thickness % Size ? min<u32>(Size, thickness - first) : Size;
    return Axis == Across ? first + within % size : within / size;
  }
};

template <int Stages> TL_INLINE void next_stage(int *slot, int *phase) {
  if (++*slot == Stages) *slot = 0, *phase ^= 1;
}

}  // namespace tl
