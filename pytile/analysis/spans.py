"""How many elements along each axis of an input go into one element of an output.

A tile that is reduced, scanned or summed by a GEMM sets that number, unless a loop or a later kernel goes on to the
other tiles. Its extent is then part of what the function computes, as the size of a quantization group is.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from pytile.ir.effects import accesses, own_accesses, read
from pytile.ir.expressions import ONE, Buffer, Const, Expr, Load, Patches, Var, View
from pytile.ir.function import Kernel, PrimFunc
from pytile.ir.statements import (
    Atomic,
    Block,
    Copy,
    For,
    Gemm,
    If,
    Let,
    Parallel,
    Reduce,
    ReducerUpdate,
    Scan,
    Stmt,
    Store,
    TmaCopy,
    TmemCopy,
)
from pytile.ir.walk import blocks, bound_by, operands, subexpressions


class Path(NamedTuple):
    output: str
    input: str
    axis: int

    def __str__(self) -> str:
        return f"axis {self.axis} of {self.input}"


class Span(NamedTuple):
    width: float
    extent: float  # of the input's axis: infinite for a run-time size
    output_shape: tuple[float, ...]

    @property
    def is_whole(self) -> bool:
        return self.width >= self.extent


Spans = Mapping[Path, Span]


def spans(function: PrimFunc) -> Spans:
    """Leaves out what atomics add up or a later kernel reads. A run-time size may have any value."""
    steps = [step for kernel in function.kernels for step in _steps(kernel.body, _Scope.of(kernel))]
    tensors = [it for it in function.params if isinstance(it, Buffer)]
    outputs = dict[Buffer, None]()
    for kernel in function.kernels:
        loaded = read(*kernel.body)
        outputs = {it: None for it in outputs if it not in loaded}
        outputs |= {it.buffer: None for it in accesses(*kernel.body) if it.mode == "write" and it.buffer in tensors}
    found = {}
    for output in outputs:
        needs = _needs(output, steps)
        for tensor in (it for it in tensors if it in needs):
            for axis, (width, extent) in enumerate(zip(needs[tensor].widths, _sizes(tensor.shape), strict=True)):
                found[Path(output.name, tensor.name, axis)] = Span(width, extent, _sizes(output.shape))
    return found


def differing(ours: Spans, theirs: Spans) -> list[Path]:
    """A tensor whose shape differs too, as that of partial sums does, is the caller's to deal with."""
    alike = (path for path, it in ours.items() if path in theirs and it[1:] == theirs[path][1:])
    return [path for path in alike if ours[path].width != theirs[path].width]


def cut_short(ours: Spans, theirs: Spans) -> list[Path]:
    """Where theirs take in a whole axis, or more of one of a run-time size, and ours do not."""
    narrower = (it for it in differing(ours, theirs) if ours[it].width < theirs[it].width)
    return [it for it in narrower if theirs[it].is_whole or theirs[it].extent == math.inf]


class _Need(NamedTuple):
    """What one element of the output takes from a buffer."""

    widths: tuple[float, ...]
    across: frozenset[Var] = frozenset()  # it takes that in every iteration of these loops, and from all these blocks


class _Loop(NamedTuple):
    extent: float
    is_serial: bool = False
    renewed: frozenset[Buffer] = frozenset()  # each iteration has values of its own in these


class _Scope(NamedTuple):
    kernel: Kernel
    loops: Mapping[Var, _Loop]  # the grid's too
    values: Mapping[Var, tuple[Expr, ...]]  # the variables and loads that each Let is made of
    conditions: tuple[Expr, ...]

    @staticmethod
    def of(kernel: Kernel) -> "_Scope":
        return _Scope(kernel, dict(zip(kernel.blocks, map(_Loop, _sizes(kernel.grid)), strict=True)), {}, ())

    def parts(self, *exprs: Expr) -> tuple[Expr, ...]:
        leaves = (it for expr in exprs for it in subexpressions(expr) if isinstance(it, Var | Load))
        return tuple(
            {it for leaf in leaves for it in (self.values.get(leaf, (leaf,)) if type(leaf) is Var else (leaf,))}
        )


class _Step(NamedTuple):
    """A statement that writes."""

    stmt: Stmt
    scope: _Scope
    dst: View


def _steps(block: Block, scope: _Scope) -> Iterator[_Step]:
    for stmt in block:
        inner = scope
        match stmt:
            case Let(var, value):
                scope = scope._replace(values={**scope.values, var: scope.parts(value)})
            case If(condition):
                inner = scope._replace(conditions=(*scope.conditions, condition))
            case For() | Parallel():
                extents, renewed = (stmt.extent,) if isinstance(stmt, For) else stmt.extents, _renewed(stmt.body)
                loops = (_Loop(it, isinstance(stmt, For), renewed) for it in _sizes(extents))
                inner = scope._replace(loops={**scope.loops, **dict(zip(bound_by(stmt), loops, strict=True))})
            case Store() | Atomic():
                yield _Step(stmt, scope, _element(stmt.buffer, stmt.indices))
            case ReducerUpdate():
                yield _Step(stmt, scope, _element(stmt.reducer.buffer, stmt.indices))
            case Copy() | TmaCopy() | TmemCopy() | Scan():
                yield _Step(stmt, scope, stmt.dst)
            case Gemm():
                yield _Step(stmt, scope, stmt.c)
            case Reduce():
                yield _Step(stmt, scope, View.whole(stmt.dst))
        for body in blocks(stmt):
            yield from _steps(body, inner)


def _renewed(body: Block) -> frozenset[Buffer]:
    """Those that it writes and then reads. A write that only some iterations make, as the first may, does not count."""
    first: dict[Buffer, str] = {}
    for stmt in body:
        is_conditional = isinstance(stmt, If) and not stmt.otherwise
        for access in own_accesses(stmt) if is_conditional else accesses(stmt):
            first.setdefault(access.buffer, access.mode)
    return frozenset(it for it in read(*body) if first.get(it) == "write")


def _needs(output: Buffer, steps: Sequence[_Step]) -> dict[Buffer, _Need]:
    """Works back from one element of the output, until nothing more is needed."""
    needs, pending = dict[Buffer, _Need](), {output: _Need((1,) * len(output.shape))}
    while pending:
        buffer, need = pending.popitem()
        for source, more in (it for step in steps if step.dst.buffer is buffer for it in _sources(step, need)):
            known = needs.get(source)
            more = _Need(tuple(map(max, known.widths, more.widths)), known.across | more.across) if known else more
            if more != known:
                needs[source] = more
                pending |= {source: more} if source is not output else {}  # in place, it is read before it is written
    return needs


def _sources(step: _Step, need: _Need) -> Iterator[tuple[Buffer, _Need]]:
    _, scope, dst = step
    counts, folded = dict[Expr, float](), set[Var]()  # how many values of each loop's variable go into the element
    indexing = [scope.parts(it) for it in dst.origin]
    for var, loop in scope.loops.items():
        widths = [
            math.inf if width >= size else width
            for parts, width, size in zip(indexing, need.widths, _sizes(dst.buffer.shape), strict=True)
            if var in parts
        ]
        is_private = dst.buffer.scope != "global" if var in scope.kernel.blocks else dst.buffer in loop.renewed
        count = math.inf if var in need.across else min(widths, default=1 if is_private else math.inf)
        counts[var] = min(count, loop.extent or 1)
        folded |= {var} if count == math.inf else set()

    def width_at(start: Expr, length: Expr, walked: float) -> float:
        parts = scope.parts(start)
        inner = [it for it in parts if it == scope.kernel.thread or (it in counts and it not in scope.kernel.blocks)]
        # A loop from tile to tile is taken to reach all that matters, since masks may hide what it overshoots.
        is_tiled = len(inner) + (length != ONE) > 1 and any(scope.loops[it].is_serial for it in folded & {*inner})
        if is_tiled or any(isinstance(it, Load) for it in parts):
            return math.inf
        return walked * math.prod(counts.get(it, 1) for it in parts)

    for view, walked in _reads(step, tuple(map(min, need.widths, _sizes(dst.extents)))):
        if not isinstance(view, Patches):
            found = map(min, map(width_at, view.origin, view.extents, walked), _sizes(view.buffer.shape))
            yield view.buffer, _Need(tuple(found), frozenset(folded))


def _reads(step: _Step, wanted: tuple[float, ...]) -> Iterator[tuple[View, Sequence[float]]]:
    """Each view that it reads, with the widths that go into so much of what it writes."""
    stmt, scope, dst = step
    for load in (it for it in scope.parts(*operands(stmt), *scope.conditions) if isinstance(it, Load)):
        yield _element(load.buffer, load.indices), (1,) * len(load.indices)
    match stmt:
        case Copy() | TmaCopy() | TmemCopy() | Scan():
            walked = dict(zip(stmt.src.axes, (wanted[it] for it in dst.axes), strict=False))
            if isinstance(stmt, Scan):
                walked |= {it: _size(stmt.src.extents[it]) for it in stmt.src.axes[stmt.axis :][:1]}
            yield stmt.src, [walked.get(axis, 1) for axis in range(len(stmt.src.extents))]
        case Reduce(_, src, _, axis):
            kept = wanted[axis + (len(wanted) == len(src.shape)) :]
            yield View.whole(src), (*wanted[:axis], _size(src.shape[axis]), *kept)
        case Gemm():
            a, b = (wanted[-2], stmt.sizes[2]), (stmt.sizes[2], wanted[-1])
            for view, widths, is_transposed in (stmt.a, a, stmt.transpose_a), (stmt.b, b, stmt.transpose_b):
                yield view, (1,) * (len(view.extents) - 2) + (widths[::-1] if is_transposed else widths)


def _element(buffer: Buffer, indices: tuple[Expr, ...]) -> View:
    return View(buffer, indices, (ONE,) * len(indices))


def _size(extent: Expr) -> float:
    return extent.value if isinstance(extent, Const) else math.inf


def _sizes(extents: tuple[Expr, ...]) -> tuple[float, ...]:
    return tuple(map(_size, extents))
