"""A function's kernels as one source file."""

from collections.abc import Iterator

from pytile.emit.matrix_wrappers import matrix_wrappers
from pytile.emit.names import identifier
from pytile.emit.program import Launch, Program
from pytile.emit.statements import StatementPrinter
from pytile.emit.templates import render
from pytile.errors import CompileError, located
from pytile.ir.arithmetic import Facts
from pytile.ir.effects import touched, written
from pytile.ir.expressions import Address, Buffer, Expr, Lambda, Load, Var
from pytile.ir.function import Kernel, PrimFunc
from pytile.ir.statements import Atomic, Declare, Invoke, Stmt, Store, TensorMap
from pytile.ir.walk import bound_by, statements, subexpressions, variables
from pytile.passes import lower
from pytile.passes.alignment import WIDEST_ACCESS
from pytile.passes.options import Options
from pytile.passes.place import Setting
from pytile.targets import Target

_MARK = "TL_LINE("


def compile_program(function: PrimFunc, target: Target, options: Options) -> Program:
    setting = Setting(target, options, _size_facts(function))
    printed = []
    for number, kernel in enumerate(function.kernels, 1):
        with located(kernel.location):
            if kernel.threads > target.max_threads:
                raise CompileError(f"a block has at most {target.max_threads} threads on {target}", "use fewer threads")
            symbol = identifier(f"{function.name}_kernel_{number if number > 1 else ''}")
            printed.append(_PrintedKernel(symbol, lower(kernel, setting), function))
    everything = [stmt for kernel in printed for stmt in kernel.statements]
    matrices = (instruction for stmt in everything if isinstance(stmt, Invoke) for instruction in stmt.matrices)
    source = render("kernels.cu.j2", target=target, wrappers=matrix_wrappers(matrices), kernels=printed)
    marks = (line.marks for kernel in printed for line in kernel.lines if line.marks)
    numbers = (number for number, text in enumerate(source.split("\n"), 1) if text.lstrip().startswith(_MARK))
    wide = {buffer for kernel in printed for buffer in kernel.widely_accessed}
    used = (buffer for kernel in function.kernels for buffer in touched(*kernel.body) if buffer.scope == "global")
    return Program(
        function,
        target,
        source,
        options.fast_math,
        tuple(kernel.launch for kernel in printed),
        {buffer: WIDEST_ACCESS if buffer in wide else buffer.dtype.bytes for buffer in used},
        frozenset(it for kernel in function.kernels for it in written(*kernel.body) if it.scope == "global"),
        dict(zip(numbers, marks, strict=True)),
    )


def _size_facts(function: PrimFunc) -> Facts:
    """A variable that is by itself an extent or a stride of a tensor is never negative."""
    facts = Facts()
    for tensor in function.params:
        for size in (*tensor.shape, *(tensor.strides or ())) if isinstance(tensor, Buffer) else ():
            if isinstance(size, Var) and size not in function.params:
                facts = facts.ranging(size, 0, int(size.dtype.largest))
    return facts


class _PrintedKernel:
    def __init__(self, symbol: str, kernel: Kernel, function: PrimFunc) -> None:
        self.symbol, self.kernel = symbol, kernel
        self.statements = list(statements(kernel.body))
        self._printer = StatementPrinter()
        parts = [part for stmt in self.statements for part in _parts(stmt)]
        named = [*parts, *(part.buffer for part in parts if isinstance(part, Address | Load))]
        if kernel.block_order:
            named += [var for extent in kernel.grid for var in variables(extent)]
        self._named = dict.fromkeys(it for it in named if isinstance(it, Var | Buffer | TensorMap))
        self.widely_accessed = {part.buffer for part in parts if isinstance(part, Address | TensorMap)}

        bound = {kernel.thread, *kernel.blocks, *(var for stmt in self.statements for var in bound_by(stmt))}
        bound.update(var for part in parts if isinstance(part, Lambda) for var in part.params)
        passed = [it for it in self._named if it not in bound and getattr(it, "scope", "global") == "global"]
        order = {param: number for number, param in enumerate(function.params)}
        passed.sort(key=lambda it: order.get(it.buffer if isinstance(it, TensorMap) else it, len(order)))
        self.launch = Launch(symbol, kernel.grid, kernel.threads, kernel.shared_bytes, tuple(passed))
        self.parameters = [self._parameter(argument) for argument in passed]
        self._declare()
        self._printer.block(kernel.body)
        self.lines = self._printer.lines

    @property
    def bounds(self) -> str:
        """Moving registers needs their count at entry to be fixed, which one block for each SM does."""
        moves = any(isinstance(stmt, Invoke) and stmt.name == "grow_registers" for stmt in self.statements)
        return f"{self.kernel.threads}, 1" if moves else str(self.kernel.threads)

    def _parameter(self, argument: Buffer | Var | TensorMap) -> str:
        bind = self._printer.names.bind
        match argument:
            case TensorMap(buffer):
                return f"TL_GRID_CONSTANT tl::TensorMap {bind(argument, f'{buffer.name}_map')}"
            case Buffer():
                return f"{argument.dtype.cpp} *{bind(argument, argument.name)}"
            case Var():
                return f"{argument.dtype.cpp} {bind(argument, argument.name)}"

    def _declare(self) -> None:
        kernel, printer = self.kernel, self._printer
        for var, value in (
            (kernel.thread, "tl::thread_index()"),
            *zip(kernel.blocks, self._block_indices(), strict=True),
        ):
            if var in self._named:
                printer.line(f"const {var.dtype.cpp} {printer.names.bind(var, var.name)} = {value};")
        for buffer, offset in sorted(kernel.offsets.items(), key=lambda item: item[1]):
            swizzle = kernel.swizzles.get(buffer)
            arguments = ", ".join(map(str, (buffer.dtype.cpp, swizzle.width if swizzle else 0, *buffer.static_shape)))
            printer.line(f"constexpr tl::Shared<{arguments}> {printer.names.bind(buffer, buffer.name)}{{{offset}}};")
        confined = {stmt.buffer for stmt in self.statements if isinstance(stmt, Declare)}
        for it in self._named:
            if isinstance(it, Buffer) and it.scope == "local" and it not in confined:
                printer.declare(it)

    def _block_indices(self) -> list[str]:
        result = [f"tl::block_index<{axis}>()" for axis in range(3)]
        if order := self.kernel.block_order:
            extents = ", ".join(self._printer.text(extent) for extent in self.kernel.grid[:2])
            result[:2] = (
                f"tl::Panels<{order.panel}, {int(order.order == 'row')}>::index<{axis}>({extents})" for axis in (0, 1)
            )
        return result


def _parts(stmt: Stmt) -> Iterator[Expr | Buffer | TensorMap]:
    yield from subexpressions(stmt)
    if isinstance(stmt, Store | Atomic):
        yield stmt.buffer
    if isinstance(stmt, Invoke):
        yield from (arg for arg in stmt.args if isinstance(arg, TensorMap))
