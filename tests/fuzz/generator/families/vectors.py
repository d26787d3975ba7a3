"""Loops whose accesses may be vectorized only in some order, or only at some offsets."""

from contextlib import nullcontext

from .. import lanes, tiles
from ..draft import Counter, Draft, Tile
from ..storage import allocate_whole, below, block_tiles, keep, table_entry, window

_PARTS = 3
_DTYPES = ("float32", "float16", "bfloat16", "int32")


def neighbours(draft: Draft) -> None:
    """Each iteration loads and stores its own column of a tile, in rows that may be the same."""
    width, dtype = draft.threads * draft.pick(2, 4, 8), draft.pick(*_DTYPES)
    source, sums = window(draft, "in", (_PARTS, width), dtype), window(draft, "in_out", (_PARTS, width), dtype)
    target = window(draft, "in_out", (_PARTS, width), dtype)
    if draft.chance(0.4):
        tiles.copy(draft, target, target := allocate_whole(draft, target.shape, dtype, "shared"))
    j, run, tx = (draft.name(it) for it in ("j", "c", "tx"))
    if draft.chance(0.7):
        loop = draft.block(f"for {j} in T.Parallel({draft.pick(width, width, draft.scalar(width - draft.pick(0, 3)))})")
    else:
        draft.write(f"{tx} = T.get_thread_binding()")
        count = width // draft.threads
        length = draft.scalar(draft.pick(count, count - 1))
        header = draft.pick(f"T.vectorized({count})", f"range({count})", f"range({length})")
        loop = draft.block(f"for {run} in {header}")
        j = f"({tx} * {count} + {run})"
    with loop:
        for _ in range(draft.pick(2, 3, 5)):
            _statement(draft, source, target, sums, Counter(j, width))
    if target.scope == "shared":
        tiles.store(draft, target)


def _statement(draft: Draft, source: Tile, target: Tile, sums: Tile, column: Counter) -> None:
    def place(tile: Tile) -> str:
        row = draft.pick(draft.rng.randrange(_PARTS), below(draft, _PARTS), draft.scalar(draft.rng.randrange(_PARTS)))
        return tile.at([row, column.name])

    def value() -> str:
        return draft.pick(place(source), place(target), f"{place(target)} + {place(source)}", "2")

    edge = draft.pick(column.extent // 2, draft.rng.randrange(column.extent))
    test = draft.pick(f"{column.name} < {edge}", f"{column.name} >= {draft.scalar(edge)}", f"{place(source)} > 0")
    form, stored = draft.pick("store", "store", "select", "arms", "atomic", "loop"), place(target)
    if form == "arms":
        for header in (f"if {test}", "else"):
            with draft.block(header):
                draft.write(f"{stored} = {value()}")
    elif form == "loop":
        total, step = draft.name("v"), draft.name("r")
        draft.write(f"{total} = T.alloc_var('float32', T.cast({value()}, 'float32'))")
        with draft.block(f"for {step} in range({draft.pick(_PARTS, draft.scalar(draft.rng.randrange(_PARTS)))})"):
            draft.write(f"{draft.pick(total, total, stored)} += {draft.pick(source, target).at([step, column.name])}")
        draft.write(f"{place(target)} = {total}")
    else:
        lines = {
            "select": f"{stored} = {value()} if {test} else 1",
            "atomic": f"T.atomic_add({place(sums)}, {value()})",
        }
        with draft.block(f"if {test}") if draft.chance(0.25) else nullcontext():
            draft.write(lines.get(form, f"{stored} = {value()}"))


def interleaved(draft: Draft) -> None:
    """Each iteration has a few neighbouring elements, which it names one by one, in any order."""
    stride, dtype, count = draft.pick(2, 2, 4), draft.pick(*_DTYPES), draft.threads * draft.pick(1, 2, 4)
    has_rows = draft.chance(0.4)
    shape = (count, stride) if has_rows else (count * stride,)
    source, target = window(draft, "in", shape, dtype), window(draft, "in_out", shape, dtype)
    held = allocate_whole(draft, (count,), dtype, "fragment") if draft.chance(0.4) else None
    j, length = draft.name("j"), count if held else draft.pick(count, draft.scalar(count - draft.pick(0, 3)))

    def element(tile: Tile, part: int) -> str:
        return tile.at([j, part] if has_rows else [f"{stride} * {j} + {part}"])

    def parts() -> list[int]:
        return draft.rng.sample(range(stride), draft.pick(stride, stride, stride, stride - 1))

    with draft.block(f"for {j} in T.Parallel({length})"):
        values = []
        for tile in draft.pick([source], [source, target], [target]):
            for part in parts():
                values.append(draft.name("v"))
                draft.write(f"{values[-1]} = {element(tile, part)}")
        if held:
            draft.write(f"{held.at([j])} = {values[0]}")
        for part in parts() + parts()[: draft.pick(0, 0, 1)]:
            late = element(draft.pick(source, target), draft.rng.randrange(stride))
            with draft.block(f"if {draft.pick(*values)} > 0") if draft.chance(0.08) else nullcontext():
                draft.write(f"{element(target, part)} = {late if draft.chance(0.1) else draft.pick(*values)}")
    if held:
        tiles.store(draft, held)


def offset_rows(draft: Draft) -> None:
    """Rows that start where a counter, an argument, a variable or a table says, and may be aligned or not."""
    dtype, rows = draft.pick(*_DTYPES, "int8"), draft.pick(1, 2, 3)
    width = draft.pick(64, 256, 520, 1024, 1027, 2048)
    if is_long_fragment := draft.chance(0.2):
        dtype, rows, width = draft.pick("float16", "bfloat16", "int8"), 1, draft.pick(2051, 4096, 4099)
    shape = (rows, width + draft.pick(0, 1, 8, 19, 64))
    (source,), (target,) = (block_tiles(draft, role, shape, dtype) for role in ("in", "out"))
    grain = draft.pick(1, 1, 2, 8, 16)
    start = draft.pick("0", draft.scalar(draft.pick(0, 3, 8, 16, -8)), table_entry(draft), f"{below(draft, 4)}")
    start = f"({start}) * {grain}"
    if draft.chance(0.4):
        draft.write(f"{(held := draft.name('v'))} = T.alloc_var('int32', {draft.pick(start, 16)})")
        draft.write(f"{held} += {draft.pick(start, 8, 1)}")
        start = held
    source, target = (
        source.part([0, start], (rows, width)),
        target.part([0, draft.pick(0, start, start)], (rows, width)),
    )
    if is_long_fragment or draft.chance(0.4):
        scope = "fragment" if is_long_fragment else draft.pick("shared", "fragment")
        tiles.copy(draft, source, source := allocate_whole(draft, source.shape, dtype, scope))
    with lanes.parallel(draft, (rows, width)) as names:
        draft.write(f"{target.at(names)} {draft.pick('=', '=', '+=')} {source.at(names)}")


def row_copies(draft: Draft) -> None:
    """A gather or a scatter by a copy for each row, which may depend on the one before."""
    rows, width, dtype = draft.pick(4, 16, 24), draft.pick(8, 32, 64, 70), draft.pick(*_DTYPES)
    table, far = window(draft, "table", (rows,), "int32"), window(draft, "in_out", (rows, width), dtype)
    draft.write(f"T.fill({(near := allocate_whole(draft, (rows, width), dtype, 'shared'))}, 1)")
    i = draft.name("k")
    with draft.block(f"for {i} in range({draft.pick(rows, rows, f'{rows} - {below(draft, 3)}')})"):
        for _ in range(draft.pick(1, 1, 2)):
            choices = [i, i, i, f"{table.at([i])} % {rows}", f"({i} + 1) % {rows}", f"{i} // 2"]
            sides = draft.pick((far, near), (far, near), (near, far), (near, near))
            source, target = (it.part([draft.pick(*choices), 0], (None, width)) for it in sides)
            with draft.block(f"if {table.at([i])} >= 0") if draft.chance(0.3) else nullcontext():
                draft.write(f"T.copy({source}, {target})")
    tiles.store(draft, keep(draft, near))


def packed_runs(draft: Draft) -> None:
    """Each iteration stores a short run, such as the fields of a word, into rows that may be out of line."""
    dtype, rows, count = draft.pick(*_DTYPES, "int8"), draft.pick(1, 1, 2), draft.pick(1, 1, 3, 5, 8)
    width = max(draft.threads * draft.pick(8, 16, 32), 2200) // count + draft.pick(0, 0, 1)
    source = window(draft, "in", (rows, width), "int32")
    target = window(draft, "out", (rows, width * count), dtype)
    if draft.chance(0.6):
        tiles.copy(draft, source, source := allocate_whole(draft, source.shape, "int32", "fragment"))
    i, j, k, word = (draft.name(it) for it in "ijkw")
    with draft.block(f"for {i}, {j} in T.Parallel({rows}, {width})"):
        draft.write(f"{word} = {source.at([i, j])}")
        with draft.block(f"for {k} in range({count})"):
            field = f"T.cast((({word} >> {k} * 3) & 7) - {draft.pick(0, 4)}, 'float32')"
            draft.write(f"{target.at([i, f'{j} * {count} + {k}'])} = T.cast({field}, {dtype!r})")
