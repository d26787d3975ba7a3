// Maths on float and double. It is precise unless the compiler is given --use_fast_math.
#pragma once

namespace tl {

#define TL_UNARY(name, library)                                                                                        \
  TL_INLINE float name(float x) { return ::library##f(x); }                                                            \
  TL_INLINE double name(double x) { return ::library(x); }
#define TL_BINARY(name, library)                                                                                       \
  TL_INLINE float name(float a, float b) { return ::library##f(a, b); }                                                \
  TL_INLINE double name(double a, double b) { return ::library(a, b); }
TL_UNARY(exp, exp) TL_UNARY(exp2, exp2) TL_UNARY(exp10, exp10) TL_UNARY(expm1, expm1)
TL_UNARY(log, log) TL_UNARY(log2, log2) TL_UNARY(log10, log10) TL_UNARY(log1p, log1p)
TL_UNARY(sin, sin) TL_UNARY(cos, cos) TL_UNARY(tan, tan) TL_UNARY(asin, asin) TL_UNARY(acos, acos) TL_UNARY(atan, atan)
TL_UNARY(sinh, sinh) TL_UNARY(cosh, cosh) TL_UNARY(tanh, tanh) TL_UNARY(erf, erf) TL_UNARY(sqrt, sqrt)
TL_UNARY(abs, fabs) TL_UNARY(floor, floor) TL_UNARY(ceil, ceil) TL_UNARY(trunc, trunc) TL_UNARY(round, rint)
TL_BINARY(pow, pow) TL_BINARY(atan2, atan2) TL_BINARY(fmod, fmod) TL_BINARY(copysign, copysign)
TL_UNARY(rsqrt, rsqrt) TL_BINARY(min, fmin) TL_BINARY(max, fmax)
TL_UNARY(asinh, asinh) TL_UNARY(acosh, acosh) TL_UNARY(atanh, atanh)
TL_BINARY(hypot, hypot) TL_BINARY(nextafter, nextafter)
#undef TL_UNARY
#undef TL_BINARY

TL_INLINE float fma(float a, float b, float c) { return ::fmaf(a, b, c); }
TL_INLINE double fma(double a, double b, double c) { return ::fma(a, b, c); }

TL_INLINE float ldexp(float x, int exponent) { return ::ldexpf(x, exponent); }
TL_INLINE double ldexp(double x, int exponent) { return ::ldexp(x, exponent); }

// Approximations, whatever the compiler's flags.
#define TL_FAST(name) TL_INLINE float fast_##name(float x) { return __##name##f(x); }
TL_FAST(exp) TL_FAST(exp10) TL_FAST(log) TL_FAST(log2) TL_FAST(log10) TL_FAST(sin) TL_FAST(cos) TL_FAST(tan)
#undef TL_FAST
TL_INLINE float fast_rcp(float x) { return __fdividef(1, x); }

// Each is rounded once, as asked, and never fused with another.
#define TL_ROUNDED(T, name, library, parameters, ...)                                                                  \
  template <Rounding R> TL_INLINE T ieee_##name parameters {                                                           \
    if constexpr (R == Rounding::rn) return library##_rn(__VA_ARGS__);                                                 \
    else if constexpr (R == Rounding::rz) return library##_rz(__VA_ARGS__);                                            \
    else if constexpr (R == Rounding::ru) return library##_ru(__VA_ARGS__);                                            \
    else return library##_rd(__VA_ARGS__);                                                                             \
  }
#define TL_IEEE(T, prefix, fused)                                                                                      \
  TL_ROUNDED(T, add, prefix##add, (T a, T b), a, b) TL_ROUNDED(T, sub, prefix##sub, (T a, T b), a, b)                  \
  TL_ROUNDED(T, mul, prefix##mul, (T a, T b), a, b) TL_ROUNDED(T, div, prefix##div, (T a, T b), a, b)                  \
  TL_ROUNDED(T, sqrt, prefix##sqrt, (T x), x) TL_ROUNDED(T, fma, fused, (T a, T b, T c), a, b, c)
TL_IEEE(float, __f, __fmaf) TL_IEEE(double, __d, __fma)
#undef TL_IEEE
#undef TL_ROUNDED
TL_INLINE float ieee_rsqrt(float x) { return __frsqrt_rn(x); }

}  // namespace tl
