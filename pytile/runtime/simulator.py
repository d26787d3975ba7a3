"""Runs generated kernels on the CPU. It stands in for the CUDA driver, so the launcher cannot tell the two apart."""

import ctypes
import re
import tempfile
from collections.abc import Mapping, Sequence

from pytile.errors import Location, SimulationError, ToolchainError
from pytile.ir.expressions import Buffer
from pytile.resources import HEADERS
from pytile.runtime import _simulator

COMPILE_FLAGS: list[str] = [
    *("-x", "c++", "-std=c++17", "-O1", "-fPIC", "-DTL_SIMULATE", "-Wno-psabi"),
    *("-fno-exceptions", "-fno-plt", "-fno-stack-protector", "-fno-math-errno"),
    *("-fno-strict-aliasing", "-fwrapv", "-ffp-contract=off"),
    "-fno-gnu-unique",  # or all kernels would share the static tables of an inline function with the first that loaded
    # g++ then calls a hook before each memory access. The hooks are the simulator's own; libtsan is not linked.
    *("-fsanitize=thread", "--param=tsan-instrument-func-entry-exit=0", "--param=tsan-distinguish-volatile=1"),
    f"-I{HEADERS / 'sim' / 'include'}",  # for imported C++ that includes CUDA's headers
]
LINK_FLAGS: list[str] = ["-shared", "-nostdlib"]

# The addresses of C functions with the signatures of cuLaunchKernelEx, cuTensorMapEncodeTiled and ...Im2col.
LAUNCH: int = _simulator.LAUNCH
ENCODE_TENSOR_MAP: int = _simulator.ENCODE_TENSOR_MAP
ENCODE_IM2COL: int = _simulator.ENCODE_IM2COL

_MBARRIER_BYTES = 8
_LINE_MARK = re.compile(r"<line (\d+)>")
_PLACE_MARK = re.compile(r"<(buffer|mbarrier) (\d+)>")


def flags_for(source: str) -> list[str]:
    """Ctrl-C is noticed at the marks of Python's lines. A loop that may pass none for ever needs a hook of its own."""
    may_spin = "while (true)" in source or '#include "imported.h"' in source
    return [*COMPILE_FLAGS, *["-fsanitize-coverage=trace-pc"] * may_spin]


def load(binary: bytes, symbols: Sequence[str]) -> list[int]:
    """Loads a compiled file for good, and returns the handle that LAUNCH takes for each of these kernels."""
    ctypes.CDLL(_simulator.__file__, ctypes.RTLD_GLOBAL)  # kernels link against its instructions and hooks
    with tempfile.NamedTemporaryFile(prefix="pytile-", suffix=".so") as file:
        file.write(binary)
        file.flush()
        try:
            library = ctypes.CDLL(file.name)
            return [ctypes.addressof(ctypes.c_char.in_dll(library, f"tl_kernel_{symbol}")) for symbol in symbols]
        except (OSError, ValueError) as error:
            hint = "reinstall pytile if its headers have changed, and set TMPDIR to a folder that programs may run from"
            raise ToolchainError(f"the simulator cannot load the kernel: {error}", hint) from None


def take_fault(
    lines: Mapping[int, Location], offsets: Mapping[int, Mapping[Buffer, int]] | None = None
) -> SimulationError:
    """The fault behind the calling thread's last nonzero return. It raises a signal handler's exception instead.

    `lines` maps each TL_LINE's own line to Python's, and `offsets` each kernel's handle to its shared buffers.
    """
    cause, hint, line, kernel = _simulator.take_fault()
    buffers = (offsets or {}).get(kernel, {})
    cause = _PLACE_MARK.sub(lambda mark: _name_place(mark[1], int(mark[2]), buffers), cause)
    location = lines.get(line)
    mentioned = dict.fromkeys(lines.get(int(number)) for number in _LINE_MARK.findall(cause))
    excerpts = [f"  {other}:\n{other.excerpt()}" for other in mentioned if other and other != location and other.text]
    cause = _LINE_MARK.sub(lambda mark: str(lines.get(int(mark[1]), "an unmarked line")), cause)
    return SimulationError(cause, "\n".join([hint, *excerpts]), location)


def _name_place(kind: str, byte: int, offsets: Mapping[Buffer, int]) -> str:
    """Buffers that are used in turn may share a byte."""
    owners = {buffer: byte - start for buffer, start in offsets.items() if 0 <= byte - start < buffer.bytes}
    if kind == "buffer":
        return f" (in {' or '.join(dict.fromkeys(f'`{buffer.name}`' for buffer in owners))})" if owners else ""
    names = [
        f"`{buffer.name}[{within // _MBARRIER_BYTES}]`" if buffer.bytes > _MBARRIER_BYTES else f"`{buffer.name}`"
        for buffer, within in owners.items()
        if buffer.dtype.bytes == _MBARRIER_BYTES
    ]
    return " or ".join(names) or f"the mbarrier at byte {byte}"
