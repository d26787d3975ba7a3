"""Times `pytile.ops` against PyTorch's libraries and TileLang's examples on a GPU, and checks every result."""

import argparse
import fnmatch
import importlib
import os
import pkgutil
import statistics
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from functools import cache
from pathlib import Path

import cases
import torch
from cases.case import EXAMPLES_VARIABLE, SEED_VARIABLE, Case
from checks import check_and_poison
from isolation import WORKERS, Worker
from report import TITLES, Report, Row, describe
from timing import Call, device_seconds, host_seconds

PATIENCE = 40
COMPILED = ("flex", "training")  # the rows whose library uses torch.compile
ROUNDS, REST_SECONDS, LEAD_CLOCKS = 5, 0.02, 8_000_000


@cache
def catalogue() -> dict[str, Case]:
    modules = (importlib.import_module(f"cases.{it.name}") for it in pkgutil.iter_modules(cases.__path__))
    return {name: case for module in modules for name, case in getattr(module, "CASES", {}).items()}


def entrants(name: str) -> list[str]:
    rivals = ("library", "tilelang") if EXAMPLES_VARIABLE in os.environ else ("library",)
    return ["pytile", *(who for who in rivals if getattr(catalogue()[name], who))]


def inputs(name: str) -> list[torch.Tensor]:
    torch.manual_seed(0)
    with torch.device("cuda"):
        return catalogue()[name].inputs()


def compile_by_calling(name: str, who: str) -> None:
    with suppress(Exception):  # it fails again where it is measured, and is reported there
        getattr(catalogue()[name], who)(*inputs(name))()
    torch.cuda.empty_cache()


def measure(name: str) -> list[Row]:
    case, tensors = catalogue()[name], inputs(name)
    row, reference = Row("ops", name, case.unit), case.reference(*tensors)
    calls: dict[str, Call] = {}
    for who in entrants(name):
        try:
            call = getattr(case, who)(*tensors)
            if who != "library" or not case.library_is_a_copy:
                check_and_poison(call(), reference, case.tolerance)
            calls[who] = call
        except Exception as fault:
            row.notes.append(f"{who}: {describe(fault)}")
    seconds = device_seconds(list(calls.values()), ROUNDS, REST_SECONDS, LEAD_CLOCKS)
    row.values = {who: case.work / time / 1e12 for who, time in zip(calls, seconds, strict=True)}
    row.failed = "pytile" not in calls
    if not name.startswith("small_"):
        return [row]
    times = zip(calls, host_seconds(list(calls.values())), strict=True)
    return [row, Row("host", f"a call of {name}", "us", {who: time * 1e6 for who, time in times})]


def read_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=["*"], help="rows, or patterns such as 'matmul*'")
    parser.add_argument("--examples", type=Path, metavar="FOLDER", help="TileLang's examples/, with TileLang installed")
    parser.add_argument("--json", type=Path, metavar="FILE", help="where to write the results")
    parser.add_argument("--seed", help="adds the rows named drawn_*, whose shapes it chooses")
    arguments = parser.parse_args()
    if arguments.seed:
        os.environ[SEED_VARIABLE] = arguments.seed
    if unknown := [it for it in arguments.names if not fnmatch.filter(catalogue(), it)]:
        parser.error(f"{unknown[0]} matches none of {', '.join(catalogue())}")
    if not torch.cuda.device_count():
        parser.error("there is no GPU to time")
    return arguments


def main() -> bool:
    arguments = read_arguments()
    os.environ.setdefault("TILELANG_PRINT_ON_COMPILATION", "0")
    if arguments.examples:
        os.environ[EXAMPLES_VARIABLE] = str(arguments.examples)
    names = [name for name in catalogue() if any(fnmatch.fnmatch(name, it) for it in arguments.names)]
    WORKERS.set_forkserver_preload(["torch"])
    with ProcessPoolExecutor(len(os.sched_getaffinity(0)), WORKERS) as pool:
        for who in ("library", "tilelang", "pytile"):
            for name in (it for it in names if who in entrants(it) and (who != "library" or it.startswith(COMPILED))):
                pool.submit(compile_by_calling, name, who)

    report = Report(f"{torch.cuda.get_device_name()}; torch {torch.__version__}", arguments.json)
    timer = Worker(PATIENCE)
    for name in names:
        try:
            rows = timer.run(measure, name)
        except Exception as fault:
            rows = [Row("ops", name, notes=[describe(fault)], failed=True)]
        for row in rows:
            report.add(row)
    report.finish()
    for group in dict.fromkeys(filter(None, (catalogue()[name].group for name in names))):
        rows = [row for row in report.rows if row.section == "ops" and catalogue()[row.name].group == group]
        if ratios := [ratio for row in rows if (ratio := row.ratio("library"))]:
            mean = statistics.geometric_mean(ratios)
            print(f"{group}, pytile / {TITLES['library']}: geometric mean {mean:.3f}, worst {min(ratios):.3f}")
    return any(row.failed for row in report.rows)


if __name__ == "__main__":
    sys.exit(main())
