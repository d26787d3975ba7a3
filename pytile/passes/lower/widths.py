"""Gives 64 bits to each int32 step that must be exact, and is not known to fit.

Arithmetic on sizes, scalar parameters, and the indices of blocks, threads and loops must always be exact. Arithmetic on
loaded data must be where it leads to a tensor's index, a guard, a loop's count or an int64. The rest is left alone.
A step is known to fit by its bounds, or by limits on the sizes, which each launch checks.

A buffer keeps its dtype. So where a tensor has an axis too long for int32, storing an int32 that overflowed is a fault.
"""

from collections.abc import Iterator
from dataclasses import replace
from enum import IntEnum
from functools import reduce
from typing import Literal

from pytile.ir.arithmetic.facts import Facts
from pytile.ir.arithmetic.sums import Sum
from pytile.ir.dtypes import BOOL, INT32, INT64
from pytile.ir.expressions import (
    COMPARISONS,
    Address,
    Binary,
    Call,
    Cast,
    Const,
    Expr,
    Lambda,
    Load,
    Select,
    Unary,
    Var,
    binary,
    cast,
    is_memory,
)
from pytile.ir.function import Kernel
from pytile.ir.statements import Assume, Atomic, Block, Break, Continue, For, If, Invoke, Let, Stmt, Store
from pytile.ir.walk import (
    Node,
    blocks,
    bound_by,
    loads,
    map_operands,
    named_buffers,
    operands,
    statements,
    subexpressions,
    variables,
)
from pytile.passes.lower.addresses import LARGEST_ARGUMENT
from pytile.passes.lower.size_limits import SizeLimits
from pytile.passes.place import Place, Setting, rewrite_inside, rewrite_kernel

_LARGEST_TILE_OFFSET = 1 << 16
_BEYOND_TILES = 1 << 30


class _Exact(IntEnum):
    """Which steps of an expression must be."""

    NONE = 0
    SIZES = 1
    ALL = 2


def choose_widths(kernel: Kernel, setting: Setting) -> Kernel:
    chooser = _Chooser(kernel, setting)
    return replace(rewrite_kernel(kernel, setting, chooser.change), size_limits=chooser.limits.conditions)


def _is_tensor_access(node: Expr | Stmt) -> bool:
    if isinstance(node, Load | Address | Store | Atomic):
        return node.buffer.scope == "global"
    return isinstance(node, Call) and node.name == "saturate"  # a coordinate of TMA


def _leaves(stmt: Stmt) -> bool:
    return isinstance(stmt, Break | Continue) or (isinstance(stmt, Invoke) and stmt.name in ("trap", "fail_assertion"))


class _Demands:
    """Which expressions lead to an address."""

    def __init__(self, body: Block, has_long_axis: bool) -> None:
        self._has_long_axis = has_long_axis
        self._names: set[Var] = set()
        self._guards: set[Stmt] = set()
        self._scan(body)

    def _scan(self, block: Block) -> bool:
        """Works backwards. Tells whether the block touches a tensor, leaves a loop or stops the kernel."""
        matters = False
        for stmt in reversed(block):
            if sum(map(self._scan, blocks(stmt))):
                self._guards.add(stmt)
            self._names.update(self._exact_names(stmt, False))
            matters = matters or stmt in self._guards or _leaves(stmt) or _is_tensor_access(stmt)
            matters = matters or any(map(_is_tensor_access, subexpressions(stmt)))
        return matters

    def _exact_names(self, node: Expr | Stmt, is_exact: bool) -> Iterator[Var]:
        for operand in operands(node):
            needed = self.of(node, operand, is_exact)
            if isinstance(operand, Var) and needed:
                yield operand
            elif not isinstance(operand, Var | Const):
                yield from self._exact_names(operand, needed)

    def of(self, node: Expr | Stmt, operand: Expr, is_exact: bool) -> bool:
        """Whether all of an operand must be exact, given whether the node itself must."""
        match node:
            case Binary("<<"):  # only the low bits count, here and under a mask
                return False
            case Binary("&", _, Const(mask)) if mask >= 0:
                return False
            case Binary() | Unary():
                return is_exact and operand.dtype in (INT32, INT64, BOOL)
            case Cast(value, dtype):
                return (value.dtype, dtype) == (INT32, INT64) or (is_exact and value.dtype == BOOL)
            case Select(condition, then, otherwise) if operand is condition and not is_exact:
                return any(map(_is_tensor_access, (*subexpressions(then), *subexpressions(otherwise))))
            case Select():
                return is_exact
            case Store() | Atomic() if operand is node.value and not any(operand is it for it in node.indices):
                return self._has_long_axis and node.buffer.scope != "global"  # it may hold an index
            case Let(var):
                return var in self._names
            case If():
                return node in self._guards
            case For():
                return True
            case Invoke():
                return operand.dtype == BOOL  # the guard of a copy
        return _is_tensor_access(node)


class _Chooser:
    def __init__(self, kernel: Kernel, setting: Setting) -> None:
        tensors = (it for it in named_buffers(*kernel.body) if it.scope == "global" and not is_memory(it))
        self._has_long_axis = any(_is_long(n, setting.facts) for it in tensors for n in it.shape)
        self._options, self._demands = setting.options, _Demands(kernel.body, self._has_long_axis)
        self._own = {kernel.thread, *kernel.blocks, *(var for it in statements(kernel.body) for var in bound_by(it))}
        self.limits = SizeLimits(setting.facts, self._own)
        for block, extent in zip(kernel.blocks, kernel.grid, strict=True):
            self.limits.bind(block, extent, setting.facts, is_count=True)
        self._thread = kernel.thread
        self._wide: dict[Var, Var] = {}
        self._data: set[Var] = set()
        self._counters: set[Var] = set()

    def change(self, stmt: Stmt, place: Place) -> Block:
        facts = place.facts
        match stmt:
            case Let(var, value, None):
                new = self._operand(stmt, value, _Exact.SIZES, facts)
                self._wide[var] = var if new.dtype == var.dtype else Var(var.name, new.dtype)
                self._data.update([var] if self._is_data(value) else [])
                self.limits.bind(var, value, facts)
                return (replace(stmt, var=self._wide[var], value=new),)
            case Let(var, value, Expr() as below):  # a count, which the launch or a check keeps within its dtype
                self.limits.bind(var, below, facts, is_count=True)
                return (replace(stmt, value=cast(self._value(value, _Exact.NONE, facts), var.dtype), below=None),)
            case Assume(condition):
                return (replace(stmt, condition=self._value(condition, _Exact.ALL, facts)),)
            case For(var, extent):
                self._counters.add(var)
                self.limits.bind(var, extent, facts, is_count=True)
                new, loop = self._operand(stmt, extent, _Exact.ALL, facts), rewrite_inside(stmt, place, self.change)
                assert isinstance(loop, For)
                if new.dtype == extent.dtype:
                    return (replace(loop, extent=new),)
                return Let(count := Var("count"), Call("iterations", (new,))), replace(loop, extent=count)
        self._data.update(bound_by(stmt))
        return (self._with_operands(rewrite_inside(stmt, place, self.change), stmt, _Exact.SIZES, facts),)

    def _with_operands(self, node: Node, original: Expr | Stmt, exact: _Exact, facts: Facts) -> Node:
        """Each operand keeps its dtype, except an index."""
        values = iter([self._operand(original, it, exact, facts) for it in operands(node)])  # in few of Python's frames

        def changed(old: Expr) -> Expr:
            is_index = isinstance(node, Load | Address | Store | Atomic) and old is not getattr(node, "value", None)
            if (new := next(values)).dtype == old.dtype or is_index:
                return new
            return Call("checked_int", (new,)) if isinstance(node, Store) and self._has_long_axis else cast(new, INT32)

        return map_operands(node, changed)

    def _operand(self, node: Expr | Stmt, operand: Expr, exact: _Exact, facts: Facts) -> Expr:
        if exact != _Exact.NONE:
            in_full = self._options.wide_integers or self._demands.of(node, operand, exact == _Exact.ALL)
            exact = _Exact.ALL if in_full else _Exact.SIZES
        return self._value(operand, exact, facts)

    def _value(self, expr: Expr, exact: _Exact, facts: Facts) -> Expr:
        """An equal expression. In place of an int32, it may be an int64."""
        match expr:
            case Const():
                return expr
            case Var():
                return self._wide.get(expr, expr)
            case Binary("and", left, right):
                a, b = self._value(left, exact, facts), self._value(right, exact, facts.assuming(left))
                return _joined("and", a, b)
            case Binary("or"):
                return _joined("or", *operands(self._with_operands(expr, expr, exact, facts)))
            case Binary(op, left) | Unary(op, left) if left.dtype == INT32 and op != "<<":
                return self._step(expr, exact, facts)
            case Binary("<" | "<=", left, right) if exact == _Exact.SIZES and _are_narrow(left, right, facts):
                if (masked := self._as_mask(expr, facts)) is not None:
                    return masked
            case Select(condition, then, otherwise):
                arms = (then, facts.assuming(condition)), (otherwise, facts.assuming(Unary("not", condition)))
                a, b = (self._operand(expr, arm, exact, known) for arm, known in arms)
                a, b = (a, b) if a.dtype == b.dtype else (cast(a, INT64), cast(b, INT64))
                return Select(self._operand(expr, condition, exact, facts), a, b)
            case Cast(value, dtype) if value.dtype == INT32:
                return cast(self._operand(expr, value, exact, facts), dtype)
            case Call("saturate", (index,)):
                new = self._operand(expr, index, exact, facts)
                return cast(new, INT32) if new.dtype == INT32 or _fits(index, facts) else replace(expr, args=(new,))
            case Lambda(params):
                self._own.update(params)
                facts = reduce(lambda known, var: known.ranging(var, 0, LARGEST_ARGUMENT), params, facts)
        return self._with_operands(expr, expr, exact, facts)

    def _step(self, step: Binary | Unary, exact: _Exact, facts: Facts) -> Expr:
        parts = [self._operand(step, operand, exact, facts) for operand in operands(step)]
        is_wide = any(part.dtype == INT64 for part in parts) or self._needs_widening(step, exact, facts)
        parts = [cast(part, INT64) for part in parts] if is_wide else parts
        new = Binary(step.op, *parts) if isinstance(step, Binary) else Unary(step.op, *parts)
        if isinstance(step, Binary) and step.op in COMPARISONS:
            masked = self._as_mask(step, facts) if is_wide and exact == _Exact.SIZES else None
            return new if masked is None else masked
        return cast(new, INT32) if is_wide and _fits(step, facts) else new

    def _needs_widening(self, step: Binary | Unary, exact: _Exact, facts: Facts) -> bool:
        if exact == _Exact.NONE or step.op not in ("+", "-", "*") or _fits(step, facts):
            return False
        # The compiler multiplies a loop's counter by its step, which may be data.
        is_stride = step.op == "*" and not self._counters.isdisjoint(operands(step))
        if exact == _Exact.SIZES and self._is_data(step) and not is_stride:
            return False
        return not (self._options.small_sizes and self.limits.make_fit(step, facts))

    def _as_mask(self, test: Binary, facts: Facts) -> Expr | None:
        """Compares the position in a tile with the rest, which is the same for many elements, and so costs little."""
        gap = facts.linear(test.left - test.right)
        near = Sum({it: c for it, c in gap.terms.items() if _is_small(Sum({it: c}), facts)})
        if not near.terms or loads(test):
            return None
        sign = 1 if max(near.terms.values()) > 0 else -1
        rest = self._value(Call("saturate", (((near - gap) * sign).build(INT64),)), _Exact.SIZES, facts)
        # What the thread adds to the position joins the rest, so each element of an unrolled loop compares a constant.
        position = facts.linear(facts.expand((near * sign).build(INT32)))
        own = Sum({it: c for it, c in position.terms.items() if self._thread in variables(it)})
        if loads(own.build(INT32)) or not (_is_small(own, facts) and _is_small(position, facts)):
            position, own = near * sign, Sum({})
        left, offset = (cast(self._value(it.build(INT32), _Exact.SIZES, facts), INT32) for it in (position - own, own))
        clamped = binary("max", binary("min", rest, _BEYOND_TILES), -_BEYOND_TILES)
        right = Call("opaque", (clamped - offset,), INT32) if own.terms else rest
        return Binary(test.op, *(left, right)[::sign])

    def _is_data(self, expr: Expr) -> bool:
        return any(
            isinstance(it, Load | Call) or (isinstance(it, Var) and it in self._data) for it in subexpressions(expr)
        )


def _is_long(extent: Expr, facts: Facts) -> bool:
    """Whether it is made to pass int32, as an int64 or a product of sizes is, and `n + 1` is not."""
    return facts.bounds(extent).high > INT32.largest * (1 if isinstance(extent, Const) else 2)


def _joined(op: Literal["and", "or"], left: Expr, right: Expr) -> Expr:
    """The device compiler would branch round a mask's opaque bound, for each element. So both sides are evaluated."""
    parts = subexpressions(right)
    calls = {it.name for it in parts if isinstance(it, Call)}
    divisors = (it.right for it in parts if isinstance(it, Binary) and it.op in ("//", "%", "truncdiv", "truncmod"))
    is_safe = calls <= {"opaque", "saturate"} and not loads(right) and all(isinstance(it, Const) for it in divisors)
    has_bound = any(isinstance(it, Call) and it.name == "opaque" for it in (*subexpressions(left), *parts))
    if not (is_safe and has_bound):
        return Binary(op, left, right)
    return Binary("&" if op == "and" else "|", left, right)


def _are_narrow(left: Expr, right: Expr, facts: Facts) -> bool:
    """Whether they are int64 whose terms can be rearranged with no overflow."""
    if left.dtype != INT64:
        return False
    gap = facts.linear(left) - facts.linear(right)
    sizes = (abs(scale) * max(map(abs, facts.bounds(term))) for term, scale in gap.terms.items())
    return abs(gap.constant) + sum(sizes) < INT64.largest // 2


def _is_small(form: Sum, facts: Facts) -> bool:
    terms = (it * scale for it, scale in form.terms.items())
    return all(max(map(abs, facts.bounds(it))) < _LARGEST_TILE_OFFSET for it in terms)


def _fits(step: Expr, facts: Facts) -> bool:
    return facts.bounds(step).fits(INT32) or facts.bounds(facts.expand(step)).fits(INT32)
