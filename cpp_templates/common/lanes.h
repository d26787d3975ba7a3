// The warp operations that a kernel's author calls. A `width`, a power of two, cuts the warp into groups of lanes.
#pragma once

namespace tl {

TL_INLINE int lane_index() { return thread_index() % warp_size(); }

template <class T> TL_INLINE T from_lane(T x, int lane, u32 mask) {
  return by_words(x, [=](u32 word) TL_LAMBDA { return shuffle_word(word, lane, mask); });
}

template <class T> TL_INLINE T shfl(T x, int source, int width, u32 mask) {
  return from_lane(x, width == warp_size() ? source : (lane_index() & -width) | (source & (width - 1)), mask);
}

// A lane whose source lies past its group, or for shfl_up before it, keeps its own value.
template <class T> TL_INLINE T shfl_xor(T x, int bits, int width, u32 mask) {
  if (width == warp_size()) return by_words(x, [=](u32 word) TL_LAMBDA { return shuffle_word_xor(word, bits, mask); });
  const int lane = lane_index(), source = lane ^ (bits & (warp_size() - 1));
  return from_lane(x, source <= (lane | (width - 1)) ? source : lane, mask);
}
template <class T> TL_INLINE T shfl_up(T x, int delta, int width, u32 mask) {
  if (width == warp_size()) return by_words(x, [=](u32 word) TL_LAMBDA { return shuffle_word_up(word, delta, mask); });
  const int lane = lane_index(), source = lane - (delta & (warp_size() - 1));
  return from_lane(x, source >= (lane & -width) ? source : lane, mask);
}
template <class T> TL_INLINE T shfl_down(T x, int delta, int width, u32 mask) {
  if (width == warp_size())
    return by_words(x, [=](u32 word) TL_LAMBDA { return shuffle_word_down(word, delta, mask); });
  const int lane = lane_index(), source = lane + (delta & (warp_size() - 1));
  return from_lane(x, source <= (lane | (width - 1)) ? source : lane, mask);
}

template <class T> TL_INLINE u32 match_any(T x, u32 mask) {
  return match_bits(Choose<sizeof(T) == 8, u64, u32>(reinterpret<BitsOf<T>>(x)), mask);
}
template <class T> TL_INLINE u32 match_all(T x, u32 mask) {
  const u32 present = ballot(true, mask);
  return match_any(x, mask) == present ? mask : 0;
}

struct BitAnd {
  template <class T> static TL_INLINE T apply(T total, T x) { return T(total & x); }
};
struct BitOr {
  template <class T> static TL_INLINE T apply(T total, T x) { return T(total | x); }
};

// Every lane gets the result. The last warp of a block of `Threads` may be short.
template <class Op, int Threads, class T> TL_INLINE T warp_reduce(T x) {
  constexpr bool whole_warps = Threads % warp_size() == 0;
#pragma unroll
  for (int bit = warp_size() / 2; bit; bit /= 2) {
    const T other = shuffle_xor(x, bit);
    if (whole_warps || (thread_index() ^ bit) < Threads) x = Op::apply(x, other);
  }
  return whole_warps ? x : shuffle(x, 0);
}

}  // namespace tl
