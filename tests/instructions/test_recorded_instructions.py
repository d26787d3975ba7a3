import functools
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pytest

from pytile.runtime import simulator

from .compilers import INCLUDES
from .launch import EncodeTensorMap, aligned_copy, launch
from .launch_config import Launch
from .probe import RECORDED, TRAPPED, source
from .probes import GROUPS

CASES = [pytest.param(group, probe, id=f"{group}-{probe.name}") for group in GROUPS for probe in GROUPS[group]]


class Simulator:
    launch = Launch(simulator.LAUNCH)
    encode = EncodeTensorMap(simulator.ENCODE_TENSOR_MAP)

    def __init__(self):
        self.memory = {}

    def upload(self, array):
        copy = aligned_copy(array)
        self.memory[copy.ctypes.data] = copy
        return copy.ctypes.data

    def run(self, function, probe):
        status, address = launch(self, function, probe)
        if status:
            print(simulator.take_fault({}))
            return TRAPPED
        return self.memory[address]


@functools.cache
def simulated_kernels(group):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "probes.cu").write_text(source(GROUPS[group]))
        subprocess.run(["g++", *simulator.COMPILE_FLAGS, *INCLUDES, "-c", "probes.cu"], cwd=folder, check=True)
        subprocess.run(["g++", *simulator.LINK_FLAGS, "probes.o", "-o", "probes.so"], cwd=folder, check=True)
        symbols = [probe.symbol for probe in GROUPS[group]]
        return dict(zip(symbols, simulator.load(Path(folder, "probes.so").read_bytes(), symbols), strict=True))


@functools.cache
def recording(group):
    with np.load(RECORDED / f"{group}.npz") as file:
        return dict(file)


@pytest.mark.parametrize(("group", "probe"), CASES)
def test_simulator_matches_the_h100(group, probe):
    simulated = Simulator().run(simulated_kernels(group)[probe.symbol], probe)
    differences = probe.differences(simulated, recording(group)[probe.name])
    assert not differences, differences


@pytest.mark.parametrize("group", GROUPS)
def test_h100_matches_numpy(group):
    """The common headers run on both machines, so only this can show them wrong."""
    assert list(recording(group)) == [probe.name for probe in GROUPS[group]]
    defined = [probe for probe in GROUPS[group] if probe.expected is not None]
    differences = [probe.differences(recording(group)[probe.name], probe.expected) for probe in defined]
    assert not any(differences), "\n".join(filter(None, differences))
