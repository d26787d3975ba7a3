"""The `jit` decorator, and what a type checker knows of its results."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, ParamSpec, Protocol, TypeVar, Unpack, overload

from pytile.jit.factory import JITFunction
from pytile.jit.kernel import JITKernel, OutIdx, Settings, check_settings

if TYPE_CHECKING:
    import torch

    from pytile.ir.function import PrimFunc
    from pytile.language.core.arrays import Array

    P = ParamSpec("P")
    Result = TypeVar("Result", covariant=True)

    class Jitted(JITFunction[P], Generic[P, Result]):
        """Its other methods take any arguments, since constants may stand in for an eager function's tensors."""

        def __call__(self, *args: P.args, **kwargs: P.kwargs) -> Result: ...

    class Factory(Jitted[P, JITKernel]):
        def compile(self, *args: P.args, **kwargs: P.kwargs) -> JITKernel: ...
        def get_tir(self, *args: P.args, **kwargs: P.kwargs) -> PrimFunc: ...
        def get_kernel_source(self, *args: P.args, **kwargs: P.kwargs) -> str: ...

    class _Decorator(Protocol):
        @overload
        def __call__(self, func: Callable[P, PrimFunc], /) -> Factory[P]: ...
        @overload
        def __call__(self, func: Callable[P, Array], /) -> Jitted[P, torch.Tensor]: ...
        @overload
        def __call__(self, func: Callable[P, Sequence[Array]], /) -> Jitted[P, list[torch.Tensor]]: ...
        @overload
        def __call__(self, func: Callable[P, object], /) -> Jitted[P, Any]: ...


@overload
def jit(func: Callable[P, PrimFunc], *, out_idx: OutIdx = None, **settings: Unpack[Settings]) -> Factory[P]: ...
@overload
def jit(func: Callable[P, Array], **settings: Unpack[Settings]) -> Jitted[P, torch.Tensor]: ...
@overload
def jit(func: Callable[P, Sequence[Array]], **settings: Unpack[Settings]) -> Jitted[P, list[torch.Tensor]]: ...
@overload
def jit(func: Callable[P, object], *, out_idx: OutIdx = None, **settings: Unpack[Settings]) -> Jitted[P, Any]: ...
@overload
def jit(*, out_idx: OutIdx = None, **settings: Unpack[Settings]) -> _Decorator: ...
def jit(func: Callable[..., object] | None = None, *, out_idx: OutIdx = None, **settings: Unpack[Settings]) -> Any:
    """Decorates a factory, which returns a `@T.prim_func`, or an eager function, whose own body holds the kernels.

    For a factory, `out_idx` gives the parameters that the kernel allocates, uninitialised, and returns.
    """
    check_settings(settings)
    decorate = partial(JITFunction, out_idx=out_idx, settings=settings)
    return decorate if func is None else decorate(func)
