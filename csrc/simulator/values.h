// The value of each bit pattern of a narrow float.
#pragma once

#include "common/integers.h"

#define TL_INLINE inline
#include "common/formats.h"
// After formats.h, which it needs.
#include "common/conversions.h"

namespace tl::sim {

template <class T> struct Values {
  float of[1 << bits_in<T>];
  Values() {
    for (u32 bits = 0; bits < 1 << bits_in<T>; ++bits) of[bits] = widen(T{BitsOf<T>(bits)});
  }
};
template <class T> inline const Values<T> values;

}  // namespace tl::sim
