"""Describes a function's parameters to the launcher, with the equations that give its run-time sizes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from pytile.emit.program import Program
from pytile.errors import CompileError, located
from pytile.ir import dtypes
from pytile.ir.arithmetic.facts import Facts
from pytile.ir.arithmetic.sums import Sum
from pytile.ir.dtypes import BOOL, INT8, INT64, POINTER, UINT8, DType
from pytile.ir.expressions import Buffer, Expr, Var
from pytile.ir.function import PrimFunc
from pytile.ir.walk import variables
from pytile.language.core.values import dtype as named
from pytile.runtime import _launcher
from pytile.runtime.host_values import HostValues
from pytile.runtime.masks import as_bools
from pytile.runtime.packing import as_stored, whole_byte_checks
from pytile.runtime.parameters import float_format
from pytile.runtime.pointers import may_write_through
from pytile.runtime.type_codes import type_code


@dataclass(frozen=True)
class Equation:
    """An extent or a stride of an input that, times `scale`, equals coefficient * size + rest."""

    size: Var
    input: int
    axis: int
    of_stride: bool
    scale: int
    coefficient: int
    rest: Expr


def inputs_of(function: PrimFunc, out_idx: Sequence[int]) -> list[Buffer | Var]:
    return [param for position, param in enumerate(function.params) if position not in out_idx]


def describe_signature(program: Program, out_idx: Sequence[int], values: HostValues) -> _launcher.Signature:
    function = program.function
    inputs = inputs_of(function, out_idx)
    outputs = [param for position in out_idx if isinstance(param := function.params[position], Buffer)]
    equations = sorted(size_equations(inputs), key=lambda equation: equation.of_stride)
    _check_solvable(inputs, equations, values)

    def describe(param: Buffer | Var) -> _launcher.Buffer | _launcher.Scalar | _launcher.Pointer:
        if isinstance(param, Buffer):
            return describe_buffer(param, program, values)
        scalar = _scalar(param, values)
        return _launcher.Pointer(scalar, may_write_through(param, function)) if param.dtype == POINTER else scalar

    checks = []
    for check in (*whole_byte_checks(function), *function.checks):
        with located(check.location):
            checks.append(_launcher.Check(values.lower(check.condition), check.message, check.location))
    return _launcher.Signature(
        [describe(param) for param in inputs],
        [describe_buffer(buffer, program, values) for buffer in outputs],
        [describe_buffer(buffer, program, values) for buffer in function.workspaces],
        [
            _launcher.Equation(
                _scalar(e.size, values), e.input, e.axis, e.of_stride, e.scale, e.coefficient, values.lower(e.rest)
            )
            for e in equations
        ],
        checks,
        len(values.slots),
        function.location,
        as_bools,
    )


def describe_buffer(buffer: Buffer, program: Program, values: HostValues) -> _launcher.Buffer:
    with located(buffer.location):
        stored = as_stored(buffer)
        return _launcher.Buffer(
            values.slots[buffer],
            buffer.name,
            str(named(buffer.dtype).as_torch()).removeprefix("torch."),
            named(buffer.dtype).as_torch(),
            [(type_code(dtype), dtype.bits) for dtype in _accepted(buffer.dtype)],
            [values.lower(extent) for extent in stored.shape],
            [values.lower(pitch) for pitch in stored.pitches],
            buffer.strides is None,
            buffer in program.alignments,
            buffer in program.written,
            buffer in program.function.may_overlap,
            buffer.dtype.is_packed,
        )


def _accepted(dtype: DType) -> tuple[DType, ...]:
    if dtype.lane == dtypes.FLOAT4_E2M1 or dtype == BOOL:
        return dtype.lane, INT8, UINT8
    return (INT8, UINT8) if dtype.is_packed else (dtype,)


def _scalar(var: Var, values: HostValues) -> _launcher.Scalar:
    dtype = var.dtype
    if dtype not in dtypes.DTYPES and dtype != POINTER:
        raise CompileError(f"the scalar {var.name} cannot be passed as {dtype}", "convert it inside the kernel")
    return _launcher.Scalar(
        values.slots[var],
        var.name,
        dtype,
        1 if dtype == BOOL else dtype.bits,
        dtype.smallest < 0,
        _launcher.FloatFormat(*float_format(dtype)) if dtype.is_float else None,
    )


def size_equations(inputs: Sequence[Buffer | Var]) -> Iterator[Equation]:
    for position, param in enumerate(inputs):
        if isinstance(param, Var):
            continue
        for of_stride, expressions in ((False, param.shape), (True, param.strides or ())):
            for axis, expr in enumerate(expressions):
                form = Facts().linear(expr)
                scale = 2 if param.dtype.is_packed and (of_stride or axis == len(expressions) - 1) else 1
                for term, coefficient in form.terms.items():
                    rest = (form - Sum({term: coefficient})).build(INT64)
                    if isinstance(term, Var) and term not in {*inputs, *variables(rest)}:
                        yield Equation(term, position, axis, of_stride, scale, coefficient, rest)


def _check_solvable(inputs: Sequence[Buffer | Var], equations: Sequence[Equation], values: HostValues) -> None:
    known = {param for param in inputs if isinstance(param, Var)}
    while found := {equation.size for equation in equations if variables(equation.rest) <= known} - known:
        known |= found
    if unknown := sorted(size.name for size in values.slots if isinstance(size, Var) and size not in known):
        raise CompileError(
            f"the arguments do not determine the run-time size {', '.join(unknown)}",
            "let it stand in an input's shape, alone or as in 2 * n + 1, or make it a scalar parameter",
        )
