"""Whether torch is tracing a graph, and how to do real work in the meantime."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch._C import _get_dispatch_mode, _is_torch_function_mode_enabled, _len_torch_dispatch_stack
from torch._ops import _get_dispatch_mode_pre_dispatch
from torch._subclasses.fake_tensor import is_fake
from torch.utils._python_dispatch import _disable_current_modes

_PROXY, _FAKE = torch._C._TorchDispatchModeKey.PROXY, torch._C._TorchDispatchModeKey.FAKE
_SIZE_IF_UNKNOWN = 64  # of a size that depends on data


def is_tracing() -> bool:
    """Under make_fx, torch.export or a FakeTensorMode, where a launch would be missed or has no memory to work on."""
    if not (_len_torch_dispatch_stack() or _is_torch_function_mode_enabled()):
        return False
    return bool(_get_dispatch_mode(_PROXY) or _get_dispatch_mode(_FAKE) or _get_dispatch_mode_pre_dispatch(_PROXY))


@contextmanager
def outside_the_trace() -> Iterator[None]:
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        yield


def example(value: Any, is_meta: bool = False) -> Any:
    """What stands for a symbol or a fake tensor. The graph comes to assume nothing of it.

    A tensor is on the meta device, or else holds random floats or zero integers.
    """
    if isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool):
        return _SIZE_IF_UNKNOWN if value.node.hint is None else value.node.hint
    if type(value) in (tuple, list, torch.Size):
        return type(value)(example(item, is_meta) for item in value)
    if not (isinstance(value, torch.Tensor) and is_fake(value)):
        return value
    shape, strides = example(value.shape), example(value.stride())
    if is_meta:
        return torch.empty_strided(shape, strides, dtype=value.dtype, device="meta")
    span = 1 + sum(max(extent - 1, 0) * stride for extent, stride in zip(shape, strides, strict=True))
    if value.dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64):
        generator = torch.Generator(value.device)  # the default one is the user's
        data = torch.randn(span, dtype=value.dtype, device=value.device, generator=generator)
    else:
        data = torch.zeros(span * value.element_size(), dtype=torch.uint8, device=value.device).view(value.dtype)
    return data.as_strided(shape, strides)
