from dataclasses import dataclass


@dataclass(frozen=True)
class Options:
    fast_math: bool = False
    barriers: bool = True  # insert them between statements that conflict
    bounds_checks: bool = True  # on global memory
    tma: bool = True
    wgmma: bool = True
    warp_roles: bool = True  # split pipelined loops into a producer and consumers
    aligned: bool = True  # tensors start on 16 bytes; without this, only on their element size
