"""Skips a mask in the tiles that it lets through whole, as away from the diagonal in causal attention.

    for i, j: s[i, j] = f(s[i, j]) if n * 64 + j < length else 0

becomes two copies of the loop, and one test of the tile's corner chooses between them:

    if n * 64 + 63 < length:  for i, j: s[i, j] = f(s[i, j])
    else:                     the loop as it was

A mask is any select or branch on the position in the tile. The test proves which arm every element takes. Which arm
interior tiles take is a guess, and a wrong guess costs only the test and the copy.
"""

from dataclasses import replace
from functools import cache

from pytile.analysis.uniformity import Uniformity
from pytile.ir.dtypes import BOOL
from pytile.ir.effects import touched, written
from pytile.ir.expressions import TRUE, Buffer, Cast, Const, Expr, Load, Select, Unary, Var, cast
from pytile.ir.function import Kernel
from pytile.ir.remarks import SWITCHED_OFF, Optimization
from pytile.ir.statements import Assume, Block, For, If, Let, Parallel, Stmt, Store
from pytile.ir.walk import blocks, map_blocks, map_operands, operands, statements, subexpressions, transform
from pytile.passes import remarks
from pytile.passes.lower.corners import Tile
from pytile.passes.place import Place, Setting, rewrite_kernel

_FEWEST_ELEMENTS = 8  # for each thread; with fewer, the test costs about what it saves
_MOST_COPIED = 10  # operations in the second copy, for each that it saves
_LARGEST_INLINED = 128  # nodes of a named value
_POSITION = Var("position")  # stands for all the loop's indices among an arm's inputs

_Inputs = set[Buffer | Var]


def skip_idle_masks(kernel: Kernel, setting: Setting) -> Kernel:
    stored, uniformity = written(*kernel.body), cache(lambda: Uniformity(kernel))

    def against_skipping(loop: Parallel, body: Block, interior: _Interior, place: Place) -> str | None:
        if not setting.options.edge_masks:
            return SWITCHED_OFF
        if _cost(body, place) > interior.saved * _MOST_COPIED:
            return "the mask is too small a part of the loop to repay a second copy"
        # A store to shared memory may become stmatrix, which the whole warp must reach.
        parts_warps = any(it.scope == "shared" for it in written(loop)) and uniformity().varies(interior.test)
        return "the loop stores to shared memory, and its threads may disagree on the mask" if parts_warps else None

    def change(loop: Stmt, place: Place) -> Block | None:
        if not isinstance(loop, Parallel):
            return None
        if loop.at_edge or not is_arithmetic_on_fragments(loop):
            return (loop,)
        interior = _Interior(Tile(loop, place, stored))
        body = interior.block(loop.body)
        if not interior.saved:
            return (loop,)
        if obstacle := against_skipping(loop, body, interior, place):
            remarks.declined(Optimization.EDGE_MASKS, loop.location, obstacle)
            return (loop,)
        remarks.applied(Optimization.EDGE_MASKS, loop.location, "tiles that the mask lets through whole do not test it")
        unmasked = replace(loop, body=body)
        return (unmasked,) if interior.test == TRUE else (If(interior.test, (unmasked,), (loop,)),)

    return rewrite_kernel(kernel, setting, change)


def is_arithmetic_on_fragments(loop: Parallel) -> bool:
    """Stores to global memory are left out: vectorizing them already tests their guards once for each vector."""
    assert loop.layout
    return (
        loop.layout.register_count >= _FEWEST_ELEMENTS
        and all(isinstance(stmt, Let | Store | If | For | Assume) for stmt in statements(loop.body))
        and any(buffer.scope == "fragment" for buffer in touched(loop))
        and all(buffer.scope != "global" for buffer in written(loop))
    )


class _Interior:
    """Rewrites a loop's body for the tiles in which `test` holds."""

    def __init__(self, tile: Tile) -> None:
        self.test: Expr = TRUE
        self.saved = 0  # operations for each element
        self._tile = tile
        self._values: dict[Expr, Expr] = {}  # of the body's names and variables, where the walk now stands
        self._inputs: dict[Var, _Inputs] = {var: {_POSITION} for var in tile.loop.vars}

    def block(self, block: Block) -> Block:
        return tuple(new for stmt in block for new in self._statement(stmt))

    def _statement(self, stmt: Stmt) -> Block:
        if isinstance(stmt, If):
            takes_then = self._guess_for_branch(stmt)
            if self._decide(stmt.condition, takes_then):
                return self.block(stmt.then if takes_then else stmt.otherwise)
        if blocks(stmt):
            return (self._compound(stmt),)
        stmt = map_operands(stmt, self._expression)
        match stmt:
            case Store(buffer, at, value) if value == Load(buffer, at):
                return ()
            case Let(var, value):
                self._inputs[var] = self._inputs_of(value)
                self._remember(var, value)
            case Store(buffer, (), value) if buffer.scope == "local" and buffer is buffer.root:
                self._remember(Load(buffer, ()), value)
            case Store():
                self._forget(stmt)
        return (stmt,)

    def _compound(self, stmt: Stmt) -> Stmt:
        """Its blocks may run any number of times, so what it stores is unknown in each of them, and afterwards."""

        def inner(block: Block) -> Block:
            self._forget(stmt)
            return self.block(block)

        result = map_blocks(stmt, inner)
        self._forget(stmt)
        return result

    def _expression(self, expr: Expr) -> Expr:
        match expr:
            case Select(condition, then, otherwise):
                takes_then = self._guess_for_select(then, otherwise)
                if self._decide(condition, takes_then):
                    return self._expression(then if takes_then else otherwise)
            case Cast(condition, dtype) if condition.dtype == BOOL and self._decide(condition, True):
                return cast(TRUE, dtype)  # a mask to multiply by
        return map_operands(expr, self._expression)

    def _decide(self, condition: Expr, outcome: bool) -> bool:
        """Adds to the test that the condition has this outcome throughout the tile, if that can be tested."""
        condition = self._inlined(condition)
        if (test := self._tile.narrowed(self.test, condition, outcome)) is None:
            return False
        self.test = test
        self.saved += sum(part.dtype == BOOL for part in subexpressions(condition)) + 1
        return True

    def _inlined(self, expr: Expr) -> Expr:
        return transform(expr, lambda part: self._values.get(part, part) if isinstance(part, Var | Load) else part)

    def _remember(self, name: Expr, value: Expr) -> None:
        value = self._inlined(value)
        self._values.pop(name, None)
        if len(subexpressions(value)) <= _LARGEST_INLINED:
            self._values[name] = value

    def _forget(self, stmt: Stmt) -> None:
        for buffer in written(stmt):
            self._values.pop(Load(buffer, ()), None)

    def _guess_for_select(self, then: Expr, otherwise: Expr) -> bool:
        """Of two constants, the one that lets an element through is the 0 beside -inf, or the 1 beside 0."""
        if (a := _number(then)) is not None and (b := _number(otherwise)) is not None:
            return abs(a - 1) <= abs(b - 1)
        inputs = self._inputs_of(then), self._inputs_of(otherwise)
        return _is_first_unmasked(inputs, (_operations(then), _operations(otherwise)))

    def _guess_for_branch(self, branch: If) -> bool:
        match branch.then, branch.otherwise:
            case (Store() as first,), (Store() as second,) if first.buffer is second.buffer:
                return self._guess_for_select(first.value, second.value)

        def inputs(arm: Block) -> _Inputs:
            values = (stmt.value for stmt in statements(arm) if isinstance(stmt, Let | Store))
            kept = written(branch) - written(*arm)
            return set[Buffer | Var](kept).union(*map(self._inputs_of, values))

        costs = _cost(branch.then, self._tile.place), _cost(branch.otherwise, self._tile.place)
        return _is_first_unmasked((inputs(branch.then), inputs(branch.otherwise)), costs)

    def _inputs_of(self, expr: Expr) -> _Inputs:
        """What makes its value differ from one element to the next."""
        if isinstance(expr, Var):
            return self._inputs.get(expr, set())
        if isinstance(expr, Load):
            return set() if self._tile.is_fixed(expr) else {expr.buffer.root}
        return set[Buffer | Var]().union(*map(self._inputs_of, operands(expr)))


def _is_first_unmasked(inputs: tuple[_Inputs, _Inputs], costs: tuple[int, int]) -> bool:
    """The arm for masked elements ignores some of the data, or else does more to it, such as adding a penalty."""
    return costs[0] <= costs[1] if inputs[0] == inputs[1] else len(inputs[0]) >= len(inputs[1])


def _number(expr: Expr) -> float | None:
    match expr:
        case Const(value):
            return value
        case Cast(inner):
            return _number(inner)
        case Unary("-", inner) if (size := _number(inner)) is not None:
            return -size
    return None


def _operations(node: Expr | Stmt) -> int:
    return sum(not isinstance(part, Var | Const) for part in subexpressions(node))


def _cost(block: Block, place: Place) -> int:
    """Roughly, the instructions for one element."""
    total = 0
    for stmt in block:
        repeats = place.facts.bounds(stmt.extent).high if isinstance(stmt, For) else 1
        total += _operations(stmt) + repeats * sum(_cost(inner, place) for inner in blocks(stmt))
    return total
