"""A binary as machine code that people can read."""

import os
import shutil
import subprocess
import tempfile

from pytile.errors import ToolchainError
from pytile.runtime.toolchains import DeviceBinary


def disassemble(binary: DeviceBinary) -> str:
    command = _for_amd() if binary.architecture.startswith("gfx") else _for_nvidia()
    with tempfile.NamedTemporaryFile(prefix="pytile-") as file:
        file.write(binary.image)
        file.flush()
        try:
            return subprocess.check_output([*command, file.name], text=True, errors="replace")
        except (OSError, subprocess.CalledProcessError) as error:
            hint = f"check that it runs, and that it knows {binary.architecture}"
            raise ToolchainError(f"{command[0]} failed: {error}", hint) from None


def find_llvm_objdump() -> str | None:
    names = ("llvm-objdump-22", f"{os.environ.get('ROCM_PATH') or '/opt/rocm'}/llvm/bin/llvm-objdump", "llvm-objdump")
    return next(filter(shutil.which, names), None)


def _for_amd() -> list[str]:
    if not (tool := find_llvm_objdump()):
        raise ToolchainError("reading machine code needs llvm-objdump", "install ROCm, or on Debian llvm-22")
    return [tool, "--disassemble"]


def _for_nvidia() -> list[str]:
    from cuda.pathfinder import find_nvidia_binary_utility

    # That finder looks in wheels and CUDA_HOME, and never on PATH, where nvcc is found.
    if not (tool := shutil.which("nvdisasm") or find_nvidia_binary_utility("nvdisasm")):
        raise ToolchainError("reading machine code needs nvdisasm", "pip install nvidia-cuda-nvdisasm")
    return [tool, "--print-code", "--print-line-info-inline"]
