// The arithmetic of the tensor cores, and the register layouts that mma and WGMMA share.
#pragma once

#include "sim/calls.h"

namespace tl::sim {

// Every instruction multiplies over this much depth, which is at most as many elements.
constexpr int depth_bytes = 32;

constexpr int size_of(Format format) {
  if (format == Format::f32 || format == Format::s32) return 4;
  return format == Format::f16 || format == Format::bf16 ? 2 : 1;
}

// Converts `bytes` of an operand, and puts its elements `step` apart. Every operand is exact as a float.
void decode(Format format, const void *from, int bytes, float *to, int step);

// to += from, as TMA adds.
void add_elements(Format format, void *to, const void *from, int bytes);

// A warp's 16 rows of A.
struct Rows {
  float at[16][depth_bytes];
  void decode_lane(Format format, int lane, const u32 *words);
};

// c = a b (+ c) for a warp's 16 x n tile. `b` holds a row of n for each depth, and `c` each lane's accumulator.
void multiply(Formats formats, const Rows &a, const float *b, int n, void *const *c, bool accumulate);

}  // namespace tl::sim
