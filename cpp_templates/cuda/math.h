// Maths on float and double. It is precise unless the compiler is given --use_fast_math.
#pragma once

#define TL_LIBRARY(name) ::name
#include "../common/library.h"

namespace tl {

TL_INLINE float rsqrt(float x) { return ::rsqrtf(x); }
TL_INLINE double rsqrt(double x) { return ::rsqrt(x); }

TL_INLINE float min(float a, float b) { return ::fminf(a, b); }
TL_INLINE float max(float a, float b) { return ::fmaxf(a, b); }
TL_INLINE double min(double a, double b) { return ::fmin(a, b); }
TL_INLINE double max(double a, double b) { return ::fmax(a, b); }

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
