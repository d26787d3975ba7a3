"""Settings that a function gives itself, beside those of `jit` and `compile`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from pytile.errors import CompileError
from pytile.language.core.arrays import Array
from pytile.language.core.operands import as_array
from pytile.language.core.trace import current
from pytile.language.core.views import as_buffer


def annotate_pass_configs(configs: Mapping[Any, Any]) -> None:
    """Gives the function `pass_configs`. Those of `jit` or `compile` win over them."""
    if not isinstance(configs, Mapping):
        raise CompileError(f"pass configs are a dict, not {configs!r}", "write {pytile.PassConfigKey.<KEY>: value}")
    current().pass_configs.update(configs)


def annotate_compile_flags(flags: str | Sequence[str]) -> None:
    """Gives the function `compile_flags`. Those of `jit` or `compile` follow them."""
    current().compile_flags.append(flags if isinstance(flags, str) else tuple(flags))


def func_attr(attrs: Mapping[str, Any]) -> None:
    """TVM's attributes of a function. Those that hold settings are applied, and the rest change nothing."""
    trace = current()
    if "tilelang_out_idx" in attrs:
        raise CompileError("outputs cannot be chosen by an attribute", "pass `out_idx` to `jit` or `compile`")
    annotate_pass_configs(attrs.get("tilelang_pass_configs", {}))
    if flags := attrs.get("tilelang_compile_flags"):
        annotate_compile_flags(flags)
    if not all(attrs.get(key, True) for key in ("tir.noalias", "tirx.noalias")):
        trace.may_overlap.update(trace.tensors)


def annotate_restrict_buffers(*buffers: Array) -> None:
    """Says that these tensors may overlap, so that a call passes them as they are."""
    for buffer in buffers:
        tensor = as_array(buffer, "an argument of T.annotate_restrict_buffers").storage
        current().may_overlap.add(as_buffer(tensor).root)
