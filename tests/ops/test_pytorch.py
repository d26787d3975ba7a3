"""Users' own operators."""

import pytest
import torch

import pytile
import pytile.language as T
from pytile.ops import custom_op
from tests.frontend.snippets import manual_examples


@pytile.jit
def scale_and_pair(X, gain: T.float32):
    n = T.dynamic("n")
    X: T.Tensor((n, 8), "float32")
    Scaled, Pairs = T.empty((n, 8), "float32"), T.empty((T.ceildiv(n, 2), 8), "float32")
    with T.Kernel(n, threads=32) as row:
        for j in T.Parallel(8):
            Scaled[row, j] = X[row, j] * gain
            Pairs[row, j] = X[2 * row, j] + X[2 * row + 1, j]
    return Scaled, Pairs


@pytile.jit
def add_into(X, Y, amount: T.int32):
    X: T.Tensor((8,), "float32")
    Y: T.Tensor((8,), "float32")
    with T.Kernel(1, threads=32):
        for j in T.Parallel(8):
            Y[j] += X[j] + amount


def test_a_users_kernel_compiles_once_and_has_gradients(on_hopper):
    def backward(inputs, outputs, gradients):
        x, gain = inputs
        return gradients[0] * gain + gradients[1].repeat_interleave(2, 0)[: x.shape[0]], None

    op = custom_op("tests::scale_and_pair", scale_and_pair.compile(), backward=backward)
    torch.library.opcheck(op, (torch.randn(5, 8, requires_grad=True), 2.0))
    compiled = torch.compile(lambda x: op(x, 3.0), fullgraph=True, dynamic=True, backend="aot_eager")
    for attempt, rows in enumerate((5, 12)):
        x = torch.randn(rows, 8, requires_grad=True)
        with torch.compiler.set_stance("fail_on_recompile" if attempt else "default"):
            scaled, pairs = compiled(x)
        torch.testing.assert_close(pairs, torch.stack([it.sum(0) for it in x.split(2)]))
        torch.testing.assert_close(torch.autograd.grad(scaled.sum() + pairs.sum(), x)[0], torch.full_like(x, 4))


def test_torch_is_told_what_a_users_kernel_writes(on_hopper):
    op, (x, y) = custom_op("tests::add_into", add_into.compile()), torch.randn(2, 8)
    torch.library.opcheck(op, (x.clone(), y.clone(), 2))
    expected = y + x + 2
    torch.compile(op, fullgraph=True, backend="aot_eager")(x.clone(), y := y.clone(), 2)
    torch.testing.assert_close(y, expected)


def test_an_operator_takes_a_compiled_kernel_and_solves_for_its_sizes():
    n = T.dynamic("n")

    @T.prim_func
    def halve(X: T.Tensor((2 * n,), "float32"), Y: T.Tensor((n,), "float32")):
        with T.Kernel(n) as i:
            Y[i] = X[2 * i]

    op = custom_op("tests::halve", pytile.compile(halve, out_idx=1))
    assert op(torch.empty(6, device="meta")).shape == (3,)
    with pytest.raises(pytile.CompileError, match="expected a compiled kernel, not JITFunction"):
        custom_op("tests::uncompiled", add_into)


def test_the_manuals_examples_run(on_hopper):
    manual_examples("docs/ops.md")
    manual_examples("docs/training.md")
    assert torch.ops.my_library.scale(torch.ones(1, 64), 2.0).sum() == 128
