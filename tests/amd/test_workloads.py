"""The benchmark's kernels, at their small sizes: right when simulated, and sound as machine code."""

import importlib
import re
from pathlib import Path

import pytest

pytestmark = pytest.mark.filterwarnings("ignore::pytile.PerformanceWarning")

# The other gemms differ from these in their timed shapes alone.
ON_MATRIX_CORES = ["gemm_8192", "gemm_fp8", "gemm_int4", "attention", "attention_causal", "mla_decode"]


@pytest.mark.parametrize("name", [*ON_MATRIX_CORES, "rms_norm", "softmax", "cumsum"])
def test_workload(amd, name, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "bench")
    monkeypatch.setenv("PYTILE_TARGET", amd.target)
    workloads = importlib.import_module("workloads")
    load = workloads.WORKLOADS[name]
    shape, amd.kernel = load.small[: len(load.shape)], load.kernel("pytile", *load.small)
    code, (usage,) = amd.machine_code(), amd.kernel.build().usage.values()
    assert amd.kernel.target.name == amd.target
    assert (usage.stack_bytes, usage.spill_store_bytes) == (0, 0)
    if name in ON_MATRIX_CORES:
        assert re.search("v_mfma|v_wmma", code) and re.search("global_load_(dwordx4|b128)", code)

    inputs = load.inputs(*shape)
    result = amd.kernel(*(tensor.to(amd.device) for tensor in inputs)).cpu()
    assert workloads.relative_error(result, load.reference(shape, *inputs)) < load.tolerance
