"""The two ways to build probes for a GPU."""

import subprocess
import tempfile
from pathlib import Path

from cuda.bindings import nvrtc

from pytile.resources import HEADERS

from .probe import PROBE_HEADERS, source

INCLUDES = [f"-I{HEADERS}", f"-I{PROBE_HEADERS}"]
FLAGS = ["-std=c++17", *INCLUDES]


def _supported(probes, target):
    return source([probe for probe in probes if probe.needs <= target.capability])


def nvcc_cubin(probes, target):
    with tempfile.TemporaryDirectory() as folder:
        file, cubin = Path(folder, "probes.cu"), Path(folder, "probes.cubin")
        file.write_text(_supported(probes, target))
        arch = f"-gencode=arch={target.name.replace('sm', 'compute')},code={target}"
        subprocess.run(["nvcc", *FLAGS, arch, "-Werror=all-warnings", "--cubin", "-o", cubin, file], check=True)
        return cubin.read_bytes()


def nvrtc_ptx(probes, target):
    """The driver can run this on a newer GPU too."""
    _, program = nvrtc.nvrtcCreateProgram(_supported(probes, target).encode(), b"probes.cu", 0, [], [])
    flags = [flag.encode() for flag in [*FLAGS, f"-arch={target}", "--device-int128"]]
    (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), flags)
    log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
    nvrtc.nvrtcGetProgramLog(program, log)
    assert status == nvrtc.nvrtcResult.NVRTC_SUCCESS, log.decode()
    ptx = bytearray(nvrtc.nvrtcGetPTXSize(program)[1])
    nvrtc.nvrtcGetPTX(program, ptx)
    nvrtc.nvrtcDestroyProgram(program)
    return bytes(ptx)
