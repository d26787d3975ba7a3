// Conversions between every two scalar types. Each rounds once, and all but those to float8_e8m0 to nearest even.
#pragma once

namespace tl {

// A float or double, truncated and saturated to an integer of 32 or 64 bits. NaN converts as on NVIDIA GPUs.
template <class To, class From> TL_INLINE To truncate(From x) {
  constexpr To lowest = is_signed_integer<To> ? To(sign_bit<To>) : 0, highest = ~lowest;
  if (x != x) return sizeof(To) == 4 && sizeof(From) == 4 ? 0 : To(sign_bit<To>);
  return x <= From(lowest) ? lowest : x >= From(highest) ? highest : To(x);
}

template <class T> TL_INLINE float widen(T x) {
  constexpr int spare_bits = 23 - T::mantissa_bits;
  if constexpr (is_same<T, bfloat16>) return reinterpret<float>(u32(x.bits) << spare_bits);
  if (is_fnuz<T> && x.bits == sign_bit<T>) return not_a_number<float>();
  const u32 magnitude = x.bits & (sign_bit<T> - 1), sign = u32(x.bits != magnitude) << 31;
  u32 bits = (magnitude << spare_bits) + ((127 - T::bias) << 23);
  if (magnitude > T::largest) bits = magnitude == infinity<T>().bits ? 0x7f800000 : 0x7fffffff;
  else if (magnitude >> T::mantissa_bits == 0)
    bits = reinterpret<u32>(2 * reinterpret<float>(bits) - reinterpret<float>((128 - T::bias) << 23));
  return reinterpret<float>(bits | sign);
}

// Too large a value becomes infinity in 16 bits, and saturates in fewer.
template <class T> TL_INLINE T narrow(float x) {
  constexpr int spare_bits = 23 - T::mantissa_bits;
  constexpr u32 limit = T::largest + (sizeof(T) == 2), rebias = (127 - T::bias) << 23;
  const u32 magnitude = reinterpret<u32>(x) & 0x7fffffff, sign = reinterpret<u32>(x) >> 31 ? sign_bit<T> : 0;
  if (magnitude > 0x7f800000) return not_a_number<T>();
  // A float's range is bfloat16's own, so a carry does the rest.
  if constexpr (is_same<T, bfloat16>) return {u16((reinterpret<u32>(x) + 0x7fff + (magnitude >> 16 & 1)) >> 16)};
  u32 bits = (magnitude - rebias + (1 << (spare_bits - 1)) - 1 + (magnitude >> spare_bits & 1)) >> spare_bits;
  if (magnitude < rebias + (1 << 23)) {
    // Floats near `anchor` are as far apart as T's subnormals, so the addition does the rounding.
    constexpr u32 anchor = rebias + ((spare_bits + 1) << 23);
    bits = reinterpret<u32>(reinterpret<float>(magnitude) + reinterpret<float>(anchor)) - anchor;
  }
  if (is_fnuz<T> && bits == 0) return {0};
  return {BitsOf<T>(sign | (bits < limit ? bits : limit))};
}

template <> TL_INLINE float widen(float8_e8m0 x) {
  return x.bits == 0xff ? not_a_number<float>() : reinterpret<float>(x.bits ? u32(x.bits) << 23 : 1u << 22);
}
// Rounds the magnitude up, as CUDA does, so that a scale is never too small for the values that it came from.
template <> TL_INLINE float8_e8m0 narrow(float x) {
  const int bits = reinterpret<int>(x) & 0x7fffffff;
  if (x != x) return not_a_number<float8_e8m0>();
  return {u8(bits <= 1 << 22 ? 0 : bits >= 0xfe << 23 ? 0xfe : (bits + (1 << 23) - 1) >> 23)};
}

// A float that narrows as x itself would. It rounds to odd, which avoids double rounding.
TL_INLINE float round_to_odd(double x) {
  const float nearest = float(x);
  if (!(nearest < x || nearest > x)) return nearest;
  return reinterpret<float>((reinterpret<u32>(nearest) - ((nearest > x) == (x > 0))) | 1);
}
template <class Integer> TL_INLINE float round_to_odd(Integer x) {
  constexpr int digits = sizeof(x) == 4 ? 24 : 53;
  constexpr Integer exact = Integer(1) << digits, low = (1 << (8 * sizeof(x) - digits)) - 1;
  if (x > exact || (is_signed_integer<Integer> && x < -exact)) x = (x | ((x & low) + low)) & ~low;
  return sizeof(x) == 4 ? float(x) : round_to_odd(double(x));
}

template <class To, class From> TL_INLINE To cast(From x) {
  if constexpr (is_same<To, From>) {
    return x;
  } else if constexpr (is_vector<To>) {
    return To(x);
  } else if constexpr (is_narrow<From>) {
    return cast<To>(widen(x));
  } else if constexpr (is_narrow<To>) {
    // An integer too long for a float overflows the other narrow types.
    constexpr bool long_integer = !is_float<From> && sizeof(From) >= 4 && is_one_of<To, bfloat16, float8_e8m0>;
    if constexpr (is_same<From, double> || long_integer) return narrow<To>(round_to_odd(x));
    else return narrow<To>(float(x));
  } else if constexpr (!is_float<From> || is_float<To> || is_same<To, bool>) {
    return To(x);
  } else if constexpr (sizeof(To) >= 4) {
    return truncate<To>(x);
  } else {
    constexpr int lowest = is_signed_integer<To> ? -int(sign_bit<To>) : 0, highest = lowest + (1 << bits_in<To>) - 1;
    const int whole = truncate<int>(x);
    return To(whole < lowest ? lowest : whole > highest ? highest : whole);
  }
}

TL_INLINE u32 masked_into(u32 others, u32 bits, u32 mask) {
#if defined(TL_SIMULATE) || defined(TL_GFX)
  return others | (bits & mask);
#else
  // ptxas would split two constants.
  asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(bits) : "r"(bits), "r"(mask), "r"(others));
  return bits;
#endif
}

// `(word >> shift & Mask) + Offset`, for a field of at most 8 bits. It is masked into a significand where it lies, under
// the exponent that gives its lowest bit the weight 1. So all the fields of a word share one shift.
template <int Mask, int Offset> TL_INLINE float field_to_float(int word, int shift) {
  const int place = shift & 15;
  const u32 exponent = u32(127 + 23 - place) << 23;
  const float above = reinterpret<float>(masked_into(exponent, word >> (shift - place), Mask << place));
  return above - (reinterpret<float>(exponent) - Offset);
}

// To the nearest float whose last 13 bits are zero, with ties away from zero.
TL_INLINE float round_to_tf32(float x) {
  const u32 bits = reinterpret<u32>(x);
  return (bits & 0x7f800000) == 0x7f800000 ? x : reinterpret<float>((bits + 0x1000) & ~0x1fffu);
}

template <class T = float8_e4m3> TL_INLINE half widen_one_of_pair(u16 pair, int which) {
  return cast<half>(T{u8(pair >> 8 * which)});
}

// `to` is aligned for the pair.
template <class To> TL_INLINE void cast_pair(To *to, float low, float high) {
  to[0] = cast<To>(low);
  to[1] = cast<To>(high);
}

}  // namespace tl
