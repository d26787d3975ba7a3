"""Messages from a running kernel."""

from __future__ import annotations

import os

from pytile.errors import CompileError
from pytile.ir.dtypes import FLOAT64, INT64, UINT64
from pytile.ir.expressions import Expr, Text
from pytile.ir.statements import If, Invoke
from pytile.language.control import kernels
from pytile.language.core.arrays import Array
from pytile.language.core.guards import guarded
from pytile.language.core.intrinsics import thread_number
from pytile.language.core.operands import as_source
from pytile.language.core.promotion import convert, negation, typed
from pytile.language.core.serial_loops import nested
from pytile.language.core.tile_expressions import Tile
from pytile.language.core.trace import current
from pytile.language.core.values import Index, Scalar, Value, condition, index, term
from pytile.language.storage.allocation import scratch
from pytile.language.threads.warps import WARPS_PER_GROUP, get_lane_idx, get_warp_idx
from pytile.language.tiles.copies import copy

_PLACE = "msg='%s' BlockIdx=(%d, %d, %d), ThreadIdx=(%d, %d, %d)"
_DIGITS = {64: 17, 32: 9}  # enough to tell any two floats apart; printf's own 6 do that for the narrower ones


def print(obj: Scalar | Tile | str | None = None, msg: str = "", warp_group_id: int = 0, warp_id: int = 0) -> None:
    """Prints a line for a scalar or a message, from every thread that gets here.

    A buffer gets a line for each element, from the first thread of one warp of each block.
    """
    if isinstance(obj, Tile):
        _print_buffer(as_source(obj), str(msg), warp_group_id * WARPS_PER_GROUP + warp_id)
    elif obj is None or isinstance(obj, str):
        _print_line(f"{obj or ''}{msg}", "")
    else:
        shape, value = _formatted(typed(term(obj)))
        _print_line(str(msg) or f"expr<{obj!r}>", f": {shape}", value)


def device_assert(condition: Scalar, msg: str = "", no_stack_info: bool = False) -> None:
    """Stops the kernel, with the message and this line, if the condition fails in any thread."""
    trace = current()
    assert trace.location
    text, file = str(msg) or trace.location.text.strip(), os.path.basename(trace.location.file)
    failure = Invoke("fail_assertion", (Text(text), Text(file), index(trace.location.line)), location=trace.location)
    trace.emit(If(_fails(condition), (failure,)))


def _fails(test: Scalar) -> Expr:
    return negation(condition(test))


def _formatted(value: Expr) -> tuple[str, Expr]:
    """A format, and the value in the type that printf reads for it."""
    dtype = value.dtype
    if dtype.is_float:
        return f"dtype={dtype} value=%.{_DIGITS.get(dtype.bits, 6)}g", convert(value, FLOAT64)
    letter, wide = ("u", UINT64) if dtype == UINT64 else ("d", INT64)
    return f"dtype={dtype} value=%ll{letter}", convert(value, wide)


def _print_line(message: str, rest: str, *values: Expr) -> None:
    """The author's text is always an argument, never part of the format."""
    place = (it.expr for it in (*kernels.get_block_bindings(), *kernels.get_thread_bindings()))
    current().emit(Invoke("print", (Text(f"{_PLACE}{rest}\n"), Text(message), *place, *values)))


def _print_buffer(array: Array, message: str, warp: int) -> None:
    trace, name = current(), array.name
    if trace.within("parallel") and array.storage.scope != "local":
        raise CompileError("a whole buffer cannot be printed inside T.Parallel", "print an element, or move this out")
    if array.storage.scope == "fragment":
        fragment, array = array, scratch(f"{name}_shown", array.shape, array.dtype, "shared")
        copy(fragment, array)
    prints = (get_warp_idx() == warp) & (get_lane_idx() == 0) if warp else thread_number() == 0
    with guarded(prints.expr), nested([index(extent) for extent in array.shape]) as position:
        number: Index = 0
        for step, extent in zip(position, array.shape, strict=True):
            number = number * extent + Value(step).astype(INT64)
        shape, value = _formatted(array[tuple(map(Value, position))].expr)
        label = message or f"buffer<{name}, {array.dtype}>"
        _print_line(label, f": buffer=%s, index=%lld, {shape}", Text(name), convert(term(number), INT64), value)
