"""The choice of tensor-core instruction for a gemm, and the layouts that follow from it."""

import math
from collections.abc import Sequence
from typing import Literal

import numpy as np

from pytile.ir import dtypes
from pytile.ir.arithmetic.facts import Facts
from pytile.ir.dtypes import DType
from pytile.ir.expressions import Buffer, View, static
from pytile.ir.matrix import GemmPlan, MatrixInstruction
from pytile.ir.statements import Gemm
from pytile.layout import Digit, Layout, fragment
from pytile.layout.swizzle import SWIZZLE_ROWS, SWIZZLE_WIDTHS
from pytile.targets import waves
from pytile.targets.architectures import Target

FLOAT8 = (dtypes.FLOAT8_E4M3, dtypes.FLOAT8_E5M2)
DEPTH_BYTES = 32  # the K extent of each of NVIDIA's instructions
WARP, WARPGROUP = 32, 128
WARP_ROWS, ATOM_COLUMNS = 16, 8
_OTHER_REGISTERS = 32  # what a WGMMA needs beside its accumulator

# The dtypes of the operands, which may be mixed within a row, and of the accumulator.
_MMA_DTYPES: tuple[tuple[Sequence[DType], Sequence[DType]], ...] = (
    ((dtypes.FLOAT16,), (dtypes.FLOAT16, dtypes.FLOAT32)),
    ((dtypes.BFLOAT16,), (dtypes.FLOAT32,)),
    ((dtypes.FLOAT32,), (dtypes.FLOAT32,)),
    (FLOAT8, (dtypes.FLOAT16, dtypes.FLOAT32)),
    ((dtypes.INT8, dtypes.UINT8), (dtypes.INT32,)),
)

WarpGrid = tuple[int, int]  # along the rows, and along the columns


def instruction_for(gemm: Gemm, target: Target) -> MatrixInstruction | None:
    """The warp-level instruction for the gemm's dtypes, if the target has one."""
    a, b, c = _dtypes(gemm)
    if target.is_amd:
        return None if gemm.metadata is not None or gemm.scales else waves.choose(a, b, gemm.sizes[2], target)
    if not target.has_ampere_mma and (a != dtypes.FLOAT16 or gemm.metadata is not None):
        return None
    is_known = target.has_scaled_mma if gemm.scales else are_multiplied(gemm)
    if not is_known or (a in FLOAT8 and (not target.has_fp8 or (gemm.metadata is not None and c.bits == 16))):
        return None
    return shaped(gemm, "mma", WARP_ROWS, ATOM_COLUMNS)


def are_multiplied(gemm: Gemm) -> bool:
    """Whether NVIDIA has an instruction without block scales for its dtypes."""
    a, b, c = _dtypes(gemm)
    return any(a in operands and b in operands and c in results for operands, results in _MMA_DTYPES)


def shaped(gemm: Gemm, family: Literal["mma", "wgmma", "tcgen05"], m: int, n: int) -> MatrixInstruction:
    """One of NVIDIA's instructions, for the gemm's operands."""
    a, b, c = _dtypes(gemm)
    sources = () if family == "mma" else (gemm.a.buffer.scope != "shared", gemm.transpose_a, not gemm.transpose_b)
    is_sparse = gemm.metadata is not None
    return MatrixInstruction(
        family, m, n, DEPTH_BYTES // a.bytes, a, b, c, *sources, is_sparse=is_sparse, scale_block=gemm.scale_block
    )


def obstacle(gemm: Gemm, threads: int, target: Target) -> str | None:
    """Why the tensor cores cannot do this gemm."""
    if not (instruction := instruction_for(gemm, target)):
        return "they do not multiply {} by {} into {}".format(*_dtypes(gemm))
    if threads % target.warp_size:
        return f"{threads} threads are not whole warps of {target.warp_size}"
    for name, extent, step in zip("MNK", gemm.sizes, (instruction.m, instruction.n, instruction.k), strict=True):
        if extent % step:
            spread = 2 if name == "K" and (gemm.metadata is not None or is_packed(gemm)) else 1
            return f"{name} = {extent * spread} is not a multiple of {step * spread}"
    return None


def is_packed(gemm: Gemm) -> bool:
    """Whether its operands are two fp4 to a byte."""
    return bool(gemm.scales) and gemm.a.buffer.dtype == dtypes.UINT8


def warp_grids(gemm: Gemm, threads: int, target: Target, chained: bool, by_warpgroup: bool) -> list[WarpGrid]:
    """The ways to split the accumulator among warps, best first. With whole rows, it can be the next gemm's A."""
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

    ptxas requires one instruction to fit in the `registers` that a thread has at entry, whatever setmaxnreg adds.
    """
    c = gemm.c.buffer.dtype
    n = next(n for n in widths(gemm, grid[1]) if n * c.bytes // 8 + _OTHER_REGISTERS <= registers)
    instruction = shaped(gemm, "wgmma", 64, n)
    swizzles = widest_swizzles(gemm, instruction, facts)
    return (GemmPlan(instruction, *grid), swizzles) if swizzles else None


def widths(gemm: Gemm, parts: int) -> list[int]:
    """The N that WGMMA and tcgen05 could have with the columns split into `parts`, largest first."""
    is_float, columns = gemm.c.buffer.dtype.is_float, gemm.sizes[1] // parts
    return [n for n in range(256, 0, -ATOM_COLUMNS) if (is_float or n <= 32 or n % 16 == 0) and columns % n == 0]


def widest_swizzles(gemm: Gemm, instruction: MatrixInstruction, facts: Facts) -> dict[Buffer, int] | None:
    """The widest swizzle for each operand in shared memory. None if a descriptor cannot read one."""
    operands = [(gemm.b, instruction.transposed_b, instruction.n), (gemm.a, instruction.transposed_a, instruction.m)]
    transposable = (1, 2) if instruction.family == "tcgen05" else (2,)  # bytes
    swizzles: dict[Buffer, int] = {}
    for view, transposed, extent in operands[: 1 if instruction.a_in_registers else 2]:
        width = _widest_swizzle(view, transposed, extent if transposed else static(view.extents[-1]), facts)
        if not width or (transposed and view.buffer.dtype.bytes not in transposable):
            return None
        swizzles[view.buffer] = min(width, swizzles.get(view.buffer, width))
    return swizzles


def narrowest_swizzle(gemm: Gemm) -> int:
    """For B. What one instruction reads along K must lie within a swizzle atom."""
    return 2 * DEPTH_BYTES if gemm.metadata is not None and gemm.transpose_b else DEPTH_BYTES


def _widest_swizzle(view: View, transposed: bool, run: int, facts: Facts) -> int | None:
    """A descriptor reads `run` elements of a row. They must start a swizzle atom or, along K, lie within one."""
    rows, columns = view.buffer.static_shape[-2:]
    size = view.buffer.dtype.bytes
    if math.gcd(rows, facts.multiple(view.origin[-2])) % SWIZZLE_ROWS:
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
    """The layout of an A operand in registers."""
    assert gemm.plan
    (m, _, k), instruction = gemm.sizes, gemm.plan.instruction
    run = waves.register_run(instruction, k) if instruction.is_amd else 4 // gemm.a.buffer.dtype.bytes
    return _tiled((m, k), gemm.plan, threads, run, k, Digit(gemm.plan.column_warps))


def _tiled(shape: tuple[int, int], plan: GemmPlan, threads: int, run: int, block: int, column_warps: Digit) -> Layout:
    """A warp has `block` columns. Each row of them goes round-robin to a few lanes, `run` elements at a time."""
    if plan.instruction.is_amd:
        groups = waves.lane_groups(plan.instruction)
        lanes, second_row = (Digit(WARP_ROWS, 0, 1), Digit(groups, 1, run)), Digit(1)
    else:
        groups = 4
        lanes, second_row = (Digit(groups, 1, run), Digit(8, 0, 1)), Digit(2, 0, 8)
    row_step, along = WARP_ROWS * plan.row_warps, Digit(block // (groups * run), 1, groups * run)
    spare = Digit(threads // (fragment.size(lanes) * plan.row_warps * plan.column_warps))
    return Layout(
        shape,
        (*lanes, Digit(plan.row_warps, 0, WARP_ROWS), column_warps, spare),
        (Digit(run, 1, 1), second_row, along, Digit(shape[0] // row_step, 0, row_step)),
    )


def is_in_subtiles(layout: Layout, columns: int) -> bool:
    """Whether each warp's registers, in order, form whole subtiles of 16 x `columns` in an accumulator's layout."""
    threads, registers, rank = layout.coordinates.shape
    run = columns // 2
    if rank != 2 or threads % WARP or registers % run or layout.replicas > 1 or not layout.live.all():
        return False
    lane, register = np.indices((WARP, run))
    pattern = np.stack([lane // 4 + register // 2 % 2 * 8, lane % 4 * 2 + register // 4 * 8 + register % 2], axis=-1)
    subtiles = layout.coordinates.reshape(threads // WARP, WARP, registers // run, run, 2).swapaxes(1, 2)
    corners = subtiles[:, :, :1, :1]
    return bool((subtiles - corners == pattern).all() and (corners[..., 1] % ATOM_COLUMNS == 0).all())


def _dtypes(gemm: Gemm) -> tuple[DType, DType, DType]:
    return gemm.a.buffer.dtype, gemm.b.buffer.dtype, gemm.c.buffer.dtype
