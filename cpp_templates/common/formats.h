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

template <class A, class B> constexpr bool is_same = false;
template <class A> constexpr bool is_same<A, A> = true;
template <class T, class... Choices> constexpr bool is_one_of = (is_same<T, Choices> || ...);
template <class T> constexpr bool is_narrow = is_one_of<T, half, bfloat16, float8_e4m3, float8_e5m2>;
template <class T> constexpr bool is_float = is_narrow<T> || is_one_of<T, float, double>;
template <class T> constexpr bool is_signed_integer = is_one_of<T, i8, i16, int, long, i64>;

template <bool First, class A, class B> struct Choice { using type = A; };
template <class A, class B> struct Choice<false, A, B> { using type = B; };
template <bool First, class A, class B> using Choose = typename Choice<First, A, B>::type;
// The unsigned integer of T's size.
template <class T>
using BitsOf = Choose<sizeof(T) <= 2, Choose<sizeof(T) == 1, u8, u16>, Choose<sizeof(T) == 4, u32, u64>>;
// As a template's parameter, this keeps it to the narrow floats.
template <class T> using IfNarrow = decltype(T::mantissa_bits);

template <class T> constexpr BitsOf<T> sign_bit = BitsOf<T>(1) << (8 * sizeof(T) - 1);

template <class To, class From> TL_INLINE To reinterpret(From x) {
  static_assert(sizeof(To) == sizeof(From));
  union {
    From from;
    To to;
  } both{x};
  return both.to;
}

template <class T> TL_INLINE T not_a_number() { return reinterpret<T>(BitsOf<T>(sign_bit<T> - 1)); }

// For float8_e4m3 this is the largest finite value.
template <class T> TL_INLINE T infinity() {
  if constexpr (is_same<T, float8_e4m3>) return {T::largest};
  else if constexpr (is_narrow<T>) return {T::largest + 1};
  else if constexpr (is_same<T, float>) return reinterpret<T>(0x7f800000);
  else return reinterpret<T>(0x7ffull << 52);
}

}  // namespace tl
