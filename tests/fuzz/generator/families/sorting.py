"""Sorts and selections along any axis. The data's small integers give many ties."""

from .. import tiles
from ..draft import Draft, Tile
from ..storage import allocate, any_part, keep, window

_MOST_ELEMENTS = 4096  # a sort takes shared memory that the draft does not count


def selection(draft: Draft) -> None:
    source = tiles.any_tile(draft, lambda tile: tile.scope != "global")
    while source.size > _MOST_ELEMENTS or draft.chance(0.15):
        source = any_part(draft, source)
    axis, operation = draft.rng.randrange(len(source.shape)), draft.pick("reduce_arg", "topk", "topk", "sort")
    dim, length, is_falling = draft.pick(axis, axis - len(source.shape)), source.shape[axis], draft.chance(0.5)
    results: list[Tile] = []

    def output(dtype: str, *along: int) -> Tile:
        shape = (*source.shape[:axis], *along, *source.shape[axis + 1 :]) or (1,)
        scope = draft.pick("fragment", "fragment", "shared", "global")
        results.append(
            window(draft, "out", shape, dtype) if scope == "global" else allocate(draft, shape, dtype, scope)
        )
        return results[-1]

    if operation == "reduce_arg":
        first = output("int32", *[1] * draft.chance(0.3))
        draft.write(f"T.reduce_arg{'max' if is_falling else 'min'}({source}, {first}, dim={dim})")
    else:
        count = length if operation == "sort" else min(length, draft.pick(1, 2, 8, draft.rng.randint(1, length)))
        values = source if count == length and draft.chance(0.3) else output(source.dtype, count)
        indices = f", {output('int32', count)}" if draft.chance(0.8) else ""
        direction = f"{'descending' if operation == 'sort' else 'largest'}={is_falling}"
        draft.write(f"T.{operation}({source}, {values}{indices}, dim={dim}, {direction})")
        results += [source] * (values is source)
    for result in (it for it in results if it.scope != "global"):
        tiles.store(draft, keep(draft, result))
