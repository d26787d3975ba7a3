"""The arguments of cuLaunchKernelEx, which the simulator takes too."""

from ctypes import CFUNCTYPE, POINTER, Structure, c_int, c_uint32, c_void_p

_COOPERATIVE, _CLUSTER = 2, 4


class _Attribute(Structure):
    _fields_ = (("id", c_int), ("padding", c_int), ("value", c_uint32 * 16))


class _Config(Structure):
    _fields_ = (
        *[("grid", c_uint32 * 3), ("block", c_uint32 * 3), ("shared_bytes", c_uint32), ("stream", c_void_p)],
        *[("attributes", POINTER(_Attribute)), ("count", c_uint32)],
    )


Launch = CFUNCTYPE(c_int, POINTER(_Config), *[c_void_p] * 3)


def config(grid, threads, shared_bytes, cluster=None, cooperative=False):
    wanted = [_Attribute(_CLUSTER, 0, cluster)] if cluster else []
    wanted += [_Attribute(_COOPERATIVE, 0, (1,))] if cooperative else []
    return _Config(grid, (threads, 1, 1), shared_bytes, None, (_Attribute * len(wanted))(*wanted), len(wanted))
