"""However a mask is spelled, interior tiles skip it, and every tile gets what torch gives."""

import pytest
import torch

import pytile.language as T
from pytile import passes
from pytile.ir.arithmetic.evaluation import evaluate
from pytile.ir.expressions import Const, Load, Select
from pytile.ir.statements import If, Parallel, Store
from pytile.ir.walk import statements, subexpressions, transform
from tests.kernels.data import assert_equal, poisoned, whole
from tests.passes.harness import every, leaves_alone, only, run_pass

ROWS, COLUMNS, TILES = 8, 32, 5  # a warp holds 8 elements in each thread


# Each is the body of a parallel loop. It masks x[i, j], which lies in column `key`, by the int32 `edge`.


@T.macro
def zero(x, i, j, key, edge, Edge):
    x[i, j] = x[i, j] if key <= edge + i else 0


@T.macro
def fused(x, i, j, key, edge, Edge):
    x[i, j] = 3 * (7 if key - i > edge else x[i, j] * 2 + 1) - 1


@T.macro
def added(x, i, j, key, edge, Edge):
    x[i, j] += -50.0 if key >= edge else 0.0


@T.macro
def multiplied(x, i, j, key, edge, Edge):
    x[i, j] *= T.cast(key < edge, "float32")


@T.macro
def penalty(x, i, j, key, edge, Edge):
    if key > edge:
        x[i, j] -= 50


@T.macro
def named(x, i, j, key, edge, Edge):
    back = edge + i - key
    is_seen = back >= 0
    score = x[i, j] - back if is_seen else 9
    x[i, j] = score * 2


@T.macro
def variables(x, i, j, key, edge, Edge):
    is_hidden, score = T.alloc_var("bool"), T.alloc_var("float32")
    is_hidden = key >= edge
    score = x[i, j] * 2
    if is_hidden:
        score = -9
    x[i, j] = score


@T.macro
def two_statements(x, i, j, key, edge, Edge):
    x[i, j] = x[i, j] if key < edge else 4
    x[i, j] = x[i, j] + 1 if key >= edge - 70 else 5


@T.macro
def window(x, i, j, key, edge, Edge):
    x[i, j] = x[i, j] if edge + i - 80 < key <= edge + i else 0


@T.macro
def prefix(x, i, j, key, edge, Edge):
    x[i, j] = x[i, j] if key < 40 or key <= edge + i else 0


@T.macro
def by_blocks(x, i, j, key, edge, Edge):
    x[i, j] = x[i, j] if key // 3 <= T.min((edge + i) // 3, 45) else 0


@T.macro
def one_hot(x, i, j, key, edge, Edge):
    x[i, j] -= 1.0 if key != edge else 3.0


@T.macro
def loaded_edge(x, i, j, key, edge, Edge):
    x[i, j] = x[i, j] if key < Edge[0] else 0


EXPECTED = {
    zero: lambda x, i, key, edge: x.where(key <= edge + i, 0),
    fused: lambda x, i, key, edge: 3 * (x * 2 + 1).where(key - i <= edge, 7) - 1,
    added: lambda x, i, key, edge: x - 50 * (key >= edge),
    multiplied: lambda x, i, key, edge: x * (key < edge),
    penalty: lambda x, i, key, edge: x - 50 * (key > edge),
    named: lambda x, i, key, edge: (x - (edge + i - key)).where(key <= edge + i, 9) * 2,
    variables: lambda x, i, key, edge: (x * 2).where(key < edge, -9),
    two_statements: lambda x, i, key, edge: (x.where(key < edge, 4) + 1).where(key >= edge - 70, 5),
    window: lambda x, i, key, edge: x.where((edge + i - 80 < key) & (key <= edge + i), 0),
    prefix: lambda x, i, key, edge: x.where((key < 40) | (key <= edge + i), 0),
    by_blocks: lambda x, i, key, edge: x.where(key // 3 <= ((edge + i) // 3).clamp(max=45), 0),
    one_hot: lambda x, i, key, edge: x - 1 - 2 * (key == edge),
    loaded_edge: lambda x, i, key, edge: x.where(key < edge, 0),
}


def masking(masks, dtype="float32"):
    shape = (len(masks), ROWS, TILES * COLUMNS)

    @T.prim_func
    def main(X: T.Tensor(shape[1:], dtype), Y: T.Tensor(shape, dtype), Edge: T.Tensor(1, "int32"), edge: T.int32):
        with T.Kernel(TILES, threads=32) as tile:
            x = T.alloc_fragment((ROWS, COLUMNS), "float32")
            for number in T.static_range(len(masks)):
                T.copy(X[0, tile * COLUMNS], x)
                for i, j in T.Parallel(ROWS, COLUMNS):
                    masks[number](x, i, j, tile * COLUMNS + j, edge, Edge)
                T.copy(x, Y[number, :, tile * COLUMNS : (tile + 1) * COLUMNS])

    return main


@pytest.mark.parametrize("mask", EXPECTED, ids=lambda mask: mask.__name__)
def test_interior_tiles_run_no_mask(mask):
    function = masking([mask])
    after = run_pass(passes.skip_idle_masks, function).after
    (branch,) = (it for it in after.body if isinstance(it, If))
    test = transform(branch.condition, lambda part: Const(90) if isinstance(part, Load) else part)
    passing = [tile for tile in range(TILES) if evaluate(test, {after.blocks[0]: tile, function.params[-1]: 90})]
    assert 1 in passing and 2 not in passing  # the edge runs through columns 64 to 95
    interior = only(Parallel, branch.then)
    assert not every(If, interior)
    assert not any(isinstance(part, Select) for stmt in statements(interior.body) for part in subexpressions(stmt))
    assert bool(every(Store, interior)) == (mask not in (zero, penalty, window, prefix, by_blocks, loaded_edge))


def test_every_tile_gets_its_mask(arch):
    x, i, key = whole(ROWS, TILES * COLUMNS), torch.arange(ROWS)[:, None], torch.arange(TILES * COLUMNS)
    kernel = arch.compile(masking(list(EXPECTED)))
    for edge in (-9, 30, 31, 32, 62, 63, 64, 95, 96, 102, 103, 104, 105, 135, 200):  # about the corners of tiles
        y = poisoned(len(EXPECTED), *x.shape).to(arch.device)
        kernel(x.to(arch.device), y, torch.tensor([edge], dtype=torch.int32, device=arch.device), edge)
        assert_equal(y.cpu(), torch.stack([expected(x, i, key, edge) for expected in EXPECTED.values()]))


def test_masked_scores_go_straight_to_shared_memory(hopper):
    @T.prim_func
    def main(A: T.Tensor((64, 16), "float16"), Y: T.Tensor((3, 64, 16))):
        with T.Kernel(3, threads=128) as tile:
            a, weights = T.alloc_shared((64, 16), "float16"), T.alloc_shared((64, 64), "float16")
            scores, out = T.alloc_fragment((64, 64), "float32"), T.alloc_fragment((64, 16), "float32")
            T.copy(A, a)
            T.gemm(a, a, scores, transpose_B=True, clear_accum=True)
            for i, j in T.Parallel(64, 64):
                weights[i, j] = scores[i, j] if tile * 64 + j <= 64 + i else 0
            T.gemm(weights, a, out, clear_accum=True)
            T.copy(out, Y[tile, :, :])

    a, y = whole(64, 16, dtype="float16"), poisoned(3, 64, 16)
    hopper.run(main, a, y)
    scores = a.float() @ a.float().T
    assert_equal(y, torch.stack([scores, scores.tril(), torch.zeros(64, 64)]) @ a.float())
    assert hopper.source.count("store_matrices") == 2


@T.macro
def packed(x, i, j, key, edge, Edge):
    length = Edge[0] // 2
    is_later, is_early = key > edge + i, key < i + edge - 70
    x[i, j] = 5 if is_later or is_early or i >= edge % 9 or key >= length else x[i, j]


@T.macro
def two_lower_bounds(x, i, j, key, edge, Edge):
    x[i, j] = x[i, j] if (edge - key <= i) & (key > 37) and not x[i, j] < 0 else 5


@T.macro
def guarded_division(x, i, j, key, edge, Edge):
    x[i, j] = x[i, j] if edge != 0 and key < 4000 // edge and key < edge and key <= 100 + i else 5


BOUNDED = {
    packed: lambda x, i, key, edge: x.where(
        (key <= edge + i) & (key >= i + edge - 70) & (i < edge % 9) & (key < edge // 2), 5
    ),
    two_lower_bounds: lambda x, i, key, edge: x.where((edge - key <= i) & (key > 37) & (x >= 0), 5),
    guarded_division: lambda x, i, key, edge: x.where((key < min(4000 // (edge or 1), edge)) & (key <= 100 + i), 5),
}


@pytest.mark.parametrize("mask", BOUNDED, ids=lambda mask: mask.__name__)
def test_merged_bounds_mask_the_same_elements(arch, mask):
    function = masking([mask], "float16")  # so that a thread holds 8 elements of a row
    assert not leaves_alone(passes.merge_mask_bounds, function)
    x, i, key = whole(ROWS, TILES * COLUMNS).half(), torch.arange(ROWS)[:, None], torch.arange(TILES * COLUMNS)
    kernel = arch.compile(function)
    for edge in (-(2**31) + 200, -9, 0, 31, 32, 63, 64, 71, 96, 103, 135, 200, 2**31 - 200):
        y = poisoned(1, *x.shape).to(arch.device, x.dtype)
        kernel(x.to(arch.device), y, torch.tensor([edge], dtype=torch.int32, device=arch.device), edge)
        assert_equal(y.cpu()[0], BOUNDED[mask](x, i, key, edge))
