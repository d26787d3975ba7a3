"""Runs an export's host code, built by g++ with CUDA's own headers, on the simulator."""

import ctypes
import re
import shutil
import subprocess
from ctypes import POINTER, c_int, c_uint, c_uint64, c_void_p
from functools import cache
from pathlib import Path

import pytest
import torch

from pytile.export import export_kernel
from pytile.runtime import simulator, toolchains

EXAMPLE = Path(__file__).parents[2] / "examples" / "export"
OK, INVALID_ARGUMENT, WRONG_DEVICE, CUDA_ERROR = range(4)
COOPERATIVE, CLUSTER, DEPENDENT = 2, 4, 6
SMS = 4

needs_nvcc = pytest.mark.skipif(not shutil.which("nvcc"), reason="an export needs the CUDA toolkit: put nvcc on PATH")

_SCALARS = {"bool": ctypes.c_bool, "float": ctypes.c_float, "double": ctypes.c_double}


class _Device(ctypes.Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("launch", "encode_tensor_map", "encode_im2col")),
        *((name, c_int) for name in ("major", "minor", "sms", "shared_bytes", "driver_version")),
        *((name, c_int) for name in ("allocations_left", "live_allocations")),
    )


class _Attribute(ctypes.Structure):
    _fields_ = (("id", c_int), ("padding", c_int), ("value", c_uint * 16))


class _Config(ctypes.Structure):
    _fields_ = (
        *(("grid", c_uint * 3), ("block", c_uint * 3), ("shared_bytes", c_uint), ("stream", c_void_p)),
        *(("attributes", POINTER(_Attribute)), ("count", c_uint)),
    )


_Launch = ctypes.CFUNCTYPE(c_int, POINTER(_Config), c_void_p, c_void_p, c_void_p)
_Encode = ctypes.CFUNCTYPE(
    c_int, c_void_p, c_int, c_uint, c_void_p, *[POINTER(c_uint64)] * 2, *[POINTER(c_uint)] * 2, *[c_int] * 4
)


class Driver:
    """The simulator's two entry points, with a record of what they were asked."""

    def __init__(self):
        self.launches, self.maps = [], []
        launch, self.encode = _Launch(simulator.LAUNCH), _Encode(simulator.ENCODE_TENSOR_MAP)

        def record_launch(config, *rest):
            it = config.contents
            attributes = {one.id: one.value[: 3 if one.id == CLUSTER else 1] for one in it.attributes[: it.count]}
            shape = {"grid": it.grid[:], "block": it.block[:], "shared_bytes": it.shared_bytes}
            self.launches.append({**shape, "stream": it.stream, "attributes": attributes})
            return launch(config, *rest)

        def record_map(into, dtype, rank, address, extents, strides, box, steps, *modes):
            self.maps.append((dtype, address, extents[:rank], strides[: rank - 1], box[:rank], steps[:rank], modes))
            return self.encode(into, dtype, rank, address, extents, strides, box, steps, *modes)

        self._callbacks = _Launch(record_launch), _Encode(record_map)
        self.launch, self.encode_tensor_map = (ctypes.cast(it, c_void_p).value for it in self._callbacks)

    def take(self):
        taken, self.launches, self.maps = (self.launches, self.maps), [], []
        return taken


DRIVER = Driver()


class Exported:
    """Call it with the C function's arguments, less the stream. It gives the status and the message."""

    def __init__(self, kernel, folder, *more_sources, name="exported"):
        self.kernel = kernel
        header, source, _ = export_kernel(kernel, name, folder)
        # The kernels give way to the simulator's handles for them.
        symbols = [launch.symbol for launch in kernel.program.launches]
        handles = simulator.load(toolchains.build_for_simulator(kernel.program.source, kernel.compile_flags), symbols)
        before, rest = source.read_text().split("// ---- The tl:: headers ----")
        stubs = "".join(f"const uintptr_t {it} = {at};\n" for it, at in zip(symbols, handles, strict=True))
        whole = before + stubs + rest.split("// ---- The launch ----")[1]
        others = [Path(__file__).with_name("stand_in_runtime.cpp"), *more_sources]
        (folder / "host.cpp").write_text(whole + "".join(f'#include "{file}"\n' for file in others))
        flags = ["-std=c++17", "-shared", "-fPIC", "-Wall", "-Werror", "-Wl,-Bsymbolic", "-I.", "-isystem", _includes()]
        subprocess.run(["g++", *flags, "host.cpp", "-o", "host.so"], cwd=folder, check=True)

        self.library = ctypes.CDLL(str(folder / "host.so"))
        self.device = _Device.in_dll(self.library, "device")
        self.reset()
        self._launch, self._last_error = self.library[f"{name}_launch"], self.library[f"{name}_last_error"]
        self._launch.argtypes = list(map(_c_type, re.findall(r"^    (.+?)\w+(?:,|\);)  //", header.read_text(), re.M)))
        self._last_error.restype = ctypes.c_char_p

    def reset(self):
        device, target = self.device, self.kernel.target
        device.launch, device.encode_tensor_map = DRIVER.launch, DRIVER.encode_tensor_map
        device.encode_im2col = simulator.ENCODE_IM2COL
        device.major, device.minor = target.capability
        device.sms, device.shared_bytes, device.allocations_left = SMS, target.shared_bytes, 100
        device.driver_version = 13020  # for an older one, the export would change the simulator's descriptors
        DRIVER.take()
        return self

    def __call__(self, *arguments, stream=None):
        status = self._launch(*(it.data_ptr() if isinstance(it, torch.Tensor) else it for it in arguments), stream)
        return status, self._last_error().decode()


def _c_type(text):
    if "*" in text:
        return c_void_p
    return _SCALARS.get(text.strip()) or getattr(ctypes, f"c_{text.strip().removesuffix('_t')}")


@cache
def _includes():
    """nvcc may be a link or a script, so it is asked."""
    steps = subprocess.run(["nvcc", "--dryrun", "none.cu"], capture_output=True, text=True).stderr
    return re.search(r'INCLUDES="-I([^"]+)"', steps)[1]
