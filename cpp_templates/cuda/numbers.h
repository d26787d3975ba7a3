// Conversions and arithmetic that the GPU has instructions for.
#pragma once

namespace tl {

// NaN becomes 0 from a float to 32 bits, and otherwise the integer with only its top bit set.
#define TL_TRUNCATE(To, to, result)                                                                                    \
  template <> TL_INLINE To truncate<To>(float x) {                                                                     \
    To y;                                                                                                              \
    asm("cvt.rzi." to ".f32 %0, %1;" : result(y) : "f"(x));                                                            \
    return y;                                                                                                          \
  }                                                                                                                    \
  template <> TL_INLINE To truncate<To>(double x) {                                                                    \
    To y;                                                                                                              \
    asm("cvt.rzi." to ".f64 %0, %1;" : result(y) : "d"(x));                                                            \
    return y;                                                                                                          \
  }
TL_TRUNCATE(int, "s32", "=r") TL_TRUNCATE(u32, "u32", "=r") TL_TRUNCATE(i64, "s64", "=l") TL_TRUNCATE(u64, "u64", "=l")
#undef TL_TRUNCATE

template <class T> TL_INLINE T truncdiv(T a, T b) { return a / b; }
template <class T> TL_INLINE T popcount(T x) { return sizeof(T) == 8 ? __popcll(x) : __popc(BitsOf<T>(x)); }
template <class T> TL_INLINE T clz(T x) {
  return sizeof(T) == 8 ? __clzll(x) : __clz(BitsOf<T>(x)) - (32 - 8 * sizeof(T));
}

template <> TL_INLINE float widen(half x) {
  float y;
  asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x.bits));
  return y;
}
template <> TL_INLINE float widen(float8_e5m2 x) { return widen(half{u16(x.bits << 8)}); }

#define TL_16_BITS(T, type)                                                                                            \
  template <> TL_INLINE T narrow<T>(float x) {                                                                         \
    T y;                                                                                                               \
    asm("cvt.rn." type ".f32 %0, %1;" : "=h"(y.bits) : "f"(x));                                                        \
    return y;                                                                                                          \
  }                                                                                                                    \
  TL_INLINE T fma(T a, T b, T c) {                                                                                     \
    T y;                                                                                                               \
    asm("fma.rn." type " %0, %1, %2, %3;" : "=h"(y.bits) : "h"(a.bits), "h"(b.bits), "h"(c.bits));                     \
    return y;                                                                                                          \
  }
#define TL_PAIR(T, type)                                                                                               \
  template <> TL_INLINE void cast_pair(T *to, float low, float high) {                                                 \
    asm("cvt.rn." type "x2.f32 %0, %2, %1;" : "=r"(*reinterpret_cast<u32 *>(to)) : "f"(low), "f"(high));               \
  }
TL_16_BITS(half, "f16")
#ifndef TL_TURING
TL_16_BITS(bfloat16, "bf16") TL_PAIR(half, "f16") TL_PAIR(bfloat16, "bf16")
#endif
#undef TL_16_BITS
#undef TL_PAIR

#if __CUDA_ARCH__ >= 890 && !defined(TL_TURING)
template <> TL_INLINE float widen(float8_e4m3 x) {
  u32 pair;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(u16(x.bits)));
  return widen(half{u16(pair)});
}

template <> TL_INLINE half widen_one_of_pair<float8_e4m3>(u16 pair, int which) {
  half low, high;
  asm("{.reg .b32 both; cvt.rn.f16x2.e4m3x2 both, %2; mov.b32 {%0, %1}, both;}" : "=h"(low.bits), "=h"(high.bits) : "h"(pair));
  return which ? high : low;
}

#define TL_8_BITS(T, type)                                                                                             \
  template <> TL_INLINE void cast_pair(T *to, float low, float high) {                                                 \
    asm("cvt.rn.satfinite." type "x2.f32 %0, %2, %1;" : "=h"(*reinterpret_cast<u16 *>(to)) : "f"(low), "f"(high));     \
  }                                                                                                                    \
  template <> TL_INLINE T narrow<T>(float x) {                                                                         \
    alignas(2) T pair[2];                                                                                              \
    cast_pair(pair, x, 0);                                                                                             \
    return pair[0];                                                                                                    \
  }
TL_8_BITS(float8_e4m3, "e4m3") TL_8_BITS(float8_e5m2, "e5m2")
#undef TL_8_BITS
#endif

// Spelling out `.rn` keeps ptxas from fusing a product with a sum.
#define TL_BINARY(T, name, instruction)                                                                                \
  TL_INLINE T name(T a, T b) {                                                                                         \
    T y;                                                                                                               \
    asm(instruction " %0, %1, %2;" : "=h"(y.bits) : "h"(a.bits), "h"(b.bits));                                         \
    return y;                                                                                                          \
  }
TL_BINARY(half, operator+, "add.rn.f16")
TL_BINARY(half, operator-, "sub.rn.f16")
TL_BINARY(half, operator*, "mul.rn.f16")
#ifndef TL_TURING
TL_BINARY(half, min, "min.f16") TL_BINARY(bfloat16, min, "min.bf16")
TL_BINARY(half, max, "max.f16") TL_BINARY(bfloat16, max, "max.bf16")
#if __CUDA_ARCH__ >= 900
TL_BINARY(bfloat16, operator+, "add.rn.bf16")
TL_BINARY(bfloat16, operator-, "sub.rn.bf16")
TL_BINARY(bfloat16, operator*, "mul.rn.bf16")
#else
TL_INLINE bfloat16 operator+(bfloat16 a, bfloat16 b) { return fma(a, bfloat16{0x3f80}, b); }  // a * 1 + b
TL_INLINE bfloat16 operator-(bfloat16 a, bfloat16 b) { return fma(b, bfloat16{0xbf80}, a); }  // b * -1 + a
TL_INLINE bfloat16 operator*(bfloat16 a, bfloat16 b) { return fma(a, b, bfloat16{0x8000}); }  // a * b - 0
#endif
#endif
#undef TL_BINARY

}  // namespace tl
