"""The dtype objects that programs name, and the other spellings that stand for them."""

from __future__ import annotations

from functools import cache
from typing import TYPE_CHECKING, TypeAlias

from pytile.errors import CompileError
from pytile.ir.dtypes import DTYPES, DType

if TYPE_CHECKING:
    import torch

    from pytile.language.values import Scalar, Value

DTypeLike: TypeAlias = "str | torch.dtype | type[int] | type[float]"

_ALIASES = {
    "half": "float16", "float": "float32", "double": "float64",
    "short": "int16", "int": "int32", "long": "int64", "uint": "uint32",
}  # fmt: skip
# Programs compare this name with its own spelling, so it is kept apart from the format that it stands for.
_FORMATS = {"float8_e4m3": "float8_e4m3fn"}


class dtype(DType):
    """An element type: a string equal to its name, with `.bits` and `.bytes`. Calling one converts a value to it.

    `T.dtype(x)` takes a name, a torch dtype, `int`, `float` or `bool`.
    """

    def __new__(cls, spelling: DTypeLike) -> dtype:
        name = _name(spelling)
        if _FORMATS.get(name, name) not in DTYPES:
            raise CompileError(f"{spelling!r} is not a dtype that pytile has", f"choose from {', '.join(DTYPES)}")
        return _interned(name)

    def __call__(self, value: Scalar) -> Value:
        from pytile.language.values import Value, converted

        return Value(converted(value, ir_dtype(self)))

    def __reduce__(self) -> tuple[type[dtype], tuple[str]]:
        return dtype, (str(self),)

    def as_torch(self) -> torch.dtype:
        import torch

        result: torch.dtype = getattr(torch, ir_dtype(self))
        return result


def _name(spelling: object) -> str:
    name = spelling.__name__ if isinstance(spelling, type) else str(spelling).removeprefix("torch.")
    return _ALIASES.get(name, name)


@cache
def _interned(name: str) -> dtype:
    result = str.__new__(dtype, name)
    vars(result).update(vars(DTYPES[_FORMATS.get(name, name)]))
    return result


def is_dtype(spelling: object) -> bool:
    name = _name(spelling)
    return _FORMATS.get(name, name) in DTYPES


def ir_dtype(spelling: DTypeLike) -> DType:
    name = dtype(spelling)
    return DTYPES[_FORMATS.get(name, name)]
