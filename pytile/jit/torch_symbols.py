"""The symbolic numbers of a graph that torch is tracing with dynamic shapes. Importing this brings in no torch."""

from typing import Any

_NUMBERS = {"SymInt": int, "SymFloat": float, "SymBool": bool}


def is_symbol(value: object) -> bool:
    return type(value).__module__ == "torch" and type(value).__name__ in _NUMBERS


def specialized(symbol: Any) -> Any:
    """The number that a symbol stands for. The graph is then valid for that number alone."""
    import torch
    from torch.fx.experimental.proxy_tensor import get_proxy_mode

    number = _NUMBERS[type(symbol).__name__]
    if get_proxy_mode() and symbol.node.expr.free_symbols and symbol.node.hint is not None:
        # make_fx keeps none of torch's guards, so the graph checks the value itself.
        traced = number(symbol.node.hint)
        holds = symbol == traced
        if number is bool:  # torch cannot assert that two bools are equal
            holds = symbol if traced else torch.sym_not(symbol)  # type: ignore[no-untyped-call]
        message = f"a kernel in this graph was compiled for a static value of {traced}, which has changed"
        torch.ops.aten._assert_scalar(holds, f"{message}: trace it again")
    return number(symbol)
