// The CPU's twin of cuda/math.h, on the C library. Inexact functions may differ from the GPU's in their last bits.
#pragma once

namespace tl {

#define TL_UNARY(name, library)                                                                                        \
  TL_INLINE float name(float x) { return __builtin_##library##f(x); }                                                  \
  TL_INLINE double name(double x) { return __builtin_##library(x); }
#define TL_BINARY(name, library)                                                                                       \
  TL_INLINE float name(float a, float b) { return __builtin_##library##f(a, b); }                                      \
  TL_INLINE double name(double a, double b) { return __builtin_##library(a, b); }
TL_UNARY(exp, exp) TL_UNARY(exp2, exp2) TL_UNARY(exp10, exp10) TL_UNARY(expm1, expm1)
TL_UNARY(log, log) TL_UNARY(log2, log2) TL_UNARY(log10, log10) TL_UNARY(log1p, log1p)
TL_UNARY(sin, sin) TL_UNARY(cos, cos) TL_UNARY(tan, tan) TL_UNARY(asin, asin) TL_UNARY(acos, acos) TL_UNARY(atan, atan)
TL_UNARY(sinh, sinh) TL_UNARY(cosh, cosh) TL_UNARY(tanh, tanh) TL_UNARY(erf, erf) TL_UNARY(sqrt, sqrt)
TL_UNARY(abs, fabs) TL_UNARY(floor, floor) TL_UNARY(ceil, ceil) TL_UNARY(trunc, trunc) TL_UNARY(round, rint)
TL_BINARY(pow, pow) TL_BINARY(atan2, atan2) TL_BINARY(fmod, fmod) TL_BINARY(copysign, copysign)
TL_UNARY(asinh, asinh) TL_UNARY(acosh, acosh) TL_UNARY(atanh, atanh)
TL_BINARY(hypot, hypot) TL_BINARY(nextafter, nextafter)
#undef TL_UNARY
#undef TL_BINARY

TL_INLINE float fma(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
TL_INLINE double fma(double a, double b, double c) { return __builtin_fma(a, b, c); }

TL_INLINE float rsqrt(float x) { return 1 / sqrt(double(x)); }
TL_INLINE double rsqrt(double x) { return 1 / sqrt(x); }

// The C library's fmin and fmax leave the order of -0 and +0 open.
TL_INLINE float min(float a, float b) { return b != b || a < b || (a == b && __builtin_signbit(a)) ? a : b; }
TL_INLINE float max(float a, float b) { return b != b || a > b || (a == b && __builtin_signbit(b)) ? a : b; }
TL_INLINE double min(double a, double b) { return b != b || a < b || (a == b && __builtin_signbit(a)) ? a : b; }
TL_INLINE double max(double a, double b) { return b != b || a > b || (a == b && __builtin_signbit(b)) ? a : b; }

TL_INLINE float ldexp(float x, int exponent) { return __builtin_ldexpf(x, exponent); }
TL_INLINE double ldexp(double x, int exponent) { return __builtin_ldexp(x, exponent); }

#define TL_FAST(name) TL_INLINE float fast_##name(float x) { return name(x); }
TL_FAST(exp) TL_FAST(exp10) TL_FAST(log) TL_FAST(log2) TL_FAST(log10) TL_FAST(sin) TL_FAST(cos) TL_FAST(tan)
#undef TL_FAST
TL_INLINE float fast_rcp(float x) { return 1 / x; }

extern "C" int fesetround(int mode);
#ifdef __aarch64__
constexpr int rounding_modes[] = {0, 0xc00000, 0x400000, 0x800000};
#else
constexpr int rounding_modes[] = {0, 0xc00, 0x800, 0x400};
#endif

// The empty statements keep the compiler from moving the operation past a change of mode.
template <Rounding R, class T, class Operation> TL_INLINE T rounded(T a, T b, T c, Operation operation) {
  fesetround(rounding_modes[int(R)]);
  asm volatile("" : "+r"(a), "+r"(b), "+r"(c));
  T result = operation(a, b, c);
  asm volatile("" : "+r"(result));
  fesetround(rounding_modes[int(Rounding::rn)]);
  return result;
}
#define TL_IEEE(name, formula)                                                                                         \
  template <Rounding R, class T> TL_INLINE T ieee_##name(T a, T b = 0, T c = 0) {                                      \
    return rounded<R>(a, b, c, [](T a, T b, T c) { return formula; });                                                 \
  }
TL_IEEE(add, a + b) TL_IEEE(sub, a - b) TL_IEEE(mul, a * b) TL_IEEE(div, a / b)
TL_IEEE(sqrt, sqrt(a)) TL_IEEE(fma, fma(a, b, c))
#undef TL_IEEE
TL_INLINE float ieee_rsqrt(float x) { return rsqrt(x); }

}  // namespace tl
