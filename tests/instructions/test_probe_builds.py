"""The bottom layer builds for every chip. Recording covers the other pairs of compiler and chip."""

import pytest

from pytile.targets.chips import TARGETS

from .compilers import nvcc_cubin, nvrtc_ptx
from .probes import GROUPS

PROBES = [probe for group in GROUPS.values() for probe in group]


@pytest.mark.parametrize(("build", "chip"), [(nvcc_cubin, "sm_80"), (nvcc_cubin, "sm_89"), (nvrtc_ptx, "sm_90a")])
def test_probes_build(build, chip):
    target = TARGETS[chip]
    image = build(PROBES, target)
    assert [p.name for p in PROBES if p.needs <= target.capability and p.symbol.encode() not in image] == []
