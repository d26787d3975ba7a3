"""Runs the functions on symbols, and records their calls of torch.

That is cheap enough to do at each call, so a function that has come to capture other tensors or numbers is never stale.
"""

import sys
from collections.abc import Callable
from functools import partialmethod
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from pytile.errors import ArgumentError
from pytile.ops.arguments import dtype_name, require
from pytile.ops.mods.graph import INPUTS, Captured

Function = Callable[..., Any]
INPUT_DTYPES = (torch.float32, *[torch.int32] * 4)
_APPLY = torch.autograd.Function.apply.__code__


class Operand(NamedTuple):
    kind: str  # "result", "tensor", "tuple" or the type of a constant, since 1 equals 1.0
    value: Any  # the result's number, in which the inputs count first; the tensor's; the items; or the constant


class Step(NamedTuple):
    function: Function
    arguments: tuple[Operand, ...]
    keywords: tuple[tuple[str, Operand], ...]
    is_detached: bool  # by a torch.no_grad() inside the function


class Recording(NamedTuple):
    steps: tuple[Step, ...]
    tensors: tuple[Captured, ...]
    score: Operand | None
    mask: Operand | None


def record(
    score_mod: Function | None, mask_mod: Function | None, device: torch.device, last_dtype: Function
) -> tuple[Recording, list[Tensor]]:
    """Also gives the tensors that they capture. `last_dtype` finds the dtype of a recording's last step."""
    recorder = _Recorder(device, last_dtype)
    inputs = [_Symbol(recorder, number) for number in range(len(INPUTS))]
    score = None if score_mod is None else recorder.operand(score_mod(*inputs))
    mask = None if mask_mod is None else recorder.operand(mask_mod(*inputs[1:]))
    tensors = [it if it.ndim or it.device == device else it.to(device) for it in recorder.tensors]
    return Recording(tuple(recorder.steps), recorder.kinds(), score, mask), tensors


class _Recorder:
    def __init__(self, device: torch.device, last_dtype: Function) -> None:
        self.device, self._last_dtype = device, last_dtype
        self.is_training = torch.is_grad_enabled()
        self.steps: list[Step] = []
        self.tensors: list[Tensor] = []

    def kinds(self) -> tuple[Captured, ...]:
        return tuple(Captured(it.ndim, dtype_name(it), self.is_training and it.requires_grad) for it in self.tensors)

    def dtype(self, number: int) -> Any:
        if number < len(INPUTS):
            return INPUT_DTYPES[number]
        return self._last_dtype(Recording(tuple(self.steps[: number - len(INPUTS) + 1]), self.kinds(), None, None))

    def _is_detached(self) -> bool:
        return self.is_training and not torch.is_grad_enabled()

    def call(self, function: Function, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> "_Symbol":
        named = tuple((name, self.operand(it)) for name, it in keywords.items())
        self.steps.append(Step(function, tuple(map(self.operand, arguments)), named, self._is_detached()))
        return _Symbol(self, len(INPUTS) + len(self.steps) - 1)

    def operand(self, value: Any) -> Operand:
        if isinstance(value, _Symbol):
            return Operand("result", value.number)
        if isinstance(value, Tensor):
            value = value.detach() if value.requires_grad and self._is_detached() else value
            self.tensors += [] if any(it is value for it in self.tensors) else [value]
            return Operand("tensor", next(at for at, it in enumerate(self.tensors) if it is value))
        if isinstance(value, tuple | list):
            return Operand("tuple", tuple(map(self.operand, value)))
        if isinstance(value, slice) or value is Ellipsis:
            raise ArgumentError(
                "flex attention cannot translate a slice", "give a captured tensor an index for each axis"
            )
        return Operand(type(value).__name__, value)


class _Symbol:
    """Stands for a tensor with no axes."""

    __array_ufunc__ = None  # so that NumPy's numbers leave their arithmetic with it to this class

    def __init__(self, recorder: _Recorder, number: int) -> None:
        self.recorder, self.number = recorder, number

    @classmethod
    def __torch_function__(cls, function: Function, _: Any, arguments: Any = (), keywords: Any = None) -> "_Symbol":
        given = [*arguments, *(keywords or {}).values()]
        items = (item for it in given for item in (it if isinstance(it, tuple | list) else [it]))
        return next(it for it in items if isinstance(it, cls)).recorder.call(function, arguments, keywords or {})

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Torch asks this of a Function's arguments, even if it does no more. Its `backward` would be lost."""
        require(
            not self.recorder.is_training or sys._getframe(1).f_code is not _APPLY,
            "flex attention cannot differentiate a torch.autograd.Function inside its functions",
            "use `.detach()`, as in `x + (f(x) - x).detach()`",
        )
        return _Symbol

    @property
    def device(self) -> torch.device:
        return self.recorder.device

    @property
    def dtype(self) -> Any:
        return self.recorder.dtype(self.number)

    def new_tensor(self, data: Any, **keywords: Any) -> Tensor:
        """It is captured, since a traced one would lose its values."""
        return torch.tensor(data, **{"dtype": self.dtype, "device": self.device, **keywords})

    def __getattr__(self, name: str) -> Function:
        if name.startswith("__"):
            raise AttributeError(name)
        if not callable(getattr(Tensor, name, None)):
            raise ArgumentError(f"flex attention cannot translate `.{name}` of a score or an index")
        return lambda *arguments, **keywords: self._method(name, *arguments, **keywords)

    def _method(self, name: str, /, *arguments: Any, **keywords: Any) -> "_Symbol":
        return self.recorder.call(getattr(Tensor, name), (self, *arguments), keywords)

    def __bool__(self) -> NoReturn:
        raise ArgumentError(
            "flex attention cannot translate Python's `if`, `and`, `or`, `not`, `min` or `max` on a score or an index",
            "use torch.where, `&`, `|`, `~`, torch.minimum and torch.maximum",
        )

    def __index__(self) -> NoReturn:
        raise ArgumentError(
            "flex attention cannot make a Python number of a score or an index",
            "use torch's functions in place of math's, and a tensor in place of a list",
        )

    def __len__(self) -> NoReturn:
        raise ArgumentError(
            "flex attention cannot translate `len`, `torch.tensor` or `torch.as_tensor` of a score or an index",
            "it is a tensor already, and `.to` changes its dtype",
        )

    __float__ = __int__ = __iter__ = __index__


_TWO_SIDED = "add sub mul truediv floordiv mod pow and or xor lshift rshift"
for _name in f"{_TWO_SIDED} r{_TWO_SIDED.replace(' ', ' r')} lt le gt ge eq ne neg pos abs invert getitem".split():
    setattr(_Symbol, f"__{_name}__", partialmethod(_Symbol._method, f"__{_name}__"))
