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
#undef TL_UNARY
#undef TL_BINARY

TL_INLINE float fma(float a, float b, float c) { return ::fmaf(a, b, c); }
TL_INLINE double fma(double a, double b, double c) { return ::fma(a, b, c); }

}  // namespace tl
