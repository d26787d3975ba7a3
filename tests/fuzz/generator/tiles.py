"""Tile operations: copies, fills, reductions, scans and gemms."""

from collections.abc import Callable

from . import lanes, scalars
from .draft import Draft, Tile
from .storage import (
    HALVES,
    allocate,
    allocate_whole,
    any_dtype,
    any_part,
    any_shape,
    below,
    dtype_bytes,
    keep,
    table_entry,
    window,
)

_FLOAT8 = ("float8_e4m3fn", "float8_e5m2")
_OPERANDS = {  # by the accumulator's dtype
    "float32": (*["float16"] * 4, *["bfloat16"] * 3, "float32", *_FLOAT8),
    "float16": ("float16", "float16", "float16", "float8_e4m3fn"),
    "int32": ("int8", "int8", "uint8"),
    "float64": ("float64",),
}
_ROOM_BESIDE_RESULTS = 60_000  # bytes of shared memory in use, beyond which a large result does not pass through it


def _on_chip(draft: Draft) -> str:
    return draft.pick("shared", "fragment")


def existing(draft: Draft, suits: Callable[[Tile], bool] = lambda tile: True) -> Tile | None:
    """Recent tiles are likelier."""
    found = list(filter(suits, draft.scope.tiles))
    return draft.pick(*found, *found[-2:]) if found else None


def any_tile(draft: Draft, suits: Callable[[Tile], bool] = lambda tile: True) -> Tile:
    tile = existing(draft, lambda tile: tile.scope != "global" and suits(tile))
    return tile or new_tile(draft, draft.sides[:2], draft.pick("float32", "int32"), _on_chip(draft))


def new_tile(draft: Draft, shape: tuple[int, ...], dtype: str, scope: str) -> Tile:
    tile = allocate(draft, shape, dtype, scope)
    (lanes.define if draft.odd(0.5) else load)(draft, tile)
    return keep(draft, tile)


def copy(draft: Draft, source: Tile, target: Tile) -> None:
    texts = [str(source), str(target)]
    outside = next((side for side, tile in enumerate((source, target)) if tile.scope == "global"), None)
    if outside is not None and source.scope != target.scope and 1 not in source.shape:
        tensor, tile = (source, target)[outside], (target, source)[outside]
        if len(tile.shape) == 2 and source.dtype == target.dtype and draft.chance(0.08):
            return _masked_copy(draft, source, target, tensor)
        if draft.odd(0.4):
            lengths: list[int | str] = list(tile.shape)
            axis = draft.rng.randrange(len(lengths))
            cut = draft.pick(table_entry(draft), draft.scalar(draft.rng.randint(-2, tile.shape[axis] + 1)))
            lengths[axis] = f"({tile.shape[axis]} - {cut})"
            if tile in draft.scope.tiles and draft.chance(0.4):
                lengths[axis] = f"T.clamp({lengths[axis]}, 0, {tile.shape[axis]})"
                texts[1 - outside] = tile.sliced(lengths)
            texts[outside] = tensor.sliced(lengths)
        elif tensor.walks_last_axes and tile.walks_last_axes and len(tensor.origin) >= len(tile.origin):
            texts[outside] = draft.pick(texts[outside], tensor.at([0] * len(tensor.shape)))
    draft.write(f"T.copy({texts[0]}, {texts[1]}{', disable_tma=True' if draft.odd(0.1) else ''})")


def _masked_copy(draft: Draft, source: Tile, target: Tile, tensor: Tile) -> None:
    """The mask repeats a bounds check, or is a little stricter."""
    at, axis = (draft.name("i"), draft.name("j")), draft.pick(*tensor.axes)
    mask = f"{tensor.moved(at)[axis]} < {tensor.name}.shape[{axis}] - {draft.pick(0, 0, 0, 1)}"
    with draft.block(f"for {', '.join(at)} in T.Parallel{target.shape}"):
        if tensor is source:
            draft.write(f"{target.at(at)} = T.if_then_else({mask}, {source.at(at)}, T.cast(0, {source.dtype!r}))")
        else:
            with draft.block(f"if {mask}"):
                draft.write(f"{target.at(at)} = {source.at(at)}")


def _other_dtype(draft: Draft, dtype: str) -> str:
    """One that can be converted to and from `dtype`, whatever the sign."""
    other = any_dtype(draft)
    return dtype if "uint" in dtype + other and "float" in dtype + other else other


def load(draft: Draft, tile: Tile) -> None:
    copy(
        draft, window(draft, "in", tile.shape, _other_dtype(draft, tile.dtype) if draft.odd(0.4) else tile.dtype), tile
    )


def store(draft: Draft, tile: Tile) -> Tile:
    """Shows a tile's values in a new output, and returns the place."""
    dtype = _other_dtype(draft, tile.dtype) if draft.odd(0.4) else tile.dtype
    is_narrowed = tile.is_accumulator and draft.chance(draft.style.narrow_results)
    dtype = draft.pick(*HALVES) if is_narrowed else dtype
    has_room = not draft.style.least_registers or (is_narrowed and draft.bytes["shared"] < _ROOM_BESIDE_RESULTS)
    if tile.scope == "fragment" and has_room and draft.chance(0.45 if tile.is_accumulator else 0.1):
        dtype = dtype if is_narrowed else draft.pick(*HALVES, dtype)
        copy(draft, tile, tile := allocate(draft, tile.shape, dtype, "shared"))
    out = window(draft, "out", tile.shape, dtype)
    (lanes.finish if tile.is_accumulator and draft.chance(0.3) else copy)(draft, tile, out)
    return out


def create(draft: Draft) -> None:
    new_tile(draft, any_shape(draft), any_dtype(draft), _on_chip(draft))


def compute(draft: Draft) -> None:
    like = existing(draft)
    shape = like.shape if like and draft.chance(0.6) else any_shape(draft)
    lanes.define(draft, tile := allocate(draft, shape, any_dtype(draft), _on_chip(draft)))
    keep(draft, tile)


def update(draft: Draft) -> None:
    lanes.update(draft, existing(draft) or any_tile(draft))


def mask(draft: Draft) -> None:
    lanes.mask(draft, any_tile(draft, lambda tile: tile.scope == "fragment" or draft.odd()))


def unpack(draft: Draft) -> None:
    lanes.unpack(draft, tile := allocate(draft, any_shape(draft), draft.pick(*HALVES), _on_chip(draft)))
    keep(draft, tile)


def _all_or_part(draft: Draft, tile: Tile) -> Tile:
    return any_part(draft, tile) if draft.odd() else tile


def reload(draft: Draft) -> None:
    load(draft, _all_or_part(draft, any_tile(draft)))


def show(draft: Draft) -> None:
    out = store(draft, _all_or_part(draft, any_tile(draft)))
    if draft.chance(0.5):
        keep(draft, out)
        copy(draft, out, tile := allocate(draft, out.shape, out.dtype, _on_chip(draft)))
        keep(draft, tile)


def _shortened(draft: Draft, tile: Tile) -> str:
    """A slice of it whose length is known only at run time."""
    cuts = (f"T.clamp({side} - {table_entry(draft)}, 0, {side})" if side > 1 else side for side in tile.shape)
    return tile.sliced([draft.pick(cut, cut, side) for cut, side in zip(cuts, tile.shape, strict=True)])


def fill(draft: Draft) -> None:
    tile = any_part(draft, existing(draft) or any_tile(draft))
    filler = draft.pick(2, f"{scalars.integer(draft, 1)} % 5")
    place = _shortened(draft, tile) if draft.odd() else tile
    draft.write(draft.pick(f"T.clear({place})", f"T.fill({place}, {filler})"))


def move(draft: Draft) -> None:
    """A copy between tiles that exist, which may overlap, or into a new one."""
    source = _all_or_part(draft, existing(draft) or any_tile(draft))

    def has_room(tile: Tile) -> bool:
        return len(tile.shape) == len(source.shape) and all(map(int.__ge__, tile.shape, source.shape))

    target = existing(draft, has_room) if draft.chance(0.4) else None
    if target and target.shape == source.shape and draft.odd() and target.name != source.name:
        draft.write(f"T.copy({_shortened(draft, source)}, {target})")
    elif target and target != source:
        starts = [below(draft, room - side + 1) for room, side in zip(target.shape, source.shape, strict=True)]
        copy(draft, source, target if target.shape == source.shape else target.part(starts, source.shape))
    else:
        copy(draft, source, target := allocate(draft, source.shape, _other_dtype(draft, source.dtype), _on_chip(draft)))
        keep(draft, target)


def add_to_tensor(draft: Draft) -> None:
    tile = _all_or_part(draft, any_tile(draft))
    target = window(draft, "sum", tile.shape, draft.pick("float32", "float32", "int32", "float16"))
    draft.write(f"T.atomic_{draft.pick('add', 'add', 'max', 'min')}({target}, {tile})")


def reduce(draft: Draft) -> None:
    source = any_tile(draft, lambda tile: tile.is_whole and not tile.dtype.startswith("float8"))
    operation, axis = draft.pick("sum", "sum", "max", "min", "absmax", "abssum"), draft.rng.randrange(len(source.shape))
    keeps_axis = len(source.shape) == 1 or draft.chance(0.2)
    shape = (*source.shape[:axis], *[1] * keeps_axis, *source.shape[axis + 1 :])
    wide = "float32" if "float" in source.dtype else "int32"
    dtype = wide if draft.chance(0.8 if "sum" in operation else 0.2) else source.dtype
    scope = "shared" if draft.chance(0.25) else "fragment"
    options = f"dim={draft.pick(axis, axis - len(source.shape))}"
    if operation != "abssum" and draft.chance(0.3):
        target = existing(draft, lambda it: (it.shape, it.dtype) == (shape, dtype) and it.scope != "global")
        target, options = target or new_tile(draft, shape, dtype, scope), f"{options}, clear=False"
    else:
        target = allocate(draft, shape, dtype, scope)
    draft.write(f"T.reduce_{operation}({source}, {target}, {options})")
    keep(draft, target)


def new_row_totals(draft: Draft) -> Tile:
    rows = allocate_whole(draft, draft.sides[:1], "float32", "fragment")
    draft.write(f"T.fill({rows}, {draft.pick(0, -5)})")
    return keep(draft, rows)


def rescale(draft: Draft, source: Tile, rows: Tile, changed: list[Tile]) -> None:
    """Reduces the rows of `source`, and changes tiles by the result, as a running softmax does."""
    operation = draft.pick("max", "max", "sum", "min")
    draft.write(f"T.reduce_{operation}({source}, {rows}, dim=1, clear={draft.chance(0.3)})")
    for tile in changed:
        lanes.by_row(draft, tile, rows)


def scan(draft: Draft) -> None:
    source = _all_or_part(draft, any_tile(draft, lambda tile: len(tile.shape) < 3 and dtype_bytes(tile.dtype) > 1))
    target = allocate(draft, source.shape, source.dtype, _on_chip(draft)) if draft.chance(0.5) else None
    options = f"dim={draft.rng.randrange(len(source.shape))}, reverse={draft.chance(0.4)}"
    operation = "cummax" if source.dtype == "bfloat16" else draft.pick("cumsum", "cumsum", "cummax")
    draft.write(f"T.{operation}({source}, {f'{target}, ' if target else ''}{options})")
    if target:
        keep(draft, target)


def new_accumulator(draft: Draft, shape: tuple[int, ...], is_initialised: bool = True) -> Tile:
    dtype = "float64" if draft.odd(0.05) else draft.pick(*["float32"] * 6, "float16", "int32")
    dtype = "float32" if draft.chance(draft.style.usual_gemms) else dtype
    tile = allocate(draft, shape, dtype, "fragment", is_accumulator=True)
    if is_initialised and draft.odd(0.5):
        load(draft, tile)
    elif is_initialised:
        draft.write(draft.pick(f"T.clear({tile})", f"T.fill({tile}, 1)"))
    return tile


def _operand(draft: Draft, shape: tuple[int, int], dtype: str, scope: str) -> Tile:
    found = existing(draft, lambda it: (it.shape, it.dtype) == (shape, dtype) and it.scope != "global")
    if found and not found.is_accumulator and draft.chance(0.4):
        return found
    tile = new_tile(draft, shape, dtype, scope)
    if draft.odd(0.3):
        lanes.update(draft, tile)
    return tile


def multiply(
    draft: Draft, accumulator: Tile, clear: str = "False", chained: Tile | None = None, held: Tile | None = None
) -> None:
    """Adds a gemm to the accumulator. Its A may be made from the `chained` result of another gemm, or be `held`."""
    is_usual = accumulator.dtype == "float32" and draft.chance(draft.style.usual_gemms)
    (m, n), dtype = accumulator.shape, draft.pick(*HALVES if is_usual else _OPERANDS[accumulator.dtype])
    held = held if held and held.dtype in _OPERANDS[accumulator.dtype] else None
    k, dtype = draft.sides[2], held.dtype if held else dtype
    if k % 16 == 0 and dtype_bytes(dtype) == 1:
        k += k % 32
    transpose_a = not (chained or held) and draft.chance(0.2)
    transpose_b = draft.chance(0.5 if dtype_bytes(dtype) == 2 else 0.8)
    if chained:
        k, a = chained.shape[1], allocate(draft, chained.shape, dtype, draft.pick("fragment", "fragment", "shared"))
        (copy if dtype_bytes(dtype) > 1 and draft.chance(0.5) else lanes.narrow)(draft, chained, a)
    elif held:
        a = held
    else:
        scope = "fragment" if not is_usual and draft.chance(0.2) else "shared"
        a = _operand(draft, (k, m) if transpose_a else (m, k), dtype, scope)
    dtype = draft.pick(*_FLOAT8) if dtype in _FLOAT8 else dtype
    b = _operand(draft, (n, k) if transpose_b else (k, n), dtype, "fragment" if draft.odd(0.1) else "shared")
    options = {"transpose_A": transpose_a, "transpose_B": transpose_b, "policy": draft.pick(0, 0, 1, 2)}
    chosen = "".join(f", {name}={option}" for name, option in options.items() if option)
    draft.write(f"T.gemm({a}, {b}, {accumulator}{chosen}{f', clear_accum={clear}' * (clear != 'False')})")
    keep(draft, accumulator)


def gemm(draft: Draft) -> None:
    earlier = existing(draft, lambda tile: tile.is_accumulator and len(tile.shape) == 2)
    if earlier and draft.chance(0.4):
        multiply(draft, earlier, scalars.condition(draft) if draft.odd() else "False")
        return
    chained, overwrites = earlier if draft.chance(0.7) else None, draft.chance(0.4)
    shape = (chained.shape[0], draft.pick(*draft.sides[1:])) if chained else draft.sides[:2]
    multiply(draft, new_accumulator(draft, shape, not overwrites), str(overwrites), chained)
