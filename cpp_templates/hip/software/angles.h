// Trigonometry on doubles.
#pragma once

namespace tl::software {

TL_INLINE Extended right_angle() { return {0x1.921fb54442d18p+0, 0x1.1a62633145c07p-54}; }

// A whole number of right angles, of which only the last two bits matter, and at most half of one more or less.
struct Angle {
  int quadrant;
  Extended rest;
};

// Multiplies a positive x by only those bits of 2 / pi that bear on the angle (Payne and Hanek's method).
TL_INLINE Angle reduce_huge(double x) {
  static constexpr u64 two_over_pi[] = {
      0x0000000000000000, 0xa2f9836e4e441529, 0xfc2757d1f534ddc0, 0xdb6295993c439041, 0xfe5163abdebbc561,
      0xb7246e3a424dd2e0, 0x06492eea09d1921c, 0xfe1deb1cb129a73e, 0xe88235f52ebb4484, 0xe99c7026b45f7e41,
      0x3991d639835339f4, 0x9c845f8bbdf9283b, 0x1ff897ffde05980f, 0xef2f118b5a0a6d1f, 0x6d367ecf27cb09b7,
      0x4f463f669e5fea2d, 0x7527bac7ebe5f17b, 0x3d0739f78a5292ea, 0x6bfb5fb11f8d5d08, 0x56033046fc7b6bab};
  using u128 = unsigned __int128;
  const u64 mantissa = reinterpret<u64>(x) << 12 >> 12 | 1ull << 52;
  // The bits before this one make whole turns.
  const int first = exponent_of(x) - 53 + 62, shift = first % 64;
  const u64 *words = two_over_pi + first / 64;
  const auto times = [=](int i) TL_LAMBDA {
    return u128(mantissa) * (words[i] << shift | words[i + 1] >> 1 >> (63 - shift));
  };
  const u128 turn = (times(0) << 64) + times(1) + (times(2) >> 64), rest = turn << 2;
  const Extended fraction = exact_sum(int(rest >> 96) * 0x1p-32, u32(rest >> 64) * 0x1p-64) +
                            exact_sum(u32(rest >> 32) * 0x1p-96, u32(rest) * 0x1p-128);
  return {int(turn >> 126) + (fraction.high < 0), fraction * right_angle()};
}

// Of the size of x.
TL_INLINE Angle reduce(double x) {
  x = abs(x);
  if (!(x < 0x1p30)) return is_finite(x) ? reduce_huge(x) : Angle{0, not_a_number<double>()};
  constexpr double right_angle_lowest = -0x1.f1976b7ed8fbcp-110;
  const double k = round(x * (1 / right_angle().high));
  const Extended rest(fma(-k, right_angle().high, x), -k * right_angle_lowest);
  return {int(k), rest - exact_product(k, right_angle().low)};
}

// The sine of the angle with some right angles added.
TL_INLINE Extended sine(Angle angle, int added) {
  const int quadrant = angle.quadrant + added;
  const Extended x = angle.rest, square = x * x;
  const double z = square.high;
  const Extended size = quadrant & 1 ? 1 - scaled(square, -1) + z * z * over_factorials<4, 18, 2>(-z)
                                     : x - z * fma(x.high, over_factorials<3, 17, 2>(-z), x.low / 6);
  return quadrant & 2 ? -size : size;
}
TL_INLINE double signed_like(double y, double x) { return y * copysign(1.0, x); }

// The angle of a point that is not the origin, and not below the axis. Reflections bring it within pi / 8.
TL_INLINE double angle_of(Extended y, Extended x) {
  const bool is_behind = x.high < 0, is_steep = y.high > abs(x.high);
  if (is_behind) x = -x;
  const Extended rise = is_steep ? x : y, run = is_steep ? y : x;
  const bool is_diagonal = rise.high > 0.4142 * run.high;
  const Extended slope = (is_diagonal ? rise - run : rise) / (is_diagonal ? rise + run : run);
  const double z = slope.high * slope.high;
  Extended angle = slope - z * fma(slope.high, over_odd_numbers<3, 43>(-z), slope.low);
  if (is_diagonal) angle = scaled(right_angle(), -1) + angle;
  if (is_steep) angle = right_angle() - angle;
  return (is_behind ? scaled(right_angle(), 1) - angle : angle).high;
}
TL_INLINE Extended other_leg(double x) { return root(1 - exact_product(x, x)); }

TL_INLINE double sin(double x) { return signed_like(sine(reduce(x), 0).high, x); }
TL_INLINE double cos(double x) { return sine(reduce(x), 1).high; }
TL_INLINE double tan(double x) {
  const Angle angle = reduce(x);
  return signed_like((sine(angle, 0) / sine(angle, 1)).high, x);
}

TL_INLINE double asin(double x) { return copysign(angle_of(abs(x), other_leg(x)), x); }
TL_INLINE double acos(double x) { return angle_of(other_leg(x), x); }
TL_INLINE double atan2(double y, double x) {
  if (x != x || y != y) return not_a_number<double>();
  // Beside an infinity, a finite number is as good as zero.
  if (!is_finite(x) || !is_finite(y)) x = copysign(double(!is_finite(x)), x), y = copysign(double(!is_finite(y)), y);
  if (y == 0) x = copysign(1.0, x);
  if (abs(y) < x * tiny) return y / x;
  const int exponent = exponent_of(max(abs(x), abs(y)));
  return copysign(angle_of(ldexp(abs(y), -exponent), ldexp(x, -exponent)), y);
}
TL_INLINE double atan(double x) { return atan2(x, 1); }

}  // namespace tl::software
