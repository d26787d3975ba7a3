"""What the scheduler chose for a kernel. The rest of the schedule phase carries it out."""

from collections.abc import Mapping
from dataclasses import field

from pytile.ir.expressions import Buffer, Expr, Var, View
from pytile.ir.records import record
from pytile.ir.statements import TensorMap


@record()
class TmaLoad:
    source: View  # in the tensor
    map: TensorMap
    multicast: bool = False  # each block of a cluster of two loads half of the tile, for both


@record()
class StagedLoad:
    """A tile that is loaded ahead of its use. No other statement fills that tile."""

    tile: Buffer
    stages: Buffer  # the multistage buffer that takes the tile's place
    tma: TmaLoad | None = None  # otherwise threads copy it


@record()
class Pipeline:
    """Tiles that the producer fills together and the consumers release together, with two mbarriers for each stage."""

    loads: tuple[StagedLoad, ...]
    full: Buffer
    empty: Buffer

    @property
    def depth(self) -> int:
        return self.full.static_shape[0]


@record()
class Producer:
    """The warps that warp specialization adds to a block."""

    pipelines: tuple[Pipeline, ...]
    threads: int
    copying_threads: int  # those that copy what TMA cannot
    registers: tuple[int, int] | None = None  # of each consumer and each producer thread, if it hands some over


@record()
class TileOrder:
    """Blocks take `group_size` tiles along the `fast` axes of the grid before they take a step along `slow`."""

    fast: tuple[int, ...]
    slow: int
    group_size: int
    backwards: bool = False  # along `slow`
    staggered: bool = False  # a persistent block takes another place in each wave
    snakes: bool = False  # or every other wave runs backwards, so that a block with a long tile next gets a short one
    # If clusters pair the tiles along an axis that may be odd: names whether a tile has a partner. The rest come last.
    is_paired: Var | None = None


@record()
class Epilogue:
    """A result that each warp stores by TMA, one subtile after another."""

    extents: tuple[Expr, ...]  # of the box that it covers in its tensor
    map: TensorMap
    staging: Buffer  # for each warp, the subtiles that may be in flight
    is_overlapped: bool = False  # it stays in registers, and is stored during the next tile's mainloop


@record()
class Plan:
    producer: Producer | None = None
    prefetches: Mapping[Buffer, Buffer] = field(default_factory=dict)  # by tile: its stages, or on AMD a fragment
    tile_order: TileOrder | None = None
    persistent: bool = False  # the kernel is right with fewer blocks than its grid, so launch what fits
    epilogues: Mapping[Buffer, Epilogue] = field(default_factory=dict)  # by tensor
    blocks: int = 0  # that an SM should have room for, if the grid has blocks to spare
