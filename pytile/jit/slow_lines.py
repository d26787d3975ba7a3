"""Weighs the slow paths that the passes took, and adds the accesses that the cost model finds slow."""

from collections.abc import Iterator, Sequence

from pytile.analysis.cost.demand import Waste
from pytile.analysis.cost.estimate import rough_estimate
from pytile.analysis.cost.lines import share_on_chip, wasteful_accesses
from pytile.errors import COSTLY, SlowPath
from pytile.passes import synchronized
from pytile.passes.history import History

_MOST_WEIGHED = 16  # lines of a function; any more are taken to be costly


def weighed(slow_paths: Sequence[SlowPath], histories: Sequence[History]) -> Iterator[SlowPath]:
    estimates = [rough_estimate(synchronized(it), it.setting.target, it.setting.facts) for it in histories]
    for number, path in enumerate(slow_paths):
        shares = (share_on_chip(it, (path.file, path.line)) for it in estimates)
        yield path._replace(share=max(shares)) if number < _MOST_WEIGHED else path
    # The model's banks and sectors are NVIDIA's.
    for found in (it for it, history in zip(estimates, histories, strict=True) if not history.setting.target.is_amd):
        for waste, share in wasteful_accesses(found):
            at = waste.location
            if at and share >= COSTLY and not any((at.file, at.line) == (it.file, it.line) for it in slow_paths):
                yield SlowPath(_described(waste), at.file, at.line, share)


def _described(waste: Waste) -> str:
    name, access = waste.buffer.name, {"read": "loads from", "write": "stores to", "atomic": "atomics on"}[waste.mode]
    if waste.buffer.scope == "shared":
        return (
            f"these {access} {name} have {waste.factor:.0f}-way bank conflicts; "
            "pad its rows, or let neighbouring threads take neighbouring elements"
        )
    return (
        f"these {access} {name} are not coalesced, and cost {waste.factor:.0f} times what they need; "
        "let neighbouring threads take neighbouring elements, or stage the tile in shared memory"
    )
