"""The body of an exported function, as calls of `codegen/export/host.h`."""

from collections.abc import Iterable, Iterator

from pytile.emit.expressions import string_literal
from pytile.emit.program import Launch, Program
from pytile.errors import CompileError
from pytile.export.arithmetic import host_expression
from pytile.export.interface import C_TYPES, Interface
from pytile.ir.dtypes import DTYPES, POINTER
from pytile.ir.expressions import Buffer, Expr, Var
from pytile.ir.statements import TensorMap
from pytile.runtime.overlap import needs_elements_apart
from pytile.runtime.packing import as_stored, whole_byte_checks
from pytile.runtime.parameters import float_format, max_blocks, tma_data_type, tma_swizzle


class LaunchFunction:
    """Whatever can be refused is refused before the first kernel starts."""

    def __init__(self, program: Program, interface: Interface) -> None:
        self._program, self._interface, self._names = program, interface, interface.names
        function = program.function
        self._tensors = [param for param in function.params if isinstance(param, Buffer)]
        for workspace in function.workspaces:
            self._names.bind(workspace, workspace.name)
        self._launches = {self._names.bind(it.symbol, "launch"): it for it in program.launches}
        self.parameters = [
            f"const void *{it.name}" if isinstance(it.holder, Buffer) else f"tl_host::Number {it.name}"
            for it in interface.parameters
        ]
        self.arguments = [
            f"uintptr_t({it.name})" if isinstance(it.holder, Var) and it.holder.dtype == POINTER else it.name
            for it in interface.parameters
        ]
        steps = self._check_scalars(), self._check_shapes(), self._plan_grids(), self._prepare(), self._start()
        self.paragraphs = [lines for step in steps if (lines := list(step))]

    def _check_scalars(self) -> Iterator[str]:
        for size in self._interface.sizes:
            yield f"tl_host::check_size({self._named(size)}, {int(size.dtype.largest)}.0L);"
        for param in self._program.function.params:
            if isinstance(param, Var) and _is_narrow_float(param):
                yield f"{self._names[param]} = {self._rounded(param)}.value;"
        for var, step in self._program.multiples.items():
            yield f"tl_host::check_multiple({self._named(var)}, {step});"

    def _check_shapes(self) -> Iterator[str]:
        function = self._program.function
        for check in (*whole_byte_checks(function), *function.checks):
            yield f"tl_host::require({host_expression(check.condition, self._names)}, {string_literal(check.message)});"
        for buffer in (*self._tensors, *function.workspaces):
            stored = as_stored(buffer)
            shape, strides = self._listed(stored.shape), self._listed(stored.pitches)
            layout = self._names.bind((buffer, "layout"), f"{buffer.name}_layout")
            fields = f"{string_literal(buffer.name)}, {buffer.dtype.bytes}, {shape}, {strides}"
            yield f"const tl_host::Layout<{len(buffer.shape)}> {layout}({fields});"

    def _plan_grids(self) -> Iterator[str]:
        for name, launch in self._launches.items():
            flags = ("persistent", "cooperative", "dependent")
            chosen = [f"tl_host::{flag}" for flag in flags if getattr(launch, f"is_{flag}")]
            yield f"tl_host::Launch {name}("
            yield f"    (const void *)::{launch.symbol}, /*blocks=*/{self._listed(launch.grid)},"
            limit = max_blocks(launch, self._program.target)
            yield f"    /*max_blocks=*/{limit}, /*cluster=*/{_braced(launch.cluster)},"
            yield (
                f"    /*threads=*/{launch.threads}, /*shared_bytes=*/{launch.shared_bytes},"
                f" /*flags=*/{' | '.join(chosen) or 0}, stream);"
            )
        yield f"if ({' && '.join(f'{name}.is_empty()' for name in self._launches) or 'true'}) return;"

    def _prepare(self) -> Iterator[str]:
        program, target = self._program, self._program.target
        used = {tensor: self._names[tensor] for tensor in self._tensors if tensor in program.alignments}
        for tensor, name in used.items():
            yield f"{self._names[tensor, 'layout']}.check_address({name}, {program.alignments[tensor]});"
        yield "tl_host::check_apart({"
        for tensor, name in used.items():
            is_written, may_overlap = _bool(tensor in program.written), _bool(tensor in program.function.may_overlap)
            layout = self._names[tensor, "layout"]
            flags = f"/*is_written=*/{is_written}, /*may_overlap=*/{may_overlap}"
            yield f"    {{{layout}.name, {layout}.at({name}), {flags}}},"
        yield "});"
        for tensor in used:
            if tensor.strides is not None and needs_elements_apart(tensor, program.function):
                yield f"tl_host::check_elements_apart({self._names[tensor, 'layout']});"
        major, minor = target.capability
        or_later = _bool(not target.name.endswith("a"))
        yield f'tl_host::check_device("{target}", {major}, {minor}, /*or_later=*/{or_later});'
        yield from (f"{name}.fit_to_device();" for name in self._launches)
        for buffer in program.function.workspaces:
            yield f"const tl_host::Workspace {self._names[buffer]}({self._names[buffer, 'layout']}.bytes(), stream);"
        for name, launch in self._launches.items():
            for tensor_map in (it for it in launch.arguments if isinstance(it, TensorMap)):
                yield from self._encode(tensor_map, name)

    def _encode(self, tensor_map: TensorMap, launch: str) -> Iterator[str]:
        buffer, dtype, swizzle = tensor_map.buffer, tensor_map.buffer.dtype, tensor_map.swizzle
        name = self._names.bind((launch, tensor_map), f"{buffer.name}_map")
        is_written = _bool(buffer in self._program.written)
        yield f"const auto {name} = {launch}.tensor_map("
        yield (
            f"    {self._address(buffer)}, {self._names[buffer, 'layout']}, /*box=*/{_braced(tensor_map.box)},"
            f" CU_TENSOR_MAP_DATA_TYPE_{tma_data_type(dtype)},"
        )
        mode = tensor_map.im2col
        im2col = f", tl_host::Im2col{_braced((mode.lower, mode.upper, mode.stride))}" if mode else ""
        yield f"    CU_TENSOR_MAP_SWIZZLE_{tma_swizzle(swizzle)}, /*is_written=*/{is_written}{im2col});"

    def _start(self) -> Iterator[str]:
        for name, launch in self._launches.items():
            yield f"{name}.start({', '.join(self._arguments(launch, name))});"

    def _arguments(self, launch: Launch, name: str) -> Iterator[str]:
        for argument in launch.arguments:
            match argument:
                case TensorMap():
                    yield self._names[name, argument]
                case Buffer():
                    yield self._address(argument)
                case Var(dtype=dtype) if _is_narrow_float(argument):
                    yield f"uint{dtype.bits}_t({self._rounded(argument)}.bits)"
                case Var(dtype=dtype) if dtype in C_TYPES or dtype == POINTER:
                    yield f"{C_TYPES.get(dtype, 'uintptr_t')}({self._names[argument]})"
                case _:
                    raise CompileError(f"the scalar {argument.name} cannot be exported as {argument.dtype}")

    def _address(self, buffer: Buffer) -> str:
        return self._names[buffer] + (".address" if buffer in self._program.function.workspaces else "")

    def _rounded(self, var: Var) -> str:
        bits, mantissa_bits, largest, has_infinity = float_format(var.dtype)
        fields = _braced((bits, mantissa_bits, largest, _bool(has_infinity)))
        return f'tl_host::FloatFormat{fields}.round({self._named(var)}, "{var.dtype}")'

    def _named(self, var: Var) -> str:
        return f"{string_literal(var.name)}, {self._names[var]}"

    def _listed(self, expressions: Iterable[Expr]) -> str:
        return _braced(host_expression(expr, self._names) for expr in expressions)


def _braced(items: Iterable[object]) -> str:
    return "{" + ", ".join(map(str, items)) + "}"


def _bool(value: bool) -> str:
    return "true" if value else "false"


def _is_narrow_float(var: Var) -> bool:
    """C has no such type, so the caller passes a double."""
    return var.dtype.is_float and var.dtype in DTYPES and var.dtype not in C_TYPES
