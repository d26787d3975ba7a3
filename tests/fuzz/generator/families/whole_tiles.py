"""Whole-tile expressions: broadcasting, operands that overlap their target, and names that outlive a change."""

from contextlib import nullcontext

from .. import tiles
from ..draft import Counter, Draft, Tile
from ..storage import allocate, allocate_whole, any_part, below, keep, table_entry, window

Shape = tuple[int, ...]
_DTYPES = ("float32", "float32", "float16", "bfloat16", "int32", "int32")
_MOST_BYTES = 30_000  # of shared memory, beyond which new operands stay in their tensors


def tile_expressions(draft: Draft) -> None:
    m, n = (min(side, 32) if draft.threads < 128 else min(side, 64) for side in draft.sides[:2])
    shape = draft.pick((m, n), (m, n), (m, n), (n, n), (n,), (2, min(m, 4), n), (m, 1))
    old = tiles.existing(draft, lambda it: it.scope != "global" and it.size <= m * n and it.dtype in _DTYPES)
    target = old if old and draft.chance(0.5) else _filled(draft, shape)
    writer = _Writer(draft, target)
    for _ in range(draft.pick(1, 2, 3)):
        form = draft.pick(writer.assignment, writer.overlap, writer.name, writer.operand, writer.loop, writer.swap)
        with draft.block(f"if {below(draft, 3)} + {draft.grid[0].name} != 1") if draft.odd() else nullcontext():
            form()
    out = window(draft, "out", target.shape, target.dtype)
    draft.write(f"{out} = {draft.pick(target, writer.expression(target.shape))}")


def _filled(draft: Draft, shape: Shape) -> Tile:
    tile = allocate(draft, shape, draft.pick(*_DTYPES), draft.pick("fragment", "fragment", "shared"))
    draft.write(f"{_place(draft, tile)} = {window(draft, 'in', shape, tile.dtype)}")
    return keep(draft, tile)


def _place(draft: Draft, tile: Tile) -> str:
    keys = draft.pick(":", "...", ", ".join(":" * len(tile.shape)))
    return f"{tile}[{keys}]" if tile.is_whole else str(tile)


class _Writer:
    def __init__(self, draft: Draft, target: Tile) -> None:
        self.draft, self.target = draft, target

    def assignment(self, names: tuple[str, ...] = ()) -> None:
        draft = self.draft
        part = any_part(draft, self.target) if draft.chance(0.25) and not names else self.target
        value = self.expression(part.shape) if draft.chance(0.9) else draft.pick("2", table_entry(draft))
        value = " + ".join((*names, value))
        operator = draft.pick("=", "=", "+=", "-=", "*=")
        draft.write(f"{part if operator != '=' and draft.chance(0.7) else _place(draft, part)} {operator} {value}")

    def overlap(self) -> None:
        draft, whole = self.draft, self.target
        sides = [draft.pick(side, side, max(side - 1, 1), max(side // 2, 1)) for side in whole.shape]

        def part(shape: list[int]) -> Tile:
            return whole.part([below(draft, a - b + 1) for a, b in zip(whole.shape, shape, strict=True)], shape)

        source = str(part([draft.pick(side, side, 1) for side in sides]))
        if len(sides) == 2 and max(sides) <= min(whole.shape) and draft.chance(0.5):
            source = f"{part(sides[::-1])}.T"
        target = part(sides)
        draft.write(
            f"{target} {draft.pick(f'= {source}', f'= {target} - {source}', f'+= {source}', f'= 1 + {source}')}"
        )

    def name(self) -> None:
        """It is used after its operands have changed."""
        name = self.draft.name("tile")
        self.draft.write(f"{name} = {self.target} {self.draft.pick('+', '*')} {self.expression(self.target.shape)}")
        self.draft.pick(self.assignment, self.overlap)()
        self.draft.pick(self.assignment, self.loop)((name,))

    def swap(self) -> None:
        draft, a = self.draft, self.target
        b = _filled(draft, a.shape)
        first, second = draft.name("tile"), draft.name("tile")
        draft.write(f"{first} = {b} + 1")
        draft.write(f"{second} = {a} - {b}")
        draft.write(f"{_place(draft, a)} = {first}")
        draft.write(f"{_place(draft, b)} = {second}")
        tiles.store(draft, b)

    def loop(self, names: tuple[str, ...] = ()) -> None:
        """A variable moves a slice, as in a persistent kernel."""
        draft, shape = self.draft, self.target.shape
        step, offset = Counter(draft.name("k"), draft.pick(2, 3)), draft.name("v")
        draft.write(f"{offset} = T.alloc_var('int32', 0)")
        with draft.block(
            f"for {step.name} in {draft.pick('range({})', 'T.Pipelined({}, num_stages=2)').format(step.extent)}"
        ):
            draft.scope.counters.append(step)
            moved = window(draft, "in", shape, self.target.dtype).part([*[0] * (len(shape) - 1), offset], shape)
            self.assignment((*names, str(moved)))
            draft.write(f"{offset} += {draft.pick(1, 8)}")

    def operand(self) -> None:
        """Of a tile operation."""
        draft, shape = self.draft, self.target.shape
        value = f"{self.target} + {self.expression(shape)}"
        match draft.pick("copy", "atomic_add", "reduce_sum", "reduce_max"):
            case "copy":
                draft.write(f"T.copy({value}, {window(draft, 'out', shape, 'float32')})")
            case "atomic_add":
                draft.write(f"T.atomic_add({window(draft, 'in_out', shape, 'float32')}, {value})")
            case reduction:
                out = allocate_whole(draft, shape[:-1] or (1,), "float32", "fragment")
                draft.write(f"T.{reduction}({value}, {out}, dim=-1)")
                tiles.store(draft, out)

    def expression(self, shape: Shape, depth: int = 2) -> str:
        """A tile that can be broadcast to the shape."""
        draft = self.draft
        if depth == 0 or draft.chance(0.2):
            return self._leaf(shape)
        a = self.expression(shape, depth - 1)

        def other() -> str:
            scalar = draft.pick("2", "-1", "0.5", table_entry(draft), self.target.at([0] * len(self.target.shape)))
            return scalar if draft.chance(0.35) else self.expression(shape, depth - 1)

        match draft.pick("binary", "binary", "binary", "unary", "call", "where", "where", "cast"):
            case "binary":
                return "({1} {0} {2})".format(draft.pick("+", "-", "*"), *draft.rng.sample([a, other()], 2))
            case "unary":
                return draft.pick(
                    f"(-{a})", f"T.abs({a})", f"T.floor({a})", f"(T.int32({a}) % 3)", f"(T.int32({a}) & 5)"
                )
            case "call":
                return draft.pick(f"T.max({a}, {other()})", f"T.min({other()}, {a})", f"T.clamp({a}, -2, 3)")
            case "where":
                return f"T.{draft.pick('where', 'if_then_else')}({self._mask(shape)}, {a}, {other()})"
        dtype = draft.pick(*_DTYPES)
        return draft.pick(f"T.cast({a}, {dtype!r})", f"T.{dtype}({a})", f"{a}.astype({dtype!r})", f"{a}.to({dtype!r})")

    def _mask(self, shape: Shape) -> str:
        draft = self.draft

        def comparison() -> str:
            sides = (self._indices(shape) if draft.chance(0.6) else self._leaf(shape) for _ in range(2))
            return "({} {} {})".format(next(sides), draft.pick("<", "<=", ">", ">=", "==", "!="), next(sides))

        return draft.pick(comparison(), f"~{comparison()}", f"({comparison()} {draft.pick('&', '|')} {comparison()})")

    def _indices(self, shape: Shape) -> str:
        axis, start = self.draft.rng.randrange(len(shape)), below(self.draft, 9)
        line = self.draft.pick(f"({start} + T.arange({shape[axis]}))", f"T.arange({start}, {start} + {shape[axis]})")
        return line + self._along(axis, len(shape))

    def _along(self, axis: int, rank: int) -> str:
        keys = [":" if at == axis else "None" for at in range(self.draft.pick(0, axis), rank)]
        return f"[{', '.join(keys)}]"

    def _leaf(self, shape: Shape) -> str:
        draft, axis = self.draft, self.draft.rng.randrange(len(shape))
        match draft.pick("target", "target", "whole", "line", "line", "ones", "indices", "reduced"):
            case "target" if shape == self.target.shape:
                return str(self.target)
            case "reduced" if shape == self.target.shape and len(shape) == 2:
                call = f"T.reduce_{draft.pick('sum', 'max', 'min')}({self.target}, dim={1 - axis - 2})"
                return call + self._along(axis, 2)
            case "line":
                return f"{self._operand((shape[axis],))}{self._along(axis, len(shape))}"
            case "ones":
                return str(self._operand(tuple(draft.pick(side, 1) for side in shape)))
            case "indices":
                return self._indices(shape)
        return str(self._operand(shape[draft.pick(0, 0, axis) :]))

    def _operand(self, shape: Shape) -> Tile:
        draft = self.draft
        if (tile := tiles.existing(draft, lambda it: it.shape == shape and it.dtype in _DTYPES)) and draft.chance(0.6):
            return tile
        has_room = draft.bytes["shared"] < _MOST_BYTES and draft.bytes["fragment"] < 200 * draft.threads
        return (
            _filled(draft, shape)
            if has_room and draft.chance(0.6)
            else window(draft, "in", shape, draft.pick(*_DTYPES))
        )
