"""Finds bounds and a divisor of all that each integer variable or local array ever holds, such as a tile's offset."""

import math
from collections.abc import Mapping
from dataclasses import replace

from pytile.ir.arithmetic.intervals import Bounds, Contents
from pytile.ir.dtypes import EXACT
from pytile.ir.effects import exposed
from pytile.ir.expressions import Buffer
from pytile.ir.function import Kernel
from pytile.ir.statements import Store
from pytile.ir.walk import statements
from pytile.passes.place import Setting, find

_LARGEST_DIVISOR = 1024  # a power of two, since those alone survive an overflow
_MOST_ROUNDS = 6  # each follows a chain of variables by one more link


def bound_variables(kernel: Kernel, setting: Setting) -> Kernel:
    """Starts from the largest divisor, and lowers each until, given them all, every store keeps its own."""
    stored = (it.buffer for it in statements(kernel.body) if isinstance(it, Store))
    if not (candidates := [it for it in dict.fromkeys(stored) if it.scope == "local" and it.dtype in EXACT]):
        return kernel
    shown = exposed(*kernel.body)
    claims = {it: Contents(Bounds.of(it.dtype), _LARGEST_DIVISOR) for it in candidates if it.root not in shown}
    is_proved = False
    for _ in range(_MOST_ROUNDS):
        found = _stored(claims, replace(kernel, contents=tuple(claims.items())), setting)
        is_proved = is_proved or all(found[it].multiple == claims[it].multiple for it in claims)
        if found == claims:
            break
        # Bounds are narrowed only from claims that are known to hold.
        claims = found if is_proved else {it: claims[it]._replace(multiple=found[it].multiple) for it in claims}
    telling = ((it, known) for it, known in claims.items() if known != (Bounds.of(it.dtype), 1))
    return replace(kernel, contents=tuple(telling)) if is_proved else kernel


def _stored(claims: Mapping[Buffer, Contents], kernel: Kernel, setting: Setting) -> dict[Buffer, Contents]:
    """A buffer starts as zeros on a GPU."""
    found = {buffer: Contents(Bounds(0, 0), claim.multiple) for buffer, claim in claims.items()}
    for store, place in find(Store, kernel, setting):
        if known := found.get(store.buffer):
            bounds = place.facts.bounds(store.value)
            ends = (*known.bounds, *(bounds if bounds.fits(store.buffer.dtype) else Bounds.of(store.buffer.dtype)))
            multiple = math.gcd(known.multiple, place.facts.multiple(store.value))
            found[store.buffer] = Contents(Bounds(min(ends), max(ends)), multiple)
    return found
