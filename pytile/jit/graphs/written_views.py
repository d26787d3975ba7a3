"""Keeps an operator's writes in the right place when it gets a view of a graph's input that has a storage offset.

When torch functionalizes such a call, it counts that offset twice. So the operator writes a copy, and `copy_`, which
torch gets right, brings the result back.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch._subclasses.functional_tensor import FunctionalTensorMode
from torch.utils._pytree import tree_leaves, tree_map_only


def functionalize(
    mode: FunctionalTensorMode, operator: Any, types: Any, arguments: Sequence[Any], keywords: Any
) -> Any:
    """A rule for `register_torch_dispatch`."""
    from torch._higher_order_ops.auto_functionalize import get_base
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    is_written = [bool(it.alias_info and it.alias_info.is_write) for it in operator._schema.arguments]
    by_base: dict[Tensor, list[Tensor]] = defaultdict(list)
    for tensor in tree_leaves([it for it, writes in zip(arguments, is_written, strict=True) if writes]):
        by_base[tensor if (base := get_base(tensor)) is None else base].append(tensor)
    copies: dict[Tensor, Tensor] = {}
    stand_ins: dict[Tensor, Tensor] = {}
    with mode:
        for base, views in by_base.items():
            if all(it is base for it in views) or statically_known_true(base.storage_offset() == 0):
                continue
            whole = views[0] if len(views) == 1 else base  # several may overlap, and must do so in the copy too
            copy = copies[whole] = whole.new_empty_strided(whole.shape, whole.stride()).copy_(whole)
            for view in views:
                offset = view.storage_offset() - whole.storage_offset()
                stand_ins[view] = copy if view is whole else copy.as_strided(view.shape, view.stride(), offset)
    replaced = tree_map_only(Tensor, lambda it: stand_ins.get(it, it), arguments)
    result = mode.__torch_dispatch__(operator, types, replaced, keywords)
    with mode:
        for whole, copy in copies.items():
            whole.copy_(copy)
    return result
