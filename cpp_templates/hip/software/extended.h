// Arithmetic on pairs of doubles, with about 104 bits, and polynomials.
#pragma once

namespace tl::software {

// The sum of its parts, of which `high` is the nearest double. It cannot hold an infinity.
struct Extended {
  double high, low;
  TL_INLINE constexpr Extended(double high, double low = 0) : high(high), low(low) {}
};

TL_INLINE Extended exact_sum(double a, double b) {
  TL_UNFUSED
  const double sum = a + b, added = sum - a;
  return {sum, (a - (sum - added)) + (b - added)};
}
TL_INLINE Extended exact_product(double a, double b) { TL_UNFUSED return {a * b, fma(a, b, -(a * b))}; }
TL_INLINE Extended corrected(double x, double little) { TL_UNFUSED return {x + little, little - ((x + little) - x)}; }

TL_INLINE Extended operator-(Extended x) { return {-x.high, -x.low}; }
TL_INLINE Extended operator+(Extended a, Extended b) {
  const Extended sum = exact_sum(a.high, b.high);
  return corrected(sum.high, sum.low + (a.low + b.low));
}
TL_INLINE Extended operator-(Extended a, Extended b) { return a + -b; }
TL_INLINE Extended operator*(Extended a, Extended b) {
  const Extended product = exact_product(a.high, b.high);
  return corrected(product.high, fma(a.high, b.low, fma(a.low, b.high, product.low)));
}
TL_INLINE Extended operator/(Extended a, Extended b) {
  const double inverse = 1 / b.high, guess = a.high * inverse;
  return corrected(guess, fma(-guess, b.low, fma(-guess, b.high, a.high) + a.low) * inverse);
}
TL_INLINE Extended root(Extended x) {
  const double guess = sqrt(x.high);
  return corrected(guess, guess == 0 ? 0 : (fma(-guess, guess, x.high) + x.low) / (2 * guess));
}
TL_INLINE Extended scaled(Extended x, int exponent) { return {ldexp(x.high, exponent), ldexp(x.low, exponent)}; }

// The power of two that brings a finite number's size into [1/2, 1).
TL_INLINE int exponent_of(double x) {
  const bool is_subnormal = abs(x) < 0x1p-1022;
  return int(reinterpret<u64>(is_subnormal ? x * 0x1p64 : x) >> 52 & 0x7ff) - (is_subnormal ? 1086 : 1022);
}
TL_INLINE bool is_finite(double x) { return abs(x) < infinity<double>(); }

// Below this, x^3 is lost beside x.
constexpr double tiny = 0x1p-28;

// The constant term comes first.
template <class T, class... Rest> TL_INLINE T polynomial(T x, T first, Rest... rest) {
  if constexpr (sizeof...(rest) == 0) return first;
  else return fma(polynomial(x, rest...), x, first);
}

template <int N> constexpr double factorial = N * factorial<N - 1>;
template <> constexpr double factorial<0> = 1;

// 1 / First! + x / (First + Step)! + ..., as far as 1 / Last!.
template <int First, int Last, int Step> TL_INLINE double over_factorials(double x) {
  if constexpr (First == Last) return 1 / factorial<Last>;
  else return fma(over_factorials<First + Step, Last, Step>(x), x, 1 / factorial<First>);
}
// 1 / First + x / (First + 2) + ..., as far as 1 / Last.
template <int First, int Last> TL_INLINE double over_odd_numbers(double x) {
  if constexpr (First == Last) return 1.0 / Last;
  else return fma(over_odd_numbers<First + 2, Last>(x), x, 1.0 / First);
}

}  // namespace tl::software
