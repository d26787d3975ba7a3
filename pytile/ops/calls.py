"""Makes eager calls cheap. They skip torch's dispatcher, and reuse the checks and choices of an earlier one."""

import os
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import _is_tracing, _len_torch_dispatch_stack
from torch._C._functorch import peek_interpreter_stack
from torch.autograd import forward_ad

from pytile.jit.graphs.tracers import is_tracing
from pytile.ops.arguments import refuse_func_grad
from pytile.runtime._launcher import Layouts

Launch = Callable[..., Any]

_PLAIN = (Tensor, torch.nn.Parameter)
_MOST_PLANS = 4096  # a growing cache has new shapes at each token
_LAUNCHES: dict[tuple[Any, ...], Launch] = {}
_layouts = Layouts().call


def is_direct(*tensors: Any, optional: Sequence[Any] = ()) -> bool:
    """Whether these are plain tensors, or None if `optional`, and nothing traces, watches or differentiates a call."""
    if torch.compiler.is_compiling() or _len_torch_dispatch_stack() or _is_tracing() or is_tracing():
        return False
    if forward_ad._current_level >= 0 or peek_interpreter_stack() is not None:
        refuse_func_grad(*tensors, *optional)
        return False
    has_gradients = torch.is_grad_enabled()
    for it in optional:
        if it is not None:
            tensors += (it,)
    for it in tensors:
        if type(it) not in _PLAIN or (has_gradients and it.requires_grad) or it.is_meta or it.is_neg():
            return False
    return True


def planned(plan: Callable[..., Launch]) -> Callable[..., Launch]:
    """Caches a function that checks its arguments, and gives a launch for any like them. It must keep no tensor.

    Tensors are alike if they agree in shape, strides, dtype, device and alignment. Other arguments must be equal.
    """

    def cached(*arguments: Any) -> Launch:
        # The checks refuse forward mode, so a call in it must not find the plan of a call outside it.
        key = plan, os.environ.get("PYTILE_TARGET"), forward_ad._current_level, _layouts(arguments)
        if (launch := _LAUNCHES.get(key)) is None:
            if len(_LAUNCHES) >= _MOST_PLANS:
                forget_plans()
            launch = _LAUNCHES[key] = plan(*arguments)
        return launch

    return cached


def forget_plans() -> None:
    _LAUNCHES.clear()


def allocator(given: Tensor, shape: Sequence[int]) -> Callable[[Tensor], Tensor]:
    """The quickest way to make a contiguous output of this shape, from any tensor like the one given."""
    sizes = tuple(shape)
    if given.shape == sizes and given.stride() == given.new_empty(sizes, device="meta").stride():
        return torch.empty_like
    return lambda it: it.new_empty(sizes)
