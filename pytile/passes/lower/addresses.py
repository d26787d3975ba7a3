"""Guards each access to a tensor, flattens indices, and simplifies integer arithmetic by what is known there."""

from dataclasses import replace
from functools import partial, reduce

from pytile.ir.arithmetic.facts import Facts
from pytile.ir.arithmetic.intervals import Bounds
from pytile.ir.arithmetic.sums import Sum
from pytile.ir.dtypes import BFLOAT16, BOOL, FLOAT16, FLOAT32, INT32, INT64, UINT16, DType
from pytile.ir.expressions import (
    COMPARISONS,
    FALSE,
    TRUE,
    ZERO,
    Address,
    Binary,
    Buffer,
    Call,
    Cast,
    Const,
    Expr,
    Lambda,
    Load,
    Select,
    Unary,
    Var,
    all_of,
    cast,
    is_memory,
    static,
)
from pytile.ir.function import Kernel
from pytile.ir.statements import Assume, Atomic, Block, For, If, Let, Split, Stmt, Store
from pytile.ir.walk import blocks, jumps, loads, map_operands, statements, variables
from pytile.passes.build import inside, when, zero
from pytile.passes.options import Options
from pytile.passes.place import Place, Setting, rewrite, rewrite_inside, rewrite_kernel
from pytile.targets.matrices import WARPGROUP

_EXACT_FROM = {FLOAT16: (1024, 0x6400), BFLOAT16: (128, 0x4300)}
_LARGEST_FIELD = 255
_LONGEST_UNROLLED = 16  # iterations, of a loop that is left to the device compiler
LARGEST_ARGUMENT = 1 << 18  # templates call their functions with positions in on-chip arrays


def lower_addresses(kernel: Kernel, setting: Setting) -> Kernel:
    """Afterwards an access takes no guard, and has one index, unless it is to shared memory."""
    loops = (it for it in statements(kernel.body) if isinstance(it, For) and isinstance(it.extent, Const))
    counters = {it.var for it in loops if it.unroll == 0 or static(it.extent) <= _LONGEST_UNROLLED}
    return rewrite_kernel(kernel, setting, partial(_change, counters))


def _change(counters: set[Var], stmt: Stmt, place: Place) -> Block:
    facts, again = place.facts, partial(_change, counters)
    match stmt:
        case If(condition) if isinstance(known := facts.simplify(condition), Const):
            return rewrite(stmt.then if known.value else stmt.otherwise, place, again)
        case For(extent=extent) if facts.bounds(extent).high <= 0:
            return ()
        case For(var, extent, body) if facts.constant(extent) == 1 and not jumps(*body):
            return rewrite((Let(var, zero(var.dtype)), *body), place, again)
        case Let(value=value) if stmt.below is not None:
            return (replace(stmt, value=_Lowering(facts, place.options, counters).run(value)),)
        case Assume(condition) if facts.proves(condition):  # the rest stay, for the simulator to check
            return ()
        case Split(boundary):
            upper, lower = blocks(rewrite_inside(stmt, place, again))
            by_groups = boundary % WARPGROUP == 0 and not place.target.is_amd
            below = Call("warpgroup_index", ()) < boundary // WARPGROUP if by_groups else place.thread < boundary
            return (If(below, lower, upper) if lower else If(Unary("not", below), upper),)
        case Store(buffer, at) | Atomic(buffer=buffer, indices=at):
            guard = facts.simplify(inside(buffer, at, place.options))
            lowering = _Lowering(facts.assuming(guard), place.options, counters)
            stmt = replace(map_operands(replace(stmt, indices=()), lowering.run), indices=lowering.address(buffer, at))
            guard = _Lowering(facts, place.options, counters).run(guard)
            if isinstance(stmt, Atomic):
                return (replace(stmt, guard=guard),)
            return () if guard == FALSE else when(guard, stmt)
    return (map_operands(rewrite_inside(stmt, place, again), _Lowering(facts, place.options, counters).run),)


def _cast_by_bits(value: Expr, dtype: DType, facts: Facts) -> Expr | None:
    """From a certain power of two on, a float's last bits count whole numbers. That spares a slow conversion."""
    (low, high), (start, bits) = facts.bounds(value), _EXACT_FROM[dtype]
    if high - low >= start or abs(low) > start:
        return None
    shifted = Call("reinterpret", (Cast(value - low + bits, UINT16),), dtype, (dtype.cpp,))
    return Binary("-", shifted, Const(float(start - low), dtype))


def _cast_field(value: Expr) -> Expr | None:
    """To float32, for `(word >> shift & mask) + offset`. The field is masked into a significand where it lies.

    The exponent gives its lowest bit the weight 1. So the fields of a word share two shifts, once loops are unrolled.
    """
    match value:
        case Binary("+" | "-" as op, field, Const(int(offset))) if abs(offset) <= _LARGEST_FIELD:
            offset = offset if op == "+" else -offset
        case _:
            field, offset = value, 0
    match field:
        case Binary("&", Binary(">>", word, shift), Const(int(mask))) if 0 < mask <= _LARGEST_FIELD:
            return Call("field_to_float", (word, shift), FLOAT32, (mask, offset))
    return None


def _tests_only_data(test: Expr) -> bool:
    """Whether it only compares values in registers, which costs less than a branch that threads disagree on."""
    match test:
        case Var():
            return True
        case Unary("not", inner):
            return _tests_only_data(inner)
        case Binary("&" | "|", left, right) if test.dtype == BOOL:
            return _tests_only_data(left) and _tests_only_data(right)
        case Binary(op, left, right) if op in COMPARISONS:
            is_data = left.dtype.is_float or bool(loads(test))
            return is_data and _is_in_register(left) and _is_in_register(right)
    return False


def _is_in_register(value: Expr) -> bool:
    if isinstance(value, Load):  # an index that is not proved in range is inside a call
        return value.buffer.scope == "local" and all(map(_is_in_register, value.indices))
    return isinstance(value, Var | Const)


class _Lowering:
    def __init__(self, facts: Facts, options: Options, counters: set[Var]) -> None:
        self._facts, self._options, self._counters = facts, options, counters

    def run(self, expr: Expr) -> Expr:
        return self._lower(self._facts.simplify(expr))

    def _given(self, condition: Expr) -> "_Lowering":
        return _Lowering(self._facts.assuming(condition), self._options, self._counters)

    def _lower(self, expr: Expr) -> Expr:
        match expr:
            case Select(condition, then, otherwise):
                arms = self._given(condition).run(then), self._given(Unary("not", condition)).run(otherwise)
                return Select(self._lower(condition), *arms)
            case Load(buffer, at):
                guard = self._facts.simplify(inside(buffer, at, self._options))
                if guard == FALSE:
                    return zero(buffer.dtype)
                load = Load(buffer, self._given(guard).address(buffer, at))
                return load if guard == TRUE else Select(self._lower(guard), load, zero(buffer.dtype))
            case Lambda(params, result):
                facts = reduce(lambda known, var: known.ranging(var, 0, LARGEST_ARGUMENT), params, self._facts)
                return Lambda(params, _Lowering(facts, self._options, self._counters).run(result))
            case Cast(value, dtype) if value.dtype == INT32 and dtype in _EXACT_FROM and self._options.fast_casts:
                if (by_bits := _cast_by_bits(value, dtype, self._facts)) is not None:
                    return self.run(by_bits)
            case Cast(Call("abs", (narrow,)), dtype) if dtype == FLOAT32 and narrow.dtype in _EXACT_FROM:
                return Call("abs", (self._lower(Cast(narrow, dtype)),), dtype)  # which its user then applies for free
            case Cast(value, dtype) if (value.dtype, dtype) == (INT32, FLOAT32) and self._options.fast_casts:
                if (by_bits := _cast_field(value)) is not None:
                    return self._lower(by_bits)
            case Cast(Binary(op, Cast(left), Cast(right)) as wide, dtype) if (
                wide.dtype == FLOAT32 and dtype == FLOAT16 and all(map(self._is_exact_in_half, (left, right)))
            ):  # rounding twice gives what rounding once does
                return self.run(Binary(op, cast(left, dtype), cast(right, dtype)))
            case Binary("and" | "or" as op, left, right):
                left, right = self._lower(left), self._lower(right)
                if _tests_only_data(left) and _tests_only_data(right):
                    return Binary("&" if op == "and" else "|", left, right)
                return Binary(op, left, right)
            case Binary("//" | "%" as op, left, right) if (bits := self._exponent(right)) is not None:
                return self.run(Binary(">>", left, bits) if op == "//" else Binary("&", left, right - 1))
            case Binary("%", left, Cast(divisor)) if divisor.dtype == INT32 and self._fills_64_bits(left):
                return Call("floormod_by_int", (self._lower(left), self._lower(divisor)), INT64)
            case Address(buffer, at) if at:
                return Address(buffer, self.address(buffer, at))
            case Binary("//" | "%" as op, left, right) if min(self._facts.bounds(it).low for it in (left, right)) >= 0:
                return Binary("truncdiv" if op == "//" else "truncmod", self._lower(left), self._lower(right))
        return map_operands(expr, self._lower)

    def _exponent(self, divisor: Expr) -> Expr | None:
        """The `s` of `1 << s`, as in a butterfly. The device compiler would divide."""
        match self._facts.expand(divisor):
            case Binary("<<", Const(1), bits) if divisor.dtype == bits.dtype == INT32:
                low, high = self._facts.bounds(bits)
                return bits if 0 <= low < high < 31 else None
        return None

    def _fills_64_bits(self, value: Expr) -> bool:
        """As a hash does. The device compiler's division is fast only for values that fit in 32."""
        return value.dtype == INT64 and self._facts.bounds(value) == Bounds.of(INT64)

    def _is_exact_in_half(self, value: Expr) -> bool:
        if not value.dtype.is_integer:
            return value.dtype == FLOAT16
        return max(map(abs, self._facts.bounds(value))) <= 2 * _EXACT_FROM[FLOAT16][0]

    def address(self, buffer: Buffer, at: tuple[Expr, ...]) -> tuple[Expr, ...]:
        facts, lowered = self._facts, tuple(map(self.run, at))
        if buffer.scope in ("shared", "barrier") or not at:
            return lowered
        reach = sum(
            (facts.bounds(extent).high - 1) * max(map(abs, facts.bounds(pitch)))
            for extent, pitch in zip(buffer.shape, buffer.pitches, strict=True)
        )
        dtype = INT32 if reach <= INT32.largest else INT64
        offset: Expr | None = None
        step = Sum({})
        if dtype == INT64 and not is_memory(buffer):
            at, step = self._without_steps(buffer, at)
            lowered = tuple(map(self.run, at))
        for index, plain, extent, pitch in zip(lowered, at, buffer.shape, buffer.pitches, strict=True):
            if buffer.scope == "local" and not facts.proves(all_of(plain >= 0, plain < extent)):
                index = Call("in_range", (index, extent), index.dtype)
            if index == Const(0, index.dtype):
                continue
            term = (
                cast(index, dtype) if facts.constant(pitch) == 1 else cast(index, dtype) * cast(self.run(pitch), dtype)
            )
            offset = term if offset is None else offset + term
        if step.terms:
            rest = self._lower(step.build(INT64))
            offset = rest if offset is None else offset + rest
        return (ZERO if offset is None else offset,)

    def _without_steps(self, tensor: Buffer, at: tuple[Expr, ...]) -> tuple[tuple[Expr, ...], Sum]:
        """Parts from the indices what short loops add to the offset. Unrolled, their accesses share one address.

        The device compiler does not find that through a conversion to 64 bits.
        """
        facts, starts, total = self._facts, list(at), Sum({})
        for axis, (index, pitch) in enumerate(zip(at, tensor.pitches, strict=True)):
            if index.dtype == INT32 and isinstance(pitch, Const):
                form = facts.linear(facts.expand(index))
                step = Sum({it: c for it, c in form.terms.items() if self._is_step(it)})
                if step.terms:
                    starts[axis], total = (form - step).build(INT32), total + step * int(pitch.value)
        return tuple(starts), total

    def _is_step(self, term: Expr) -> bool:
        return set() < variables(term) <= self._counters and not loads(term)
