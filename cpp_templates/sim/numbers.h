// The CPU's twin of cuda/numbers.h, where the common headers do not already give the same results.
#pragma once

namespace tl {

template <class To, class From> TL_INLINE To truncate(From x) {
  constexpr To lowest = is_signed_integer<To> ? To(sign_bit<To>) : 0, highest = ~lowest;
  if (x != x) return sizeof(To) == 4 && sizeof(From) == 4 ? 0 : To(sign_bit<To>);
  return x <= From(lowest) ? lowest : x >= From(highest) ? highest : To(x);
}

// A CPU traps on a zero divisor, and on the lowest integer over -1.
template <class T> TL_INLINE T truncdiv(T a, T b) {
  return b == 0 ? T(-1) : is_signed_integer<T> && b == T(-1) ? T(0 - BitsOf<T>(a)) : T(a / b);
}
template <class T> TL_INLINE T popcount(T x) {
  T count = 0;  // not __builtin_popcount, which may call libgcc
  for (BitsOf<T> rest = x; rest; rest &= rest - 1) ++count;
  return count;
}
template <class T> TL_INLINE T clz(T x) { return (x ? __builtin_clzll(BitsOf<T>(x)) : 64) - (64 - 8 * sizeof(T)); }

// The product is exact. Where the sum is not, a nudge towards what it lost keeps it from passing for a tie.
template <class T> TL_INLINE T fma_rounded_once(T a, T b, T c) {
  const double product = cast<double>(a) * cast<double>(b), addend = cast<double>(c), sum = product + addend;
  const double added = sum - product, lost = (product - (sum - added)) + (addend - added);
  return cast<T>(lost > 0 || lost < 0 ? __builtin_nextafter(sum, lost * infinity<double>()) : sum);
}
TL_INLINE half fma(half a, half b, half c) { return fma_rounded_once(a, b, c); }
TL_INLINE bfloat16 fma(bfloat16 a, bfloat16 b, bfloat16 c) { return fma_rounded_once(a, b, c); }

}  // namespace tl
