"""A profile shows each kernel under the name of its function or, if that says nothing, of its factory."""

from dataclasses import replace

import pytest
import torch

import pytile
import pytile.language as T
from pytile.autotuner import AutoTuner
from pytile.emit.names import kernel_symbols


def double(threads=32):
    @T.prim_func
    def main(X: T.Tensor(32, "float32"), Y: T.Tensor(32, "float32")):
        with T.Kernel(1, threads=threads):
            T.copy(X, Y)
        with T.Kernel(1, threads=threads):
            for i in T.Parallel(32):
                Y[i] += X[i]

    return main


def symbols(kernel):
    return [launch.symbol for launch in kernel.program.launches]


def test_a_factory_names_its_kernels_however_it_is_compiled():
    tuner = AutoTuner.from_kernel(double, [{"threads": 32}]).set_compile_args(-1, target="sm_80")
    jitted = pytile.jit(double, out_idx=-1, target="sm_80")()
    for kernel in (jitted, pytile.compile(double(), target="sm_80"), tuner.run().kernel):
        assert symbols(kernel) == ["double_kernel", "double_kernel_2"]
    x = torch.randn(32)
    assert torch.equal(jitted(x), 2 * x)


def clearing():
    @pytile.jit(target="sm_80")
    def kernel(X):
        X: T.Tensor(32, "float32")
        with T.Kernel(1, threads=32):
            T.clear(X)

    return kernel


def test_an_eager_function_is_named_in_the_same_way():
    assert symbols(clearing().compile(torch.zeros(32))) == ["clearing_kernel"]


@pytest.mark.parametrize(
    ("path", "symbol"),
    [
        ("main", "main_kernel"),
        ("forward.attention", "attention_kernel"),
        ("mla.main_split", "mla_split_kernel"),
        ("softmax_kernel._kernel_impl", "softmax_kernel"),
        ("matmul.matmul_relu_kernel", "matmul_relu_kernel"),
        ("LayerNorm.make_kernel.func", "LayerNorm_kernel"),
        ("indexer.build_index", "build_index_kernel"),
        ("größe.main", "groe_kernel"),
    ],
)
def test_the_innermost_name_that_says_something_is_chosen(path, symbol):
    *factories, name = path.split(".")
    assert kernel_symbols(replace(double(), name=name, factories=tuple(factories)))[0] == symbol


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (("step", "step_3", "step"), ["step", "step_3", "step_3_3"]),
        (("step", "_step", None), ["step", "step_2", "double_kernel_3"]),
        (("double_kernel_2", None), ["double_kernel_2", "double_kernel_2_2"]),
    ],
)
def test_no_two_kernels_share_a_symbol(names, expected):
    function = double()
    kernels = tuple(replace(function.kernels[0], name=name) for name in names)
    assert kernel_symbols(replace(function, kernels=kernels)) == expected
