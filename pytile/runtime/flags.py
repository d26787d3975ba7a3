"""Sorts `compile_flags` among the toolchains. One that no list names goes to the device compiler, to judge."""

from collections.abc import Iterator, Sequence

_PREPROCESSOR = ("-D", "-U", "-I")
_PTXAS = ("-Xptxas", "--ptxas-options")
_SET_BY_PYTILE = ("-arch", "--gpu-architecture", "-gencode", "--generate-code", "-code", "--gpu-code")
_HIPCC = (
    "-mllvm",
    "-Xclang",
    "--offload-",
    "--amdgpu-",
    "-mcpu",
    "-mcumode",
    "-mwavefront",
    "-munsafe-",
    "-mno-",
    "-f",
)
_NVIDIA_DESPITE_F = ("-fmad", "-ftz", "-fdevice-", "-frandom-seed")
_NVCC_ALONE = (
    "-O", "--optimize", "-W", "-Xcompiler", "--compiler-options", "-Xcudafe", "-ccbin", "--compiler-bindir", "--expt-",
    "-expt-", "--extended-lambda", "-extended-lambda", "--threads", "--resource-usage", "-res-usage", "--keep", "-keep",
    "--save-temps", "-save-temps", "--verbose", "--forward-unknown", "--allow-unsupported-compiler", "-L", "-lcu",
)  # fmt: skip
_TAKE_A_VALUE = {
    *_PREPROCESSOR, *_SET_BY_PYTILE, "-mllvm", "-Xclang", "-Xcompiler", "--compiler-options", "-Xcudafe", *_PTXAS,
    "-ccbin", "--compiler-bindir", "--threads", "-maxrregcount", "--maxrregcount", "-std", "--std",
    "--diag-suppress", "-diag-suppress", "-O", "--optimize", "-L", "--fmad", "-fmad", "--ftz", "-ftz",
}  # fmt: skip


def for_nvcc(flags: Sequence[str]) -> list[str]:
    foreign = (*_SET_BY_PYTILE, *_HIPCC)
    return [flag for flag in _joined(flags) if not flag.startswith(foreign) or flag.startswith(_NVIDIA_DESPITE_F)]


def for_nvrtc(nvcc_flags: Sequence[str]) -> list[str]:
    flags = []
    for flag in nvcc_flags:
        name, _, values = flag.partition("=")
        if name in _PTXAS:  # NVRTC takes one at a time
            flags += [f"{name}={value}" for value in values.replace(",", " ").split()]
        elif not flag.startswith(_NVCC_ALONE):
            flags.append(flag)
    return flags


def for_simulator(flags: Sequence[str]) -> list[str]:
    return [flag for flag in _joined(flags) if flag.startswith(_PREPROCESSOR)]


def _joined(flags: Sequence[str]) -> Iterator[str]:
    """Each option as one word with its value, so that the two are kept or dropped together."""
    words = iter(flags)
    for word in words:
        yield f"{word}{'' if len(word) == 2 else '='}{next(words, '')}" if word in _TAKE_A_VALUE else word
