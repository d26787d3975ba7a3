"""Programs written by hand, which test the runtime without the compiler."""

from dataclasses import replace
from unittest import mock

import pytile
from pytile.emit.program import Launch, Program
from pytile.ir.dtypes import DTYPES
from pytile.ir.expressions import Buffer, indices
from pytile.ir.function import PrimFunc
from pytile.jit.variants import Variant
from pytile.targets import TARGETS


def tensor(name, shape, dtype="float32", strides=None):
    return Buffer(name, indices(*shape), DTYPES[dtype], "global", strides and indices(*strides))


def kernel_source(parameters, body, symbol="run"):
    return (
        f'#include "instructions.h"\nTL_KERNEL(128) void {symbol}({parameters}) {{\n{body}\n}}\nTL_EXPORT({symbol})\n'
    )


def for_amd(source, target):
    return f"#define TL_GFX 0x{target.removeprefix('gfx')}\n{source}"


def launch(*arguments, grid=(1, 1, 1), threads=1, shared_bytes=0, symbol="run", **manner):
    return Launch(symbol, indices(*grid), threads, shared_bytes, arguments, **manner)


def program(params, source="", launches=(), *, alignments=None, workspaces=(), checks=(), target="sm_90a"):
    """With no launches it builds nothing, and a call only checks its arguments and allocates its outputs."""
    if TARGETS[target].is_amd:
        source = for_amd(source, target)
    function = PrimFunc("main", tuple(params), (), tuple(workspaces), tuple(checks))
    if alignments is None:
        alignments = {one: one.dtype.bytes for one in (*params, *workspaces) if isinstance(one, Buffer)}
    return Program(function, TARGETS[target], source, False, tuple(launches), alignments, frozenset(), {})


def compiled(aligned, out_idx=None, **unaligned):
    """A kernel whose compiler gives `aligned`, or for the fallback the same with the changes in `unaligned`."""

    class Handmade(Variant):
        def compile(self, *without):
            return (aligned if self.switches.get("aligned", True) else replace(aligned, **unaligned)), []

    with mock.patch("pytile.jit.kernel.Variant", Handmade):
        return pytile.JITKernel(aligned.function, out_idx, target=aligned.target)
