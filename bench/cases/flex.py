"""Flex attention, against torch's own under `torch.compile`."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from timing import Call
from torch import Tensor
from torch.nn.attention import flex_attention as theirs
from workloads import randn

from cases.attention import gradients
from cases.case import Case
from pytile.ops import flex_attention

BATCH, HEADS, LENGTH, DIM = 2, 16, 8192, 128
WINDOW, PREFIX, CAP = 1024, 2000, 30
DOCUMENTS = (1300, 417, 2890, 96, 1754, 1735)


def causal(b: Tensor, h: Tensor, query: Tensor, key: Tensor) -> Tensor:
    return key <= query


@cache
def variant(name: str) -> dict[str, Any]:
    document = torch.arange(len(DOCUMENTS)).repeat_interleave(torch.tensor(DOCUMENTS)).int().cuda()
    slopes = torch.exp2(torch.arange(1, HEADS + 1) * (-8 / HEADS)).cuda()
    masks = {
        "window": lambda b, h, query, key: (key <= query) & (query - key < WINDOW),
        "documents": lambda b, h, query, key: (key <= query) & (document[query] == document[key]),
        "prefix": lambda b, h, query, key: (key <= query) | (key < PREFIX),
    }
    mods = {
        "alibi": lambda score, b, h, query, key: score + slopes[h] * (key - query),
        "softcap": lambda score, b, h, query, key: CAP * torch.tanh(score / CAP),
    }
    block_mask = theirs.create_block_mask(masks.get(name, causal), None, None, LENGTH, LENGTH, "cuda")
    return {"score_mod": mods.get(name), "block_mask": block_mask}


def compiled(*tensors: Tensor, **options: Any) -> Any:
    torch._dynamo.config.recompile_limit = 64
    return _compiled()(*tensors, **options)


@cache
def _compiled() -> Callable[..., Any]:
    return torch.compile(theirs.flex_attention, dynamic=False)


def case(name: str, visible: float, is_backward: bool) -> Case:
    """`visible` is the share of the scores that count as work. The reference is torch's own result."""

    def start(function: Callable[..., Tensor], *tensors: Tensor) -> Call:
        function = partial(function, **variant(name))
        return gradients(function, *tensors) if is_backward else partial(function, *tensors)

    def reference(*tensors: Tensor) -> Any:
        result = start(compiled, *tensors)()
        return [it.float() for it in result] if is_backward else result.float()

    return Case(
        lambda: [randn(BATCH, HEADS, LENGTH, DIM) for _ in range(3 + is_backward)],
        reference,
        (10 if is_backward else 4) * visible * BATCH * HEADS * LENGTH**2 * DIM,
        "TFLOP/s",
        pytile=partial(start, flex_attention),
        library=partial(start, compiled),
        tolerance=8e-3,
        group="flex_backward" if is_backward else "flex",
    )


VISIBLE = dict.fromkeys(("causal", "alibi", "softcap"), 0.5) | {
    "window": WINDOW / LENGTH * (1 - WINDOW / LENGTH / 2),
    "documents": sum(it**2 for it in DOCUMENTS) / LENGTH**2 / 2,
    "prefix": (1 + (PREFIX / LENGTH) ** 2) / 2,
}
CASES = {
    f"flex{'_backward' * is_backward}_{name}": case(name, visible, is_backward)
    for is_backward in (False, True)
    for name, visible in VISIBLE.items()
}
