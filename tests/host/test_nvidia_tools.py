"""Python's lines in a binary, as each of NVIDIA's tools reads them."""

import csv
import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import pytile.testing
from pytile.runtime import toolchains
from pytile.runtime.disassembly import disassemble

SCRIPT = Path(__file__).with_name("programs") / "stray.py"
LOADS = {
    number: text.strip() for number, text in enumerate(SCRIPT.read_text().splitlines(), 1) if text.endswith("load")
}


@pytest.fixture(autouse=True)
def line_info(monkeypatch):
    monkeypatch.setenv("PYTILE_LINE_INFO", "1")


def run(tool, *arguments):
    if not shutil.which(tool):
        pytest.skip(f"put {tool} on PATH")
    command = [tool, *map(str, arguments)]
    return subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=300).stdout


@pytest.mark.parametrize("with_nvcc", [True, False])
def test_nvdisasm_gives_each_load_its_line(with_nvcc, monkeypatch):
    if not with_nvcc:
        monkeypatch.setattr(toolchains, "find_nvcc", lambda: None)
    monkeypatch.setenv("PYTILE_TARGET", "sm_90a")
    *before_loads, _ = disassemble(runpy.run_path(str(SCRIPT))["stray"]().build()).split("LDG")
    outermost = {re.findall(r'"([^"]*)", line (\d+)', text)[-1] for text in before_loads}
    assert outermost == {(str(SCRIPT), str(number)) for number in LOADS}


def test_a_quote_in_the_files_name_stays_text(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTILE_TARGET", "sm_90a")
    script = shutil.copy(SCRIPT, tmp_path / 'say "stray".py')
    assert "say 'stray'.py" in disassemble(runpy.run_path(str(script))["stray"]().build())


def test_nvdisasm_is_found_on_path(tmp_path, monkeypatch):
    (tmp_path / "nvdisasm").write_text("#!/bin/sh\necho the toolkit\n")
    (tmp_path / "nvdisasm").chmod(0o700)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    assert disassemble(toolchains.DeviceBinary(b"", "sm_80", "", {})) == "the toolkit\n"


@pytile.testing.requires_cuda
def test_compute_sanitizer_names_the_line_of_a_stray_load():
    options = "--destroy-on-device-error=kernel", "--show-backtrace=device"
    report = run("compute-sanitizer", *options, sys.executable, SCRIPT, 2**21)
    assert "Invalid __global__ read" in report, report
    assert set(map(int, re.findall(r"stray\.py:(\d+)", report))) == LOADS.keys(), report


@pytile.testing.requires_cuda
def test_nsight_compute_shows_the_python_source(tmp_path):
    report = tmp_path / "report.ncu-rep"
    options = "--clock-control=none", "--section=SourceCounters", "--import-source=yes", "--launch-count=1"
    log = run("ncu", *options, "--export", report, sys.executable, SCRIPT, 0)
    if "ERR_NVGPUCTRPERM" in log:
        pytest.skip("this user may not read the GPU's counters")
    assert report.exists(), log
    page = run("ncu", "--import", report, "--page=source", "--print-source=cuda,sass", "--csv")
    rows = {tuple(cell.strip() for cell in row[:2]) for row in csv.reader(page.splitlines())}
    assert {("File Path", str(SCRIPT)), *((str(number), text) for number, text in LOADS.items())} <= rows, page
