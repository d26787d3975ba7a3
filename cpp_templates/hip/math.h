// Maths on float and double.
#pragma once

#define TL_LIBRARY(name) __builtin_##name
#include "../common/library.h"

namespace tl {

TL_INLINE float min(float a, float b) { return __builtin_fminf(a, b); }
TL_INLINE float max(float a, float b) { return __builtin_fmaxf(a, b); }
TL_INLINE double min(double a, double b) { return __builtin_fmin(a, b); }
TL_INLINE double max(double a, double b) { return __builtin_fmax(a, b); }

TL_INLINE float rsqrt(float x) { return 1 / sqrt(x); }
TL_INLINE double rsqrt(double x) { return 1 / sqrt(x); }

}  // namespace tl
