"""T.cluster_all_gather."""

import pytest
import torch

import pytile
import pytile.language as T
from tests.kernels.data import assert_equal, poisoned, whole


@pytest.mark.parametrize("blocks", [1, 3, 8])
def test_a_sum_across_the_cluster_in_a_loop(hopper, blocks):
    @T.prim_func
    def main(X: T.Tensor((2 * blocks, 7, 5, 64)), Y: T.Tensor((2 * blocks, 7, 5))):
        with T.Kernel(2 * blocks, cluster_dims=blocks) as b:
            x, partial = T.alloc_fragment((5, 64), "float32"), T.alloc_fragment((5,), "float32")
            for k in range(7):
                T.copy(X[b, k, :, :], x)
                T.reduce_sum(x, partial)
                partials = T.cluster_all_gather(partial)
                for i in T.Parallel(5):
                    Y[b, k, i] = sum([partials[r, i] for r in T.static_range(blocks)])

    x, y = whole(2 * blocks, 7, 5, 64), poisoned(2 * blocks, 7, 5)
    hopper.run(main, x, y)
    assert_equal(y, x.view(2, blocks, 7, 5, 64).sum((1, 4)).repeat_interleave(blocks, 0))
    assert "tl::sync_cluster()" not in hopper.source


def test_slices_of_a_shared_tile_come_in_order_of_rank(hopper):
    @T.prim_func
    def main(X: T.Tensor((4, 6, 20), "int32"), Y: T.Tensor((2, 4, 4, 3, 20), "int32")):
        with T.Kernel(2, 2, cluster_dims=(2, 2), threads=64) as (x, y):
            b, tile = y * 2 + x, T.alloc_shared((6, 20), "int32")
            T.copy(X[b, :, :], tile)
            first, second = T.cluster_all_gather(tile[0:3, :]), T.cluster_all_gather(tile[3:6, :])
            T.copy(first, Y[0, b, :, :, :])
            T.copy(second, Y[1, b, :, :, :])

    x, y = whole(4, 6, 20, dtype="int32"), poisoned(2, 4, 4, 3, 20, dtype="int32")
    hopper.run(main, x, y)
    assert_equal(y, torch.stack(x.split(3, 1))[:, None].expand_as(y))


def test_a_block_that_skips_it_is_reported():
    @T.prim_func
    def main(Y: T.Tensor((2, 2, 1))):
        with T.Kernel(2, cluster_dims=2) as b:
            own = T.alloc_fragment((1,), "float32")
            T.clear(own)
            if b == 0:
                T.copy(T.cluster_all_gather(own), Y[b, :, :])

    with pytest.raises(pytile.PytileError, match=r"deadlock|exited block"):
        pytile.compile(main, target="sm_90a")(torch.empty(2, 2, 1))


@pytest.mark.parametrize("allocate", [lambda: T.alloc_shared((4,), "float16"), lambda: T.alloc_local((4,), "float32")])
def test_other_sources_are_refused(allocate):
    with pytest.raises(pytile.CompileError, match="a fragment or a shared tile of a 32-bit dtype"):

        @T.prim_func
        def main(X: T.Tensor((4,))):
            with T.Kernel(2, cluster_dims=2):
                T.cluster_all_gather(allocate())
