"""What the compiler says of each of its choices. The remarks are stored with the program."""

from enum import StrEnum

from pytile.errors import Location
from pytile.ir.records import record

SWITCHED_OFF = "it is switched off"


class Optimization(StrEnum):
    """Those that can be switched off are named as their field of Options."""

    WGMMA = "WGMMA"
    TENSOR_MEMORY = "tcgen05"
    TMA = "TMA"
    MORE_THREADS = "larger block"
    PREFETCH = "prefetch"
    WARP_SPECIALIZATION = "warp specialization"
    PERSISTENT = "persistent blocks"
    MULTICAST = "TMA multicast"
    BLOCK_ORDER = "rasterization"
    MORE_STAGES = "extra stages"
    TMA_EPILOGUE = "per-warp TMA epilogue"
    LATE_STORES = "epilogue overlap"
    OVERLAP = "GEMM overlap"
    LATE_WAITS = "late wait"
    EDGE_MASKS = "mask skipping"
    INTERIOR_TILES = "interior tiles"
    LOAD_HOISTING = "load hoisting"
    EARLY_INDICES = "index hoisting"
    STORE_STAGING = "store staging"
    CACHE_HINTS = "L2 prefetch"


@record()
class Remark:
    optimization: str
    is_applied: bool
    reason: str
    location: Location | None
