"""torch's `flex_attention`, on the kernels of `attention`."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch._prims_common import alert_not_deterministic

from pytile.ops.arguments import require, require_tensors
from pytile.ops.calls import Launch, is_direct, planned
from pytile.ops.entries import attending
from pytile.ops.entries.heads import HUGE_DIM, check_heads, in_value_parts
from pytile.ops.kernels.attention import Pattern
from pytile.ops.mods.graph import parsed
from pytile.ops.mods.tracing import trace

if TYPE_CHECKING:
    from torch.nn.attention.flex_attention import BlockMask

_WHOLE = 1 << 30  # the size of the one block of torch's empty mask
_LISTS = "{}_num_blocks", "{}_indices", "full_{}_num_blocks", "full_{}_indices"


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[..., Tensor] | None = None,
    block_mask: "BlockMask | None" = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: Any = None,
    *,
    return_aux: Any = None,
) -> Tensor | Any:
    """As `torch.nn.attention.flex_attention.flex_attention`, over tensors of (batch, head, position, feature).

    It needs no `torch.compile`. `kernel_options` tunes torch's kernels, and is ignored.
    """
    require(not (return_lse and return_aux), "return_lse and return_aux exclude each other")
    require(not (return_aux and return_aux.max_scores), "flex attention does not return max_scores")
    attend = _attend
    if torch.compiler.is_dynamo_compiling():  # Dynamo cannot follow the recording of the functions
        attend = torch.compiler.disable(_attend)  # type: ignore[no-untyped-call]
    out, lse = attend(query, key, value, score_mod, block_mask, scale, enable_gqa)
    if return_aux is None:
        return (out, lse) if return_lse else out
    from torch.nn.attention.flex_attention import AuxOutput

    return out, AuxOutput(lse=lse if return_aux.lse else None)


def _attend(
    query: Tensor, key: Tensor, value: Tensor, score_mod: Any, mask: Any, scale: float | None, enable_gqa: bool
) -> tuple[Tensor, Tensor]:
    require_tensors(query=query, key=key, value=value)
    require(
        query.ndim == key.ndim == value.ndim == 4,
        "query, key and value must have the axes (batch, head, position, dim)",
    )
    require(enable_gqa or query.shape[1] == key.shape[1], "query and key differ in their heads", "pass enable_gqa=True")
    if len(key) == len(value) == 1 < len(query):
        key, value = (it.expand(len(query), -1, -1, -1) for it in (key, value))
    mods, captured = trace(score_mod, None if mask is None else mask.mask_mod, query.device)
    blocks, lists = _blocks_of(mask, query, key)
    is_plain = is_direct(query, key, value, *captured, *lists)
    if not is_plain and torch.is_grad_enabled() and any(it.requires_grad for it in (query, key, value, *captured)):
        require(len(lists) != 4, "the gradient needs a block mask's q_indices", "make it with compute_q_blocks=True")
    out, lse, _ = in_value_parts(
        value, lambda part: (_forward if is_plain else _flex)(query, key, part, lists, captured, mods, blocks, scale)
    )
    return out, lse


def _blocks_of(mask: Any, query: Tensor, key: Tensor) -> tuple[list[int] | None, list[Tensor]]:
    """The size of a block, the lists of key blocks, and those of query blocks if it has them."""
    if mask is None or tuple(mask.BLOCK_SIZE) == (_WHOLE, _WHOLE):
        return None, []
    lengths = query.shape[2], key.shape[2]
    require(
        tuple(mask.shape[-2:]) == lengths,
        f"the block mask is for {mask.shape[-2]} queries and {mask.shape[-1]} keys, but the tensors have {lengths}",
    )
    lists: list[Tensor] = []
    for side in ("kv", "q"):
        counts, indices, full_counts, full_indices = (getattr(mask, name.format(side)) for name in _LISTS)
        if counts is not None:  # a width of 0 leaves no full blocks
            lists += (
                counts,
                indices,
                *((counts, indices[..., :0]) if full_counts is None else (full_counts, full_indices)),
            )
    lists = [it.int() if it.dtype == torch.int64 else it for it in lists]  # as argsort and sum leave them
    return list(mask.BLOCK_SIZE), [
        it if it.ndim == 3 + at % 2 else it[(None,) * (3 + at % 2 - it.ndim)] for at, it in enumerate(lists)
    ]


def _like(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """With its heads and positions in the same order in memory as the tensor's."""
    if tensor.stride(1) < tensor.stride(2):
        return tensor.new_empty(shape[0], shape[2], shape[1], shape[3]).transpose(1, 2)
    return tensor.new_empty(shape)


def _outputs(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    lists: Sequence[Tensor],
    captured: Sequence[Tensor],
    mods: str,
    blocks: Sequence[int] | None,
    scale: float | None,
) -> tuple[Tensor, Tensor, Tensor]:
    q, k, v = _by_position(query, key, value)
    axes = check_heads(q, k, v, "batch queries", "batch keys", scale, HUGE_DIM)
    require(
        all(it > 0 and it % 16 == 0 for it in blocks or ()),
        f"a block mask's BLOCK_SIZE must be multiples of 16, not {blocks}",
    )
    for tensor in (*lists, *captured):
        require(
            tensor.device == query.device,
            f"query is on {query.device}, but a mask or a captured tensor on {tensor.device}",
        )
    for tensor in lists:
        require(tensor.dtype == torch.int32, f"a block mask must be int32, but is {tensor.dtype}")
        for size, axis in zip(tensor.shape, ("batch", "heads"), strict=False):
            require(size in (1, axes[axis]), f"the block mask has {axis} = {size}, but query has {axes[axis]}")
    batch, heads, queries, _ = query.shape
    lse = query.new_empty(batch, heads, queries, dtype=torch.float32)
    return _like(query, (*lse.shape, value.shape[3])), lse, lse.new_empty(batch, queries, heads, 2)


def _by_position(*tensors: Tensor) -> list[Tensor]:
    return [it.transpose(1, 2) for it in tensors]


def _pattern(mods: str, blocks: Sequence[int] | None) -> Pattern:
    return Pattern(False, False, False, mods, (blocks[0], blocks[1]) if blocks else None, aligns_ends=False)


def _with_an_axis(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [it if it.ndim else it[None] for it in tensors]


@planned
def _plan(query: Tensor, key: Tensor, value: Tensor, pattern: Pattern, scale: float | None) -> Launch:
    return attending.plan_forward(pattern, _by_position(query, key, value), False, True, None, None, scale)


def _forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    lists: Sequence[Tensor],
    captured: Sequence[Tensor],
    mods: str,
    blocks: Sequence[int] | None,
    scale: float | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """The last result has each row's softmax statistics, for the backward pass."""
    out, lse, norms = _outputs(query, key, value, lists, captured, mods, blocks, scale)
    if not (out.numel() and key.numel()):
        return out.zero_(), lse.fill_(-torch.inf), norms.zero_()
    start = _plan(query, key, value, _pattern(mods, blocks), scale)
    rest = *_by_position(out, lse), norms, None, None, None
    start(_by_position(query, key, value), rest, (*lists[:4], *_with_an_axis(captured)))
    return out, lse, norms


_flex = torch.library.custom_op("pytile::flex_attention", _forward, mutates_args=())


def _gradients(
    inputs: Sequence[Tensor], _: Any, __: Any, captured: Sequence[Tensor], mods: str, *___: Any
) -> list[Tensor]:
    learned = (it for it, kind in zip(captured, parsed(mods).tensors, strict=True) if kind.has_gradient)
    return [
        *(_like(it, it.shape) for it in inputs[:3]),
        *(it.new_zeros(it.shape, dtype=torch.float32) for it in learned),
    ]


@torch.library.custom_op("pytile::flex_attention_backward", mutates_args=())
def _flex_backward(
    inputs: Sequence[Tensor],
    statistics: Sequence[Tensor],
    lists: Sequence[Tensor],
    captured: Sequence[Tensor],
    mods: str,
    blocks: Sequence[int] | None,
    scale: float | None,
) -> list[Tensor]:
    """`inputs` is query, key, value, d_out and out, and `statistics` is lse, norms and d_lse."""
    gradients, (lse, norms, d_lse) = _gradients(inputs, statistics, lists, captured, mods), statistics
    if not (inputs[-1].numel() and inputs[1].numel()):
        return [it.zero_() for it in gradients]
    if parsed(mods).load_slopes and attending.is_deterministic():
        alert_not_deterministic("the gradient of a tensor that flex attention captures")
    lse, d_lse, *results = _by_position(lse, d_lse, *gradients[:3], torch.empty_like(lse))
    extra = *lists[4:], *lists[:4], *_with_an_axis((*captured, *gradients[3:]))
    pattern = _pattern(mods, blocks)
    attending.run_backward(
        pattern, _by_position(*inputs), (lse, norms, d_lse), results, (None, None), None, scale, extra
    )
    return gradients


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    query, key, value, lists, captured, *ctx.options = inputs
    ctx.mark_non_differentiable(output[2])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(query, key, value, *output, *lists, *captured)
    ctx.list_count = len(lists)


def _differentiate(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None, _: None) -> tuple[Any, ...]:
    query, key, value, out, lse, norms, *rest = ctx.saved_tensors
    lists, captured = rest[: ctx.list_count], rest[ctx.list_count :]
    d_out, d_lse = attending.given_gradients(out, lse, d_out, d_lse)
    inputs, statistics = [query, key, value, d_out, out], [lse, norms, d_lse]
    d_query, d_key, d_value, *sums = _flex_backward(inputs, statistics, lists, captured, *ctx.options)
    kinds = zip(captured, parsed(ctx.options[0]).tensors, strict=True)
    d_captured = [sums.pop(0).to(it.dtype) if kind.has_gradient else None for it, kind in kinds]
    return d_query, d_key, d_value, [None] * len(lists), d_captured, None, None, None


_flex.register_fake(_outputs)
_flex_backward.register_fake(_gradients)
_flex.register_autograd(_differentiate, setup_context=_save)
