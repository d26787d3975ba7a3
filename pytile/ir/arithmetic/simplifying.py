"""Simplifies integer expressions by way of their linear forms.

This adds no overflow: where every step of an expression fits its dtype, so does every step of the result.
"""

import math
from dataclasses import replace
from functools import partial
from typing import Any

from pytile.ir.arithmetic.bounds import sum_bounds
from pytile.ir.arithmetic.divisibility import sum_multiple, term_multiple
from pytile.ir.arithmetic.evaluation import evaluate
from pytile.ir.arithmetic.known import Known
from pytile.ir.arithmetic.overflow import rebuilt
from pytile.ir.arithmetic.proofs import is_at_most
from pytile.ir.arithmetic.sums import Sum
from pytile.ir.dtypes import BOOL, EXACT, INT32, UINT64
from pytile.ir.expressions import FALSE, TRUE, Binary, Cast, Const, Expr, Select, Unary, Var, cast
from pytile.ir.walk import map_operands


def simplified(facts: Known, expr: Expr) -> Expr:
    if expr.dtype in EXACT and isinstance(expr, Binary | Unary | Cast | Var | Select):
        result = rebuilt(facts, facts.linear(expr), expr)
        return _without_identity(map_operands(expr, partial(simplified, facts))) if result is None else result
    match expr:
        case Binary("<" | "<=" | "==" | "!=" as op, left, right) if left.dtype in EXACT:
            return _compare(facts, op, left, right)
    return _fold(map_operands(expr, partial(simplified, facts)))


def _compare(facts: Known, op: Any, left: Expr, right: Expr) -> Expr:
    for gap in (left - right, facts.expand(left - right)):
        low, high = sum_bounds(facts, facts.linear(gap))
        holds = {"<": high < 0, "<=": high <= 0, "==": low == high == 0, "!=": low > 0 or high < 0}[op]
        fails = {"<": low >= 0, "<=": low > 0, "==": low > 0 or high < 0, "!=": low == high == 0}[op]
        if holds or fails:
            return TRUE if holds else FALSE
    if op in ("<", "<=") and is_at_most(facts, facts.linear(gap), -(op == "<")):
        return TRUE
    return Binary(op, simplified(facts, left), simplified(facts, right))


def _fold(expr: Expr) -> Expr:
    """One step, on an expression whose operands are already simple."""
    match expr:
        case Select(Const(chosen), then, otherwise):
            return then if chosen else otherwise
        case Binary("and" | "or" as op, Const(known), other) | Binary("and" | "or" as op, other, Const(known)):
            return other if bool(known) == (op == "and") else Const(bool(known), BOOL)
        case Unary("not", Const(known)):
            return Const(not known, BOOL)
        case Cast(value, dtype):
            return cast(value, dtype)
        case Binary(_, Const(), Const()) | Unary(_, Const()) if expr.dtype in EXACT:
            try:
                return cast(Const(int(evaluate(expr, {})) % 2**64, UINT64), expr.dtype)  # a shift may wrap
            except LookupError:
                pass
    return expr


def linear_form(facts: Known, expr: Expr) -> Sum:
    match expr:
        case Const(value):
            return Sum({}, int(value))
        case Var() if (known := facts.ranges.get(expr)) and known.low == known.high:
            return Sum({}, known.low)
        case Var():
            return Sum({expr: 1})
        case Binary("+", left, right):
            return _rejoined(facts, facts.linear(left) + facts.linear(right))
        case Binary("-", left, right):
            return _with_remainder(facts, facts.linear(left) - facts.linear(right))
        case Unary("-", value):
            return facts.linear(value) * -1
        case Cast(value) if value.dtype == INT32:
            return facts.linear(value)
        case Binary("*" | "//" | "%" | "min" | "max" | "truncdiv" | "truncmod"):
            return _combine(facts, expr)
        case Binary(">>", left, Const(int(bits))) if 0 <= bits < 31:
            return _combine(facts, Binary("//", left, Const(1 << bits, expr.dtype)))
    term = _fold(map_operands(expr, partial(simplified, facts)))
    return facts.linear(term) if isinstance(term, Const) else Sum({term: 1})


def _rejoined(facts: Known, form: Sum) -> Sum:
    """x // n * n + x % n is x."""
    for term, coefficient in form.terms.items():
        if isinstance(term, Binary) and term.op == "%" and isinstance(term.right, Const):
            quotient, scale = replace(term, op="//"), coefficient * int(term.right.value)
            if scale and form.terms.get(quotient) == scale:
                return form - Sum({term: coefficient, quotient: scale}) + facts.linear(term.left) * coefficient
    return form


def _with_remainder(facts: Known, form: Sum) -> Sum:
    """x - x // n * n is x % n."""
    for term, coefficient in form.terms.items():
        match facts.as_written.get(term, term) if isinstance(term, Var) else term:
            case Binary("//", top, Const(int(divisor)) as bottom) if 1 < divisor <= -coefficient:
                scale, rest = divmod(-coefficient, divisor)
                dividend = facts.linear(top) * scale
                if not rest and dividend.terms and dividend.terms.items() <= form.terms.items():
                    return form - Sum({term: coefficient}) - dividend + facts.linear(top % bottom) * scale
    return form


def _combine(facts: Known, expr: Binary) -> Sum:
    op, left, right = expr.op, facts.linear(expr.left), facts.linear(expr.right)
    if op == "*" and not (left.terms and right.terms):
        return left * right.constant if left.terms else right * left.constant
    if op in ("truncdiv", "truncmod") and sum_bounds(facts, left).low >= 0 and sum_bounds(facts, right).low > 0:
        op = "//" if op == "truncdiv" else "%"
    divides = op in ("//", "%") and not right.terms and 0 < right.constant <= expr.dtype.largest
    if divides and (parts := _divide(facts, left, right.constant, expr.left)):
        return parts[op == "%"]
    if op in ("min", "max"):
        low, high = sum_bounds(facts, left - right)
        if high <= 0 or low >= 0:
            return left if (high <= 0) == (op == "min") else right
    term = _fold(Binary(op, simplified(facts, expr.left), simplified(facts, expr.right)))
    return facts.linear(term) if isinstance(term, Const) else Sum({term: 1})


def _divide(facts: Known, form: Sum, divisor: int, source: Expr) -> tuple[Sum, Sum] | None:
    """The quotient and remainder by a positive constant, unless a part of `source` that they need may overflow."""
    quotient, rest = form.split(divisor)
    low, high = sum_bounds(facts, rest)
    if low // divisor == high // divisor:
        return quotient + Sum({}, low // divisor), rest - Sum({}, low // divisor * divisor)
    bottom = Const(divisor, source.dtype)
    if sum_multiple(facts, rest) % divisor == 0:
        top = rebuilt(facts, rest, source)
        return None if top is None else (quotient + Sum({Binary("//", top, bottom): 1}), Sum())
    # With a factor f of the divisor, a part within 0..f-1 beside multiples of f never changes the quotient.
    coarse, fine = _coarse_and_fine(facts, rest, divisor)
    if (factor := math.gcd(divisor, coarse.constant, *coarse.terms.values())) > 1:
        parts = _divide(facts, coarse.split(factor)[0], divisor // factor, source)
        return parts and (quotient + parts[0], parts[1] * factor + fine)
    if (top := rebuilt(facts, coarse, source)) is None:
        return None
    remainder = Sum({Binary("%", top, bottom): 1}) + fine
    match top:
        case Binary("//", inner_top, Const(int(first))) if 0 < first * divisor <= INT32.largest:
            top, bottom = inner_top, Const(first * divisor, source.dtype)
    return quotient + Sum({Binary("//", top, bottom): 1}), remainder


def _coarse_and_fine(facts: Known, form: Sum, divisor: int) -> tuple[Sum, Sum]:
    steps = {term: abs(c) * term_multiple(facts, term) for term, c in form.terms.items()}
    for factor in sorted({math.gcd(step, divisor) for step in steps.values()}, reverse=True):
        fine = Sum({term: c for term, c in form.terms.items() if steps[term] % factor}, form.constant % factor)
        low, high = sum_bounds(facts, fine)
        if low >= 0 and high < factor:
            return form - fine, fine
    return form, Sum()


def _without_identity(expr: Expr) -> Expr:
    match expr:
        case Binary("+" | "-", other, Const(0)) | Binary("+", Const(0), other):
            return other
        case Binary("*" | "//", other, Const(1)) | Binary("*", Const(1), other):
            return other
    return expr
