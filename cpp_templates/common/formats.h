// The narrow floats, and what templates need to know about a scalar type.
#pragma once

namespace tl {

struct half {
  u16 bits;
  static constexpr int mantissa_bits = 10, bias = 15, largest = 0x7bff;
};
struct bfloat16 {
  u16 bits;
  static constexpr int mantissa_bits = 7, bias = 127, largest = 0x7f7f;
};
// The FN format: it has no infinity, and its only NaNs are 0x7f and 0xff.
struct float8_e4m3 {
  u8 bits;
  static constexpr int mantissa_bits = 3, bias = 7, largest = 0x7e;
};
struct float8_e5m2 {
  u8 bits;
  static constexpr int mantissa_bits = 2, bias = 15, largest = 0x7b;
};
// The FNUZ formats have no infinity and no -0, whose bits are their only NaN.
struct float8_e4m3_fnuz {
  u8 bits;
  static constexpr int mantissa_bits = 3, bias = 8, largest = 0x7f;
};
struct float8_e5m2_fnuz {
  u8 bits;
  static constexpr int mantissa_bits = 2, bias = 16, largest = 0x7f;
};
// A power of two, with no sign and no zero. 0xff is NaN.
struct float8_e8m0 {
  u8 bits;
  static constexpr int mantissa_bits = 0, bias = 127, largest = 0xfe;
};

// A 4-bit value is the low half of a byte, whose high half is zero. This float has no infinity and no NaN.
struct float4_e2m1 {
  u8 bits;
  static constexpr int mantissa_bits = 1, bias = 1, largest = 7;
};
template <int SignBit> struct Nibble {
  u8 bits;
  Nibble() = default;
  TL_INLINE constexpr Nibble(int x) : bits(x & 15) {}
  template <int Other> TL_INLINE constexpr explicit Nibble(Nibble<Other> x) : bits(x.bits) {}
  TL_INLINE constexpr operator int() const { return (bits ^ SignBit) - SignBit; }
};
using i4 = Nibble<8>;
using u4 = Nibble<0>;

template <class T, int Lanes> struct Vector;

template <class A, class B> constexpr bool is_same = false;
template <class A> constexpr bool is_same<A, A> = true;
template <class T, class... Choices> constexpr bool is_one_of = (is_same<T, Choices> || ...);
template <class T> constexpr bool is_fnuz = is_one_of<T, float8_e4m3_fnuz, float8_e5m2_fnuz>;
template <class T> constexpr bool lacks_infinity = is_fnuz<T> || is_one_of<T, float8_e4m3, float8_e8m0, float4_e2m1>;
template <class T> constexpr bool is_narrow = lacks_infinity<T> || is_one_of<T, half, bfloat16, float8_e5m2>;
// Whether flipping one bit negates every value.
template <class T> constexpr bool is_symmetric = !is_fnuz<T> && !is_same<T, float8_e8m0>;
template <class T> constexpr bool is_float = is_narrow<T> || is_one_of<T, float, double>;
template <class T> constexpr bool is_signed_integer = is_one_of<T, i4, i8, i16, int, long, i64>;
template <class T> constexpr int bits_in = is_one_of<T, i4, u4, float4_e2m1> ? 4 : 8 * sizeof(T);
template <class T> constexpr bool is_vector = false;
template <class T, int Lanes> constexpr bool is_vector<Vector<T, Lanes>> = true;

template <bool First, class A, class B> struct Choice { using type = A; };
template <class A, class B> struct Choice<false, A, B> { using type = B; };
template <bool First, class A, class B> using Choose = typename Choice<First, A, B>::type;
// The unsigned integer of T's size.
template <class T>
using BitsOf = Choose<sizeof(T) <= 2, Choose<sizeof(T) == 1, u8, u16>, Choose<sizeof(T) == 4, u32, u64>>;
// As a template's parameter, this keeps it to the narrow floats.
template <class T> using IfNarrow = decltype(T::mantissa_bits);

template <class T> constexpr BitsOf<T> sign_bit = BitsOf<T>(1) << (bits_in<T> - 1);

template <class To, class From> TL_INLINE To reinterpret(From x) {
  static_assert(sizeof(To) == sizeof(From));
  union {
    From from;
    To to;
  } both{x};
  return both.to;
}

// For float4_e2m1 this is the largest value.
template <class T> TL_INLINE T not_a_number() {
  return reinterpret<T>(BitsOf<T>(is_same<T, float8_e8m0> ? 0xff : sign_bit<T> - !is_fnuz<T>));
}

// For a format that lacks one, this is the largest finite value.
template <class T> TL_INLINE T infinity() {
  if constexpr (lacks_infinity<T>) return {T::largest};
  else if constexpr (is_narrow<T>) return {T::largest + 1};
  else if constexpr (is_same<T, float>) return reinterpret<T>(0x7f800000);
  else return reinterpret<T>(0x7ffull << 52);
}

}  // namespace tl
