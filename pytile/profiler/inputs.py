"""Makes up a kernel's inputs, and copies those that a trial run would spoil."""

import math
from collections.abc import Mapping, Sequence
from enum import Enum, auto
from typing import Any

import torch

from pytile.analysis.indexing import index_tensors
from pytile.errors import ArgumentError
from pytile.ir.arithmetic.evaluation import evaluate
from pytile.ir.dtypes import POINTER
from pytile.ir.effects import accesses
from pytile.ir.expressions import Buffer, Var
from pytile.ir.walk import variables
from pytile.language.core.values import Index, Value
from pytile.profiler.kernels import CompiledKernel
from pytile.runtime import devices
from pytile.runtime.overlap import copied_with_strides
from pytile.runtime.params import KernelParam
from pytile.runtime.pointers import may_write_through
from pytile.runtime.signature import inputs_of
from pytile.targets import Target

Sizes = Mapping[str, int]  # run-time sizes, by name


class TensorSupplyType(Enum):
    Integer = auto()  # -2 to 2, or 0 to 2 if unsigned
    Uniform = auto()  # -1 to 1
    Normal = auto()  # with a mean of -1, as in TileLang
    Randn = auto()
    Zero = auto()
    One = auto()
    Auto = auto()  # Uniform for floats, else Integer


def generate(param: KernelParam, supply: TensorSupplyType, device: torch.device, sizes: Sizes) -> torch.Tensor:
    if param.is_scalar():
        raise ArgumentError(f"no value can be made up for the scalar {param.name}", "pass input_tensors")
    if param.dtype == POINTER:
        raise ArgumentError(f"no addresses can be made up for {param.name}", "pass input_tensors")
    if unknown := _unknown(param.shape, sizes):
        raise ArgumentError(
            f"the shape of {param.name} depends on the run-time size {unknown[0]}",
            f"pass input_tensors, or dynamic_symbolic_constraints={{{unknown[0]!r}: ...}}",
        )
    shape = [_value(extent, sizes) for extent in param.shape]
    per_unit = 2 if param.dtype.is_packed else 1  # torch counts bytes
    shape[-1:] = [extent // per_unit for extent in shape[-1:]]
    if param.strides is None or _unknown(param.strides, sizes) or 0 in shape:
        return _numbers(math.prod(shape), param, supply, device).view(shape)
    strides = [_value(stride, sizes) for stride in param.strides]
    strides[:-1] = [stride // per_unit for stride in strides[:-1]]
    span = 1 + sum((extent - 1) * stride for extent, stride in zip(shape, strides, strict=True))
    return _numbers(span, param, supply, device).as_strided(shape, strides)


def device_of(target: Target, inputs: Sequence[Any] = ()) -> torch.device:
    """Where these inputs are, or else where made-up ones go."""
    tensors = [one for one in inputs if isinstance(one, torch.Tensor)]
    return (tensors[0] if tensors else devices.default_tensor(target)).device


def input_params(kernel: CompiledKernel) -> list[KernelParam]:
    return [param for position, param in enumerate(kernel.params) if position not in kernel.out_idx]


def written_positions(kernel: CompiledKernel) -> list[int]:
    """Those of the arguments that the kernel stores to."""
    inputs = inputs_of(kernel.prim_func, kernel.out_idx)
    pointers = (it for it in inputs if isinstance(it, Var) and it.dtype == POINTER)
    written = {*kernel.program.written, *(it for it in pointers if may_write_through(it, kernel.prim_func))}
    return [position for position, param in enumerate(inputs) if param in written]


def scratch_positions(kernel: CompiledKernel) -> list[int]:
    """Those of the arguments that it fills and then reads, as it would a workspace."""
    uses = [access for launch in kernel.prim_func.kernels for access in accesses(*launch.body)]
    first = {access.buffer: access.mode for access in reversed(uses)}
    scratch = {access.buffer for access in uses if access.mode == "read" and first[access.buffer] == "write"}
    return [at for at, param in enumerate(inputs_of(kernel.prim_func, kernel.out_idx)) if param in scratch]


def expendable(kernel: CompiledKernel, inputs: Sequence[Any]) -> list[Any]:
    """The inputs, with copies in place of those that the kernel stores to."""
    written = written_positions(kernel)
    return [
        copied_with_strides(one) if position in written and isinstance(one, torch.Tensor) else one
        for position, one in enumerate(inputs)
    ]


def varied(kernel: CompiledKernel, inputs: Sequence[Any]) -> list[Any]:
    """With made-up data for each tensor that is all one value, as a warm-up's may be. Indices are left as they are."""
    uses = (access for launch in kernel.prim_func.kernels for access in accesses(*launch.body))
    loaded = {it.buffer for it in uses if it.mode == "read" and it.buffer.dtype.is_float}
    kept = index_tensors(kernel.prim_func) | (kernel.program.written - loaded)  # such as counters and sums

    def vary(param: Buffer | Var, one: Any) -> Any:
        if isinstance(param, Var) or param in kept or param.dtype == POINTER or not _is_constant(one):
            return one
        supply = KernelParam.of(param), TensorSupplyType.Auto, one.device
        return copied_with_strides(one, lambda span: _numbers(len(span), *supply).view(one.dtype))

    return list(map(vary, inputs_of(kernel.prim_func, kernel.out_idx), inputs))


def _is_constant(value: object) -> bool:
    if not isinstance(value, torch.Tensor) or value.numel() < 2:
        return False
    bits = as_bits(value)
    return bool(bits.min() == bits.max())


def as_bits(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().view({1: torch.uint8, 2: torch.int16, 4: torch.int32}.get(tensor.itemsize, torch.int64))


def _unknown(extents: Sequence[Index], sizes: Sizes) -> list[str]:
    names = {var.name for extent in extents if isinstance(extent, Value) for var in variables(extent.expr)}
    return sorted(names - sizes.keys())


def _value(extent: Index, sizes: Sizes) -> int:
    if isinstance(extent, Value):
        return int(evaluate(extent.expr, {var: sizes[var.name] for var in variables(extent.expr)}))
    return extent


def _numbers(count: int, param: KernelParam, supply: TensorSupplyType, device: torch.device) -> torch.Tensor:
    if param.dtype.bits < 8:
        packed = torch.randint(0, 1 if supply is TensorSupplyType.Zero else 256, (count,), device=device)
        return packed.to(torch.uint8).view(param.torch_dtype())
    numbers = torch.empty(count, dtype=torch.float32, device=device)
    if supply in (TensorSupplyType.Zero, TensorSupplyType.One):
        numbers.fill_(supply is TensorSupplyType.One)
    elif supply is TensorSupplyType.Integer or not param.dtype.is_float:
        numbers.random_(-2 if param.dtype.smallest < 0 else 0, 2 if param.is_boolean() else 3)
    elif supply in (TensorSupplyType.Uniform, TensorSupplyType.Auto):
        numbers.uniform_(-1, 1)
    else:
        numbers.normal_(-1 if supply is TensorSupplyType.Normal else 0)
    return numbers.to(param.torch_dtype())
