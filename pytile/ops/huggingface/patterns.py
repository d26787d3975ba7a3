"""Recognizes a mask function by running it on symbols. Dynamo can follow that, but cannot read closures."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor
from torch.overrides import TorchFunctionMode


class Band(NamedTuple):
    """A mask that `attention` has built in. `sequences`, (batch, position), numbers a row's packed sequences."""

    causal: bool
    window: int | None = None
    sequences: Tensor | None = None


class _Symbol:
    """An index or a condition, known by its formula. Its one `operand` is a number or a tensor."""

    device = None

    def __init__(self, formula: str, operand: Any = None) -> None:
        self.formula, self.operand = formula, operand

    def _joined(self, operation: str, other: Any) -> "_Symbol":
        if isinstance(other, _Symbol):
            operand = self.operand if other.operand is None else other.operand
            return _Symbol(f"{self.formula} {operation} {other.formula}", operand)
        if not isinstance(other, int):
            raise TypeError
        return _Symbol(f"{self.formula} {operation} n", other)

    def __sub__(self, other: Any) -> "_Symbol":
        return self._joined("-", other)

    def __le__(self, other: Any) -> "_Symbol":
        return self._joined("<=", other)

    def __gt__(self, other: Any) -> "_Symbol":
        return self._joined(">", other)

    def __ge__(self, other: Any) -> "_Symbol":
        return self._joined(">=", other)

    def __eq__(self, other: Any) -> Any:
        return self._joined("==", other)

    def __abs__(self) -> "_Symbol":
        return _Symbol(f"|{self.formula}|", self.operand)

    def __and__(self, other: "_Symbol") -> "_Symbol":
        return _Symbol("all", (*self.terms(), *other.terms()))

    def terms(self) -> tuple["_Symbol", ...]:
        return self.operand if self.formula == "all" else (self,)

    def new_ones(self, *_: Any, **__: Any) -> "_Symbol":
        return _Symbol("all", ())

    def to(self, _: Any) -> "_Symbol":
        return self


class _Lookups(TorchFunctionMode):
    """Makes `table[batch, position]` a symbol, and allows nothing else with tensors."""

    def __torch_function__(self, function: Any, _: Any, arguments: Any = (), __: Any = None) -> _Symbol:
        if function != Tensor.__getitem__ or not isinstance(arguments[1], tuple):
            raise TypeError
        table, (batch, position) = arguments
        return _Symbol(f"{position.formula}[{batch.formula}]", table)


def band_of(function: Callable[..., Any]) -> Band | None:
    try:
        with _Lookups():
            terms = function(_Symbol("b"), _Symbol("h"), _Symbol("q"), _Symbol("k")).terms()
    except (TypeError, AttributeError, ValueError):  # it does something else with its indices
        return None
    found = {it.formula: it.operand for it in terms}
    if len(found) < len(terms):
        return None
    if (sequences := found.pop("q[b] == k[b]", None)) is not None:
        # The rest then compares position_ids, which within a sequence differ from the indices by a constant.
        found = {formula.replace("[b]", ""): operand for formula, operand in found.items()}
    if found.pop("q >= n", 0) != 0:
        return None
    causal = "k <= q" in found
    found.pop("k <= q", None)
    window = found.pop("k > q - n" if causal else "|q - k| <= n", None)
    if found or (window is not None and window < 1):
        return None
    return Band(causal, window if causal or window is None else window + 1, sequences)
