"""Turns a recording into a graph of scalar operations. `make_fx` finds its dtypes, derivatives and core operations."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch._subclasses import FakeTensorMode

from pytile.errors import ArgumentError
from pytile.ops.arguments import require
from pytile.ops.mods.graph import INPUTS, Mods, Node
from pytile.ops.mods.operations import COMPARISONS, OPERATIONS
from pytile.ops.mods.recording import INPUT_DTYPES, Function, Operand, Recording, record

_LOADED = {
    *("bool", "uint8", "int8", "int16", "int32", "int64"),
    *("float8_e4m3fn", "float8_e5m2", "bfloat16", "float16", "float32", "float64"),
}
# Those that give one of their arguments, with its position.
_COPIES = dict.fromkeys(
    ("alias", "clone", "detach", "expand", "lift_fresh_copy", "scalar_tensor", "squeeze", "view"), 0
)
_COPIES |= dict.fromkeys(("copy", "full", "full_like"), 1)
_OWN_OPERANDS = {"where": 1, "isnan": 1, "isinf": 1}  # so many of the first keep their dtype


def trace(score_mod: Function | None, mask_mod: Function | None, device: torch.device) -> tuple[str, list[Tensor]]:
    """The text of their `Mods`, and the tensors that they capture."""
    recording, tensors = record(score_mod, mask_mod, device, _last_dtype)
    return _translated(recording), tensors


def _apart(function: Callable[[list[Tensor]], Any]) -> Any:
    """Calls it on the functions' inputs, in a thread that has none of the caller's modes and hooks."""
    with FakeTensorMode():  # with no GPU, a CUDA build of torch crashes once the first thread to enter one has ended
        pass
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(
            lambda: function([torch.empty((), dtype=it, device="meta") for it in INPUT_DTYPES])
        ).result()


@lru_cache(maxsize=256)
def _last_dtype(recording: Recording) -> Any:
    last = _apart(lambda inputs: _Replay(recording).steps(*inputs))
    require(isinstance(last, Tensor), "flex attention cannot translate `.dtype` of anything but a single number")
    return last.dtype


def _rounded(value: Tensor, *, decimals: int) -> Tensor:
    unit = 10.0 ** abs(decimals)
    return (value * unit).round() / unit if decimals >= 0 else (value / unit).round() * unit


@lru_cache(maxsize=256)
def _translated(recording: Recording) -> str:
    from torch._decomp import core_aten_decompositions, get_decompositions
    from torch.fx.experimental.proxy_tensor import make_fx

    for tensor in recording.tensors:
        require(tensor.dtype in _LOADED, f"flex attention cannot read a captured tensor of {tensor.dtype}")
    replay = _Replay(recording)

    activations = [getattr(torch.ops.aten, it) for it in ("elu", "gelu", "hardtanh", "leaky_relu")]
    decompositions = {**core_aten_decompositions(), **get_decompositions(activations)}
    decompositions[torch.ops.aten.round.decimals] = _rounded
    graph = _apart(lambda inputs: make_fx(lambda *it: replay.run(*it), decompositions)(*inputs).graph)
    return _Translator(recording, replay.read, graph).mods.text


class _Indexed(NamedTuple):
    """A captured tensor that still lacks some of its indices."""

    tensor: int
    indices: tuple[Tensor, ...]


class _Replay:
    """A loaded element is a `new_empty`. So autograd differentiates by that element, and not by its whole tensor."""

    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        self._results: list[Any] = []
        self._elements: list[Tensor] = []
        self._indices: list[tuple[Tensor, ...]] = []
        self.read: list[int] = []  # the tensor of each element

    def steps(self, *inputs: Tensor) -> Any:
        """Gives the last one's result."""
        self._results += inputs
        for function, arguments, keywords, is_detached in self._recording.steps:
            values, named = tuple(map(self._value, arguments)), {name: self._value(it) for name, it in keywords}
            result = self._call(function, values, named)
            self._results.append(result.detach() if is_detached and isinstance(result, Tensor) else result)
        return self._results[-1]

    def run(self, score: Tensor, *indices: Tensor) -> Any:
        self.steps(score.requires_grad_(), *indices)
        new, mask = (it and self._tensor(self._value(it)) for it in (self._recording.score, self._recording.mask))
        require(mask is None or mask.dtype == torch.bool, "mask_mod must return a bool")
        leaves = [score, *(it for it in self._elements if it.requires_grad)]
        slopes: Any = [None] * len(leaves)
        if new is not None and (new := new.float()).requires_grad:
            slopes = torch.autograd.grad(new, leaves, torch.ones_like(new), allow_unused=True)
        return new, mask, list(slopes), self._indices

    def _value(self, operand: Operand) -> Any:
        kind, value = operand
        if kind == "tensor":
            return self._indexed(_Indexed(value, ()))
        if kind == "tuple":
            return tuple(map(self._value, value))
        return self._results[value] if kind == "result" else torch.device("meta") if kind == "device" else value

    def _call(self, function: Function, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        name = function.__name__
        if name == "__getitem__" and isinstance(start := arguments[0], _Indexed):
            more = arguments[1] if type(arguments[1]) is tuple else (arguments[1],)
            return self._indexed(_Indexed(start.tensor, (*start.indices, *map(self._index, more))))
        require(
            not any(isinstance(it, _Indexed) for it in (*arguments, *keywords.values())),
            f"flex attention cannot translate `{name}` of a tensor that has axes",
            "give a captured tensor an index for each axis",
        )
        require(not name.endswith("_") or name.endswith("__"), f"flex attention cannot translate `{name}`, in place")
        try:
            return function(*arguments, **keywords)
        except (RuntimeError, TypeError, IndexError) as error:
            raise ArgumentError(f"flex attention cannot translate `{name}`: {error}") from error

    def _index(self, value: Any) -> Tensor:
        index = self._tensor(value)
        require(index.dtype in (torch.int32, torch.int64), f"an index must be int32 or int64, but is {index.dtype}")
        return index

    def _tensor(self, value: Any) -> Tensor:
        if isinstance(value, int | float):
            return torch.full((), value, device="meta")
        require(isinstance(value, Tensor) and not value.ndim, "flex attention's functions must compute single numbers")
        return value  # type: ignore[no-any-return]

    def _indexed(self, indexed: _Indexed) -> Any:
        rank, name, has_gradient = self._recording.tensors[indexed.tensor]
        require(len(indexed.indices) <= rank, f"a captured tensor with {rank} axes is given more indices")
        if len(indexed.indices) < rank:
            return indexed
        dtype = torch.float32 if "float" in name else getattr(torch, name)
        self._elements.append(self._results[1].new_empty((), dtype=dtype).requires_grad_(has_gradient))
        self._indices.append(indexed.indices)
        self.read.append(indexed.tensor)
        return self._elements[-1]


def _name(dtype: torch.dtype) -> str:
    """As under Inductor, floats are computed in float32."""
    return "float32" if dtype.is_floating_point else str(dtype).removeprefix("torch.")


def _op(node: fx.Node) -> str:
    return getattr(node.target, "__name__", "").partition(".")[0].strip("_")


class _Translator:
    def __init__(self, recording: Recording, read: list[int], graph: fx.Graph) -> None:
        self._nodes = {
            Node(name, _name(dtype)): at for at, (name, dtype) in enumerate(zip(INPUTS, INPUT_DTYPES, strict=True))
        }
        self._known = {node: at for at, node in enumerate(it for it in graph.nodes if it.op == "placeholder")}
        ((score, mask, (slope, *slopes), indices),) = next(iter(reversed(graph.nodes))).args
        elements = [it for it in graph.nodes if _op(it) == "empty" or _op(it) == "new_empty"]
        require(len(elements) == len(read), "flex attention cannot translate `empty`")
        self._loads = dict(zip(elements, zip(read, indices, strict=True), strict=True))
        learned = (it for it in elements if recording.tensors[self._loads[it][0]].has_gradient)
        pairs = tuple((self._of(it), self._of(by)) for it, by in zip(learned, slopes, strict=True) if by is not None)
        score, mask = (None if it is None else self._of(it) for it in (score, mask))
        slope = None if score is None else self._constant(0.0, "float32") if slope is None else self._of(slope)
        slope = None if slope == self._constant(1.0, "float32") else slope
        self.mods = Mods(tuple(self._nodes), recording.tensors, score, mask, slope, pairs)

    def _add(self, op: str, dtype: str, *operands: int, value: Any = None) -> int:
        return self._nodes.setdefault(Node(op, dtype, operands, value), len(self._nodes))

    def _constant(self, value: Any, dtype: str) -> int:
        return self._add("constant", dtype, value={"float32": float, "bool": bool}.get(dtype, int)(value))

    def _as(self, value: Any, dtype: str) -> int:
        if not isinstance(value, fx.Node):
            return self._constant(value, dtype)
        return self._of(value) if _name(value.meta["val"].dtype) == dtype else self._add("cast", dtype, self._of(value))

    def _of(self, node: fx.Node) -> int:
        if node not in self._known:
            self._known[node] = self._translated(node)
        return self._known[node]

    def _translated(self, node: fx.Node) -> int:
        op, result = _op(node), node.meta.get("val")
        if op == "getitem":
            op = _op(node.all_input_nodes[0])
        refusal = f"flex attention cannot translate torch's `{op}`"
        require(isinstance(result, Tensor) and not result.ndim and not result.is_complex(), refusal)
        assert result is not None
        dtype = _name(result.dtype)
        if node in self._loads:
            tensor, indices = self._loads[node]
            return self._add("load", dtype, *map(self._of, indices), value=tensor)
        require(
            node.target is not torch.ops.aten.view.dtype, "flex attention cannot translate a `view` as another dtype"
        )
        if op in _COPIES:
            return self._as(node.args[_COPIES[op]], dtype)
        if op == "to_copy":
            if result.dtype.is_floating_point and result.dtype.itemsize < 4:
                narrow = self._add("cast", str(result.dtype).removeprefix("torch."), self._as(node.args[0], dtype))
                return self._add("cast", dtype, narrow)
            return self._as(node.args[0], dtype)
        op = f"{mode}_divide" if (mode := node.kwargs.get("rounding_mode")) else op
        require(op in OPERATIONS or op == "clamp", refusal, "docs/ops.md lists the operations that it can")
        for keyword in node.kwargs:
            require(keyword in ("alpha", "rounding_mode"), f"{refusal} with `{keyword}`")
        if op == "clamp":
            return self._clamped(node, dtype)
        operands = list(self._operands(op, node, dtype))
        if (alpha := node.kwargs.get("alpha", 1)) != 1:
            operands[1] = self._add("mul", dtype, operands[1], self._constant(alpha, dtype))
        return self._add(op, dtype, *operands)

    def _operands(self, op: str, node: fx.Node, dtype: str) -> Iterator[int]:
        if op in COMPARISONS:
            sides: list[Any] = [it.meta["val"] if isinstance(it, fx.Node) else it for it in node.args]
            left, right = sides
            common = torch.result_type(left, right)
            is_beyond = type(right) is int and not common.is_floating_point and not 0 <= right < 128
            dtype = "int64" if is_beyond and (common != torch.int32 or abs(right) >= 2**31) else _name(common)
        for at, operand in enumerate(node.args):
            yield self._of(operand) if at < _OWN_OPERANDS.get(op, 0) else self._as(operand, dtype)  # type: ignore[arg-type]

    def _clamped(self, node: fx.Node, dtype: str) -> int:
        value, *limits = node.args
        result = self._as(value, dtype)
        for op, limit in zip(("maximum", "minimum"), limits, strict=False):
            result = result if limit is None else self._add(op, dtype, result, self._as(limit, dtype))
        return result
