"""Scalar expressions over whatever is in scope. Each depends on something that only the device knows."""

from collections.abc import Sequence

from .draft import Counter, Draft, Tile
from .storage import any_dtype, dtype_bytes, table_entry, window


def index(draft: Draft, extent: int, taken: Sequence[str] = ()) -> str:
    """An integer from 0 up to, but short of, `extent`. Mostly it is a lane counter that is not yet `taken`."""
    lanes = [lane for lane in draft.scope.lanes if lane.name not in taken] or draft.scope.lanes or draft.scope.counters
    name, count = draft.pick(*([lane for lane in lanes if lane.extent == extent] or lanes))
    if count <= extent and not draft.odd():
        return name
    if draft.odd(0.4):
        return draft.pick(f"{integer(draft, 1)} % {extent}", f"T.clamp({integer(draft, 1)}, 0, {extent - 1})")
    divisor = max(draft.pick(2, 3, 4, 8), -(-count // extent))
    return draft.pick(
        f"{name} % {extent}",
        f"({name} + {draft.pick(1, 2, extent // 2, draft.rng.randrange(extent))}) % {extent}",
        f"({name} - {draft.pick(*draft.scope.counters).name}) % {extent}",
        f"({name} ^ 1)" if count <= extent and extent % 2 == 0 else f"{name} * 3 % {extent}",
        f"({extent - 1} - {name})" if count <= extent else f"T.min({name}, {extent - 1})",
        f"{name} // {divisor}",
        str(draft.pick(0, extent - 1, draft.rng.randrange(extent))),
    )


def element(draft: Draft, tile: Tile) -> str:
    indices: list[str] = []
    for side in tile.shape:
        indices.append(index(draft, side, indices))
    return tile.at(indices)


def widened(load: str, dtype: str) -> str:
    """Arithmetic in 8 bits, or without a sign, would soon leave the dtype's range."""
    if dtype_bytes(dtype) > 1 and not dtype.startswith("u"):
        return load
    return f"T.cast({load}, {'float32' if dtype.startswith('float') else 'int32'!r})"


def load(draft: Draft) -> str:
    lanes: list[Counter] = draft.scope.lanes[-2:]
    if draft.scope.tiles and draft.chance(0.8):
        extents = {lane.extent for lane in draft.scope.lanes}
        fitting = [tile for tile in draft.scope.tiles if extents >= set(tile.shape)]
        tile = draft.pick(*(fitting if fitting and not draft.odd(0.5) else draft.scope.tiles)[-4:])
    else:
        tile = window(draft, "in", tuple(lane.extent for lane in lanes) or (4,), any_dtype(draft))
    return widened(element(draft, tile), tile.dtype)


def integer(draft: Draft, depth: int = 2) -> str:
    """An int32 or an int64, of either sign."""
    scope = draft.scope
    if depth == 0 or draft.chance(0.15):
        if draft.chance(0.15):
            return f"T.cast({load(draft)}, 'int32')"
        if draft.chance(0.1):
            return draft.scalar(draft.rng.randint(-9, 9), draft.pick("int32", "int32", "int64"))
        if draft.chance(0.1):
            return table_entry(draft)
        return draft.pick(*(counter.name for counter in (*scope.counters, *scope.lanes * 3)), *scope.integers * 2)
    a, constant = integer(draft, depth - 1), draft.pick(1, 2, 2, 3, 4, 4, 5, 6, 7, 8, 12, 16, 32)
    signed = draft.pick(constant, constant, -constant)
    match draft.pick("linear", "linear", "divided", "divided", "pair", "pair", "bits", "other"):
        case "linear":
            return draft.pick(f"({a} - {constant})", f"({constant} - {a})", f"({a} * {signed} + {draft.pick(0, 1, 5)})")
        case "divided":
            divisor = f"({integer(draft, 0)} % 3 * 2 - 3)" if draft.chance(0.15) else signed
            divisor = f"(1 << {integer(draft, 0)} % 4)" if draft.chance(0.1) else divisor
            calls = (f"T.{name}({a}, {divisor})" for name in ("truncdiv", "truncmod"))
            floored = (f"({a} {op} {divisor})" for op in ("//", "%", "//", "%"))
            return draft.pick(*calls, *floored, f"T.ceildiv({a}, {constant})")
        case "pair":
            b = integer(draft, depth - 1)
            scaled = (f"({a} * {signed} + {b})", f"({a} * ({b} % 3 - 1))")
            return draft.pick(f"({a} + {b})", f"({a} - {b})", *scaled, f"T.min({a}, {b})", f"T.max({a}, {b})")
        case "bits":
            masked = f"({a} {draft.pick('&', '|', '^')} {draft.pick(signed, constant - 1, integer(draft, 0))})"
            return draft.pick(masked, masked, f"({a} {draft.pick('<<', '>>')} {draft.pick(1, 2, 3)})", f"(~{a})")
    return draft.pick(f"(-{a})", f"T.abs({a})", f"({a} if {condition(draft, 0)} else {signed})")


def condition(draft: Draft, depth: int = 1) -> str:
    if depth and draft.chance(0.25):
        a, b = condition(draft, depth - 1), condition(draft, depth - 1)
        return draft.pick(f"({a} and {b})", f"({a} or {b})", f"(not {a})")
    comparison = draft.pick("<", "<=", ">", ">=", "!=")
    match draft.pick("bound", "bound", "parity", "pair", "data"):
        case "bound":
            name, extent = draft.pick(*(draft.scope.lanes or draft.scope.counters))
            return f"{name} {comparison} {draft.rng.randrange(extent)}"
        case "parity":
            return f"{integer(draft, depth)} % {draft.pick(2, 3)} {draft.pick('==', '!=')} 0"
        case "pair":
            return f"{integer(draft, depth)} {comparison} {integer(draft, depth)}"
    return f"{load(draft)} {comparison} {draft.pick(0, 1)}"


def edge(draft: Draft, depth: int = 1) -> str:
    """A linear condition on the lanes, which cuts some tiles and leaves others wholly on one side."""
    if depth and draft.chance(0.3):
        a, b = edge(draft, depth - 1), edge(draft, depth - 1)
        return draft.pick(f"({a} and {b})", f"({a} or {b})", f"(not {a})")

    def position(lane: Counter, counter: Counter) -> Counter:
        scale = draft.pick("", "", "", "2 * ") if draft.odd(2) else ""
        return Counter(f"{counter.name} * {lane.extent} + {scale}{lane.name}", counter.extent * lane.extent)

    lanes, counters = draft.rng.sample(draft.scope.lanes, len(draft.scope.lanes)), draft.scope.counters
    left = position(lanes[0], draft.pick(counters[-1], draft.pick(*counters)))
    # Next to a tile's border, an error of one shows.
    border = draft.rng.randrange(0, left.extent + 1, lanes[0].extent) + draft.pick(-2, -1, -1, 0, 0, 1)
    bound = draft.pick(border, border, draft.rng.randrange(left.extent))
    right = draft.scalar(bound, draft.pick("int32", "int32", "int64")) if draft.chance(0.3) else bound
    if len(lanes) > 1 and draft.chance(0.6):
        right = f"{position(lanes[1], draft.pick(*counters)).name} + {draft.pick(0, 0, -1, 1, -2, right)}"
    return f"{left.name} {draft.pick('<', '<=', '>', '>=')} {right}"


def value(draft: Draft, depth: int = 2) -> str:
    """A whole number of any dtype, most likely a small one."""
    if depth == 0 or draft.chance(0.2):
        if draft.chance(0.75):
            return load(draft)
        if draft.chance(0.1):
            return draft.scalar(draft.pick(-2, 3), "float32")
        return f"({integer(draft, draft.pick(1, 2, 3))} % {draft.pick(5, 7, 11)} - 2)"
    a = value(draft, depth - 1)
    match draft.pick("pair", "pair", "pair", "select", "single"):
        case "pair":
            b = value(draft, depth - 1)
            product = f"({a} * T.clamp({b}, -2, 2))"
            return draft.pick(f"({a} + {b})", f"({a} - {b})", product, f"T.max({a}, {b})", f"T.min({a}, {b})")
        case "select":
            test, b = condition(draft), draft.pick(value(draft, depth - 1), "0", "-1.0")
            return draft.pick(f"T.if_then_else({test}, {a}, {b})", f"({a} if {test} else {b})")
    return draft.pick(
        f"({a} * {draft.pick(2, -1, 2.0)})",
        f"({a} + {draft.pick(1, -2, 1.0)})",
        f"T.abs({a})",
        f"T.cast({a}, {draft.pick('float16', 'bfloat16', 'float32', 'float64', 'int16', 'int64')!r})",
        f"T.{draft.pick('floor', 'ceil', 'trunc', 'round')}({a} * 0.5)",
        f"T.cast({a} * 0.75, 'int32')",
    )


def stored(draft: Draft, dtype: str, depth: int = 2) -> str:
    """A value that this dtype can take."""
    result = value(draft, depth)
    return f"T.cast({result}, 'int32')" if dtype.startswith("u") or dtype == "int8" else result
