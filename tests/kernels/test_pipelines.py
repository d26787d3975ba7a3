"""A pipelined loop means what the plain loop does."""

import re

import pytest
import torch

import pytile.language as T
from tests.kernels.data import assert_equal, poisoned, whole

Tiles, Tile = T.Tensor((8, 16, 32), "float32"), T.Tensor((16, 32), "float32")


@T.macro
def gather(total, tile):
    for i, j in T.Parallel(16, 32):
        total[i, j] = total[i, j] * 2 + tile[15 - i, j]


def gathered(tiles):
    total = torch.zeros(16, 32)
    for tile in tiles:
        total = total * 2 + tile.flip(0)
    return total


def runs_ahead(arch):
    if arch.is_amd:
        return "_held[" in arch.source
    return "tma_load" in arch.source or bool(re.search(r"cp_async_wait<[1-9]>", arch.source))


def test_rings_carry_on_through_an_outer_loop_and_a_mask(arch):
    @T.prim_func
    def main(X: Tiles, Mask: T.Tensor((3, 8), "int32"), Y: T.Tensor((3, 16, 32), "float32")):
        with T.Kernel(1, threads=128):
            tile, total = T.alloc_shared((16, 32), "float32"), T.alloc_fragment((16, 32), "float32")
            for row in T.serial(3):
                T.clear(total)
                for k in T.Pipelined(8 - row, num_stages=3):
                    if Mask[row, k] > 0:
                        T.copy(X[k, :, :], tile)
                        gather(total, tile)
                T.copy(total, Y[row, :, :])

    x, mask, y = whole(8, 16, 32), whole(3, 8, dtype="int32"), poisoned(3, 16, 32)
    arch.run(main, x, mask, y)
    assert_equal(y, torch.stack([gathered(x[: 8 - row][mask[row, : 8 - row] > 0]) for row in range(3)]))
    assert runs_ahead(arch) == arch.kernel.target.has_tma


def test_tile_is_chosen_by_data_changed_in_place_and_loaded_twice(arch):
    @T.prim_func
    def main(X: Tiles, Order: T.Tensor((5,), "int32"), Y: Tile):
        with T.Kernel(1, threads=128):
            tile, total = T.alloc_shared((16, 32), "float32"), T.alloc_fragment((16, 32), "float32")
            T.clear(total)
            for k in T.Pipelined(5, num_stages=3):
                chosen = Order[k]
                T.copy(X[chosen, :, :], tile)
                for i, j in T.Parallel(16, 32):
                    tile[i, j] += 1
                gather(total, tile)
                T.copy(X[k, :, :], tile)
                gather(total, tile)
            T.copy(total, Y)

    x, order, y = whole(8, 16, 32), torch.tensor([7, -1, 2, 8, 0], dtype=torch.int32), poisoned(16, 32)
    arch.run(main, x, order, y)
    padded = torch.cat([x, torch.zeros(1, 16, 32)])
    assert_equal(y, gathered(tile for k in range(5) for tile in (padded[order[k]] + 1, x[k])))
    assert runs_ahead(arch)


def test_branch_on_a_staged_tile_keeps_its_barriers(arch):
    @T.prim_func
    def main(X: Tiles, Y: Tile):
        with T.Kernel(1, threads=128):
            tile, total = T.alloc_shared((16, 32), "float32"), T.alloc_fragment((16, 32), "float32")
            doubled = T.alloc_shared((16, 32), "float32")
            T.clear(total)
            for k in T.Pipelined(8, num_stages=3):
                T.copy(X[k, :, :], tile)
                if tile[0, 0] >= 0:
                    for i, j in T.Parallel(16, 32):
                        doubled[i, j] = tile[i, j] * 2
                    gather(total, doubled)
            T.copy(total, Y)

    x, y = whole(8, 16, 32), poisoned(16, 32)
    arch.run(main, x, y)
    assert_equal(y, gathered(2 * x[x[:, 0, 0] >= 0]))
    assert runs_ahead(arch)


def test_a_loop_that_gathers_rows_runs_ahead(arch):
    @T.prim_func
    def main(X: Tile, Rows: T.Tensor((5, 16), "int32"), Y: Tile):
        with T.Kernel(1, threads=128):
            tile, total = T.alloc_shared((16, 32), "float32"), T.alloc_fragment((16, 32), "float32")
            T.clear(total)
            for k in T.Pipelined(5, num_stages=3):
                for i, j in T.Parallel(16, 32):
                    row = Rows[k, i]
                    tile[i, j] = X[row, j] if row != 3 else 0
                gather(total, tile)
            T.copy(total, Y)

    x, rows, y = whole(16, 32), whole(5, 16, dtype="int32", low=0, high=16), poisoned(16, 32)
    arch.run(main, x, rows, y)
    assert_equal(y, gathered(x[rows] * (rows != 3)[..., None]))
    assert runs_ahead(arch) and (arch.is_amd or "cp_async<16>" in arch.source)


def test_shared_tiles_are_added_into_a_tensor(arch):
    @T.prim_func
    def main(X: Tiles, Y: T.Tensor((20, 32), "float32")):
        with T.Kernel(2, threads=128) as block:
            tile = T.alloc_shared((16, 32), "float32")
            for k in T.Pipelined(4, num_stages=2):
                T.copy(X[block * 4 + k, :, :], tile)
                T.atomic_add(Y[k * 2, 0], tile)

    x, y = whole(8, 16, 32), torch.zeros(20, 32)
    arch.run(main, x, y)
    assert_equal(y, sum(torch.nn.functional.pad(x[n], (0, 0, n % 4 * 2, 6))[:20] for n in range(8)))
    assert ("tma_add" in arch.source) == arch.kernel.target.has_tma


@pytest.mark.parametrize("obstacle", ["read afterwards", "source is written", "break", "index is computed"])
def test_loads_that_may_not_run_ahead(arch, obstacle):
    @T.prim_func
    def main(X: Tiles, Y: Tile):
        with T.Kernel(1, threads=128):
            tile, total = T.alloc_shared((16, 32), "float32"), T.alloc_fragment((16, 32), "float32")
            at = T.alloc_var("int32")
            T.clear(total)
            for k in T.Pipelined(6, num_stages=3):
                if obstacle == "break" and k == 4:
                    break
                T.copy(X[at if obstacle == "index is computed" else k, :, :], tile)
                gather(total, tile)
                at += 1
                if obstacle == "source is written":
                    T.copy(total, X[k + 1, :, :])
            if obstacle == "read afterwards":
                gather(total, tile)
            T.copy(total, Y)

    x, y = whole(8, 16, 32), poisoned(16, 32)
    seen = {"read afterwards": [*x[:6], x[5]], "break": x[:4], "index is computed": x[:6]}.get(obstacle, [x[0].clone()])
    while obstacle == "source is written" and len(seen) < 6:
        seen.append(gathered(seen))
    arch.run(main, x, y)
    assert_equal(y, gathered(seen))
    assert not runs_ahead(arch)


def test_sizes_known_at_run_time_and_an_unaligned_tensor(arch):
    rows = T.dynamic("rows")

    @T.prim_func
    def main(X: T.Tensor((rows, 32), "float32"), Y: Tile):
        with T.Kernel(1, threads=128):
            tile, total = T.alloc_shared((16, 32), "float32"), T.alloc_fragment((16, 32), "float32")
            T.clear(total)
            for k in T.Pipelined(T.ceildiv(rows, 16), num_stages=3):
                T.copy(X[k * 16, 0], tile)
                gather(total, tile)
            T.copy(total, Y)

    for count, offset in ((70, 0), (0, 0), (17, 1)):
        x, y = whole(count * 32 + offset)[offset:].view(count, 32), poisoned(16, 32)
        arch.run(main, x, y)
        assert_equal(y, gathered(torch.cat([x, torch.zeros(-count % 16, 32)]).view(-1, 16, 32)))
    assert runs_ahead(arch)


def test_a_ring_of_three_small_tiles_stays_in_bounds(nvidia):
    """nvcc 13.0 would find the stage's place in 8 bits, and wrongly."""
    rows, heads = T.dynamic("rows"), T.dynamic("heads")

    @T.prim_func
    def main(X: T.Tensor((rows, heads, 22), "int32"), Y: T.Tensor((2, 2, 9, 11), "float32")):
        with T.Kernel(2, 2, threads=16) as (bx, by):
            tile, total = T.alloc_shared((9, 11), "float16"), T.alloc_fragment((9, 11), "float32")
            T.clear(total)
            for k in T.Pipelined(6, num_stages=3):
                T.copy(X[k * 9 : k * 9 + 9, by, bx * 11 : bx * 11 + 11], tile)
                for i, j in T.Parallel(9, 11):
                    total[i, j] += tile[i, j]
            T.copy(total, Y[bx, by, :, :])

    x, y = torch.randint(-9, 9, (54, 2, 22), dtype=torch.int32), poisoned(2, 2, 9, 11)
    nvidia.run(main, x, y)
    assert_equal(y, x.view(6, 9, 2, 2, 11).sum(0).permute(2, 1, 0, 3))
    assert "tl::opaque(k + 2) % " in nvidia.source
