"""Writes random programs.

The steps aim at valid programs without being sure of them. The reference has the last word: it tracks every value and
access, and any statement that races, rounds or reads what was never written is struck out.
"""

import ast
import random

from pytile import PassConfigKey

from ..edits import tidied, without_line
from ..program import Program
from ..reference import Invalid, interpret
from .blocks import Composer
from .draft import Counter, Draft

# Well under what each has, since the compiler needs some of its own, and the last step may overshoot.
SHARED_BYTES = {"sm_80": 48_000, "sm_89": 24_000, "sm_90a": 72_000}
_FRAGMENT_BYTES_PER_THREAD = 400
_HOPPER_SWITCHES = ("tl.disable_tma_lower", "tl.disable_wgmma", "tl.disable_warp_specialized")
_SCHEDULE_SWITCHES = [key.value for key in PassConfigKey if key.startswith("pytile.disable_")]
_MOST_STRUCK = 10


def generate(seed: int, target: str) -> str:
    rng = random.Random(seed)
    while True:
        source = tidied(ast.parse(_sketch(rng, target, _switches(seed, target))))
        for _ in range(_MOST_STRUCK):
            try:
                results = interpret(program := Program(source))
            except Invalid as error:
                source = without_line(source, error.line)
                continue
            if any((results[name] != program.contents(name)).any() for name in results):
                return source
            break


def _switches(seed: int, target: str) -> dict[str, bool]:
    """Each is drawn by itself, so that a new one changes nothing else in a seed's program."""
    keys = [*_HOPPER_SWITCHES * (target == "sm_90a"), *_SCHEDULE_SWITCHES]
    likelihood = random.Random(f"switches {seed}").choice([0, 0, 0.05, 0.25])
    return {key: True for key in keys if random.Random(f"{key} {seed}").random() < likelihood}


def _geometry(rng: random.Random, target: str) -> tuple[int, tuple[int, int, int]]:
    """The threads, and an M, N and K."""
    pick = rng.choice
    match pick(["warpgroups"] * (4 if target == "sm_90a" else 0) + ["warps", "warps", "odd", "odd"]):
        case "warpgroups":
            threads, m = pick([(128, 64)] * 5 + [(128, 128), (256, 128), (256, 128), (256, 64), (384, 192), (384, 64)])
            return threads, (m, pick([16, 24, 32, 32, 48, 64] if m <= 128 else [16, 32]), pick([16, 32, 32, 48, 64]))
        case "warps":
            threads, m = pick([(32, 16), (32, 32), (64, 32), (96, 48), (128, 16), (128, 32), (128, 64), (256, 64)])
            return threads, (m, pick([8, 16, 24, 32, 32, 40]), pick([16, 16, 32, 48]))
    threads = pick([1, 7, 16, 24, 32, 33, 48, 64, 96, 100, 128, 160, 192, 200, 256])
    longest = min(40, 4 + threads)
    return threads, tuple(pick([rng.randint(1, longest), rng.randint(2, 9), pick([4, 8, 16])]) for _ in range(3))


def _sketch(rng: random.Random, target: str, switches: dict[str, bool]) -> str:
    threads, sides = _geometry(rng, target)
    suits_hopper = target == "sm_90a" and threads % 128 == sides[0] % 64 == 0
    draft = Draft(rng, threads, sides, oddness=rng.choice([0.03, 0.1, 0.2, 0.4] + [0.03, 0.08] * suits_hopper))
    extents = draft.pick((1,), (2,), (2,), (3,), (2, 2), (1, 2), (2, 1, 2))
    draft.grid = [Counter(name, extent) for name, extent in zip(("bx", "by", "bz"), extents, strict=False)]
    draft.scope.counters = list(draft.grid)
    if len(extents) == 2 and draft.chance(0.4):
        draft.write(f"T.use_swizzle({draft.pick(1, 2, 8)})")
    limits = {"shared": SHARED_BYTES[target], "fragment": _FRAGMENT_BYTES_PER_THREAD * draft.threads}
    composer = Composer(draft, draft.pick(2, 3, 4, 6, 8), limits)

    def write() -> None:
        composer.steps(draft.pick(0, 0, 1, 2))
        centres = [composer.matmul] * (4 if suits_hopper else 2) + [composer.stream, composer.repeat, lambda: None]
        draft.pick(*centres)()
        composer.steps(composer.steps_left)

    composer.body(write)
    grid = ", ".join(draft.scalar(extent) if draft.odd(0.5) else str(extent) for extent in extents)
    launch = f"with T.Kernel({grid}, threads={draft.threads}) as ({', '.join(name for name, _ in draft.grid)})"
    return draft.source(target, switches, launch)
