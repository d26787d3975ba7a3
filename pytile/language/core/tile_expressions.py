"""Arithmetic on whole tiles. An expression is a shape and a formula for an element, until a statement loops over it."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, wraps
from itertools import zip_longest
from typing import Any, NoReturn, ParamSpec, Protocol, Self, TypeVar, overload

from pytile.errors import CompileError, Location
from pytile.ir.dtypes import ALL_DTYPES, INT32
from pytile.ir.expressions import ONE, ZERO, Cast, Const, Expr, Var, cast
from pytile.ir.walk import loads, substitute
from pytile.language.core.buffers import allocate
from pytile.language.core.dtypes import DTypeLike, ir_dtype
from pytile.language.core.keys import Key, axis_keys, checked_span
from pytile.language.core.keywords import tvm_keywords
from pytile.language.core.lanes import from_lanes, with_lanes
from pytile.language.core.moments import Moment
from pytile.language.core.promotion import common_dtype, convert, operate, typed
from pytile.language.core.serial_loops import each_position
from pytile.language.core.trace import current
from pytile.language.core.values import (
    BaseTile,
    ElementType,
    Index,
    Inlined,
    Scalar,
    Value,
    is_scalar,
    is_vector,
    no_scalar,
    plain,
    static_int,
    term,
)
from pytile.language.core.views import Position, load, store

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result", covariant=True)
Updated = TypeVar("Updated", bound="Tile")

KEEP_IN_A_FRAGMENT = "keep it in a fragment: `x = T.alloc_fragment(shape, dtype)`, and then `x[:] = T.arange(n)`"
IN_A_LOOP = f"compute it from the loop's variable, as in `at = offsets + k * step`, or {KEEP_IN_A_FRAGMENT}"


@cache
def _place(from_end: int) -> Var:
    return Var("place", INT32)


def places(sizes: Position) -> Position:
    """What a formula calls its position. Axes are named from the last, so two formulas broadcast as they stand."""
    return tuple(ZERO if size == ONE else _place(len(sizes) - axis) for axis, size in enumerate(sizes))


def _operator(
    function: Callable[[Any, Any], Any], swapped: bool = False
) -> Callable[[Tile, Tile | Scalar], TileExpression]:
    def method(self: Tile, other: Tile | Scalar) -> Any:
        operands = (other, self) if swapped else (self, other)
        return (_apply if isinstance(other, Value) else _mapped)(function, *operands)

    return method


def _update(function: Callable[[Any, Any], Any]) -> Callable[[Updated, Tile | Scalar], Updated]:
    return lambda self, other: self.updated(function(self, other))


class Tile(BaseTile):
    """A buffer, a slice or an expression of them. Python's operators work on each element, and broadcast as NumPy's."""

    __array_ufunc__ = None  # makes a NumPy scalar on the left defer to the operators below

    def expression(self) -> TileExpression:
        """Its elements, as they are now."""
        raise NotImplementedError

    @property
    def shape(self) -> tuple[Index, ...]:
        return tuple(map(plain, self.expression().sizes))

    @property
    def dtype(self) -> ElementType:
        return ElementType(self.expression().formula.dtype)

    @property
    def T(self) -> TileExpression:
        """A view with the axes reversed."""
        source = self.expression()
        return source.rearranged(source.sizes[::-1], places(source.sizes[::-1])[::-1])

    @property
    def lanes(self) -> int:
        """Its length, if it can stand for a vector. Otherwise 0."""
        return 0

    def as_value(self) -> Expr:
        """Its only element, or a vector. That is loaded by a loop, which can be vectorized."""
        if self.is_single:
            return self.expression().at(())
        if not self.lanes:
            raise no_scalar(self)
        trace, source = current(), self.expression().checked()
        trace.name(held := allocate((self.lanes,), ir_dtype(self.dtype), "local"), "lanes")
        with each_position(held.shape) as at:
            store(held, at, convert(source.at(at * len(source.sizes)), held.dtype))
        return trace.let(from_lanes([load(held, (Const(n),)) for n in range(self.lanes)]), "vector")

    def astype(self, dtype: DTypeLike) -> TileExpression:
        """Each element converted to another dtype."""
        result: TileExpression = _apply(ElementType(dtype), self)
        return result

    to = astype

    def updated(self, result: Any) -> Self:
        """What an in-place operator leaves."""
        raise NotImplementedError

    def __getitem__(self, key: Key) -> Any:
        source = self.expression()
        sizes, steps = list[Expr](), list[tuple[Expr, int | None]]()
        axes = iter(source.sizes)
        for item in axis_keys(key, self):
            if item is None:
                sizes.append(ONE)
                continue
            size = next(axes)
            start, extent = checked_span(item, size, self)
            steps.append((start, len(sizes) if isinstance(item, slice) else None))
            sizes += [extent] * isinstance(item, slice)
        at = places(tuple(sizes))
        position = tuple(start if axis is None else shifted(start, at[axis]) for start, axis in steps)
        return source.rearranged(tuple(sizes), position) if sizes else Value(source.at(position))

    __add__, __radd__, __iadd__ = _operator(operator.add), _operator(operator.add, True), _update(operator.add)
    __sub__, __rsub__, __isub__ = _operator(operator.sub), _operator(operator.sub, True), _update(operator.sub)
    __mul__, __rmul__, __imul__ = _operator(operator.mul), _operator(operator.mul, True), _update(operator.mul)
    __mod__, __rmod__, __imod__ = _operator(operator.mod), _operator(operator.mod, True), _update(operator.mod)
    __pow__, __rpow__, __ipow__ = _operator(operator.pow), _operator(operator.pow, True), _update(operator.pow)
    __and__, __rand__, __iand__ = _operator(operator.and_), _operator(operator.and_, True), _update(operator.and_)
    __xor__, __rxor__, __ixor__ = _operator(operator.xor), _operator(operator.xor, True), _update(operator.xor)
    __or__, __ror__, __ior__ = _operator(operator.or_), _operator(operator.or_, True), _update(operator.or_)
    __truediv__, __rtruediv__ = _operator(operator.truediv), _operator(operator.truediv, True)
    __floordiv__, __rfloordiv__ = _operator(operator.floordiv), _operator(operator.floordiv, True)
    __lshift__, __rlshift__ = _operator(operator.lshift), _operator(operator.lshift, True)
    __rshift__, __rrshift__ = _operator(operator.rshift), _operator(operator.rshift, True)
    __itruediv__, __ifloordiv__ = _update(operator.truediv), _update(operator.floordiv)
    __ilshift__, __irshift__ = _update(operator.lshift), _update(operator.rshift)
    __lt__, __le__, __gt__, __ge__ = map(_operator, (operator.lt, operator.le, operator.gt, operator.ge))

    def __eq__(self, other: object) -> Tile:  # type: ignore[override]
        return _mapped(operator.eq, self, other) if isinstance(other, Tile) or is_scalar(other) else NotImplemented

    def __ne__(self, other: object) -> Tile:  # type: ignore[override]
        return _mapped(operator.ne, self, other) if isinstance(other, Tile) or is_scalar(other) else NotImplemented

    __hash__ = object.__hash__

    def __pos__(self) -> TileExpression:
        return _mapped(operator.pos, self)

    def __neg__(self) -> TileExpression:
        return _mapped(operator.neg, self)

    def __invert__(self) -> TileExpression:
        return _mapped(operator.invert, self)

    def __abs__(self) -> TileExpression:
        return _mapped(operator.abs, self)

    def __divmod__(self, divisor: Tile | Scalar) -> tuple[TileExpression, TileExpression]:
        return self // divisor, self % divisor

    def __rdivmod__(self, dividend: Scalar) -> tuple[TileExpression, TileExpression]:
        return dividend // self, dividend % self

    def __matmul__(self, other: object) -> NoReturn:
        raise CompileError("`@` does not work on tiles", "T.gemm(a, b, acc) adds `a @ b` to the fragment `acc`")

    __rmatmul__ = __matmul__

    def __bool__(self) -> bool:
        raise CompileError(
            f"{self!r} is neither true nor false as a whole",
            "choose elements with T.where, T.min or T.max, and combine masks with `&`, `|` and `~`. To branch, test "
            "one element or T.any_of(tile); for a buffer that may be absent, test `is None`",
        )

    def __float__(self) -> NoReturn:
        raise CompileError(
            f"Python cannot compute with {self!r}", "use the T function, such as T.exp, T.round or T.cast"
        )

    __int__ = __round__ = __trunc__ = __float__

    def __len__(self) -> int:
        return static_int(self.shape[0], "the result of `len`")

    def __iter__(self) -> NoReturn:
        raise CompileError(
            f"{self!r} cannot be iterated over", "loop over its indices with T.Parallel or T.serial, or reduce it"
        )

    def __deepcopy__(self, memo: object) -> Tile:
        return self

    def __repr__(self) -> str:
        return "a tile expression"


class TileExpression(Tile):
    """A view reads its buffer when it is used. Anything else stands for the values that it had when it was written."""

    def __init__(self, sizes: Position, formula: Expr, is_view: bool = False, is_of_vectors: bool = False) -> None:
        current().budget.measure(formula)
        self.sizes, self._formula, self.is_view, self._is_of_vectors = sizes, formula, is_view, is_of_vectors
        self._moment, self._location = Moment(current()), current().location
        self._updated_at: Location | None = None

    def expression(self) -> TileExpression:
        return self

    @property
    def formula(self) -> Expr:
        """An element, in terms of `places(sizes)`."""
        if self._updated_at:
            raise CompileError(
                f"the in-place operator at {self._updated_at} changed only one name of this formula, and not this one",
                "write `x = x + y` there, or " + KEEP_IN_A_FRAGMENT,
            )
        if not self.is_view and self._moment.may_have_changed(self._formula):
            raise CompileError(
                f"this uses the tile expression at {self._location}, but what that reads may have changed since",
                "assign it to a name there, in a traced function: only a name keeps a tile's values",
            )
        return self._formula

    @property
    def dtype(self) -> ElementType:
        return ElementType(self._formula.dtype)

    @property
    def lanes(self) -> int:
        return vector_length(self.sizes[0], self.dtype) if self._is_of_vectors else 0

    @property
    def reads_memory(self) -> bool:
        return bool(loads(self._formula))

    def at(self, position: Position) -> Expr:
        """The element at a position in its own shape, or in one that it is broadcast to."""
        pairs = zip(reversed(places(self.sizes)), reversed(position), strict=False)
        return substitute(self.formula, {place: cast(at, INT32) for place, at in pairs if isinstance(place, Var)})

    def rearranged(self, sizes: Position, position: Position) -> TileExpression:
        """The tile that has, at `places(sizes)`, this one's element at `position`."""
        return TileExpression(sizes, self.at(position), self.is_view)

    def checked(self) -> TileExpression:
        """For use in a loop of its own, inside which it would count as older than the loop."""
        return TileExpression(self.sizes, self.formula, is_view=True)

    def updated(self, result: Any) -> Any:
        """It has no storage to change, so the result takes its place."""
        if self.is_view:
            self[...] = result
        if self._moment.is_before_open_loop:
            raise CompileError(
                "a formula has no storage, so it cannot change from one iteration to the next", IN_A_LOOP
            )
        self._updated_at = current().location
        return result

    def __setitem__(self, key: Key, value: object) -> NoReturn:
        raise CompileError(
            "a tile expression, a transpose or a view with new axes cannot be assigned to",
            "assign to the buffer itself, or to a slice of it",
        )

    def __repr__(self) -> str:
        return f"a tile expression of shape {self.shape}"


class Elementwise(Protocol[Parameters, Result]):
    """A function of scalars, which takes tiles too."""

    @overload
    def __call__(self, *args: Parameters.args, **named: Parameters.kwargs) -> Result: ...
    @overload
    def __call__(self, *args: Tile | Scalar | DTypeLike, **named: Tile | Scalar | DTypeLike) -> TileExpression: ...


def elementwise(function: Callable[Parameters, Result]) -> Elementwise[Parameters, Result]:
    """Lets a function of scalars take tiles, and TVM's keywords."""

    @tvm_keywords
    @wraps(function)
    def call(*args: Any, **named: Any) -> Any:
        if not any(isinstance(it, Tile) for it in (*args, *named.values())):
            return function(*args, **named)

        def positional(*operands: Any) -> Any:
            return function(*operands[: len(args)], **dict(zip(named, operands[len(args) :], strict=True)))

        return _apply(positional, *args, *named.values())

    return call


def _apply(function: Callable[..., Any], *operands: Any) -> Any:
    """To each element or, as in TileLang, to short slices as vectors."""
    if not _are_vectors(function, operands):
        return _mapped(function, *operands)
    vectors = {at: typed(term(it)) for at, it in enumerate(operands) if isinstance(it, Tile) or is_vector(it)}
    lane = common_dtype(*(Var("x", it.dtype.lane) for it in vectors.values()))
    widened = {at: Value(convert(it, with_lanes(lane, it.dtype.lanes))) for at, it in vectors.items()}
    return function(*(widened.get(at, it) for at, it in enumerate(operands)))


def _are_vectors(function: Callable[..., Any], operands: Sequence[Any]) -> bool:
    """They are where they meet one, and where only a vector can be meant."""
    tiles = [it for it in operands if isinstance(it, Tile)]
    if any(map(is_vector, operands)):
        return all(it.dtype.lanes == 1 for it in tiles)
    if not all(it.lanes for it in tiles):
        return False

    def result_lanes(lanes: Callable[[Tile], int]) -> int:
        """For stand-ins of so many lanes. It is 0 if the function refuses them."""
        stand_ins = (
            Value(Var("x", with_lanes(it.dtype, lanes(it)))) if isinstance(it, Tile) else it for it in operands
        )
        try:
            return typed(term(function(*stand_ins))).dtype.lanes
        except CompileError:
            return 0

    return result_lanes(lambda tile: 1) != 1 and result_lanes(lambda tile: tile.lanes) > 0


def _mapped(function: Callable[..., Any], *operands: Any) -> TileExpression:
    """Scalars are read now, and once."""
    operands = tuple(Value(_pinned(it.expr)) if isinstance(it, Value) else it for it in operands)
    tiles = {place: it.expression() for place, it in enumerate(operands) if isinstance(it, Tile)}
    sizes = broadcast(*(it.sizes for it in tiles.values()))
    result = function(*(Inlined(tiles[place].formula) if place in tiles else it for place, it in enumerate(operands)))
    element = result.expr if isinstance(result, Value) else typed(term(result))
    return TileExpression(sizes, element, is_of_vectors=all(operands[place].lanes for place in tiles))


def _pinned(value: Expr) -> Expr:
    if isinstance(value, Cast):  # small integers are wider under it, until they are named
        return replace(value, value=_pinned(value.value))
    return current().pin(value, "operand")


def broadcast(*shapes: Position) -> Position:
    """The shape that holds them all, by NumPy's rule."""
    result = []
    for sizes in zip_longest(*map(reversed, shapes), fillvalue=ONE):
        first, *others = [size for size in sizes if size != ONE] or [ONE]
        if not all(is_equal(first, other) for other in others):
            raise CompileError(
                f"tiles of shapes {' and '.join(map(shown, shapes))} cannot be broadcast together",
                "axes pair up from the last, and must be provably equal, or 1. `v[:, None]` makes a column of `v`",
            )
        result.append(first)
    return tuple(reversed(result))


def is_equal(size: Expr, other: Expr) -> bool:
    return size == other or current().facts.constant(current().facts.expand(operate("-", size, other))) == 0


def shown(sizes: Position) -> str:
    return str(tuple(map(plain, sizes)))


def shifted(start: Expr, step: Expr) -> Expr:
    return step if start == ZERO else start if step == ZERO else operate("+", start, step)


def vector_length(size: Expr, dtype: str) -> int:
    return int(size.value) if isinstance(size, Const) and f"{ir_dtype(dtype)}x{size.value}" in ALL_DTYPES else 0
