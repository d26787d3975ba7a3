"""What a kernel's parameters, clusters, grid barriers and waits for other kernels ask of its launch."""

import math
from collections.abc import Iterable

from pytile.emit.program import Launch
from pytile.errors import CompileError
from pytile.ir.dtypes import POINTER
from pytile.ir.expressions import Buffer, Const, Var
from pytile.ir.function import Kernel
from pytile.ir.statements import Invoke, TensorMap
from pytile.ir.walk import statements
from pytile.targets import Target
from pytile.targets.occupancy import resident_blocks

_MOST_PARAMETER_BYTES = 32_764  # on NVIDIA's GPUs. HIP states no limit
_MAP_BYTES, _MAP_ALIGNMENT = 128, 64


def describe_launch(
    symbol: str, kernel: Kernel, arguments: tuple[Buffer | Var | TensorMap, ...], target: Target
) -> Launch:
    check_parameters(arguments, target)
    called = _called(kernel)
    is_cooperative = "sync_grid" in called
    if is_cooperative:
        _check_resident(kernel, target)
    return Launch(
        symbol,
        kernel.grid,
        kernel.threads,
        kernel.shared_bytes,
        arguments,
        kernel.cluster,
        is_cooperative,
        # Starting early is only ever an option, and a cooperative grid needs the room that its predecessor holds.
        is_dependent="pdl_sync" in called and not is_cooperative,
        offsets=kernel.offsets,
        is_persistent=kernel.plan.persistent,
        remarks=kernel.remarks,
        planned_blocks=kernel.plan.blocks,
    )


def _called(kernel: Kernel) -> set[str]:
    return {stmt.name for stmt in statements(kernel.body) if isinstance(stmt, Invoke) and not stmt.imported}


def check_parameters(arguments: Iterable[Buffer | Var | TensorMap], target: Target) -> None:
    end = 0
    for argument in arguments:
        if isinstance(argument, TensorMap):
            size, alignment = _MAP_BYTES, _MAP_ALIGNMENT
        else:
            size = alignment = (POINTER if isinstance(argument, Buffer) else argument.dtype).bytes
        end += -end % alignment + size
    if end > _MOST_PARAMETER_BYTES and not target.is_amd:
        raise CompileError(
            f"the kernel's parameters take {end:,} bytes, and CUDA passes at most {_MOST_PARAMETER_BYTES:,}",
            f"stack tensors of one shape along a new axis: each takes 8 bytes, and {_MAP_BYTES} more if TMA copies it",
        )


def _check_resident(kernel: Kernel, target: Target) -> None:
    """The driver checks again, knowing the registers and the GPU."""
    extents = [int(extent.value) for extent in kernel.grid if isinstance(extent, Const)]
    # NVIDIA's other targets also run on future architectures.
    if target.is_amd or not target.name.endswith("a") or len(extents) < len(kernel.grid):
        return
    most = target.sm_count * min(resident_blocks(target, kernel.threads, kernel.shared_bytes).values())
    if math.prod(extents) > most:
        raise CompileError(
            f"T.sync_grid needs all {math.prod(extents)} blocks to run at once, but {target} holds at most {most} "
            f"of {kernel.threads} threads and {kernel.shared_bytes:,} bytes of shared memory",
            "launch no more blocks than SMs, and loop over the work in each",
        )
