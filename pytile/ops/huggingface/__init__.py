"""pytile's attention operators as an attention implementation of transformers."""

import functools
import sys
from typing import Any, NoReturn

from pytile.errors import ArgumentError
from pytile.ops.huggingface.layers import attend
from pytile.ops.huggingface.masks import ELSEWHERE, describe_mask


def register_with_transformers(name: str = "pytile") -> None:
    """After this, a model can be made or loaded with `attn_implementation=name`."""
    from transformers import AttentionInterface, AttentionMaskInterface

    AttentionInterface.register(name, attend)
    AttentionMaskInterface.register(name, describe_mask)
    _guard_class_tables()


@functools.cache
def _guard_class_tables() -> None:
    """Older models look the implementation up in a table of their own classes, which would raise a bare KeyError."""
    from transformers import AttentionInterface, PreTrainedModel

    choose = PreTrainedModel.get_correct_attn_implementation

    @functools.wraps(choose)
    def choose_and_guard(model: Any, *arguments: Any, **keywords: Any) -> str:
        name: str = choose(model, *arguments, **keywords)
        if AttentionInterface().get(name) is attend:
            for kind in type(model).__mro__:
                for label, table in getattr(sys.modules.get(kind.__module__), "__dict__", {}).items():
                    if label.endswith("_ATTENTION_CLASSES") and isinstance(table, dict):
                        table.setdefault(name, _refuse_class)
        return name

    PreTrainedModel.get_correct_attn_implementation = choose_and_guard


def _refuse_class(*_: Any, **__: Any) -> NoReturn:
    raise ArgumentError("this model has its own attention classes, and bypasses the attention interface", ELSEWHERE)
