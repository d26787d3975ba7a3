"""Parallel loops whose iterations conflict on an element, or only seem to."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext

from ...reference.conflicts import MOST_SERIALIZED
from .. import lanes, scalars, tiles
from ..draft import Counter, Draft, Tile
from ..storage import allocate, allocate_whole, below, keep, window

_TABLE_SPAN = 12  # a table's entries are from -2 to 9
_MOST_BINS = 600


def _counters(draft: Draft, most: int) -> list[Counter]:
    """Of a loop of at most so many iterations."""
    m, n, _ = draft.sides
    shape = draft.pick((m, n), (draft.pick(2, 3, 8), n), (m,), (draft.threads,), (draft.rng.randint(2, 300),))
    while math.prod(shape) > most:
        shape = tuple((side + 1) // 2 if side == max(shape) else side for side in shape)
    return [Counter(draft.name(letter), side) for letter, side in zip("ij", shape, strict=False)]


def _flat(counters: list[Counter]) -> Counter:
    first, *others = counters
    for name, extent in others:
        first = Counter(f"({first.name} * {extent} + {name})", first.extent * extent)
    return first


def _index(draft: Draft, counters: list[Counter], may_vary: bool) -> Counter:
    """One that may repeat. Unless it `may_vary`, it is arithmetic of constants, loop variables and block indices."""
    (i, rows), (j, columns), (flat, count) = counters[0], counters[-1], _flat(counters)
    block, blocks = draft.pick(*draft.scope.counters, max(draft.grid, key=lambda it: it.extent))
    hop, size = draft.rng.randint(1, columns + 1), draft.pick(2, 7, 16, columns, columns + 1, min(count, _MOST_BINS))
    stride = draft.scalar(hop) if may_vary and draft.chance(0.5) else hop
    forms = [
        (f"{i} * {stride} + {j}", (rows - 1) * hop + columns),
        (f"{flat} // {stride}", (count - 1) // hop + 1),
        (f"{flat} % {stride}", hop),
        (f"({block} * {count} + {flat}) // {hop} % {size}", size),
        (f"{j} * ({block} + 1) % {columns}", columns),
        (f"{i} * {columns} + {j} * ({blocks - 1} - {block}) % {columns}", rows * columns),
        (f"({i} + {block}) % {size}", size),
        (f"T.abs({j} - {hop})", max(hop + 1, columns)),
        (f"T.min({flat}, {size - 1})", size),
        (f"({i} {draft.pick('^', '*', '&')} {j}) % {size}", size),
        (draft.pick(i, j), max(rows, columns)),
        ("0", 1),
    ]
    if may_vary and draft.chance(0.5):
        used = draft.pick(counters, counters, counters[:1], counters[-1:])
        entry = window(draft, "table", tuple(it.extent for it in used), draft.pick("int32", "int32", "int64", "int8"))
        bin_ = f"T.cast({entry.at([it.name for it in used])}, 'int32')"
        forms = [
            (f"{bin_} + 2", _TABLE_SPAN),
            (f"{bin_} % {size}", size),
            (f"T.clamp({bin_}, 0, {size - 1})", size),
            (f"({bin_} + 2) * {hop} + {j}", (_TABLE_SPAN - 1) * hop + columns),
            (f"{flat} + {bin_} % 2", count + 1),
        ]
    text, extent = draft.pick(*forms[:3] * may_vary, *forms)
    return Counter(text, extent) if extent <= _MOST_BINS else Counter(f"({text}) % {_MOST_BINS}", _MOST_BINS)


def _spelled(draft: Draft, index: str, may_be_variable: bool) -> str:
    """As it is, or by way of a name or a variable."""
    if index.isdigit() or draft.chance(0.6):
        return index
    name = draft.name("x")
    is_variable = may_be_variable and draft.chance(0.4)
    draft.write(f"{name} = T.alloc_var('int32', {index})" if is_variable else f"{name} = {index}")
    return name


def _update(draft: Draft, place: str, op: str, value: str) -> None:
    sums = [f"{place} += {value}"] * 3 + [f"{place} -= {value}", f"{place} = {place} + {value}"]
    extremes = [f"{place} = T.{op}({place}, {value})"] * 2 + [f"{place} = T.{op}({value}, {place})"]
    draft.write(draft.pick(*(sums if op == "sum" else extremes)))


def _perhaps_guarded(draft: Draft):
    name, extent = draft.pick(*draft.scope.lanes)
    test = draft.pick(scalars.condition(draft), f"{name} == {draft.pick(0, extent - 1)}")
    return draft.block(f"if {test}") if draft.chance(0.3) else nullcontext()


@contextmanager
def _within(draft: Draft, counters: list[Counter]) -> Iterator[None]:
    """Sequential loops, inside a parallel one."""
    with ExitStack() as loops:
        for counter in counters:
            loops.enter_context(draft.block(f"for {counter.name} in range({counter.extent})")).lanes.append(counter)
            lanes.hide_accumulators(draft.scope)
        yield


def _started(draft: Draft, shape: tuple[int, ...], dtype: str) -> Tile:
    """A tile with values, which no other block uses."""
    scope = draft.pick("shared", "shared", "fragment", "global")
    if scope == "global":
        return window(draft, "in_out", shape, dtype)
    if draft.chance(0.5):
        return tiles.new_tile(draft, shape, dtype, scope)
    draft.write(f"T.fill({(tile := allocate(draft, shape, dtype, scope))}, {draft.pick(0, 0, 1)})")
    return keep(draft, tile)


def _show(draft: Draft, tile: Tile) -> None:
    if tile.scope != "global":
        tiles.store(draft, tile)


def _most_iterations(draft: Draft, in_all: int) -> int:
    return max(2, in_all // (draft.scope.iterations * math.prod(it.extent for it in draft.grid)))


def scatter(draft: Draft) -> None:
    """Histograms and overlap-add, in which every update counts."""
    counters = _counters(draft, min(2048, _most_iterations(draft, 60_000)))
    inner = [Counter(draft.name("r"), draft.pick(2, 3, 5))] * draft.chance(0.25)
    keeps_rows = len(counters) == 2 and counters[0].extent <= 8 and draft.chance(0.4)
    indices = [_index(draft, [*counters[keeps_rows:], *inner], draft.chance(0.7)) for _ in range(draft.pick(1, 1, 2))]
    if draft.chance(0.15):
        indices = [indices[0], Counter(f"{indices[0].name} + 1", indices[0].extent + 1)]
    shape = (*[counters[0].extent] * keeps_rows, max(it.extent for it in indices))
    dtype = draft.pick("int32", "int32", "float32", "float32", "int64", "float16", "int16", "float64")
    target, op = _started(draft, shape, dtype), draft.pick("sum", "sum", "sum", "max", "min")
    with lanes.over(draft, counters, may_vary=target.scope != "fragment"), _within(draft, inner):
        lanes.hide(draft.scope, target)
        for index in indices:
            with _perhaps_guarded(draft):
                place = target.at([*[counters[0].name] * keeps_rows, _spelled(draft, index.name, True)])
                value = draft.pick(1, scalars.value(draft, 0), scalars.value(draft, 1))
                if draft.chance(0.2):
                    draft.write(f"{(old := draft.name('x'))} = {place}")
                    draft.write(f"{place} = " + (f"{old} + {value}" if op == "sum" else f"T.{op}({old}, {value})"))
                else:
                    _update(draft, place, op, value)
    _show(draft, target)


def running_totals(draft: Draft) -> None:
    """Sequential loops around a parallel one that updates a fragment, which they may also read."""
    steps = [Counter(draft.name("k"), draft.pick(2, 3, 4)) for _ in range(draft.pick(1, 2))]
    counters = _counters(draft, min(2048, _most_iterations(draft, 8000)))
    (i, rows), (j, _), run, size = counters[0], counters[-1], draft.pick(1, 2, 4, 8), draft.pick(2, 4, 8)
    digits = [("0", 1), (i, rows), (f"{j} // {run} % {size}", size), (f"{i} % 2 * {size} + {j} % {size}", 2 * size)]
    at = [*draft.rng.sample(steps, draft.pick(0, 1)), Counter(*draft.pick(digits[0], *digits))]
    shape, dtype = tuple(it.extent for it in at), draft.pick("int32", "float32")
    target, op = allocate_whole(draft, shape, dtype, "fragment"), draft.pick("sum", "sum", "max", "min")
    draft.write(f"T.fill({keep(draft, target)}, {draft.pick(0, 1)})")
    with ExitStack() as loops:
        for step in steps:
            loops.enter_context(draft.block(f"for {step.name} in range({step.extent})"))
            draft.scope.counters += [step]
            if draft.chance(0.15):
                _show(draft, target)
            if draft.chance(0.2):
                loops.enter_context(draft.block(f"if {step.name} {draft.pick('>', '!=', '==')} 1"))
        with lanes.over(draft, counters, may_vary=False), _perhaps_guarded(draft):
            lanes.hide(draft.scope, target)
            _update(draft, target.at([it.name for it in at]), op, scalars.value(draft, 1))
            for _ in range(draft.pick(0, 0, 1, 2)):
                last = draft.pick(at[-1].name, "0", f"{at[-1].extent - 1} - ({at[-1].name})")
                with _perhaps_guarded(draft):
                    _update(draft, target.at([*(it.name for it in at[:-1]), last]), op, scalars.value(draft, 1))
    _show(draft, target)


def _places_in_line(draft: Draft, counters: list[Counter]) -> list[list[Counter]]:
    (flat, count), shift = _flat(counters), draft.pick(1, 1, 2, 4, 32, 33)
    near = [(flat, count), (f"{flat} + {shift}", count + shift), (f"{count - 1} - {flat}", count)]
    near += [(f"({flat} + {draft.pick(shift, draft.pick(*draft.grid).name)}) % {count}", count)]
    return [[it] for it in draft.rng.sample([*map(Counter._make, near), _index(draft, counters, False)], 3)]


def _places_in_plane(draft: Draft, counters: list[Counter]) -> list[list[Counter]]:
    """As in a stencil or a transposition, where only some of the loop's axes carry the conflict."""

    def near(counter: Counter) -> Counter:
        (name, extent), shift = counter, draft.pick(1, 1, 2)
        others = [(f"{name} + {shift}", extent + shift), (f"{extent - 1} - {name}", extent), (f"{name} // 2", extent)]
        return Counter(*draft.pick(counter, counter, others[0], *others))

    orders = (draft.rng.sample(counters, len(counters)) if draft.chance(0.2) else counters for _ in range(3))
    return [[near(first), near(_flat(others))] for first, *others in orders]


def in_order(draft: Draft) -> None:
    """Conflicts that can be derived from the indices, and so give what the iterations do in order."""
    inner = [Counter(draft.name("r"), 2)] * draft.chance(0.2)
    counters = _counters(draft, _most_iterations(draft, MOST_SERIALIZED // 2))
    work = []
    for _ in range(draft.pick(1, 1, 1, 2)):
        is_plane = len(counters) > 1 and draft.chance(0.7)
        places = (_places_in_plane if is_plane else _places_in_line)(draft, counters + inner)
        shape = tuple(max(it.extent for it in axis) for axis in zip(*places, strict=True))
        work.append((_started(draft, shape, draft.pick("int32", "int32", "float32")), places, draft.name("v")))
        if draft.chance(0.3):
            draft.write(f"{work[-1][2]} = T.alloc_var({work[-1][0].dtype!r})")
    targets = [target for target, *_ in work]
    with lanes.over(draft, counters, all(it.scope != "fragment" for it in targets)), _within(draft, inner):
        lanes.hide(draft.scope, *targets)
        for target, places, old in work:
            with _perhaps_guarded(draft):
                _conflict(draft, [target.at([_spelled(draft, it.name, False) for it in at]) for at in places], old)
    for target in targets:
        _show(draft, target)


def _conflict(draft: Draft, places: list[str], old: str) -> None:
    first, second, third = places
    a, b = (f"T.cast({scalars.value(draft, 0)}, 'int32')" for _ in range(2))
    mark = f"{_flat(draft.scope.lanes).name} % 7"
    for line in draft.pick(
        [f"{first} = {second} {draft.pick('+', '-')} {a}"],
        [f"{first} = T.max({second}, {third}) + {a}"],
        [f"{first} += T.clamp({second}, -2, 2) + {a}"],
        [f"{first} = {a} + {mark}", f"{second} = {b} - {mark}"],
        [f"{first} += {a}", f"{second} = T.max({second}, {b})"],
        [f"{old} = {first}", f"{first} = {second}", f"{second} = {old}"],
        [f"{old} = {first}", f"{first} = {old} + {a}", f"{old} = {second}", f"{second} = {old} + {b}"],
    ):
        draft.write(line)


def reducer(draft: Draft) -> None:
    """Rounds of updates, from parallel loops and from threads, directly and through aliases."""
    op, dtype = draft.pick("sum", "sum", "sum", "max", "min"), draft.pick("int32", "float32")
    plans = []
    for _ in range(draft.pick(1, 1, 2)):
        is_parallel = draft.chance(0.7)
        counters = _counters(draft, 1024) if is_parallel else [Counter(draft.name("tx"), draft.threads)]
        index = _index(draft, counters, draft.chance(0.8))
        plans.append((counters, index if is_parallel or index.extent < 9 else Counter(f"({index.name}) % 5", 5)))
    most = 200 if all(counters[0].name[0] == "i" for counters, _ in plans) else 8  # threads have partial results
    rows, columns = draft.pick(1, 1, 2), min(most, max(index.extent for _, index in plans))
    name, shape = draft.name("red"), (rows, columns)[rows == 1 :]
    draft.allocations.append(f"{name} = T.alloc_reducer({shape}, {dtype!r}, op={op!r})")
    draft.bytes["fragment"] += 4 * rows * columns * (draft.threads if most == 8 else 1)
    total = Tile(name, dtype, "fragment", shape, ("0",) * len(shape), tuple(range(len(shape))), is_whole=True)
    round_ = Counter(draft.name("k"), draft.pick(1, 2, 2, 3))
    with draft.block(f"for {round_.name} in range({round_.extent})") if round_.extent > 1 else nullcontext():
        draft.scope.counters += [round_] * (round_.extent > 1)
        if draft.chance(0.25):
            tiles.copy(draft, window(draft, "in", shape, dtype), total)
        else:
            starts = [f"T.fill({name}, 1)", f"T.clear({name})", *[f"T.reducer_init({name})"] * (op == "sum")]
            draft.write(draft.pick(*starts))
        for counters, index in plans:
            _contribute(draft, total, op, counters, index.name if index.extent <= most else f"({index.name}) % {most}")
        test = draft.pick(scalars.condition(draft), f"{draft.scope.counters[-1].name} % 2 == 1")
        with draft.block(f"if {test}") if draft.chance(0.25 * round_.extent) else nullcontext():
            out = window(draft, "out", shape, dtype)
            into = draft.pick(f"({name}, {out})", f"({name})")
            draft.write(f"T.finalize_reducer{into}")
            if into == f"({name})":
                tiles.copy(draft, total, out)


def _contribute(draft: Draft, total: Tile, op: str, counters: list[Counter], index: str) -> None:
    alias, row = draft.name("alias"), [draft.rng.randrange(total.shape[0])] * (len(total.shape) - 1)
    form = draft.pick("direct", "direct", "slice", "reshaped", "macro")
    if form == "slice":
        draft.write(f"{alias} = {total.name}[{', '.join(map(str, [*row, ':']))}]")
    elif form == "reshaped":
        draft.write(f"{alias} = T.reshape({total.name}, ({total.size},))")
    elif form == "macro":
        with draft.block(f"def {alias}(place: T.Ref, value)"):
            _update(draft, "place", op, "value")
    is_parallel = counters[0].name[0] == "i"
    with lanes.over(draft, counters) if is_parallel else lanes.bare(draft, counters[0]), _perhaps_guarded(draft):
        draft.scope.tiles = [it for it in draft.scope.tiles if is_parallel or it.scope != "fragment"]
        at, value = _spelled(draft, index, True), scalars.value(draft, draft.pick(0, 1))
        places = {"slice": f"{alias}[{at}]", "reshaped": f"{alias}[{sum(row) * total.shape[-1]} + ({at})]"}
        place = places.get(form, total.at([*row, at]))
        if form == "macro":
            draft.write(f"{alias}({place}, {value})")
        elif draft.chance(0.3):
            draft.write(f"T.reducer_update({place}, {value})")
        else:
            _update(draft, place, op, value)


def long_loop(draft: Draft) -> None:
    """A loop of run-time length, which is longer than the fragment that it indexes."""
    width = draft.pick(draft.sides[1], draft.threads, 32, 64)
    most = width * draft.pick(2, 3, 5) + draft.pick(0, 0, 7)
    held = keep(draft, allocate_whole(draft, (width,), draft.pick("int32", "float32"), "fragment"))
    tiles.load(draft, held)
    out, (i, row, column) = window(draft, "out", (most,), held.dtype), map(draft.name, "ixx")
    length = draft.pick(draft.scalar(most), draft.scalar(most - 3), f"{most} - {below(draft, 4)}")
    with draft.block(f"for {i} in T.Parallel({length})") as scope:
        scope.lanes, scope.tiles = [Counter(i, most)], [it for it in scope.tiles if it.scope != "fragment"]
        draft.write(f"{row} = {i} // {width}")
        forms = [f"{i} - {row} * {width}", f"{i} - {width} * ({i} // {width})", f"{i} % {width}"]
        draft.write(f"{column} = {draft.pick(*forms, f'T.min({i}, {width - 1})', f'{i} // {-(-most // width)}')}")
        load = draft.pick(*[held.at([column])] * 3, f"({held.at([i])} if {i} < {width} else 1)")
        draft.write(f"{out.at([i])} = {load} + {scalars.value(draft, 0)}")
