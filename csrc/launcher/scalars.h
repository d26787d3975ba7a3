// Python numbers, as scalar arguments of any dtype.
#pragma once

#include <algorithm>

#include "expression.h"

namespace launcher {

// A scalar parameter, or a run-time size.
struct Scalar {
  size_t slot;
  std::string name, dtype;
  int bits;
  bool is_signed;
  int mantissa_bits;  // 0 unless it is a float
  double largest_float;
  bool has_infinity;

  Value from_python(py::handle object) const {
    if (mantissa_bits) {
      const double number = PyFloat_AsDouble(object.ptr());
      if (number == -1 && PyErr_Occurred()) refuse_type(object);
      return from_float(number);
    }
    if (py::detail::make_caster<bool> truth; truth.load(object, false)) return from_integer(bool(truth));
    const auto integer = py::reinterpret_steal<py::object>(PyNumber_Index(object.ptr()));
    if (!integer) refuse_type(object);
    const Number number =
        is_signed ? Number(PyLong_AsLongLong(integer.ptr())) : PyLong_AsUnsignedLongLong(integer.ptr());
    if (PyErr_Occurred()) refuse_value(integer);
    return from_integer(number);
  }

  Value from_integer(Number number) const {
    const Integer integer = Integer(number), end = Integer(1) << (bits - is_signed);
    if (integer >= end || integer < (is_signed ? -end : 0)) refuse_value(to_python(number));
    return {true, uint64_t(integer), number};
  }

  [[noreturn]] void refuse_type(py::handle object) const {
    PyErr_Clear();
    throw Refusal{"{} must be a number of type {}, not {}"_s.format(name, dtype, Py_TYPE(object.ptr())->tp_name)};
  }

 private:
  // Rounds to nearest, ties to even.
  Value from_float(double number) const {
    const int bias = (1 << (bits - mantissa_bits - 2)) - 1;
    const uint64_t sign_bit = uint64_t(1) << (bits - 1), sign = std::signbit(number) ? sign_bit : 0;
    if (std::isnan(number)) return {true, sign_bit - 1, number};
    if (std::isinf(number) && has_infinity) return {true, sign | uint64_t(2 * bias + 1) << mantissa_bits, number};
    const int exponent = std::clamp(std::ilogb(number), 1 - bias, bias + 1);
    const double steps = std::nearbyint(std::ldexp(std::fabs(number), mantissa_bits - exponent));
    const double rounded = std::ldexp(steps, exponent - mantissa_bits);
    if (rounded > largest_float) refuse_value(py::float_(number));
    // The leading bit of `steps`, which a subnormal lacks, adds the last 1 to the exponent field.
    const uint64_t magnitude = (uint64_t(exponent + bias - 1) << mantissa_bits) + uint64_t(steps);
    return {true, sign | magnitude, std::copysign(rounded, number)};
  }

  [[noreturn]] void refuse_value(py::handle value) const {
    PyErr_Clear();
    throw Refusal{"{} is {}, which {} cannot hold"_s.format(name, value, dtype), "declare it with a wider dtype"};
  }
};

}  // namespace launcher
