"""The choice of tensor-core instruction for a gemm, and the layouts that follow from it."""

import math
from collections.abc import Sequence

import numpy as np

from pytile.ir import dtypes
from pytile.ir.arithmetic import Facts
from pytile.ir.dtypes import DType
from pytile.ir.expressions import Buffer, View
from pytile.ir.matrix import GemmPlan, MatrixInstruction
from pytile.ir.statements import Gemm
from pytile.layout import Digit, Layout
from pytile.layout.swizzle import SWIZZLE_ROWS, SWIZZLE_WIDTHS

FLOAT8 = (dtypes.FLOAT8_E4M3, dtypes.FLOAT8_E5M2)
DEPTH_BYTES = 32  # of every instruction
WARP, WARPGROUP = 32, 128
WARP_ROWS, ATOM_COLUMNS = 16, 8
_BESIDE_ACCUMULATOR = 32  # registers

# Operands may be mixed within a row.
_PRODUCTS: tuple[tuple[Sequence[DType], Sequence[DType]], ...] = (
    ((dtypes.FLOAT16,), (dtypes.FLOAT16, dtypes.FLOAT32)),
    ((dtypes.BFLOAT16,), (dtypes.FLOAT32,)),
    ((dtypes.FLOAT32,), (dtypes.FLOAT32,)),
    (FLOAT8, (dtypes.FLOAT16, dtypes.FLOAT32)),
    ((dtypes.INT8, dtypes.UINT8), (dtypes.INT32,)),
)

WarpGrid = tuple[int, int]  # along the rows, and along the columns


def obstacle(gemm: Gemm, threads: int) -> str | None:
    """Why the tensor cores cannot do this gemm."""
    a, b, c = _dtypes(gemm)
    if not any(a in operands and b in operands and c in results for operands, results in _PRODUCTS):
        return f"they do not multiply {a} by {b} into {c}"
    if threads % WARP:
        return f"{threads} threads are not whole warps"
    steps = (WARP_ROWS, ATOM_COLUMNS, DEPTH_BYTES // a.bytes)
    for name, extent, step in zip("MNK", gemm.sizes, steps, strict=True):
        if extent % step:
            return f"{name} = {extent} is not a multiple of {step}"
    return None


def warp_grids(gemm: Gemm, threads: int, chained: bool, by_warpgroup: bool) -> list[WarpGrid]:
    """The ways to share out the accumulator, best first. Whole rows let a result feed another gemm from registers."""
    m, n, _ = gemm.sizes
    warps, unit = threads // WARP, WARPGROUP // WARP if by_warpgroup else 1
    grids = [
        (rows, columns)
        for rows in range(unit, warps + 1, unit)
        for columns in range(1, warps + 1)
        if warps % (rows * columns) == 0 and m % (WARP_ROWS * rows) == 0 and n % (ATOM_COLUMNS * columns) == 0
    ]

    def cost(grid: WarpGrid) -> tuple[int, int]:
        rows, columns = grid
        if gemm.policy == "columns":
            return -rows * columns, rows
        return (
            -rows * columns,
            columns if gemm.policy == "rows" or chained or by_warpgroup else m // rows + n // columns,
        )

    return sorted(grids, key=cost)


def mma_plan(gemm: Gemm, grid: WarpGrid) -> GemmPlan:
    a, b, c = _dtypes(gemm)
    return GemmPlan(MatrixInstruction("mma", WARP_ROWS, ATOM_COLUMNS, DEPTH_BYTES // a.bytes, a, b, c), *grid)


def wgmma_plan(gemm: Gemm, grid: WarpGrid, facts: Facts, registers: int) -> tuple[GemmPlan, dict[Buffer, int]] | None:
    """The plan, and the widest swizzle that each shared operand may have under it.

    ptxas holds one instruction to the `registers` that a thread has at entry.
    """
    a, b, c = _dtypes(gemm)
    columns, depth = gemm.sizes[1] // grid[1], gemm.sizes[2]
    widths = (n for n in range(256, 0, -ATOM_COLUMNS) if c.is_float or n <= 32 or n % 16 == 0)
    n = next(n for n in widths if columns % n == 0 and n * c.bytes // 8 + _BESIDE_ACCUMULATOR <= registers)
    in_registers = gemm.a.buffer.scope == "fragment"
    instruction = MatrixInstruction(
        "wgmma", 64, n, DEPTH_BYTES // a.bytes, a, b, c, in_registers, gemm.transpose_a, not gemm.transpose_b
    )
    operands = [(gemm.b, instruction.transposed_b, n), (gemm.a, instruction.transposed_a, instruction.m)]
    swizzles: dict[Buffer, int] = {}
    for view, transposed, extent in operands[: 1 if in_registers else 2]:
        if not (width := _widest_swizzle(view, transposed, extent if transposed else depth, facts)):
            return None
        swizzles[view.buffer] = min(width, swizzles.get(view.buffer, width))
    return GemmPlan(instruction, *grid), swizzles


def _widest_swizzle(view: View, transposed: bool, run: int, facts: Facts) -> int | None:
    """A descriptor reads `run` elements along the rows. They must start a panel or, along K, lie within one."""
    rows, columns = view.buffer.static_shape[-2:]
    size = view.buffer.dtype.bytes
    if math.gcd(rows, facts.multiple(view.origin[-2])) % SWIZZLE_ROWS or (transposed and size != 2):
        return None
    start, run = facts.multiple(view.origin[-1]) * size, run * size
    for width in SWIZZLE_WIDTHS:
        if transposed:
            fits = start % width == 0 and run % width == 0
        else:
            fits = start % width == 0 or (width % run == 0 and start % run == 0)
        if fits and columns * size % width == 0:
            return width
    return None


def accumulator_layout(gemm: Gemm, threads: int) -> Layout:
    """mma.sync and WGMMA agree on it."""
    assert gemm.plan
    m, n, _ = gemm.sizes
    block = n // gemm.plan.column_warps
    along = Digit(block // ATOM_COLUMNS, 1, ATOM_COLUMNS)
    return _tiled((m, n), gemm.plan, threads, 2, along, Digit(gemm.plan.column_warps, 1, block))


def operand_layout(gemm: Gemm, threads: int) -> Layout:
    """That of an A in registers."""
    assert gemm.plan
    m, _, k = gemm.sizes
    run = 4 // gemm.a.buffer.dtype.bytes
    return _tiled((m, k), gemm.plan, threads, run, Digit(k // (4 * run), 1, 4 * run), Digit(gemm.plan.column_warps))


def _tiled(shape: tuple[int, int], plan: GemmPlan, threads: int, run: int, along: Digit, across: Digit) -> Layout:
    """Four lanes hold a run of each row, and the same run 8 rows down. `along` repeats that, and `across` is warps."""
    turn = WARP_ROWS * plan.row_warps
    spare = Digit(threads // (WARP * plan.row_warps * plan.column_warps))
    return Layout(
        shape,
        (Digit(4, 1, run), Digit(8, 0, 1), Digit(plan.row_warps, 0, WARP_ROWS), across, spare),
        (Digit(run, 1, 1), Digit(2, 0, 8), along, Digit(shape[0] // turn, 0, turn)),
    )


def is_in_panels(layout: Layout, columns: int) -> bool:
    """Whether each warp's slots, in order, make whole panels of 16 rows and so many columns, as in an accumulator."""
    threads, slots, rank = layout.coordinates.shape
    run = columns // 2
    if rank != 2 or threads % WARP or slots % run or layout.replicas > 1 or not layout.live.all():
        return False
    lane, slot = np.indices((WARP, run))
    pattern = np.stack([lane // 4 + slot // 2 % 2 * 8, lane % 4 * 2 + slot // 4 * 8 + slot % 2], axis=-1)
    panels = layout.coordinates.reshape(threads // WARP, WARP, slots // run, run, 2).swapaxes(1, 2)
    corners = panels[:, :, :1, :1]
    return bool((panels - corners == pattern).all() and (corners[..., 1] % ATOM_COLUMNS == 0).all())


def _dtypes(gemm: Gemm) -> tuple[DType, DType, DType]:
    return gemm.a.buffer.dtype, gemm.b.buffer.dtype, gemm.c.buffer.dtype
