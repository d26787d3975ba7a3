"""A function's kernels as one source file."""

import math
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

from pytile.analysis.dependence import Dependences
from pytile.emit.constants import Constants
from pytile.emit.dependent_launch import handed_over, may_start_early
from pytile.emit.labels import template_arguments
from pytile.emit.launches import check_parameters, describe_launch
from pytile.emit.matrix_wrappers import matrix_wrappers
from pytile.emit.names import KernelNames, kernel_symbols
from pytile.emit.program import Program
from pytile.emit.sizes import size_facts
from pytile.emit.statements import StatementPrinter
from pytile.emit.templates import render
from pytile.errors import CompileError, located
from pytile.ir.effects import written
from pytile.ir.expressions import Address, Buffer, Expr, Lambda, Load, Var, is_memory
from pytile.ir.function import Kernel, PrimFunc
from pytile.ir.statements import Atomic, Invoke, Stmt, Store, TensorMap
from pytile.ir.walk import bound_by, named_buffers, statements, subexpressions
from pytile.passes import lower
from pytile.passes.alignment import WIDEST_ACCESS
from pytile.passes.options import Options
from pytile.passes.place import Setting
from pytile.targets import Target

_MARK = "TL_LINE("

# imported.h stands in for these.
_TILELANG_HEADER = re.compile(r'^[ \t]*#\s*include\s*[<"]tl_templates/.*', re.MULTILINE)


def compile_program(
    function: PrimFunc,
    target: Target,
    options: Options,
    multiples: Mapping[Var, int],
    lower: Callable[[Kernel, Setting], Kernel] = lower,
) -> Program:
    setting = Setting(
        target, options.beside("\n".join(function.preludes)), size_facts(function, multiples), function.may_overlap
    )
    printed, symbols = [], kernel_symbols(function)
    for number, kernel in enumerate(function.kernels, 1):
        with located(kernel.location):
            if kernel.threads > target.max_threads:
                raise CompileError(f"a block has at most {target.max_threads} threads on {target}", "use fewer threads")
            check_parameters({it.root for it in _global_buffers(kernel)}, target)  # early, since the passes take long
            symbol, names = symbols[number - 1], KernelNames(kernel, function.params)
            lowered, previous, awaited = lower(kernel, setting), function.kernels[number - 2], None
            if number > 1 and may_start_early(previous, kernel, setting):
                awaited = handed_over(previous, kernel, setting)
            printed.append(_PrintedKernel(symbol, lowered, names, function, setting, awaited))
    everything = [stmt for kernel in printed for stmt in kernel.statements]
    matrices = (instruction for stmt in everything if isinstance(stmt, Invoke) for instruction in stmt.matrices)
    has_imports = bool(function.preludes) or any(isinstance(stmt, Invoke) and stmt.imported for stmt in everything)
    wrappers = matrix_wrappers(matrices, target.has_ampere_mma)
    preludes = dict.fromkeys(_TILELANG_HEADER.sub("", text) for text in function.preludes)
    source = render(
        "kernels.cu.j2", target=target, has_imports=has_imports, preludes=preludes, wrappers=wrappers, kernels=printed
    )
    marks = [line.marks for kernel in printed for line in kernel.lines if line.marks]
    # Counted from the end, since a prelude may hold anything.
    numbers = [number for number, text in enumerate(source.split("\n"), 1) if text.lstrip().startswith(_MARK)]
    alignments: dict[Buffer, int] = {}
    for kernel in function.kernels:
        for buffer in _global_buffers(kernel):
            is_vectorized = any(buffer in kernel.vectorized for kernel in printed)
            alignments[buffer.root] = max(
                WIDEST_ACCESS if is_vectorized else buffer.dtype.bytes, alignments.get(buffer.root, 1)
            )
    passed = [argument for kernel in printed for argument in kernel.launch.arguments]
    return Program(
        function,
        target,
        source,
        options.fast_math,
        tuple(kernel.launch for kernel in printed),
        alignments,
        frozenset(it for kernel in function.kernels for it in written(*kernel.body) if it in alignments),
        dict(zip(reversed(numbers), reversed(marks), strict=False)),
        multiples,
        tuple(dict.fromkeys(limit for it in printed for limit in it.kernel.size_limits)),
        options.aligned,
        frozenset(alignments) - {it.buffer if isinstance(it, TensorMap) else it for it in passed},
    )


def _needs_alignment(call: Invoke) -> bool:
    """Whether it may access several elements at once."""
    if call.imported or "hint" in call.intrinsic.pointers:
        return False
    match call:
        case Invoke("cp_async", (_, Address(buffer), *_), (size,)):
            return size != buffer.dtype.bytes
    return True


def _global_buffers(kernel: Kernel) -> list[Buffer]:
    return [it for it in named_buffers(*kernel.body) if it.scope == "global" and not is_memory(it)]


class _PrintedKernel:
    """If it may start before the previous kernel ends, `awaited` has the tensors that they hand over."""

    def __init__(
        self,
        symbol: str,
        kernel: Kernel,
        names: KernelNames,
        function: PrimFunc,
        setting: Setting,
        awaited: set[Buffer] | None,
    ) -> None:
        dependences = Dependences(kernel, function.may_overlap)
        self._read_only, self._unaliased = dependences.read_only, dependences.unaliased - (awaited or set())
        if awaited is not None:
            kernel = replace(kernel, body=(Invoke("pdl_sync"), *kernel.body))
        self.symbol, self.kernel, target = symbol, kernel, setting.target
        self._least_blocks = 1 if setting.options.free_registers else max(1, kernel.plan.blocks)
        self.statements = list(statements(kernel.body))
        self._printer = StatementPrinter(names)
        for stmt in self.statements:
            if isinstance(stmt, Invoke) and stmt.imported:
                names.reserve(stmt.name)
        parts = [part for stmt in self.statements for part in _parts(stmt)]
        named = [*parts, *(part.buffer for part in parts if isinstance(part, Address | Load))]
        named = [owner for it in named for owner in ((it.root, it) if isinstance(it, Buffer) else (it,))]
        named = [it for it in named if not (isinstance(it, Buffer) and is_memory(it) and not it.base)]
        self._named = dict.fromkeys(it for it in named if isinstance(it, Var | Buffer | TensorMap))
        calls = [stmt for stmt in self.statements if isinstance(stmt, Invoke) and _needs_alignment(stmt)]
        self.vectorized = {it.buffer for call in calls for it in call.args if isinstance(it, Address | TensorMap)}

        bound = {kernel.thread, *kernel.blocks, *(var for stmt in self.statements for var in bound_by(stmt))}
        bound.update(var for part in parts if isinstance(part, Lambda) for var in part.params)
        passed = [
            it
            for it in self._named
            if it not in bound and (not isinstance(it, Buffer) or (it.scope == "global" and not it.base))
        ]
        order = {param: number for number, param in enumerate(function.params)}
        passed.sort(key=lambda it: order.get(it.buffer if isinstance(it, TensorMap) else it, len(order)))
        self.launch = describe_launch(symbol, kernel, tuple(passed), target)
        self.parameters = [self._parameter(argument) for argument in passed]
        constants = Constants(kernel.body, names.invent)
        self._declare(constants)
        self._printer.block(constants.body)
        self.lines = self._printer.lines

    @property
    def bounds(self) -> str:
        """With no count of blocks, ptxas aims for full occupancy, and has few loads in flight to save registers.

        Moving registers needs their count at entry to be fixed, which one block for each SM does.
        """
        moves = any(isinstance(stmt, Invoke) and stmt.name == "grow_registers" for stmt in self.statements)
        return f"{self.kernel.threads}, {1 if moves else self._least_blocks}"

    @property
    def summary(self) -> str:
        """How it is launched."""
        kernel = self.kernel
        blocks = f"{'Persistent blocks' if kernel.plan.persistent else 'Blocks'} of {kernel.threads} threads"
        memory = f" and {kernel.shared_bytes:,} bytes of shared memory" if kernel.shared_bytes else ""
        cluster = f", in clusters of {math.prod(kernel.cluster)}" if kernel.cluster != (1, 1, 1) else ""
        return blocks + memory + cluster

    def _parameter(self, argument: Buffer | Var | TensorMap) -> str:
        names = self._printer.names
        match argument:
            case TensorMap(buffer):
                return f"TL_GRID_CONSTANT tl::TensorMap {names.invent(argument, f'{buffer.name}_map')}"
            case Buffer():
                restrict = "__restrict__ " * (argument in self._unaliased)
                return f"{self._element_type(argument)} *{restrict}{names.bind(argument, argument.name)}"
            case Var():
                return f"{argument.dtype.cpp} {names.bind(argument, argument.name)}"

    def _element_type(self, tensor: Buffer) -> str:
        return "const " * (tensor.root in self._read_only) + tensor.dtype.cpp

    def _declare(self, constants: Constants) -> None:
        """All that is not local to a thread. The passes have placed the other declarations."""
        kernel, printer, names = self.kernel, self._printer, self._printer.names
        buffers = [it for it in self._named if isinstance(it, Buffer)]
        shared = sorted((it for it in buffers if it.root in kernel.offsets), key=lambda it: kernel.offsets[it.root])
        arrays = [self._shared_array(buffer, constants) for buffer in shared]  # first, since it may name a constant
        for text in constants.declarations:
            printer.line(text)
        printer.paragraph("Shared memory" if arrays else "")
        for text in arrays:
            printer.line(text)
        printer.paragraph()
        for buffer in (it for it in buffers if it.scope == "global" and it.base):
            if is_memory(buffer):
                name = names.invent(buffer, f"{buffer.dtype}_at")
                printer.line(f"constexpr tl::Memory<{buffer.dtype.cpp}> {name}{{}};")
            else:
                printer.declare_alias(buffer, self._element_type(buffer))
        # The device compiler drops the guards of a fragment's padding only if it knows the range of the thread index.
        is_padded = not all(layout.live.all() for layout in kernel.layouts.values())
        thread = f"tl::thread_index_below<{kernel.threads}>()" if is_padded else "tl::thread_index()"
        values = thread, *(f"tl::block_index<{axis}>()" for axis in range(3))
        for var, value in zip((kernel.thread, *kernel.blocks), values, strict=True):
            if var in self._named:
                printer.line(f"const {var.dtype.cpp} {names.declare(var)} = {value};")

    def _shared_array(self, buffer: Buffer, constants: Constants) -> str:
        swizzle, offset = self.kernel.swizzles.get(buffer), self.kernel.offsets[buffer.root]
        width = swizzle.width if swizzle else 0
        arguments = template_arguments("Shared", (buffer.dtype.cpp, width, *constants.shape(buffer)))
        return f"constexpr tl::Shared{arguments} {self._printer.names.declare(buffer)}{{/*offset=*/{offset}}};"


def _parts(stmt: Stmt) -> Iterator[Expr | Buffer | TensorMap]:
    yield from subexpressions(stmt)
    if isinstance(stmt, Store | Atomic):
        yield stmt.buffer
    if isinstance(stmt, Invoke):
        yield from (arg for arg in stmt.args if isinstance(arg, TensorMap))
