"""Each operator's largest configurations are planned within a target's shared memory. Nothing is launched."""

from functools import partial
from unittest import mock

import pytest
import torch

from pytile import ops
from pytile.jit import factory
from pytile.ops.calls import forget_plans
from pytile.ops.entries import attending
from pytile.ops.planning import Plan
from pytile.runtime import toolchains
from pytile.targets import TARGETS
from tests.conftest import CHOSEN

pytestmark = pytest.mark.filterwarnings("ignore::pytile.PerformanceWarning")

# By default, the cases with the least to spare. `--targets` runs them all, and the device compiler too.
TIGHTEST = {
    "sm_75": [
        "heads of 256",
        "dense heads of 512",
        "latent rows of 640",
        "mamba_chunk_scan",
        "nvfp4_matmul",
        "sparse_matmul",
        "training",
    ],
    "sm_86": ["latent rows of 576"],
}
LARGE = 256


def pytest_generate_tests(metafunc):
    names = MATMULS if metafunc.function is test_each_tile_of_a_matmul_fits else CALLS
    wanted = dict.fromkeys(metafunc.config.stash[CHOSEN] or (), names) or TIGHTEST
    metafunc.parametrize(
        ("target", "name"), [(target, it) for target in wanted for it in wanted[target] if it in names]
    )


def half(*shape):
    return torch.zeros(shape, dtype=torch.float16)


def ints(*shape):
    return torch.zeros(shape, dtype=torch.int32)


def of(dtype, *shape):
    return torch.zeros(shape, dtype=torch.uint8).view(dtype)


def qkv(dim):
    return [half(1, LARGE, 2, dim) for _ in range(3)]


def with_gradient(operator, tensors, *rest, **options):
    operator(*(it.requires_grad_() for it in tensors), *rest, **options).sum().backward()


def latent(dim, value_dim):
    ops.mla_decode(half(1, 128, dim), half(1, LARGE, dim), value_dim=value_dim)
    with_gradient(ops.sparse_mla, [half(1, 1, 128, dim), half(1, LARGE, dim)], ints(1, 1, 64), value_dim=value_dim)


def heads(dim):
    """The tiles change past sizes of 64 and of 128."""
    with_gradient(ops.attention, qkv(dim), causal=True)
    ops.decode_attention(*qkv(dim))
    ops.block_sparse_decode(*qkv(dim), ints(1, 2, 1))
    ops.block_sparse_attention(*qkv(dim), ints(1, 1, 2, 1), block_size=128)
    ops.vertical_slash_attention(*qkv(dim), ints(1, 2, 1), ints(1, 2, 1))


def dense(dim):
    q, k, v = qkv(dim)
    ops.decode_attention(q, k.to(torch.float8_e4m3fn), v.to(torch.float8_e4m3fn))
    ops.decode_attention(q, k, v)
    for is_deterministic in (False, True):
        with mock.patch.object(attending, "is_deterministic", return_value=is_deterministic):
            with_gradient(ops.attention, qkv(dim), softcap=1.0)


def rows():
    x = torch.zeros(1, 32768)
    ops.rms_norm(x, x[0]), ops.softmax(x), ops.cumsum(x)
    for length in (4096, 8192):
        with_gradient(ops.layer_norm, [half(1, length), half(length), half(length)])


def training():
    with_gradient(ops.linear_cross_entropy, [half(1, 64), half(LARGE, 64)], ints(1))
    with_gradient(ops.experts, [half(LARGE, 64)], ints(LARGE, 1), half(LARGE, 1), half(1, 128, 64), half(1, 64, 64))
    with_gradient(lambda b: ops.grouped_matmul(half(LARGE, 64), b, ints(2)), [half(1, 64, 64)])


def grouped():
    for length in (1, LARGE):
        ops.grouped_matmul(half(length, LARGE), half(1, LARGE, LARGE), ints(2))


def mamba():
    x, b = half(1, LARGE, 1, 128), half(1, LARGE, 1, 256)
    ops.mamba_chunk_scan(x, torch.zeros(1, LARGE, 1), torch.zeros(1), b, b)


def fp8():
    a = of(torch.float8_e4m3fn, LARGE, LARGE)
    ops.scaled_matmul(a, a.T, torch.zeros(LARGE, 2), torch.zeros(2, 2), out_dtype=torch.float16)


def fp4():
    a, scales = of(torch.uint8, LARGE, LARGE), of(torch.float8_e4m3fn, LARGE, LARGE // 8)
    ops.nvfp4_matmul(a, a, scales, scales, out_dtype=torch.float16)


def int4():
    ops.dequant_matmul(half(LARGE, 1024), of(torch.uint8, LARGE, 512), half(LARGE, 64), format="int4")


def sparse():
    ops.sparse_matmul(*ops.compress_sparse(half(LARGE, LARGE)), half(LARGE, LARGE))


CALLS = {
    "heads of 128": lambda: heads(128),
    "heads of 256": lambda: heads(256),
    **{f"dense heads of {dim}": partial(dense, dim) for dim in (128, 256, 512)},
    "latent rows of 576": lambda: latent(576, 512),
    "latent rows of 640": lambda: latent(640, 640),
    "rows": rows,
    "training": training,
    "grouped_matmul": grouped,
    "mamba_chunk_scan": mamba,
}
MATMULS = {
    "matmul": lambda: ops.matmul(half(LARGE, LARGE), half(LARGE, LARGE).T),
    "scaled_matmul": fp8,
    "nvfp4_matmul": fp4,
    "dequant_matmul": int4,
    "sparse_matmul": sparse,
}


@pytest.fixture
def needs(target, request, monkeypatch):
    """The bytes of shared memory of each kernel that is called."""
    found = []

    def compile_only(jitted, *args, **kwargs):
        kernel = factory.JITKernel(jitted.get_tir(*args, **kwargs), jitted.out_idx, **jitted.settings)
        if request.config.stash[CHOSEN] and toolchains.find_device_compiler(target):
            kernel.build()
        found.extend(launch.shared_bytes for launch in kernel.program.launches)
        return lambda *arguments: None

    monkeypatch.setenv("PYTILE_TARGET", target)
    monkeypatch.setenv("PYTILE_VERIFY_IR", "")
    monkeypatch.setattr(factory.JITFunction, "__call__", compile_only)
    return found


def test_the_largest_sizes_fit(target, needs, name):
    CALLS[name]()
    assert 0 < max(needs) <= TARGETS[target].shared_bytes


def test_each_tile_of_a_matmul_fits(target, needs, name, monkeypatch):
    menus, position = [], 0
    monkeypatch.setattr(
        f"pytile.ops.entries.{name}.choose_plan", lambda _, menu, *__: menus.append(menu) or Plan(menu[position], 0)
    )
    while not menus or position < len(menus[0]):
        forget_plans()
        MATMULS[name]()
        position += 1
    assert len(needs) >= len(menus[0]) and max(needs) <= TARGETS[target].shared_bytes
