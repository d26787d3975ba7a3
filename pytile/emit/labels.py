"""The `/*name=*/` comments on the arguments of tl:: functions, where a bare number would leave a reader guessing."""

from collections.abc import Sequence

_TILES, _SCAN = "m_tiles n_tiles", "lines length reverse vector threads"
# In the order of the parameters in cpp_templates/. An underscore stands for one that needs no comment.
_OF_TEMPLATES = {
    "WarpgroupGemm": f"{_TILES} k_steps n",
    "WarpGemm": f"{_TILES} k_steps",
    "WaveGemm": f"{_TILES} k k_step vector",
    "TmemGemm": f"_ {_TILES} k_steps m n",
    "TmemCopy": "strips registers",
    "described": "swizzle rows transposed stride",
    "scaled": "block",
    "Shared": "_ swizzle",
    "Reduce": "_ inputs outputs lane_bits",
    "CumSum2D": _SCAN,
    "CumMax2D": _SCAN,
    "prefetch_l2": "evict_last",
    "round_directed": "_ saturates",
    "allocate_tmem": "columns",
    "free_tmem": "columns",
    "sync_group": "threads",
    "arrive_group": "threads",
    "tma_store_wait": "_ written",
}
_OF_CALLS = {
    **dict.fromkeys(("WarpgroupGemm", "WarpGemm", "WaveGemm", "TmemGemm"), "_ _ _ accumulate"),
    **dict.fromkeys(("barrier_arrive_expect", "barrier_expect"), "_ bytes"),
    **dict.fromkeys(("bulk_load", "bulk_store", "bulk_add"), "_ _ bytes"),
    **dict.fromkeys(("sync_threads", "arrive_threads"), "barrier threads"),
    "barrier_init": "_ arrivals",
    "copy_to_block": "_ _ block",
    "send_to_block": "_ _ _ block",
    "barrier_arrive_in": "_ block",
    "tma_multicast": "_ _ _ block_mask",
    "im2col_load": "_ _ _ channel x y image dx dy",
    "im2col_multicast": "_ _ _ block_mask channel x y image dx dy",
    "bulk_multicast": "_ _ bytes _ block_mask",
}


def template_arguments(function: str, arguments: Sequence[int | str]) -> str:
    """With their angle brackets, if there are any."""
    return f"<{', '.join(_labelled(_OF_TEMPLATES.get(function, ''), list(map(str, arguments))))}>" if arguments else ""


def call_arguments(function: str, arguments: Sequence[str]) -> list[str]:
    return _labelled(_OF_CALLS.get(function, ""), arguments)


def _labelled(labels: str, arguments: Sequence[str]) -> list[str]:
    """An argument that is a name already says what it is."""
    result = list(arguments)
    for at, (label, text) in enumerate(zip(labels.split(), arguments, strict=False)):
        if label != "_" and (text in ("true", "false") or not text.isidentifier()):
            result[at] = f"/*{label}=*/{text}"
    return result
