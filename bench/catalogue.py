"""Everything that is timed on the device, by section."""

from dataclasses import replace
from functools import cache
from pathlib import Path

from compilers import Kernel, factory, load
from first_tries import FIRST_TRIES
from orders import ATTENTION, GEMM
from sizes import SIZES
from torch import Tensor, float16
from workloads import WORKLOADS, Values, Workload, randn


def _respelled_gemm(name: str) -> Workload:
    plain = WORKLOADS["gemm_4096"]
    return replace(plain, kernel=factory("spellings.py", name), tiles=plain.tiles[:2], plain="gemm_4096")


def _respelled_attention(spelling: str, of: str) -> Workload:
    plain, attention = WORKLOADS[of], factory("spellings.py", "attention")
    return replace(
        plain,
        kernel=lambda compiler, *arguments: attention(compiler, spelling, *arguments),
        libraries={},
        tiles=plain.tiles[:3],
        plain=of,
    )


def _reordered(kernel: str, of: str, orders: dict[str, str], small: Values) -> dict[str, Workload]:
    build = factory("reorderings.py", kernel)
    base = replace(WORKLOADS[of], libraries={}, tiles=WORKLOADS[of].tiles[:2], small=small, plain=of)
    return {
        f"{kernel}_{name}": replace(base, kernel=lambda compiler, *rest, order=order: build(compiler, order, *rest))
        for name, order in orders.items()
        if name != "plain"
    }


def _bshd_reference(shape: Values, *qkv: Tensor) -> Tensor:
    return WORKLOADS["attention"].reference(shape, *(x.transpose(1, 2) for x in qkv)).transpose(1, 2)


SPELLINGS = {
    "gemm_dynamic_m": _respelled_gemm("gemm_dynamic"),
    "gemm_bias_relu": replace(
        _respelled_gemm("gemm_bias_relu"),
        inputs=lambda M, N, K, _: [randn(M, K), randn(N, K), randn(N) * K**0.5],
        reference=lambda _, a, b, bias: (a.float() @ b.float().T + bias).relu(),
        libraries={},
    ),
    "gemm_batched": replace(
        _respelled_gemm("gemm_batched"),
        inputs=lambda L, M, N, K, _: [randn(L, M, K), randn(L, N, K)],
        reference=lambda _, a, b: a.float() @ b.float().mT,
        libraries={},
        work=lambda L, M, N, K, _: 2 * L * M * N * K,
        shape=(4, 2048, 2048, 4096, "bfloat16"),  # as many tiles and steps as the plain one
        small=(2, *WORKLOADS["gemm_4096"].small),
    ),
    "attention_mask_first": _respelled_attention("mask_first", "attention_causal"),
    "attention_bshd": replace(
        _respelled_attention("bshd", "attention"),
        inputs=lambda B, H, S, D, _: [randn(B, S, H, D) for _ in range(3)],
        reference=_bshd_reference,
    ),
    "attention_dynamic": _respelled_attention("dynamic", "attention"),
    **{
        f"{name}_by_tiles": replace(
            WORKLOADS[name], kernel=factory("spellings.py", "attention_by_tiles"), libraries={}, plain=name
        )
        for name in ("attention", "attention_causal")
    },
    "topk_builtin": replace(
        FIRST_TRIES["topk_route"], kernel=factory("selection.py", "topk_route"), libraries={}, plain="topk_route"
    ),
    **_reordered("attention", "attention", ATTENTION, (1, 2, 192, 64, False, 64, 64, 2, 128)),
    **_reordered("gemm", "gemm_4096", GEMM, WORKLOADS["gemm_4096"].small),
}


def _examples(folder: Path) -> dict[str, Workload]:
    """Two of TileLang's own, at the shapes and tiles of their `main`."""

    def gemm(compiler: str, *values: int) -> Kernel:
        settings = dict(zip(("M", "N", "K", "block_M", "block_N", "block_K"), values, strict=True))
        kernel: Kernel = load(folder / "gemm/example_gemm.py", compiler).matmul.compile(**settings)
        return kernel

    def attention(compiler: str, *values: int) -> Kernel:
        tiles = dict(zip(("block_M", "block_N", "num_stages", "threads"), values[5:], strict=True))
        module = load(folder / "flash_attention/example_mha_fwd_bshd.py", compiler)
        kernel: Kernel = module.flashattn(*values[:5], **tiles)
        return kernel

    return {
        "example_gemm": Workload(
            gemm,
            lambda M, N, K: [randn(M, K, dtype=float16), randn(K, N, dtype=float16)],
            lambda _, a, b: a.float() @ b.float(),
            {},
            lambda M, N, K: 2 * M * N * K,
            "TFLOP/s",
            (1024, 1024, 1024),
            [(128, 128, 32)],
            (128, 256, 96, 128, 128, 32),
        ),
        "example_mha_fwd_bshd": replace(
            WORKLOADS["attention"],
            kernel=attention,
            inputs=lambda B, H, S, D, _: [randn(B, S, H, D, dtype=float16) for _ in range(3)],
            reference=_bshd_reference,
            libraries={},
            shape=(8, 32, 4096, 128, False),
            tiles=[(128, 128, 1, 128)],
        ),
    }


@cache
def sections(examples: Path | None) -> dict[str, dict[str, Workload]]:
    return {
        "workloads": WORKLOADS,
        "first_tries": FIRST_TRIES,
        "spellings": SPELLINGS,
        "sizes": SIZES,
        "examples": _examples(examples) if examples else {},
    }
