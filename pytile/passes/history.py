"""The IR after each pass, which is kept only for a caller that asks."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import field

from pytile.ir.function import Kernel
from pytile.ir.records import record
from pytile.passes.place import Setting


@record(frozen=False)
class History:
    traced: Kernel
    setting: Setting
    after: dict[str, Kernel] = field(default_factory=dict)  # by pass, in order


_KEPT: ContextVar[dict[Kernel, History] | None] = ContextVar("histories", default=None)


@contextmanager
def recording() -> Iterator[dict[Kernel, History]]:
    """Gives the history of each kernel that is lowered within, by its traced form."""
    kept = {} if (outer := _KEPT.get()) is None else outer
    token = _KEPT.set(kept)
    try:
        yield kept
    finally:
        _KEPT.reset(token)


def begin(kernel: Kernel, setting: Setting) -> History:
    history = History(kernel, setting)
    if (kept := _KEPT.get()) is not None:
        kept[kernel] = history
    return history
