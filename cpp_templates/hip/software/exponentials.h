// Exponentials and logarithms of doubles, and the functions that follow from them.
#pragma once

namespace tl::software {

TL_INLINE Extended ln_2() { return {0x1.62e42fefa39efp-1, 0x1.abc9e3b39803fp-56}; }
TL_INLINE Extended ln_10() { return {0x1.26bb1bbb55516p+1, -0x1.f48ad494ea3e9p-53}; }
TL_INLINE Extended log2_e() { return {0x1.71547652b82fep+0, 0x1.777d0ffda0d24p-56}; }
TL_INLINE Extended log10_e() { return {0x1.bcb7b1526e50ep-2, 0x1.95355baaafad3p-57}; }

// e^x = 2^k e^r, where r is at most ln(2) / 2 in size. Only `high` means anything if that overflows.
TL_INLINE Extended exponential(Extended x) {
  if (!(abs(x.high) < 1000)) return x.high < 0 ? 0 : x.high * infinity<double>();
  const double k = round(x.high * log2_e().high);
  const Extended r = exact_sum(fma(-k, ln_2().high, x.high), fma(-k, ln_2().low, x.low)), start = corrected(1, r.high);
  const double rest = fma(r.high * r.high, over_factorials<2, 14, 1>(r.high), r.low * start.high);
  return scaled(corrected(start.high, start.low + rest), int(k));
}
// `base_log` is the natural logarithm of the base.
TL_INLINE double power(Extended base_log, double x) {
  return exponential(abs(x) < 0x1p900 ? base_log * x : base_log.high * x).high;
}

// For x = 2^k m, positive and finite, ln x = k ln 2 + 2 atanh((m - 1) / (m + 1)). Its 64 good bits are for `pow`.
TL_INLINE Extended logarithm(Extended x) {
  const int k = exponent_of(x.high) - (ldexp(x.high, -exponent_of(x.high)) < 0.7071);
  const Extended m = scaled(x, -k), s = (m - 1) / (m + 1), square = s * s;
  const Extended third = corrected(1.0 / 3, fma(square.high, over_odd_numbers<5, 25>(square.high), 0x1p-54 / 3));
  return ln_2() * k + scaled(s + s * square * third, 1);
}
TL_INLINE double logarithm_times(Extended x, Extended factor) {
  if (x.high > 0 && is_finite(x.high)) return (logarithm(x) * factor).high;
  return x.high == 0 ? -infinity<double>() : x.high < 0 ? not_a_number<double>() : x.high;
}

// ln(x + sqrt(x^2 + addend)), for an addend of 1 or -1.
TL_INLINE double area(double x, double addend) {
  if (!is_finite(x)) return x;
  const bool is_large = x > 0x1p40;
  return (logarithm(is_large ? x : x + root(exact_product(x, x) + addend)) + (is_large ? ln_2() : 0)).high;
}
// (e^x + sign e^-x) / 2, for an x that is not negative.
TL_INLINE double hyperbolic(double x, double sign) {
  const Extended half_growth = exponential(is_finite(x) ? x - ln_2() : x);
  return x < 40 ? (half_growth + sign / 4 / half_growth).high : half_growth.high;
}

TL_INLINE double exp(double x) { return exponential(x).high; }
TL_INLINE double exp2(double x) { return power(ln_2(), x); }
TL_INLINE double exp10(double x) { return power(ln_10(), x); }
TL_INLINE double expm1(double x) {
  if (abs(x) < tiny) return copysign(fma(x / 2, x, x), x);
  const Extended growth = exponential(x);
  return x < 700 ? (growth - 1).high : growth.high;
}

TL_INLINE double log(double x) { return logarithm_times(x, 1); }
TL_INLINE double log2(double x) { return logarithm_times(x, log2_e()); }
TL_INLINE double log10(double x) { return logarithm_times(x, log10_e()); }
TL_INLINE double log1p(double x) { return abs(x) < tiny ? fma(-x / 2, x, x) : logarithm_times(exact_sum(1, x), 1); }

TL_INLINE double pow(double base, double x) {
  if (x == 0 || base == 1) return 1;
  const bool is_whole = trunc(x) == x, is_odd = is_whole && trunc(x / 2) != x / 2;
  if (base != base || x != x || (base < 0 && is_finite(base) && !is_whole)) return not_a_number<double>();
  double size = abs(base);
  if (size == 0 || !is_finite(size)) size = (size > 1) == (x > 0) ? infinity<double>() : 0;
  else if (size != 1) size = power(logarithm(size), x);
  return is_odd ? copysign(size, base) : size;
}

TL_INLINE double sinh(double x) { return abs(x) < tiny ? x : copysign(hyperbolic(abs(x), -1), x); }
TL_INLINE double cosh(double x) { return hyperbolic(abs(x), 1); }
TL_INLINE double tanh(double x) {
  const Extended decay = exponential(-2 * abs(x));
  return abs(x) < tiny ? x : copysign(((1 - decay) / (1 + decay)).high, x);
}
TL_INLINE double asinh(double x) { return abs(x) < tiny ? x : copysign(area(abs(x), 1), x); }
TL_INLINE double acosh(double x) { return x < 1 ? not_a_number<double>() : area(x, -1); }
TL_INLINE double atanh(double x) {
  if (!(abs(x) < 1)) return abs(x) == 1 ? x * infinity<double>() : not_a_number<double>();
  return abs(x) < tiny ? x : logarithm(exact_sum(1, x) / exact_sum(1, -x)).high / 2;
}

// Both polynomials are minimax fits: of erf(x) / x - 1 below 1, and of e^(x^2) erfc(x) from 1 to 6.
TL_INLINE double erf(double x) {
  const double size = abs(x);
  if (size >= 6) return copysign(1.0, x);
  if (size < 1)
    return fma(x, polynomial(x * x, 0.12837916709551256, -0.3761263890318355, 0.1128379167094524,
                             -0.026866170643274158, 0.005223977607407243, -0.0008548325988950234,
                             0.00012055295299047827, -1.4924744267136346e-05, 1.6447512970836358e-06,
                             -1.6209141154808426e-07, 1.3722831112899325e-08, -7.8009269173609e-10), x);
  const double ratio = polynomial((size - 1) / (size + 4), 0.427583576155807, -1.36606007391949, 2.493228960377507,
                                  -3.5508531229209725, 3.984378807137733, -3.4867309146713334, 2.2902935822936437,
                                  -1.0146207487368462, 0.1872047352977603, 0.09355932468615477, -0.07059927790107752,
                                  0.006875688294991748, 0.0064446591157933195);
  return copysign(fma(-ratio, exponential(exact_product(x, -x)).high, 1.0), x);
}

}  // namespace tl::software
