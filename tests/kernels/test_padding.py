"""The launches that pad a GEMM's operands, as the function's caller sees them."""

import pytile.language as T
from pytile.ir.arithmetic.evaluation import evaluate
from tests.kernels.data import assert_equal, poisoned, whole


def head(rows, most_rows=None, fewest_rows=0):
    """Projects to a vocabulary of odd size."""
    f16 = "float16"

    @T.prim_func
    def main(X: T.Tensor((rows, 192), f16), W: T.Tensor((192, 201), f16), Y: T.Tensor((rows, 201), "float32")):
        if most_rows:
            T.assume(rows <= most_rows)
        if rows >= fewest_rows:
            with T.Kernel(4, T.ceildiv(rows, 64), threads=128) as (col, row):
                x, w = T.alloc_shared((64, 64), f16), T.alloc_shared((64, 64), f16)
                y = T.alloc_fragment((64, 64), "float32")
                T.clear(y)
                for k in T.Pipelined(3, num_stages=2):
                    T.copy(X[row * 64, k * 64], x)
                    T.copy(W[k * 64, col * 64], w)
                    T.gemm(x, w, y)
                T.copy(y, Y[row * 64, col * 64])

    return main


def project(arch, main, rows):
    x, w, y = whole(rows, 192, dtype="float16"), whole(192, 201, dtype="float16"), poisoned(rows, 201)
    arch.run(main, x, w, y)
    assert_equal(y, x.double() @ w.double())
    return arch.kernel.program.launches


def test_the_authors_kernel_keeps_its_name(small):
    assert [it.symbol for it in project(small, head(250), 250)] == ["pad_W", "head_kernel"]


def test_registers_and_block_size_are_those_of_the_authors_kernel(small):
    kernel = small.compile(head(250))
    padding, own = kernel.resource_usage.values()
    assert (kernel.n_regs, kernel.n_max_threads) == (own.n_regs, own.n_max_threads)
    assert own.n_max_threads != padding.n_max_threads


def test_weights_are_not_copied_for_rows_that_are_promised_to_be_few(small):
    assert len(project(small, head(T.dynamic("rows"), most_rows=16), 9)) == 1
    assert len(project(small, head(T.dynamic("rows"), most_rows=1000), 9)) == 2


def test_a_call_that_skips_the_gemm_skips_the_copy(small):
    main = head(T.dynamic("rows"), fewest_rows=17)
    padding, gemm = project(small, main, 70)
    rows = main.params[0].shape[0]
    assert [evaluate(padding.grid[0], {rows: it}) > 0 for it in (0, 16, 17)] == [False, False, True]
    assert gemm.is_dependent
