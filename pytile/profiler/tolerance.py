"""Decides whether two tensors agree: by the caller's tolerances, or by ones that fit the dtypes and the data."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

# In units of the rounding error: how far an element may be off for its own size, and for the size of those around it.
_RELATIVE, _ABSOLUTE = 8, 16
_UNKNOWN_FLOAT32 = 2.0**-13  # the rounding error where nothing shows how a float32 result was computed
_ENOUGH = 32  # elements, to estimate something from

_FLOAT4_PAIRS = getattr(torch, "float4_e2m1fn_x2", None)  # since torch 2.8


@dataclass(frozen=True)
class Tolerance:
    fixed: tuple[float, float] | None  # the caller's rtol and atol
    max_mismatched_ratio: float | None

    @classmethod
    def given(cls, rtol: float | None, atol: float | None, ratio: float | None, usual_atol: float = 1e-2) -> Self:
        """With only one tolerance, the other is TileLang's."""
        if rtol is None and atol is None:
            return cls(None, ratio)
        return cls((1e-2 if rtol is None else rtol, usual_atol if atol is None else atol), ratio)

    def check(
        self, actual: Tensor, expected: Tensor, name: str, rounding: float | None = None, equal_nan: bool = True
    ) -> None:
        """`rounding` is the relative error of the coarsest step that led to `actual`, if that is known."""
        if actual.shape != expected.shape:
            raise AssertionError(f"{name} has the shape {tuple(actual.shape)}, not {tuple(expected.shape)}")
        ours, theirs = comparable(actual, expected)
        if self.fixed:
            rtol, atol = self.fixed
            wrong = ~torch.isclose(ours, theirs, rtol, atol, equal_nan)
            # TileLang's programs count on 1% being let through. Unless they say so, it must be only rounding.
            ratio = 0.01 if self.max_mismatched_ratio is None else self.max_mismatched_ratio
            _require(wrong, ratio, ours, theirs, name, f"rtol={rtol}, atol={atol}")
            if self.max_mismatched_ratio is None and wrong.any():
                wrong &= _beyond_rounding(actual, expected, rounding, equal_nan)
                _require(wrong, 0, ours, theirs, name, "so far off that only max_mismatched_ratio allows it")
        else:
            wrong = _beyond_rounding(actual, expected, rounding, equal_nan)
            _require(
                wrong, self.max_mismatched_ratio or 0, ours, theirs, name, "pass rtol and atol if this is only rounding"
            )

    def outliers(self, actual: Tensor, expected: Tensor, rounding: float) -> Tensor:
        """Which elements are outside both the default tolerance and the caller's."""
        wrong = _beyond_rounding(actual, expected, rounding, equal_nan=True)
        ours, theirs = comparable(actual, expected)
        return wrong & ~torch.isclose(ours, theirs, *self.fixed) if self.fixed else wrong


def rounding_of(dtype: torch.dtype) -> float:
    """The relative error to allow for a step in this dtype. Wide ones have room for long sums and fast math."""
    if dtype in (torch.float32, torch.float64):
        return 2.0**-17 if dtype == torch.float32 else 2.0**-40
    return torch.finfo(dtype).eps / 2


def _require(wrong: Tensor, ratio: float, ours: Tensor, theirs: Tensor, name: str, note: str) -> None:
    count, allowed = int(wrong.sum()), int(wrong.numel() * ratio)
    if count > allowed:
        first = tuple(wrong.nonzero()[0].tolist())
        raise AssertionError(
            f"{name} is wrong in {count} of {wrong.numel()} elements, and {allowed} may be ({note})."
            f" At {first} it is {ours[first].item()}, not {theirs[first].item()}"
        )


def _is_float(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and tensor.dtype != _FLOAT4_PAIRS


def comparable(*tensors: Tensor) -> list[Tensor]:
    """torch has little arithmetic on 8-bit floats and wide unsigned integers, and rounds a difference of halves."""
    if all(_is_float(it) and it.dtype != torch.float64 for it in tensors):
        common = torch.float32
    else:
        common = torch.float64 if any(map(_is_float, tensors)) else torch.int64
    # Pairs of 4-bit floats convert to nothing, so their bytes are compared.
    plain = (it.view(torch.uint8) if it.dtype == _FLOAT4_PAIRS else it.detach() for it in tensors)
    return [it.to(tensors[0].device, common) for it in plain]


def _beyond_rounding(actual: Tensor, expected: Tensor, rounding: float | None, equal_nan: bool) -> Tensor:
    """An integer, an infinity and a NaN each match only their like."""
    ours, theirs = comparable(actual, expected)
    differs = (ours != theirs) & ~(ours.isnan() & theirs.isnan() & equal_nan)
    if not _is_float(actual) or not differs.any():
        return differs
    formats = [it.dtype for it in (actual, expected) if _is_float(it)]
    if rounding is None:
        formats += [*_narrowed_to(ours), *_narrowed_to(theirs)]
        rounding = _UNKNOWN_FLOAT32 if {*formats} != {torch.float64} else 0.0
    # A result of 8 bits is rounded once, so it may only land on the next value.
    rounding = max([rounding, *(rounding_of(it) for it in formats if it.itemsize > 1)])
    last_place = max((torch.finfo(it).eps for it in formats if it.itemsize == 1), default=0)
    near_zero = max(info.tiny * (1 if info.tiny < 1e-30 else info.eps) for info in map(torch.finfo, formats))
    sizes = theirs.abs()
    bound = (_RELATIVE * rounding + last_place) * sizes + _ABSOLUTE * rounding * _scale(sizes) + near_zero
    return differs & ~(((ours - theirs).abs() <= bound) & theirs.isfinite())


def _narrowed_to(values: Tensor) -> list[torch.dtype]:
    """The dtypes of 16 bits that they seem to have come through, as in `result.float()`."""
    sample = values.flatten()[:: values.numel() // 4096 + 1]
    fractions = torch.unique(sample[sample.frac().abs() > 0])
    halves = (torch.float16, torch.bfloat16) if len(fractions) >= _ENOUGH else ()
    return [dtype for dtype in halves if torch.equal(fractions.to(dtype).to(fractions.dtype), fractions)]


def _scale(sizes: Tensor) -> Tensor:
    """The typical size around each element. A sum that cancels to nearly 0 has an error in proportion to that.

    It is the root mean square of all, adjusted for the element's row, its column and so on, since those may differ.
    """
    sizes = sizes.nan_to_num(0, 0, 0)
    # A stand-in for infinity, such as -1e30, says nothing about the rest.
    rest = sizes.where(sizes < sizes.max(), 0)
    sizes = rest if 0 < 1e3 * rest.max() < sizes.max() else sizes
    if not (top := sizes.max()):
        return top
    squares = (sizes / top).square()
    mean = local = squares.mean()
    for axis, extent in enumerate(sizes.shape):
        if extent > 1 and sizes.numel() // extent >= _ENOUGH:
            local = local * squares.mean([it for it in range(sizes.ndim) if it != axis], keepdim=True) / mean
    return top * local.clamp(float(mean) / 256, 1).sqrt()
