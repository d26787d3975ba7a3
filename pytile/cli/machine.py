"""The commands about this machine: its GPUs and compilers, and its cache."""

import importlib.util
import platform
from collections.abc import Iterator
from typing import Annotated

import typer

from pytile.cli.application import app, reporting_errors
from pytile.runtime import cache as store
from pytile.runtime import cache_space, devices, toolchains
from pytile.runtime.toolchains import Toolchain
from pytile.targets import TARGETS, Target

Clear = Annotated[bool, typer.Option("--clear", help="Delete every entry. Tuning results and other files stay.")]


@app.command()
def doctor() -> None:
    """Show the GPUs and compilers found, what each target can do here, and what to install for the rest."""
    import torch

    with reporting_errors():
        count = torch.cuda.device_count() if torch.cuda.is_available() else 0
        gpus = [devices.capability_of(gpu) for gpu in range(count)]
        names = [
            f"{torch.cuda.get_device_name(gpu)} ({devices.architecture_name(arch)})" for gpu, arch in enumerate(gpus)
        ]
        toolchains.try_out_nvcc()
        compilers = {name: toolchains.find_device_compiler(name) for name in TARGETS}
        own = devices.choose_target("cuda").name
        nvidia, amd, driver = compilers[own], compilers["gfx942"], devices.driver_release()
        gxx = toolchains.find_gxx()
        _table(
            ("Python", f"{platform.python_version()}, with torch {torch.__version__}"),
            *([(f"cuda:{gpu}", name) for gpu, name in enumerate(names)] or [("GPUs", "none found")]),
            *([("NVIDIA driver", "for CUDA {}.{}".format(*driver))] if driver else []),
            ("NVIDIA compiler", _version(nvidia)),
            ("AMD compiler", _version(amd)),
            ("Simulator's compiler", _version(gxx)),
            ("Default target", devices.choose_target().name),
            ("Cache", str(store.folder())),
        )
        typer.echo()
        rows = [_abilities(target, compilers[target.name], gxx, gpus) for target in TARGETS.values()]
        _table(("Target", "Build", "Simulate", "Run"), *rows)
        needs = {
            f"To build for {own}, {toolchains.nvidia_compiler_hint()}.": not nvidia,
            f"To build for AMD, {toolchains.HIP_COMPILER_HINT}.": not amd,
            "To simulate, install g++ 12 or newer.": not gxx,
            "To run on a GPU, install a CUDA or ROCm build of torch.": not (torch.version.cuda or torch.version.hip),
            "Torch sees no GPU. If there is one, check its driver and CUDA_VISIBLE_DEVICES.": (
                (torch.version.cuda or torch.version.hip) and not gpus
            ),
            "To run on AMD, install the release of hip-python that matches ROCm's.": (
                torch.version.hip and not _has_hip_python()
            ),
        }
        unusable = [f"{name} {reason}, so it is passed over." for name, reason in toolchains.UNUSABLE.items()]
        if advice := [*unusable, *_passed_over(compilers), *(text for text, applies in needs.items() if applies)]:
            typer.echo("\n".join(["", *advice]))


@app.command()
def cache(clear: Clear = False) -> None:
    """Show where the cache is and what it holds, or clear it."""
    with reporting_errors():
        folder = store.folder()
        if clear:
            typer.echo(f"Deleted {_amount(cache_space.clear(folder))} from {folder}")
            return
        entries = [file for file in cache_space.own_files(folder) if file.is_entry]
        kinds = {kind: [entry for entry in entries if entry.kind == kind] for kind in cache_space.KINDS.values()}
        _table(
            ("Folder", str(folder)),
            ("Format", str(store.FORMAT)),
            *((kind.capitalize(), _amount(files)) for kind, files in kinds.items()),
            ("Total", _amount(entries)),
            ("Limit", f"{_megabytes(cache_space.limit())}, which {cache_space.LIMIT_VARIABLE} sets"),
        )


def _passed_over(compilers: dict[str, Toolchain | None]) -> Iterator[str]:
    """Why each of NVIDIA's compilers is not used, for the targets where no earlier one is."""
    names = [name for name, target in TARGETS.items() if not target.is_amd]
    for toolchain in toolchains.nvidia_compilers():
        by_reason: dict[str, list[str]] = {}
        for name in names:
            if reason := toolchains.obstacle(toolchain, name):
                by_reason.setdefault(reason.replace(name, "{}"), []).append(name)
        for reason, affected in by_reason.items():
            used = dict.fromkeys(it.version for name in affected if (it := compilers[name]))
            others = [version for version in used if version != toolchain.version]
            outcome = f", so {others[0]} is used instead" if others else ", and may fail" if used else ""
            yield f"{toolchain.version} {reason.format(', '.join(affected))}{outcome}."
        names = [name for name in names if compilers[name] is not toolchain]


def _abilities(
    target: Target, compiler: Toolchain | None, gxx: Toolchain | None, gpus: list[devices.Capability]
) -> tuple[str, ...]:
    can_launch = compiler and (not target.is_amd or _has_hip_python())
    able = [f"cuda:{gpu}" for gpu, arch in enumerate(gpus) if can_launch and devices.architecture(target, arch)]
    return target.name, "yes" if compiler else "no", "yes" if gxx else "no", ", ".join(able) or "no"


def _has_hip_python() -> bool:
    return importlib.util.find_spec("hip") is not None


def _version(toolchain: Toolchain | None) -> str:
    return toolchain.version if toolchain else "not found"


def _amount(entries: list[cache_space.File]) -> str:
    return f"{len(entries)} {'entry' if len(entries) == 1 else 'entries'} ({_megabytes(sum(e.size for e in entries))})"


def _megabytes(size: float) -> str:
    return f"{size / cache_space.MEGABYTE:,.1f} MB"


def _table(*rows: tuple[str, ...]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        typer.echo("  ".join(map(str.ljust, row, widths)).rstrip())
