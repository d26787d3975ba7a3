"""Runs a probe on a machine: anything with the driver's cuLaunchKernelEx and cuTensorMapEncodeTiled, and a memory."""

import ctypes
from ctypes import c_int, c_uint32, c_uint64, c_void_p

import numpy as np

from .launch_config import config
from .probe import TensorMap

SHARED_BYTES = 96 * 1024
EncodeTensorMap = ctypes.CFUNCTYPE(c_int, c_void_p, c_int, c_uint32, *[c_void_p] * 5, *[c_int] * 4)

_ELEMENT_TYPES = {1: 0, 2: 1, 4: 2, 8: 4}  # the unsigned CUtensorMapDataType of each size
_ADDEND_TYPES = {"uint32": 2, "int32": 3, "float16": 6, "float32": 7, "bfloat16": 9}
_SWIZZLES = {0: 0, 32: 1, 64: 2, 128: 3}


def aligned_copy(array):
    spare = np.zeros(array.nbytes + 256, np.uint8)
    copy = spare[-spare.ctypes.data % 256 :][: array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def _encode(machine, tensor, address):
    def array(ctype, values):
        return (ctype * 5)(*values)

    encoded, rank = aligned_copy(np.zeros(16, np.uint64)), len(tensor.shape)
    extents = array(c_uint64, tensor.shape), array(c_uint64, tensor.strides[1:]), array(c_uint32, tensor.box)
    element_type, steps, swizzle = (
        _ADDEND_TYPES[tensor.dtype] if tensor.dtype else _ELEMENT_TYPES[tensor.strides[0]],
        array(c_uint32, [1] * 5),
        _SWIZZLES[tensor.swizzle],
    )
    status = machine.encode(encoded.ctypes.data, element_type, rank, address, *extents, steps, 0, swizzle, 0, 0)
    assert status == 0, f"error {status} for {tensor}"
    return encoded


def launch(machine, function, probe):
    """Returns the launch's status and the address of the output."""
    values = {"out": probe.out, **probe.inputs}
    addresses = {name: machine.upload(value) for name, value in values.items() if isinstance(value, np.ndarray)}
    arguments = []
    for name, value in values.items():
        if isinstance(value, TensorMap):
            arguments.append(_encode(machine, value, addresses[value.over]))
        else:
            arguments.append(np.array(addresses[name], np.uint64) if name in addresses else np.array(value, np.int32))
    pointers = (c_void_p * len(arguments))(*(argument.ctypes.data for argument in arguments))
    shape = config(probe.grid, probe.threads, SHARED_BYTES, probe.cluster, probe.cooperative)
    return machine.launch(shape, function, pointers, None), addresses["out"]
