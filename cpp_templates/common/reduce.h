// Reductions within a thread and a warp.
#pragma once

namespace tl {

template <class T> TL_INLINE T highest() {
  if constexpr (is_float<T>) return infinity<T>();
  else return T(is_signed_integer<T> ? sign_bit<T> - 1 : ~0ull);
}
template <class T> TL_INLINE T lowest() {
  if constexpr (is_same<T, float8_e8m0>) return T{};
  else if constexpr (is_float<T>) return -infinity<T>();
  else return T(is_signed_integer<T> ? sign_bit<T> : 0);
}

struct Sum {
  template <class T> static TL_INLINE T identity() { return T{}; }
  template <class T> static TL_INLINE T apply(T total, T x) { return T(total + x); }
};
struct Max {
  template <class T> static TL_INLINE T identity() { return lowest<T>(); }
  template <class T> static TL_INLINE T apply(T total, T x) { return max(total, x); }
};
struct Min {
  template <class T> static TL_INLINE T identity() { return highest<T>(); }
  template <class T> static TL_INLINE T apply(T total, T x) { return min(total, x); }
};
struct AbsMax {
  template <class T> static TL_INLINE T identity() { return T{}; }
  template <class T> static TL_INLINE T apply(T total, T x) { return max(total, abs(x)); }
};
struct BitAnd {
  template <class T> static TL_INLINE T identity() { return T(~0ull); }
  template <class T> static TL_INLINE T apply(T total, T x) { return T(total & x); }
};
struct BitOr {
  template <class T> static TL_INLINE T identity() { return T{}; }
  template <class T> static TL_INLINE T apply(T total, T x) { return T(total | x); }
};
struct BitXor {
  template <class T> static TL_INLINE T identity() { return T{}; }
  template <class T> static TL_INLINE T apply(T total, T x) { return T(total ^ x); }
};

// Moves a value of any type between lanes, with a function that moves a word.
template <class T, class Move> TL_INLINE T by_words(T x, Move move_word) {
  const BitsOf<T> bits = reinterpret<BitsOf<T>>(x);
  if constexpr (sizeof(T) == 8) return reinterpret<T>(move_word(u32(bits)) | u64(move_word(u32(bits >> 32))) << 32);
  else return reinterpret<T>(BitsOf<T>(move_word(bits)));
}
template <class T> TL_INLINE T shuffle(T x, int lane) {
  return by_words(x, [=](u32 word) TL_LAMBDA { return shuffle_word(word, lane); });
}
template <class T> TL_INLINE T shuffle_xor(T x, int bits) {
  return by_words(x, [=](u32 word) TL_LAMBDA { return shuffle_word_xor(word, bits); });
}
template <class T> TL_INLINE T shuffle_up(T x, int delta) {
  return by_words(x, [=](u32 word) TL_LAMBDA { return shuffle_word_up(word, delta); });
}

#if defined(TL_GFX) || defined(TL_TURING)
template <class Op, class T> TL_INLINE T warp_extreme(T x);
constexpr bool has_redux = false;
#else
// The largest or smallest of a whole warp's values, none of which may be NaN, by one instruction.
template <class Op, class T> TL_INLINE T warp_extreme(T x) {
  // With the other bits of a negative one flipped, floats are in the order of their integers.
  constexpr int flips = is_float<T> && !is_same<Op, AbsMax> ? 0x7fffffff : 0;
  constexpr int bias = is_same<T, u32> ? int(sign_bit<int>) : 0;
  int word = reinterpret<int>(x) ^ bias;
  word = redux<is_same<Op, Min>>(word ^ (word >> 31 & flips));
  return reinterpret<T>(word ^ (word >> 31 & flips) ^ bias);
}
constexpr bool has_redux = true;
#endif

// Reduces register r of `src`, if it is `present`, into register target(r) of `dst`. Then lanes whose numbers differ
// only in the bits of `LaneBits` all-reduce their results by shuffles.
template <class Op, int Registers, int Results, int LaneBits> struct Reduce {
  template <class T, class From, class Target, class Present>
  static TL_INLINE void run(T *dst, const From *src, Target target, Present present) {
    // Two dependency chains hide each other's latency.
    constexpr int chains = Registers / Results >= 16 ? 2 : 1;
    T parts[Results][chains];
#pragma unroll
    for (int r = 0; r < Results * chains; ++r) parts[r / chains][r % chains] = Op::template identity<T>();
#pragma unroll
    for (int r = 0; r < Registers; ++r)
      if (present(r)) parts[target(r)][r % chains] = Op::apply(parts[target(r)][r % chains], cast<T>(src[r]));
#pragma unroll
    for (int r = 0; r < Results; ++r) dst[r] = chains > 1 ? Op::apply(parts[r][0], parts[r][chains - 1]) : parts[r][0];
    constexpr bool is_extreme = is_one_of<Op, Max, Min, AbsMax> && is_one_of<T, int, u32, float>;
    if constexpr (has_redux && LaneBits == 31 && is_extreme) {  // starting from the identity has skipped each NaN
#pragma unroll
      for (int r = 0; r < Results; ++r) dst[r] = warp_extreme<Op>(dst[r]);
    } else {
#pragma unroll
      for (int bit = 1; bit <= LaneBits; bit *= 2)
#pragma unroll
        for (int r = 0; r < Results; ++r)
          if (LaneBits & bit) dst[r] = Op::apply(dst[r], shuffle_xor(dst[r], bit));
    }
  }

  template <class T, class From, class Target> static TL_INLINE void run(T *dst, const From *src, Target target) {
    run(dst, src, target, [](int) TL_LAMBDA { return true; });
  }
};

}  // namespace tl
