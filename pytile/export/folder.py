"""The files of one export."""

import re
from pathlib import Path

from pytile.emit.templates import render
from pytile.errors import PytileError
from pytile.export.headers import host_headers, split_headers
from pytile.export.interface import Interface
from pytile.export.launches import LaunchFunction
from pytile.jit import JITKernel
from pytile.runtime.flags import for_nvcc
from pytile.targets import TARGETS

_NAME = re.compile("[A-Za-z][A-Za-z0-9_]*")


def export_kernel(kernel: JITKernel, name: str, folder: str | Path) -> list[Path]:
    """Writes `name`.h, `name`.cu and CMakeLists.txt, which need nothing of pytile's to build."""
    if not _NAME.fullmatch(name):
        raise PytileError(f"{name!r} cannot name a C function", "give --name ASCII letters, digits and underscores")
    if kernel.target.is_amd:
        raise PytileError(
            f"only kernels for NVIDIA GPUs can be exported, and this one is for {kernel.target}",
            "choose another with --target, or take the HIP source from `pytile emit` and launch it yourself",
        )
    if kernel.target != (portable := TARGETS[kernel.target.name]):  # it was planned for this machine's GPU
        kernel = JITKernel(kernel.prim_func, kernel.out_idx, **(kernel.settings | {"target": portable}))
    kernel.build()  # which settles the schedule
    folder = Path(folder)
    files = {folder / file: text for file, text in _contents(kernel, name).items()}
    for file, text in files.items():
        _check_replaceable(file, text)
    folder.mkdir(parents=True, exist_ok=True)
    for file, text in files.items():
        file.write_text(text, encoding="utf-8")
    return list(files)


def _contents(kernel: JITKernel, name: str) -> dict[str, str]:
    program = kernel.program_for_all_sizes()
    interface = Interface(program)
    headers, kernels = split_headers(program.source)
    common = {"export": name, "target": kernel.target, "interface": interface}
    return {
        f"{name}.h": render("export/header.h.j2", **common),
        f"{name}.cu": render(
            "export/source.cu.j2",
            **common,
            host=host_headers(),
            headers=headers,
            kernels=kernels,
            function=LaunchFunction(program, interface),
        ),
        "CMakeLists.txt": render(
            "export/CMakeLists.txt.j2", **common, flags=list(map(_cmake_argument, for_nvcc(kernel.compile_flags)))
        ),
    }


def _check_replaceable(file: Path, text: str) -> None:
    """Each file's first line names its export."""
    if file.exists() and file.read_bytes().splitlines()[:1] != text.encode().splitlines()[:1]:
        raise PytileError(
            f"{file} exists, and is not from an earlier export of this name", "give each export a folder of its own"
        )


def _cmake_argument(text: str) -> str:
    """A property's value is read twice: as an argument, and then as a list with generator expressions."""
    literal = text.replace("$<", "$<1:$><").replace(";", "\\;")
    return '"' + re.sub(r'[\\"$]', r"\\\g<0>", literal) + '"'
