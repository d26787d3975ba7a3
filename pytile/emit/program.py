"""What the compiler hands to the runtime: one source file, and how to launch its kernels."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import field

from pytile.errors import Location
from pytile.ir.expressions import Buffer, Expr, Var
from pytile.ir.function import PrimFunc
from pytile.ir.records import record
from pytile.ir.remarks import Remark
from pytile.ir.statements import TensorMap
from pytile.targets import Target

_LINE_FLAGS = frozenset({"-lineinfo", "--generate-line-info", "-G", "--device-debug"})


@record()
class Launch:
    symbol: str
    grid: tuple[Expr, Expr, Expr]
    threads: int
    shared_bytes: int
    # In the kernel's order: a parameter's or workspace's pointer, a scalar parameter or run-time size, or a tensor map.
    arguments: tuple[Buffer | Var | TensorMap, ...]
    cluster: tuple[int, int, int] = (1, 1, 1)
    is_cooperative: bool = False  # all its blocks run at once
    is_dependent: bool = False  # it may start before the stream's previous kernel ends
    offsets: Mapping[Buffer, int] = field(default_factory=dict)  # into shared memory, for the simulator's reports
    is_persistent: bool = False  # its blocks share out the grid, so no more need start than can run at once
    remarks: tuple[Remark, ...] = ()
    planned_blocks: int = 0  # on each SM, where that matters


@record()
class Program:
    function: PrimFunc
    target: Target
    source: str
    fast_math: bool
    launches: tuple[Launch, ...]
    alignments: Mapping[Buffer, int]  # the bytes assumed of each pointer; a tensor that no kernel uses is absent
    written: frozenset[Buffer]
    lines: Mapping[int, Location]  # from the line number of each TL_LINE in `source`
    multiples: Mapping[Var, int] = field(default_factory=dict)  # a power of two assumed to divide each of these
    size_limits: tuple[Expr, ...] = ()  # conditions on a call, without which its 32-bit arithmetic may overflow
    is_aligned: bool = True  # whether it was compiled for tensors that start on 16 bytes
    unreached: frozenset[Buffer] = frozenset()  # tensors that only dead code uses, which a call may pass as None
    given_up: tuple[str, ...] = ()  # the fields of Options that the device compiler's report has switched off
    switches: Mapping[str, bool] = field(default_factory=dict)  # all the fields of Options that it was given

    def origins(self) -> Iterator[tuple[str, Location | None]]:
        """Each line of `source`, and the Python that it came from."""
        origin = None
        for number, text in enumerate(self.source.split("\n"), 1):
            origin = self.lines.get(number, origin) if not text or text.startswith(" ") else None
            yield text, origin if text else None

    def source_for(self, flags: Sequence[str]) -> str:
        """If the device compiler is to keep line numbers, they are Python's."""
        if _LINE_FLAGS.isdisjoint(flags):
            return self.source
        from pytile.emit.expressions import string_literal

        lines, last = [], None
        for number, (text, origin) in enumerate(self.origins(), 1):
            if origin or last:
                file, line = (os.path.abspath(origin.file), origin.line) if origin else ("<generated>", number)
                file = file.replace('"', "'")  # nvcc would copy it into the PTX unescaped
                lines.append(f"#line {line} {string_literal(file)}")
            lines.append(text)
            last = origin
        return "\n".join(lines)
