"""The operators along the last axis, against torch's."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from contests.contest import Contest
from pytile import ops
from pytile.ops import reference


def contest(name: str, library: Callable[..., Tensor], dtype: torch.dtype, *shapes: tuple[int, ...]) -> Contest:
    return Contest(
        lambda: [torch.randn(shape).to(dtype) for shape in shapes],
        getattr(reference, name),
        2 * shapes[0][0] * shapes[0][1] * dtype.itemsize,
        "TB/s",
        pytile=lambda *tensors: partial(getattr(ops, name), *tensors),
        library=lambda *tensors: partial(library, *tensors),
    )


CONTESTS = {
    "rms_norm": contest(
        "rms_norm", lambda x, w: F.rms_norm(x, w.shape, w, 1e-6), torch.bfloat16, (16384, 8192), (8192,)
    ),
    "softmax": contest("softmax", lambda x: x.softmax(-1), torch.bfloat16, (16384, 8192)),
    "softmax_vocabulary": contest("softmax", lambda x: x.softmax(-1), torch.bfloat16, (1024, 128256)),
    "cumsum": contest("cumsum", lambda x: x.cumsum(-1), torch.float32, (16384, 4096)),
}
