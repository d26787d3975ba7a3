"""New tensors and on-chip buffers, and the tiles in them."""

import math

from ..reference.numbers import DTYPES
from .draft import Counter, Draft, Tile, plus

_USUAL_DTYPES = ("float32", "float32", "float16", "float16", "bfloat16", "int32")
_MOST_TILES = 24
_MOST_PADDED_BYTES = 64 << 10  # more would not fit in some GPUs' shared memory
HALVES = ("float16", "bfloat16")


def any_dtype(draft: Draft) -> str:
    return draft.pick(*DTYPES) if draft.odd(0.6) else draft.pick(*_USUAL_DTYPES)


def any_shape(draft: Draft) -> tuple[int, ...]:
    m, n, k = draft.sides
    if draft.odd(0.15):
        return draft.pick((1,), (1, n), (m, 1), (draft.threads,), (2, min(m, 8), n), (min(k, 5), 3, n))
    return draft.pick((m, n), (m, n), (m, n), (m, k), (k, n), (n, m), (m,), (n,))


def dtype_bytes(dtype: str) -> int:
    return DTYPES[dtype].bits // 8


def below(draft: Draft, extent: int) -> str:
    """An integer from 0 up to, but short of, `extent`, that is the same in every thread."""
    if extent == 1 or draft.chance(0.4):
        return str(draft.rng.randrange(extent))
    counter = draft.pick(*draft.scope.counters, draft.scope.counters[-1])
    if draft.odd():
        return f"{draft.pick(table_entry(draft), draft.scalar(draft.rng.randint(-9, 9)))} % {extent}"
    return counter.name if counter.extent <= extent else f"{counter.name} % {extent}"


def table_entry(draft: Draft) -> str:
    """A small integer, perhaps negative, from memory. It is the same in every thread."""
    name, counter = draft.name("table"), draft.pick(*draft.scope.counters)
    draft.params.append(f"{name}: T.Tensor(({counter.extent},), 'int32')")
    return f"{name}[{counter.name}]"


def allocate_whole(draft: Draft, shape: tuple[int, ...], dtype: str, scope: str, is_accumulator: bool = False) -> Tile:
    name = draft.name("acc" if is_accumulator else scope[0])
    draft.allocations.append(f"{name} = T.alloc_{scope}({shape}, {dtype!r})")
    draft.bytes[scope] += math.prod(shape) * dtype_bytes(dtype) * (draft.scope.stages if scope == "shared" else 1)
    return Tile(name, dtype, scope, shape, ("0",) * len(shape), tuple(range(len(shape))), True, is_accumulator)


def allocate(draft: Draft, shape: tuple[int, ...], dtype: str, scope: str, is_accumulator: bool = False) -> Tile:
    """A tile that holds nothing yet. It may be part of a larger buffer, which is filled so that stray writes show."""
    stages = draft.pick(2, 3) if draft.odd(0.4 if scope == "shared" else 0.1) and len(shape) < 3 else 0
    margins = [draft.pick(1, 3, 8, 8, 16, 32) if draft.odd(0.2 if scope == "shared" else 0.1) else 0 for _ in shape]
    sides = (*[stages] * bool(stages), *(side + margin for side, margin in zip(shape, margins, strict=True)))
    if scope == "shared" and math.prod(sides) * dtype_bytes(dtype) > _MOST_PADDED_BYTES:
        sides = shape
    whole = allocate_whole(draft, sides, dtype, scope, is_accumulator)
    if sides == shape:
        return whole
    if draft.chance(0.7):
        draft.write(f"T.fill({whole}, {draft.pick(1, 2)})")
        draft.scope.tiles.append(whole)
    starts = [draft.pick(0, margin, below(draft, margin + 1), f"{below(draft, 2)} * {margin}") for margin in margins]
    starts = [start if margin else 0 for start, margin in zip(starts, margins, strict=True)]
    return whole.part([below(draft, stages), *starts], [None, *shape]) if stages else whole.part(starts, shape)


def any_part(draft: Draft, tile: Tile) -> Tile:
    """A box within it, or a row or a column."""
    shape = [draft.pick(side, max(1, side // 2), draft.rng.randint(1, side)) for side in tile.shape]
    starts = [below(draft, whole - side + 1) for whole, side in zip(tile.shape, shape, strict=True)]
    if len(shape) > 1 and draft.chance(0.3):
        shape[draft.rng.randrange(len(shape))] = None
    return tile.part(starts, shape)


def window(draft: Draft, role: str, shape: tuple[int, ...], dtype: str) -> Tile:
    """A tile in a new tensor. If its role ends in "out", each block has its own."""
    counters = _movers(draft, role)
    origin, sides, axes = ["0"] * len(shape), list(shape), list(range(len(shape)))
    leading: list[Counter] = []
    for counter in counters:
        axis = draft.rng.randrange(len(shape))
        if draft.chance(0.25) and len(shape) + len(leading) < 4:
            leading.append(counter)
        else:
            origin[axis] = plus(f"{counter.name} * {sides[axis]}", origin[axis])
            sides[axis] *= counter.extent
    for axis in axes:
        grain = 16 // dtype_bytes(dtype) if axis == axes[-1] and draft.chance(draft.style.aligned_rows) else 1
        if draft.odd(0.5):
            shift = draft.pick(1, 2, 3) * grain
            origin[axis] = plus(origin[axis], shift if origin[axis] == "0" else draft.pick(shift, -shift, -shift))
        elif not role.endswith("out") and draft.odd(0.3):
            origin[axis] = plus(origin[axis], f"{draft.pick(table_entry(draft), below(draft, 4))} * {grain}")
        if draft.chance(0.15) or draft.odd():
            sides[axis] = max(grain, sides[axis] + draft.pick(-5, -2, -1, -1, 1, 3) * grain)
    for counter in leading:
        at = draft.rng.randint(0, len(sides)) if draft.odd() else draft.pick(0, 0, min(1, len(sides) - 1))
        origin.insert(at, counter.name)
        sides.insert(at, counter.extent)
        axes = [axis + (axis >= at) for axis in axes]
    name = draft.name(role)
    draft.params.append(f"{name}: {_declaration(draft, sides, dtype)}")
    if draft.odd(0.05):
        draft.unaligned.append(name)
    return Tile(name, dtype, "global", shape, tuple(origin), tuple(axes))


def block_tiles(draft: Draft, role: str, shape: tuple[int, ...], dtype: str, *owners: str) -> list[Tile]:
    """A new tensor has a tile for each block. Gives this block's, or those of `owners` along the grid's first axis."""
    name, (first, *others) = draft.name(role), draft.grid
    draft.params.append(f"{name}: T.Tensor({(*(it.extent for it in draft.grid), *shape)}, {dtype!r})")
    axes = tuple(range(len(draft.grid), len(draft.grid) + len(shape)))
    rest = (*(it.name for it in others), *["0"] * len(shape))
    return [Tile(name, dtype, "global", shape, (owner, *rest), axes) for owner in owners or [first.name]]


def _movers(draft: Draft, role: str) -> list[Counter]:
    """The counters with which a window moves."""
    movers = [counter for counter in draft.grid if role.endswith("out") or draft.chance(0.5)]
    if role == "in" and draft.chance(draft.style.one_axis):
        movers = [draft.pick(*draft.grid[:2]), *(counter for counter in draft.grid[2:] if counter in movers)]
    for counter in reversed(draft.scope.counters[len(draft.grid) :]):
        if math.prod(mover.extent for mover in (*movers, counter)) <= _MOST_TILES and draft.chance(0.9):
            movers.append(counter)
    draft.rng.shuffle(movers)
    return movers


def _declaration(draft: Draft, sides: list[int], dtype: str) -> str:
    def listed(sizes: list[int], likelihood: float) -> str:
        return "(" + "".join(f"{draft.size(size) if draft.odd(likelihood) else size}, " for size in sizes) + ")"

    if not draft.odd(0.3):
        return f"T.Tensor({listed(sides, 0.5)}, {dtype!r})"
    strides, stride = [0] * len(sides), draft.pick(1, 1, 1, 2)
    for axis in range(len(sides)) if draft.chance(0.2) else reversed(range(len(sides))):
        strides[axis], stride = stride, stride * sides[axis] + draft.pick(0, 1, 16, 16)
    return f"T.StridedTensor({listed(sides, 0.5)}, {listed(strides, 1)}, {dtype!r})"


def keep(draft: Draft, tile: Tile) -> Tile:
    """Lets later statements use a tile that now holds values."""
    if tile not in draft.scope.tiles:
        draft.scope.tiles.append(tile)
    return tile
