// Support for imported C++: the names that it relies on, and the conversions around a call to it.
#pragma once

#if defined(TL_SIMULATE)
#include "imported/simulated.h"
#elif defined(__CLANG_HIP_RUNTIME_WRAPPER_H__)  // which hipcc includes by itself
#include <hip/hip_runtime.h>
#elif defined(TL_GFX)
#include "imported/bare_clang.h"
#elif defined(__CUDACC_RTC__)
using int8_t = tl::i8;
using uint8_t = tl::u8;
using int16_t = tl::i16;
using uint16_t = tl::u16;
using int32_t = int;
using uint32_t = tl::u32;
using int64_t = long;
using uint64_t = unsigned long;
using uintptr_t = unsigned long;
#else
#include <stdint.h>
#endif

using uchar = unsigned char;
using ushort = unsigned short;
using uint = unsigned;

#define TL_DEVICE __device__ __forceinline__
#define TL_DEVICE_NOINLINE __device__ __noinline__

#include "imported/floats.h"

using half_t = half;
using bfloat16_t = nv_bfloat16;
using fp8_e4_t = tl::imported::Narrow<tl::float8_e4m3>;
using fp8_e5_t = tl::imported::Narrow<tl::float8_e5m2>;

template <class Half> TL_DEVICE unsigned __pack_half2(Half low, Half high) {
  static_assert(sizeof(Half) == 2);
  return *reinterpret_cast<const tl::u16 *>(&low) | unsigned(*reinterpret_cast<const tl::u16 *>(&high)) << 16;
}
TL_DEVICE unsigned __pack_nv_bfloat162(nv_bfloat16 low, nv_bfloat16 high) { return __pack_half2(low, high); }

namespace tl::imported {

// The type under which imported C++ sees a kernel's scalar type. The two have the same bits.
template <class T> struct Known { using type = T; };
template <> struct Known<tl::half> { using type = ::half; };
template <> struct Known<bfloat16> { using type = ::nv_bfloat16; };
template <> struct Known<float8_e4m3> { using type = fp8_e4_t; };
template <> struct Known<float8_e5m2> { using type = fp8_e5_t; };
template <> struct Known<i64> { using type = int64_t; };
template <> struct Known<u64> { using type = uint64_t; };
template <class T> struct Known<T *> { using type = typename Known<T>::type *; };

template <class T> TL_INLINE typename Known<T>::type known(T x) {
  return *reinterpret_cast<typename Known<T>::type *>(&x);
}

// Programs give a dtype even to functions that return nothing. `call(), Nothing{}` is the result if there is one.
struct Nothing {};
template <class T> TL_INLINE T operator,(T result, Nothing) { return result; }

template <class Result, class T> TL_INLINE Result returned(T x) {
  if constexpr (is_same<Result, void> || is_same<T, Nothing>) return Result();
  else if constexpr (is_same<T, ::half> && is_same<Result, tl::half>) return reinterpret<Result>(x);
  else if constexpr (is_same<T, ::nv_bfloat16> && is_same<Result, tl::bfloat16>) return reinterpret<Result>(x);
  else if constexpr (is_one_of<T, ::half, ::nv_bfloat16, fp8_e4_t, fp8_e5_t>) return cast<Result>(float(x));
  else return cast<Result>(+x);
}

}  // namespace tl::imported

#define TL_RETURNED(Result, ...) tl::imported::returned<Result>((__VA_ARGS__, tl::imported::Nothing{}))
