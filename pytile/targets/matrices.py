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
from pytile.layout import Digit, Layout, fragment
from pytile.layout.swizzle import SWIZZLE_ROWS, SWIZZLE_WIDTHS
from pytile.targets import waves
from pytile.targets.chips import Target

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


def instruction_for(gemm: Gemm, target: Target) -> MatrixInstruction | None:
    """The one with which a single warp multiplies these dtypes."""
    a, b, c = _dtypes(gemm)
    if target.is_amd:
        return waves.choose(a, b, gemm.sizes[2], target)
    is_known = any(a in operands and b in operands and c in results for operands, results in _PRODUCTS)
    if not is_known or (a in FLOAT8 and not target.has_fp8):
        return None
    return MatrixInstruction("mma", WARP_ROWS, ATOM_COLUMNS, DEPTH_BYTES // a.bytes, a, b, c)


def obstacle(gemm: Gemm, threads: int, target: Target) -> str | None:
    """Why the tensor cores cannot do this gemm."""
    if not (instruction := instruction_for(gemm, target)):
        return "they do not multiply {} by {} into {}".format(*_dtypes(gemm))
    if threads % target.warp_size:
        return f"{threads} threads are not whole warps of {target.warp_size}"
    for name, extent, step in zip("MNK", gemm.sizes, (instruction.m, instruction.n, instruction.k), strict=True):
        if extent % step:
            return f"{name} = {extent} is not a multiple of {step}"
    return None


def warp_grids(gemm: Gemm, threads: int, target: Target, chained: bool, by_warpgroup: bool) -> list[WarpGrid]:
    """The ways to share out the accumulator, best first. Whole rows let a result feed another gemm from registers."""
    m, n, _ = gemm.sizes
    warps, unit = threads // target.warp_size, WARPGROUP // WARP if by_warpgroup else 1
    narrowest = waves.SIDE if target.is_amd else ATOM_COLUMNS
    grids = [
        (rows, columns)
        for rows in range(unit, warps + 1, unit)
        for columns in range(1, warps + 1)
        if warps % (rows * columns) == 0 and m % (WARP_ROWS * rows) == 0 and n % (narrowest * columns) == 0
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


def warp_plan(gemm: Gemm, grid: WarpGrid, target: Target) -> GemmPlan:
    instruction = instruction_for(gemm, target)
    assert instruction
    return GemmPlan(instruction, *grid)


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
    (m, n, _), instruction = gemm.sizes, gemm.plan.instruction
    run, block = waves.register_run(instruction, n) if instruction.is_amd else 2, n // gemm.plan.column_warps
    return _tiled((m, n), gemm.plan, threads, run, block, Digit(gemm.plan.column_warps, 1, block))


def operand_layout(gemm: Gemm, threads: int) -> Layout:
    """That of an A in registers."""
    assert gemm.plan
    (m, _, k), instruction = gemm.sizes, gemm.plan.instruction
    run = waves.register_run(instruction, k) if instruction.is_amd else 4 // gemm.a.buffer.dtype.bytes
    return _tiled((m, k), gemm.plan, threads, run, k, Digit(gemm.plan.column_warps))


def _tiled(shape: tuple[int, int], plan: GemmPlan, threads: int, run: int, block: int, across: Digit) -> Layout:
    """A few lanes take runs of each row in turn, over their warp's `block` of columns. `across` counts warps."""
    if plan.instruction.is_amd:
        groups = waves.lane_groups(plan.instruction)
        lanes, second_row = (Digit(WARP_ROWS, 0, 1), Digit(groups, 1, run)), Digit(1)
    else:
        groups = 4
        lanes, second_row = (Digit(groups, 1, run), Digit(8, 0, 1)), Digit(2, 0, 8)
    turn, along = WARP_ROWS * plan.row_warps, Digit(block // (groups * run), 1, groups * run)
    spare = Digit(threads // (fragment.size(lanes) * plan.row_warps * plan.column_warps))
    return Layout(
        shape,
        (*lanes, Digit(plan.row_warps, 0, WARP_ROWS), across, spare),
        (Digit(run, 1, 1), second_row, along, Digit(shape[0] // turn, 0, turn)),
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
