"""Keeps an operator's writes in the right place when it gets a view of a graph's input that has a storage offset.

When torch functionalizes such a call, it counts that offset twice. So the operator writes a copy, and `copy_`, which
torch gets right, brings the result back.

Torch also takes an offset of 0 for a constant, and checks it in no later call. torch.compile gets a guard on it, so
that such inputs need no copy. Other graphs have no guards, and copy each view that torch would address by its offset.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch._C import _is_alias_of
from torch._guards import CompileContext
from torch._subclasses.functional_tensor import FunctionalTensorMode
from torch.utils._pytree import tree_leaves, tree_map_only


def guard_offsets(written: Sequence[Any]) -> None:
    """For an operator's fake kernel. torch.compile then traces again if an input that these view leaves offset 0."""
    if CompileContext.try_get() is None:
        return
    from torch._dynamo.guards import GuardBuilder, install_guard
    from torch._dynamo.source import TensorProperty, TensorPropertySource

    for view in written:
        shapes = getattr(getattr(view, "fake_mode", None), "shape_env", None)
        for given in getattr(shapes, "tracked_fakes", None) or ():
            is_viewed = isinstance(given.fake, Tensor) and given.fake is not view and _is_alias_of(given.fake, view)
            if is_viewed and _starts_at_zero(given.fake):
                offset = TensorPropertySource(given.source, TensorProperty.STORAGE_OFFSET)
                install_guard(offset.make_guard(GuardBuilder.EQUALS_MATCH))


def functionalize(
    mode: FunctionalTensorMode, operator: Any, types: Any, arguments: Sequence[Any], keywords: Any
) -> Any:
    """A rule for `register_torch_dispatch`."""
    from torch._higher_order_ops.auto_functionalize import get_base

    is_written = [bool(it.alias_info and it.alias_info.is_write) for it in operator._schema.arguments]
    by_base: dict[Tensor, list[Tensor]] = defaultdict(list)
    for tensor in tree_leaves([it for it, writes in zip(arguments, is_written, strict=True) if writes]):
        by_base[tensor if (base := get_base(tensor)) is None else base].append(tensor)
    copies: dict[Tensor, Tensor] = {}
    stand_ins: dict[Tensor, Tensor] = {}
    with mode:
        for base, views in by_base.items():
            if all(_is_found_again(base, it) for it in views):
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


def _is_found_again(base: Tensor, view: Tensor) -> bool:
    """Whether torch will take the same view of the base in every call. A slice is relative to where that starts."""
    from torch._higher_order_ops.auto_functionalize import try_use_slice

    if view is base:
        return True
    return _starts_at_zero(base) and (CompileContext.try_get() is not None or try_use_slice(base, view) is not None)


def _starts_at_zero(tensor: Tensor) -> bool:
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return statically_known_true(tensor.storage_offset() == 0)
