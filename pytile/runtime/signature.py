"""Describes a function's parameters to the launcher, with the equations that give its run-time sizes."""

import math
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass

import torch

from pytile.emit.program import Program
from pytile.errors import CompileError, located
from pytile.ir.arithmetic import Facts, Sum
from pytile.ir.dtypes import BFLOAT16, BOOL, FLOAT8_E4M3, FLOAT8_E5M2, INT8, INT64, UINT8, DType
from pytile.ir.expressions import Buffer, Expr, Var
from pytile.ir.walk import variables
from pytile.runtime import _launcher
from pytile.runtime.host_values import HostValues

# DLPack's type codes, by dtype or else by kind.
_TYPE_CODES = {"int": 0, "uint": 1, "float": 2, BFLOAT16: 4, BOOL: 6, FLOAT8_E4M3: 10, FLOAT8_E5M2: 12}


@dataclass(frozen=True)
class _Equation:
    """An extent or a stride of an input that equals coefficient * size + rest."""

    size: Var
    input: int
    axis: int
    of_stride: bool
    coefficient: int
    rest: Expr


def describe_signature(program: Program, out_idx: Sequence[int], values: HostValues) -> _launcher.Signature:
    function = program.function
    inputs = [param for position, param in enumerate(function.params) if position not in out_idx]
    outputs = [param for position in out_idx if isinstance(param := function.params[position], Buffer)]
    equations = sorted(_equations(inputs), key=lambda equation: equation.of_stride)
    _check_solvable(inputs, equations, values)

    def describe(param: Buffer | Var) -> _launcher.Buffer | _launcher.Scalar:
        return _scalar(param, values) if isinstance(param, Var) else describe_buffer(param, program.alignments, values)

    checks = []
    for check in function.checks:
        with located(check.location):
            checks.append(_launcher.Check(values.lower(check.condition), check.message, check.location))
    return _launcher.Signature(
        [describe(param) for param in inputs],
        [describe_buffer(buffer, program.alignments, values) for buffer in outputs],
        [describe_buffer(buffer, program.alignments, values) for buffer in function.workspaces],
        [
            _launcher.Equation(
                _scalar(e.size, values), e.input, e.axis, e.of_stride, e.coefficient, values.lower(e.rest)
            )
            for e in equations
        ],
        checks,
        len(values.slots),
        function.location,
    )


def describe_buffer(buffer: Buffer, used: Container[Buffer], values: HostValues) -> _launcher.Buffer:
    accepted = (BOOL, INT8, UINT8) if buffer.dtype == BOOL else (buffer.dtype,)
    with located(buffer.location):
        return _launcher.Buffer(
            values.slots[buffer],
            buffer.name,
            buffer.dtype,
            getattr(torch, buffer.dtype),
            [(_TYPE_CODES.get(dtype, _TYPE_CODES[dtype.kind]), dtype.bits) for dtype in accepted],
            [values.lower(extent) for extent in buffer.shape],
            [values.lower(pitch) for pitch in buffer.pitches],
            buffer.strides is None,
            buffer in used,
        )


def _scalar(var: Var, values: HostValues) -> _launcher.Scalar:
    dtype = var.dtype
    return _launcher.Scalar(
        values.slots[var],
        var.name,
        dtype,
        1 if dtype == BOOL else dtype.bits,
        dtype.smallest < 0,
        _mantissa_bits(dtype),
        dtype.largest,
        dtype != FLOAT8_E4M3,
    )


def _mantissa_bits(dtype: DType) -> int:
    return -int(math.log2(torch.finfo(getattr(torch, dtype)).eps)) if dtype.is_float else 0


def _equations(inputs: Sequence[Buffer | Var]) -> Iterator[_Equation]:
    for position, param in enumerate(inputs):
        if isinstance(param, Var):
            continue
        for of_stride, expressions in ((False, param.shape), (True, param.strides or ())):
            for axis, expr in enumerate(expressions):
                form = Facts().linear(expr)
                for term, coefficient in form.terms.items():
                    rest = (form - Sum({term: coefficient})).build(INT64)
                    if isinstance(term, Var) and term not in {*inputs, *variables(rest)}:
                        yield _Equation(term, position, axis, of_stride, coefficient, rest)


def _check_solvable(inputs: Sequence[Buffer | Var], equations: Sequence[_Equation], values: HostValues) -> None:
    known = {param for param in inputs if isinstance(param, Var)}
    while found := {equation.size for equation in equations if variables(equation.rest) <= known} - known:
        known |= found
    if unknown := sorted(size.name for size in values.slots if isinstance(size, Var) and size not in known):
        raise CompileError(
            f"the arguments do not determine the run-time size {', '.join(unknown)}",
            "let it stand in an input's shape, alone or as in 2 * n + 1, or make it a scalar parameter",
        )
