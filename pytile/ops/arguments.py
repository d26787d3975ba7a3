"""Checks of an operator's arguments. They read no tensor's data, so they serve for fake tensors too."""

import math
from collections.abc import Collection

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active, _functorch
from torch.autograd import forward_ad

from pytile.errors import ArgumentError

HALVES = (torch.bfloat16, torch.float16)
FLOATS = (*HALVES, torch.float32)
CHUNK_BYTES = 16  # of the largest vectorized access


def require(condition: object, cause: str, hint: str = "") -> None:
    if not condition:
        raise ArgumentError(cause, hint)


def require_tensors(**arguments: object) -> None:
    """For those that are looked at before torch checks an operator's schema."""
    for name, value in arguments.items():
        if not isinstance(value, Tensor):
            raise ArgumentError(f"{name} must be a tensor, but is of type {type(value).__name__}")
    refuse_func_grad(*arguments.values())


def refuse_func_grad(*arguments: object) -> None:
    """torch.func cannot use the gradient of a custom operator, and its error asks for a change in torch's own code."""
    if torch.compiler.is_compiling() or not (_are_functorch_transforms_active() and torch.is_grad_enabled()):
        return
    for tensor in (it for it in arguments if isinstance(it, Tensor)):
        while _functorch.is_batchedtensor(tensor):
            tensor = _functorch.get_unwrapped(tensor)
        require(
            not (_functorch.is_gradtrackingtensor(tensor) and tensor.requires_grad),
            "torch.func's grad, vjp and jacrev cannot differentiate a custom operator, as pytile's are",
            "use torch.autograd.grad or backward(); or else ops.reference, or a model that is not accelerated",
        )


def refuse_forward_mode() -> None:
    """Torch would give the outputs of a custom operator tangents of zero."""
    require(getattr(forward_ad, "_current_level", -1) < 0, "pytile's operators have no forward-mode derivative")


def check_scale(scale: float | None) -> None:
    if scale is not None and not 0 < scale < math.inf:
        raise ArgumentError(f"scale must be positive and finite, but is {scale}")


def check_out_dtype(out_dtype: torch.dtype) -> None:
    require(out_dtype in FLOATS, f"out_dtype must be bfloat16, float16 or float32, but is {out_dtype}")


class Axes:
    """The sizes of named axes, as tensors are checked against them. All the tensors must be on one device."""

    def __init__(self) -> None:
        refuse_forward_mode()
        self._sizes: dict[str, tuple[int, str]] = {}
        self._first: tuple[torch.device, str] | None = None

    def __getitem__(self, axis: str) -> int:
        return self._sizes[axis][0]

    def check(self, name: str, tensor: Tensor | None, axes: str, dtypes: Collection[torch.dtype]) -> None:
        """`axes` is such as "batch heads dim". An optional tensor that is absent passes."""
        if tensor is None:
            return
        names = axes.split()
        if tensor.ndim != len(names):
            raise ArgumentError(f"{name} must have the axes ({', '.join(names)}), but has shape {tuple(tensor.shape)}")
        if tensor.dtype not in dtypes:
            raise ArgumentError(f"{name} must be {' or '.join(map(str, dtypes))}, but is {tensor.dtype}")
        device, owner = self._first = self._first or (tensor.device, name)
        if tensor.device != device:
            raise ArgumentError(f"{name} is on {tensor.device}, but {owner} is on {device}")
        for axis, size in zip(names, tensor.shape, strict=True):
            known, owner = self._sizes.setdefault(axis, (size, name))
            if size != known:
                raise ArgumentError(
                    f"{name} has {axis} = {size}, but {owner} has {axis} = {known}",
                    f"{name} has the axes ({', '.join(names)})",
                )


def dtype_name(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def has_aligned_rows(tensor: Tensor) -> bool:
    """Whether its rows are contiguous, apart and start on 16 bytes, whatever their order."""
    *pitches, step = tensor.stride()
    chunk = CHUNK_BYTES // tensor.element_size()
    return step == 1 and tensor.data_ptr() % CHUNK_BYTES == 0 and all(it > 0 and it % chunk == 0 for it in pitches)


def aligned_rows(tensor: Tensor) -> Tensor:
    """The tensor itself, or else a view or a copy that has them, with padding between its rows if need be."""
    if has_aligned_rows(tensor):
        return tensor
    *outer, length = tensor.shape
    pitch = length + -length % (CHUNK_BYTES // tensor.element_size())
    if tensor.numel() == length > 0 and has_aligned_rows(tensor.squeeze() if length > 1 else tensor):  # a single row
        return tensor.as_strided(tensor.shape, (*(pitch for _ in outer), 1))
    return tensor.new_empty(*outer, pitch)[..., :length].copy_(tensor)


def packed(tensor: Tensor) -> Tensor:
    """The tensor itself if it is contiguous and starts on 16 bytes; else a copy."""
    if tensor.is_contiguous() and tensor.data_ptr() % CHUNK_BYTES == 0:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def with_plain_rows(tensor: Tensor) -> Tensor:
    """For a kernel whose output has rows like these. If those cannot be aligned, padding these would gain nothing."""
    is_odd = tensor.shape[-1] * tensor.element_size() % CHUNK_BYTES
    return packed(tensor) if is_odd else aligned_rows(tensor)
