"""Gives gemms and scans ordinary buffers, in place of views and of formats that no tensor core multiplies."""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from inspect import signature
from typing import ParamSpec

from pytile.ir.dtypes import BFLOAT16, FLOAT4_E2M1, FLOAT8_E4M3, FLOAT8_E8M0, INT4, INT8, UINT4, UINT8, DType
from pytile.language import matmul, reductions
from pytile.language.allocation import scratch
from pytile.language.arrays import Array, static_shape
from pytile.language.copies import copy
from pytile.language.lenses import Lens

Params = ParamSpec("Params")

# Each holds every value of the format that it stands in for.
_MULTIPLIED_AS = {INT4: INT8, UINT4: UINT8, FLOAT4_E2M1: FLOAT8_E4M3, FLOAT8_E8M0: BFLOAT16}


def _staged(
    operation: Callable[Params, None], outputs: tuple[str, ...], widened: dict[DType, DType]
) -> Callable[Params, None]:
    """The first of `outputs` that a call gives is the one that it changes."""
    parameters = signature(operation)

    @wraps(operation)
    def staged(*args: Params.args, **kwargs: Params.kwargs) -> None:
        call = parameters.bind(*args, **kwargs)
        given = {name: value for name, value in call.arguments.items() if isinstance(value, Array)}
        output = next((name for name in outputs if name in given), None)
        for name, array in given.items():
            buffer = array.view.buffer
            dtype = buffer.dtype if name == output else widened.get(buffer.dtype, buffer.dtype)
            if (isinstance(buffer, Lens) or dtype != buffer.dtype) and buffer.scope in ("shared", "fragment"):
                scope = "shared" if buffer.scope == "shared" else "local.fragment"
                call.arguments[name] = scratch(f"{array.name}_held", static_shape(array, name), dtype, scope)
                copy(array, call.arguments[name])
        operation(*call.args, **call.kwargs)
        if output and call.arguments[output] is not given[output]:
            copy(call.arguments[output], given[output])

    return staged


gemm = _staged(matmul.gemm, ("C",), _MULTIPLIED_AS)
cumsum = _staged(reductions.cumsum, ("dst", "src"), {})
cummax = _staged(reductions.cummax, ("dst", "src"), {})
