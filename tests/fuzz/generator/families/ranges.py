"""Shared tiles that pass from one thread range to another, with no barrier of the author's."""

from contextlib import AbstractContextManager, nullcontext

from .. import tiles
from ..draft import Draft
from ..storage import allocate_whole, window

_WARPGROUP = 128


def range_hand_off(draft: Draft) -> None:
    shape, dtype = draft.pick((512,), (8, 64), (24, 20), (4, 16)), draft.pick("float32", "float16", "int32")
    filled = [allocate_whole(draft, shape, dtype, "shared")]
    with _any_range(draft):
        tiles.copy(draft, window(draft, "in", shape, dtype), filled[0])
    for _ in range(draft.pick(1, 2, 3)):
        with _any_range(draft):
            for _ in range(draft.pick(1, 2)):
                source, target = draft.pick(*filled), draft.pick(*filled)
                if draft.chance(0.3):
                    target = window(draft, "out", shape, dtype)
                elif draft.chance(0.5):
                    filled.append(target := allocate_whole(draft, shape, dtype, "shared"))
                names = [draft.name("i") for _ in shape]
                mirrored = [f"{extent - 1} - {name}" for extent, name in zip(shape, names, strict=True)]
                read = source.at(names if source is target else draft.pick(names, mirrored, mirrored))
                with draft.block(f"for {', '.join(names)} in T.Parallel({', '.join(map(str, shape))})"):
                    draft.write(f"{target.at(names)} = {read} + 1")
    for tile in filled:
        with _any_range(draft):
            tiles.copy(draft, tile, window(draft, "out", shape, dtype))


def _any_range(draft: Draft) -> AbstractContextManager[object]:
    groups = draft.threads // _WARPGROUP
    return draft.block(f"with T.ws({draft.rng.randrange(groups)})") if groups and draft.chance(0.85) else nullcontext()
