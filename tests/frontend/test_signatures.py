"""Parameters, run-time sizes, several kernels, and what the IR records of the source."""

from concurrent.futures import ThreadPoolExecutor
from inspect import ismodule
from pathlib import Path
from re import findall

import pytest
import torch
from sequential_ir import run

import pytile
import pytile.language as T
from pytile.errors import CompileError
from pytile.ir.expressions import Const, Var
from pytile.language.core.dtypes import VECTOR_NAMES


def test_one_annotation_object_gives_each_parameter_its_own_buffer():
    vector = T.Tensor[[2], "int32"]

    @T.prim_func
    def main(A: vector, B: vector):
        with T.Kernel(2, threads=1) as i:
            B[i] += 2 * A[i]

    assert [param.name for param in main.params] == ["A", "B"]
    assert run(main, [1, 2], [10, 10]) == [12, 14]


def test_dynamic_sizes_strides_scalars_and_launch_checks():
    n, pitch = T.dynamic("n, pitch")

    @T.prim_func
    def main(A: T.StridedTensor((n, 2), (pitch, 1)), scale: T.float32, Y: T.Buffer((n + 1,), T.float32)):
        assert A.shape == (n, 2)
        assert n % 2 == 0, "n must be even"
        pairs = n // 2
        with T.Kernel(pairs, threads=1) as b:
            for i in T.Parallel(2):
                Y[b * 2 + i + 1] = A[b * 2 + i, 1] * scale

    assert main.params[0].strides == (pitch.expr, Const(1))
    assert isinstance(main.params[1], Var)
    assert [check.message for check in main.checks] == ["n must be even"]
    assert run(main, [[0, 1], [0, 2]], 1.5, n=2) == [0, 1.5, 3]


def test_kernels_share_a_workspace():
    n = T.dynamic("n")

    @T.prim_func
    def main(Y: T.Tensor(n, "int32")):
        flipped = T.alloc_global(n, "int32")
        with T.Kernel(n, threads=1) as b:
            flipped[n - 1 - b] = Y[b]
        with T.Kernel(n, threads=1) as b:
            Y[b] = flipped[b]

    assert [buffer.name for buffer in main.workspaces] == ["flipped"]
    assert run(main, [1, 2, 3], n=3) == [3, 2, 1]


def test_a_failed_assert_is_both_kinds_of_error():
    with pytest.raises(AssertionError, match="too wide") as caught:

        @T.prim_func
        def main(Y: T.Tensor(3)):
            assert Y.shape[0] < 2, "too wide"

    assert isinstance(caught.value, CompileError)


@T.macro
def double(tile):
    for place in T.Parallel(4):
        tile[place] *= 2


def test_nodes_carry_the_authors_names_and_lines():
    @T.prim_func
    def main(Y: T.Tensor(4)):
        with T.Kernel(1, 2) as (column, row):
            lane = T.get_thread_binding()
            stages = [T.alloc_shared(4, "float32") for _ in range(2)]
            offset = column + row + lane
            double(stages[1])
            Y[offset] = 0

    (kernel,) = main.kernels
    let, loop, _ = kernel.body
    assert [var.name for var in (*kernel.blocks[:2], kernel.thread, let.var)] == ["column", "row", "lane", "offset"]
    assert (loop.vars[0].name, loop.body[0].buffer.name, kernel.threads) == ("place", "stages1", 128)
    assert loop.body[0].location.text.strip() == "tile[place] *= 2"
    assert loop.body[0].location.caller.text.strip() == "double(stages[1])"


def test_threads_trace_independently():
    def build(value):
        @T.prim_func
        def main(Y: T.Tensor(4, "int32")):
            with T.Kernel(1, threads=1):
                for _ in T.static_range(20):
                    Y[0] += value
                double(Y)

        return main

    with ThreadPoolExecutor(8) as pool:
        assert [run(function)[0] for function in pool.map(build, range(24))] == [40 * value for value in range(24)]


def test_every_public_name_exists_and_is_documented():
    docs = Path(__file__).parents[2] / "docs"
    pages = ("amd", "blackwell", "language", "storage", "intrinsics", "explicit", "tiles")
    texts = ((docs / f"{page}.md").read_text(encoding="utf-8") for page in pages)
    manual = "".join(text.partition("## Not provided")[0] for text in texts)
    assert all(getattr(T, name).__doc__ for name in T.__all__)
    documented = set(findall(r"\bT\.(\w+)", manual))
    assert set(T.__all__) == documented | set(VECTOR_NAMES)  # which follow a rule
    offered = {name for name, value in vars(T).items() if not name.endswith("__") and not ismodule(value)}
    assert sorted(offered) == sorted(T.__all__)


def test_one_list_declares_any_number_of_parameters():
    def summing(count):
        @T.prim_func
        def main(Sum: T.Tensor(8), *Terms: [T.Tensor(8)] * count, gain: T.float32):
            with T.Kernel(1, threads=32):
                for i in T.Parallel(8):
                    Sum[i] = gain * sum(it[i] for it in Terms)

        return pytile.compile(main, out_idx=[0])

    terms = torch.randn(3, 8)
    torch.testing.assert_close(summing(3)(*terms, 2.0), 2 * terms.sum(0))
    assert [it.name for it in summing(2).params] == ["Sum", "Terms_0", "Terms_1", "gain"]


def test_a_starred_parameter_needs_a_list():
    with pytest.raises(pytile.CompileError, match=r"`\*Terms` needs a list of annotations"):

        @T.prim_func
        def main(*Terms: T.Tensor(8)):
            pass
