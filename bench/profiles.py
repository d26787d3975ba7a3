"""Holds the profiler to its promises: its overhead, how much of the time its lines cover, and what it ranks first."""

import argparse
import linecache
import warnings
from collections.abc import Iterator

import torch
from first_tries import FIRST_TRIES
from planted import PLANTED
from workloads import WORKLOADS

import pytile
from pytile.profiling import KernelProfile

KNOWN = WORKLOADS | FIRST_TRIES
USUAL = ["gemm_8192", "gemm_4096", "attention", "attention_causal", "attn_bwd", "attn_bwd_causal", *PLANTED]
PLANTED_SIZE = 4096


def profiles(name: str) -> list[KernelProfile]:
    with torch.device("cuda"), warnings.catch_warnings(action="ignore", category=pytile.PerformanceWarning):
        if name in PLANTED:
            kernel, inputs = PLANTED[name](PLANTED_SIZE)
            return pytile.profile(kernel, *inputs).kernels
        workload = KNOWN[name]
        kernel, inputs = (
            workload.kernel("pytile", *workload.shape, *workload.tiles[0]),
            workload.inputs(*workload.shape),
        )
        return (
            pytile.profile(workload.call, kernel, *inputs) if workload.call else pytile.profile(kernel, *inputs)
        ).kernels


def rows(name: str) -> Iterator[str]:
    for it in profiles(name):
        line, share = it.costliest[0]
        covered, text = it.line_seconds / it.profiled_seconds, linecache.getline(*line).strip()
        yield f"| {name} | {it.seconds * 1e6:.0f} | {it.overhead:.1%} | {covered:.1%} | {share:.0%} | `{text}` |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "names", nargs="*", metavar="NAME", default=USUAL, help="workloads, first tries or planted kernels"
    )
    names = parser.parse_args().names
    if unknown := set(names) - {*KNOWN, *PLANTED}:
        parser.error(f"there is no {min(unknown)}")
    print(
        f"{torch.cuda.get_device_name()}\n\n| | Time, us | Overhead | Covered | Share | Costliest line |\n"
        + "|---" * 6
        + "|"
    )
    for name in names:
        print(*rows(name), sep="\n", flush=True)


if __name__ == "__main__":
    main()
