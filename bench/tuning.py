"""Tunes each kernel given only the names of its tile parameters, and compares the winner with the best listed tiles.

Each search starts from an empty cache. All results are checked against the workload's reference.
"""

import argparse
import inspect
import logging
import os
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
from first_tries import FIRST_TRIES
from timing import DEVICE, device_seconds
from trials import Settings, Trial
from workloads import WORKLOADS

import pytile
from pytile.autotuner import set_autotune_inputs

ROWS = [*WORKLOADS, *FIRST_TRIES]


class Outcome(NamedTuple):
    name: str
    seconds: float
    speed: float  # as a multiple of the best listed tiles'
    config: dict[str, Any]

    def __str__(self) -> str:
        values = [str(it) for name, it in self.config.items() if name != "pass_configs"]
        switches = [it.partition(".")[2] for it in self.config.get("pass_configs", ())]
        return f"{self.name:20} {self.seconds:5.1f} s  {self.speed:.3f}x  {' '.join(values + switches)}"


def search(trial: Trial) -> tuple[pytile.JITKernel, float]:
    function: Any = trial.load.kernel("pytile")
    names = list(inspect.signature(function).parameters)[len(trial.load.shape) :]
    found = []

    def tune_and_run(*arguments: torch.Tensor) -> Any:
        start = time.perf_counter()
        with set_autotune_inputs(*arguments):
            kernel = pytile.autotune(*names)(function)(*trial.load.shape)
        found.append((kernel, time.perf_counter() - start))
        return kernel(*arguments)

    trial.bind(tune_and_run)()
    return found[0]


def measure(name: str) -> Outcome:
    with tempfile.TemporaryDirectory() as os.environ["PYTILE_CACHE_DIR"]:
        trial = Trial(Settings(("pytile",), libraries=False, examples=None, small=DEVICE == "cpu"), name)
        load, (winner, seconds) = trial.load, search(trial)
        with ThreadPoolExecutor() as threads:
            listed = list(threads.map(lambda tiles: load.kernel("pytile", *load.shape, *tiles), load.tiles))
        calls = [trial.checked_kernel(it) for it in listed]
        screened = device_seconds(calls, rounds=1, rest=0.02, clean_l2=load.clean_l2)
        rivals = [call for call, found in zip(calls, screened, strict=True) if found <= 1.05 * min(screened)]
        tuned, *others = device_seconds([trial.checked_kernel(winner), *rivals], clean_l2=load.clean_l2)
    return Outcome(name, seconds, min(others) / tuned, winner.config or {})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="rows; all where none is named")
    names = parser.parse_args().names or ROWS
    if unknown := set(names) - set(ROWS):
        parser.error(f"{min(unknown)} is not one of {', '.join(ROWS)}")
    logging.getLogger("pytile").setLevel(logging.ERROR)
    device = torch.cuda.get_device_name() if DEVICE == "cuda" else "Simulated, so the times say nothing of a GPU"
    print(f"{device}; {len(os.sched_getaffinity(0))} cores", file=sys.stderr)
    outcomes = []
    for name in names:
        outcomes.append(measure(name))
        print(outcomes[-1], flush=True)
    mean, worst = statistics.geometric_mean(it.speed for it in outcomes), min(outcomes, key=lambda it: it.speed)
    print(f"The geometric mean of {len(outcomes)} is {mean:.3f}, and the worst is {worst.name} at {worst.speed:.3f}")
    print(f"The longest search took {max(it.seconds for it in outcomes):.1f} s")


if __name__ == "__main__":
    main()
