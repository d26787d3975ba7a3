"""A test case is the text of one module: a kernel, how to compile it, and what to call it with."""

import ast
import zlib
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np

POISON = 96  # every dtype holds it exactly


@dataclass(frozen=True)
class Tensor:
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None
    dtype: str


_ANNOTATIONS = SimpleNamespace(
    Tensor=lambda shape, dtype: Tensor(shape, None, dtype),
    StridedTensor=Tensor,
    **{dtype: dtype for dtype in ("int32", "int64", "float32")},
)


class Program:
    def __init__(self, source: str) -> None:
        self.source = source
        module = ast.parse(source).body
        self.function = next(line for line in module if isinstance(line, ast.FunctionDef))
        settings = {
            line.targets[0].id: ast.literal_eval(line.value)
            for line in module
            if isinstance(line, ast.Assign) and line.targets[0].id.isupper()
        }
        self.target: str = settings["TARGET"]
        self.pass_configs: dict[str, bool] = settings["PASS_CONFIGS"]
        self.unaligned: list[str] = settings["UNALIGNED"]
        self.values: dict[str, int] = settings["VALUES"]  # of run-time sizes and scalar arguments
        self.params: dict[str, Tensor | str] = {
            param.arg: eval(ast.unparse(param.annotation), {"T": _ANNOTATIONS, **self.values})
            for param in self.function.args.args
        }
        self.tensors = {name: param for name, param in self.params.items() if isinstance(param, Tensor)}

    def contents(self, name: str) -> np.ndarray:
        """A tensor before the call. Only its own declaration decides that, so shrinking the rest leaves it alone."""
        tensor = self.tensors[name]
        if name.startswith("out"):
            return np.full(tensor.shape, float(POISON))
        low, high = (-2, 9) if name.startswith("table") else (0, 4) if tensor.dtype.startswith("u") else (-3, 3)
        rng = np.random.default_rng(zlib.crc32(name.encode()))
        return rng.integers(low, high + 1, tensor.shape).astype(float)
