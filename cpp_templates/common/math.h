// Maths for the types that the bottom layer leaves out. Each function keeps its operands' type.
#pragma once

namespace tl {

TL_INLINE float sigmoid(float x) { return 1 / (1 + exp(-x)); }
TL_INLINE double sigmoid(double x) { return 1 / (1 + exp(-x)); }

#define TL_UNARY(name)                                                                                                 \
  template <class T, IfNarrow<T> = 0> TL_INLINE T name(T x) { return narrow<T>(name(widen(x))); }
#define TL_BINARY(name)                                                                                                \
  template <class T, IfNarrow<T> = 0> TL_INLINE T name(T a, T b) { return narrow<T>(name(widen(a), widen(b))); }
TL_UNARY(exp) TL_UNARY(exp2) TL_UNARY(exp10) TL_UNARY(expm1)
TL_UNARY(log) TL_UNARY(log2) TL_UNARY(log10) TL_UNARY(log1p)
TL_UNARY(sin) TL_UNARY(cos) TL_UNARY(tan) TL_UNARY(asin) TL_UNARY(acos) TL_UNARY(atan)
TL_UNARY(sinh) TL_UNARY(cosh) TL_UNARY(tanh) TL_UNARY(sigmoid) TL_UNARY(erf) TL_UNARY(sqrt) TL_UNARY(rsqrt)
TL_UNARY(floor) TL_UNARY(ceil) TL_UNARY(trunc) TL_UNARY(round)
TL_UNARY(asinh) TL_UNARY(acosh) TL_UNARY(atanh)
TL_BINARY(pow) TL_BINARY(atan2) TL_BINARY(fmod) TL_BINARY(hypot)
#undef TL_UNARY
#undef TL_BINARY

// The product is exact. An inexact sum is rounded to odd, which avoids double rounding.
template <class T, IfNarrow<T> = 0> TL_INLINE T fma(T a, T b, T c) {
  const double product = cast<double>(a) * cast<double>(b), addend = cast<double>(c), sum = product + addend;
  const double added = sum - product, lost = (product - (sum - added)) + (addend - added);
  const bool nudges = sizeof(T) == 2 && (lost > 0 || lost < 0) && reinterpret<u64>(sum) % 2 == 0;
  return cast<T>(nudges ? nextafter(sum, lost * infinity<double>()) : sum);
}

template <class T, IfNarrow<T> = 0> TL_INLINE T copysign(T x, T sign) {
  if constexpr (is_symmetric<T>) return {BitsOf<T>((x.bits & ~sign_bit<T>) | (sign.bits & sign_bit<T>))};
  else return narrow<T>(copysign(widen(x), widen(sign)));
}

template <class T> TL_INLINE T abs(T x) {
  if constexpr (is_narrow<T>) return copysign(x, T{0});
  else return is_signed_integer<T> && x < T(1) ? T(0 - BitsOf<T>(x)) : x;
}

// Of floats, these skip a NaN and put -0 below +0.
template <class T> TL_INLINE constexpr T min(T a, T b) {
  if constexpr (is_narrow<T>) return b != b || a < b || (a == b && a.bits > b.bits) ? a : b;
  else return a < b ? a : b;
}
template <class T> TL_INLINE constexpr T max(T a, T b) {
  if constexpr (is_narrow<T>) return b != b || a > b || (a == b && a.bits < b.bits) ? a : b;
  else return a > b ? a : b;
}

template <class T> TL_INLINE T clamp_symmetric(T x, T limit) {
  return x != x || limit != limit ? not_a_number<T>() : copysign(min(abs(x), limit), x);
}

// Two steps by an approximate reciprocal, with no branch. The first leaves a rest that a double holds exactly.
TL_INLINE i64 floormod_by_int(i64 a, int b) {
#if defined(TL_SIMULATE) || __CUDA_ARCH__ == 800 || __CUDA_ARCH__ == 900 || __CUDA_ARCH__ == 1000  // fast at doubles
  const double divisor = b, rough = fast_rcp(float(b)), inverse = fma(fma(-divisor, rough, 1.0), rough, rough);
  const double near = double(i64(u64(a) - u64(cast<i64>(double(a) * inverse)) * u64(b)));
  const int rest = cast<int>(fma(-round(near * inverse), divisor, near));
  return rest != 0 && (rest ^ b) < 0 ? rest + b : rest;
#else
  return floormod(a, i64(b));
#endif
}

// PTX's fns. It counts set bits upwards from `base`, or downwards if `n` is negative. For 0, it tests `base` itself.
TL_INLINE u32 nth_set_bit(u32 mask, int base, int n) {
  u32 rest = mask & (n > 0 ? ~0u << (base & 31) : n < 0 ? ~0u >> (31 - base & 31) : 1u << (base & 31));
  for (; n > 1 && rest; --n) rest &= rest - 1;
  for (; n < -1 && rest; ++n) rest ^= 1u << 31 >> clz(rest);
  return 31 - clz(n > 0 ? rest & (0 - rest) : rest);
}

template <class T> TL_INLINE bool isnan(T x) { return x != x; }
template <class T> TL_INLINE bool isinf(T x) { return !lacks_infinity<T> && abs(x) == infinity<T>(); }
template <class T> TL_INLINE bool isfinite(T x) { return !isnan(x) && !isinf(x); }

}  // namespace tl
