"""Makes a user's own kernel a PyTorch operator."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.functional_tensor import FunctionalTensorMode

from pytile.errors import CompileError
from pytile.ir.dtypes import BOOL, POINTER
from pytile.ir.expressions import Buffer, Var
from pytile.jit import JITKernel
from pytile.jit.graphs import launches as launches  # a saved graph needs its operator
from pytile.jit.graphs.outputs import allocate_outputs
from pytile.jit.graphs.written_views import functionalize, guard_offsets
from pytile.ops.arguments import refuse_forward_mode

Backward = Callable[[Sequence[Any], Sequence[Tensor], Sequence[Tensor]], Any]


def custom_op(name: str, kernel: JITKernel, *, backward: Backward | None = None) -> Callable[..., Any]:
    """Registers `kernel` with `torch.library` under a name such as "my_library::scale", and gives the operator.

    It takes the kernel's arguments, and returns its one output or a tuple of them. `backward(inputs, outputs,
    output_gradients)` gives a gradient, or None, for each input.
    """
    if not isinstance(kernel, JITKernel):
        raise CompileError(
            f"expected a compiled kernel, not {type(kernel).__name__}",
            "call the factory, or an eager function's .compile",
        )
    params = kernel.prim_func.params
    inputs = [param for position, param in enumerate(params) if position not in kernel.out_idx]
    mutated = [param.name for param in inputs if param in kernel.program.written]

    def launch(*arguments: Any) -> Any:
        refuse_forward_mode()
        results = kernel(*arguments)
        return results if isinstance(results, Tensor) else tuple(results) or None

    def allocate(*arguments: Any) -> Any:
        guard_offsets([it for param, it in zip(inputs, arguments, strict=True) if param.name in mutated])
        device = next(it for it in arguments if isinstance(it, Tensor)).device
        results = tuple(allocate_outputs(kernel.prim_func, kernel.out_idx, arguments, device))
        return results[0] if len(results) == 1 else results or None

    if not any(isinstance(param, Buffer) for param in inputs):
        raise CompileError("an operator needs a tensor among its inputs", location=kernel.prim_func.location)
    declared = ", ".join(f"{_schema_type(it, at, it.name in mutated)} {it.name}" for at, it in enumerate(inputs))
    schema = f"({declared}) -> ({', '.join(['Tensor'] * len(kernel.out_idx))})"
    op = torch.library.custom_op(name, launch, mutates_args=mutated, schema=schema)
    op.register_fake(allocate)
    if mutated:
        op.register_torch_dispatch(FunctionalTensorMode, functionalize)
    if backward:
        _register_backward(op, backward)
    return op


def _schema_type(param: Buffer | Var, position: int, is_mutated: bool) -> str:
    if isinstance(param, Buffer):
        return f"Tensor(a{position}!)" if is_mutated else "Tensor"
    if param.dtype == POINTER:
        raise CompileError(f"torch cannot tell what is done through the pointer {param.name}", "make it a T.Tensor")
    return "float" if param.dtype.is_float else "bool" if param.dtype == BOOL else "SymInt"


def _register_backward(op: Any, backward: Backward) -> None:
    def save(ctx: Any, inputs: Sequence[Any], output: Tensor | Sequence[Tensor]) -> None:
        ctx.scalars = [None if isinstance(it, Tensor) else it for it in inputs]
        tensors = (it if isinstance(it, Tensor) else None for it in inputs)
        ctx.save_for_backward(*tensors, *([output] if isinstance(output, Tensor) else output))

    def differentiate(ctx: Any, *gradients: Tensor) -> Any:
        saved, count = ctx.saved_tensors, len(ctx.scalars)
        inputs = [
            scalar if tensor is None else tensor for scalar, tensor in zip(ctx.scalars, saved[:count], strict=True)
        ]
        # Autograd may hand over any view, such as the expanded gradient of a sum.
        return backward(inputs, saved[count:], [it.contiguous() for it in gradients])

    op.register_autograd(differentiate, setup_context=save)
