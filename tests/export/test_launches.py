"""An export's host code gives torch's results, and asks of the driver what Python's launcher asks."""

import ctypes
import math
import runpy
from unittest import mock

import pytest
import torch

import pytile
from pytile.ir.statements import TensorMap
from pytile.runtime import simulator
from tests.export import kernels
from tests.export.stand_in import (
    CLUSTER,
    COOPERATIVE,
    CUDA_ERROR,
    DEPENDENT,
    DRIVER,
    EXAMPLE,
    INVALID_ARGUMENT,
    OK,
    SMS,
    WRONG_DEVICE,
    Exported,
    needs_nvcc,
)
from tests.kernels.data import poisoned, whole
from tests.kernels.test_convolutions import convolution, convolved

pytestmark = needs_nvcc

GEMM = runpy.run_path(str(EXAMPLE / "gemm.py"))["gemm"]


@pytest.fixture(autouse=True)
def recorded_simulator(monkeypatch):
    monkeypatch.setattr(simulator, "LAUNCH", DRIVER.launch)
    monkeypatch.setattr(simulator, "ENCODE_TENSOR_MAP", DRIVER.encode_tensor_map)
    monkeypatch.setenv("PYTILE_SIMULATED_SMS", str(SMS))


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    made = {}

    def export(factory, target, *more_sources, name="exported"):
        if factory not in made:
            kernel = pytile.JITKernel(factory(), target=target)
            made[factory] = Exported(kernel, tmp_path_factory.mktemp("export"), *more_sources, name=name)
        return made[factory].reset()

    return export


@pytest.fixture
def gemm(exported):
    return exported(GEMM.get_tir, "sm_90a", EXAMPLE / "main.cpp", name="gemm")


@pytest.fixture
def stages(exported):
    return exported(kernels.stages, "sm_90a")


@pytest.fixture
def scalars(exported):
    return exported(kernels.scalars, "sm_80")


@pytest.fixture
def grids(exported):
    return exported(kernels.grids, "sm_80")


def operands(m, n, k):
    a, b = (torch.randint(-3, 4, shape).half() for shape in ((m, k), (k, n)))
    return a, b, torch.full((m, n), math.nan).half()


def run_both(export, arguments, sizes, output):
    """The export's result, launches and tensor maps, once they are seen to be the launcher's."""
    before = output.clone()
    export.kernel(*arguments)
    expected, calls = output.clone(), DRIVER.take()
    output.copy_(before)
    assert export(*arguments, *sizes) == (OK, "")
    assert DRIVER.take() == calls
    torch.testing.assert_close(output, expected, rtol=0, atol=0, equal_nan=True)
    return calls


def refusal(result, status=INVALID_ARGUMENT):
    assert (result[0], DRIVER.launches) == (status, [])
    return result[1]


def test_a_convolution_with_an_im2col_map(exported):
    geometry = 3, 2, 2, 1
    export = exported(lambda: convolution((2, 9, 12, 32), 16, geometry), "sm_90a")
    x, w = whole(2, 9, 12, 32, dtype="float16"), whole(9 * 32, 16, dtype="float16")
    run_both(export, (x, w, y := poisoned(40, 16)), (), y)
    assert "tl::im2col_load" in export.kernel.get_kernel_source() and torch.equal(y, convolved(x, w, geometry))


@pytest.mark.parametrize(("m", "n", "k", "blocks"), [(300, 136, 72, SMS), (1, 8, 8, 2)])  # one cluster
def test_a_persistent_gemm_with_tensor_maps(gemm, m, n, k, blocks):
    a, b, c = operands(m, n, k)
    [launch], maps = run_both(gemm, (a, b, c), (m, k, n), c)
    assert torch.equal(c, (a.float() @ b.float()).half())
    assert (launch["grid"], len(maps)) == ([blocks, 1, 1], 3)
    assert launch["shared_bytes"] > 48 << 10


@pytest.mark.parametrize(("version", "cleared"), [(13010, [0, 1, 1]), (13020, [0, 0, 0])])
def test_a_small_tensors_map_is_mended_for_the_drivers_that_need_it(gemm, version, cleared):
    words = []

    def encode(descriptor, *_):
        ctypes.memset(descriptor, 0xFF, 128)
        return 0

    @ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p, ctypes.POINTER(ctypes.POINTER(ctypes.c_uint64)))
    def launch(config, kernel, arguments):
        given = gemm.kernel.program_for_all_sizes().launches[0].arguments
        words.extend(arguments[at][1] for at, it in enumerate(given) if isinstance(it, TensorMap))
        return 0

    gemm.device.launch, gemm.device.driver_version = ctypes.cast(launch, ctypes.c_void_p).value, version
    with mock.patch.object(DRIVER, "encode", encode):
        assert gemm(*operands(512, 16, 128), 512, 128, 16) == (OK, "")  # A has exactly 128 KiB
    assert sorted(2**64 - 1 - word for word in words) == [it << 21 for it in cleared]


def test_the_examples_program_passes_its_own_check(gemm, capfd):
    arguments = (ctypes.c_char_p * 4)(b"run_gemm", b"130", b"72", b"40")
    assert gemm.library.main(4, arguments) == 0
    ctypes.CDLL(None).fflush(None)
    assert "0 of 9360 elements are wrong" in capfd.readouterr().out


def test_what_a_gemm_assumes_is_checked(gemm):
    a, b, c = operands(16, 16, 16)
    assert refusal(gemm(a, b, c, 16, 12, 16)) == "k is 12, but must be a multiple of 8"
    assert refusal(gemm(a, b, c, -1, 16, 16)) == "m is -1, but must be from 0 to 2147483647"
    assert "m is 4294967312" in refusal(gemm(a, b, c, 2**32 + 16, 16, 16))
    assert refusal(gemm(a.data_ptr() + 2, b, c, 8, 16, 16)) == "A does not start at a multiple of 16 bytes"
    assert refusal(gemm(a, None, c, 16, 16, 16)) == "B is null, but the kernel uses it"
    assert "TMA cannot address A" in refusal(gemm(a, b, c, 16, 0, 16))
    assert "at most 2147483647" in refusal(gemm(a, b, c, 2**30, 16, 2**30))
    assert gemm(a, b, c, 16, 16, 16) == (OK, "")


def test_a_result_may_not_overlap_an_operand(gemm):
    x = torch.randint(-3, 4, (32, 16)).half()
    for a, c in (x[:16], x[:16]), (x[:16], x[15:31]), (x[15:31], x[:16]):
        assert "overlap in memory, and the kernel writes C" in refusal(gemm(a, a, c, 16, 16, 16))
    assert gemm(x[:16], x[:16], x[16:], 16, 16, 16) == (OK, "")
    assert torch.equal(x[16:].float(), x[:16].float() @ x[:16].float())


def test_strided_tensors_are_refused_just_when_they_share_an_element(exported):
    export, memory, places = exported(kernels.strided, "sm_80"), torch.zeros(256, dtype=torch.int32), torch.arange(256)
    outcomes = set()
    for *strides, x_start, y_start in (torch.randint(5, (200, 6)) * 4).tolist():
        views = ((3, 2), strides[:2], x_start), ((3, 2), strides[2:], y_start)
        read, written = (set(places.as_strided(*view).flatten().tolist()) for view in views)
        status, message = export(*(memory.as_strided(*view) for view in views), 3, 2, *strides)
        expected = "overlap in memory" if read & written else "elements share memory" if len(written) < 6 else ""
        assert (status == OK) == (not expected) and expected in message
        outcomes.add(expected)
    assert len(outcomes) == 3


def test_an_empty_grid_launches_nothing(gemm):
    assert gemm(None, None, None, 0, 16, 16) == (OK, "")
    assert DRIVER.take() == ([], [])


def test_the_device_must_fit(gemm, grids):
    arguments = *operands(16, 16, 16), 16, 16, 16
    gemm.device.major = 10
    assert "compiled for sm_90a, which this device, an sm_100," in refusal(gemm(*arguments), WRONG_DEVICE)
    gemm.device.major, gemm.device.shared_bytes = 9, 1024
    assert "this device has 1024" in refusal(gemm(*arguments), WRONG_DEVICE)
    arguments = torch.zeros(1, 64, dtype=torch.int32), 1, 1, 1, 64
    grids.device.major, grids.device.minor = 7, 5
    assert "an sm_75" in refusal(grids(*arguments), WRONG_DEVICE)
    grids.device.major, grids.device.minor = 12, 0
    assert grids(*arguments) == (OK, "")


def test_persistent_clusters(exported):
    export = exported(kernels.multicast_gemm, "sm_90a")
    m, n, k = 256, 512, 64
    a, b, c = operands(m, n, k)
    export.device.sms = SMS + 1  # which leaves one idle
    [launch], _ = run_both(export, (a, b, c), (m, k), c)
    assert torch.equal(c, (a.float() @ b.float()).half())
    assert (launch["grid"], launch["attributes"]) == ([SMS, 1, 1], {CLUSTER: [2, 1, 1]})


def test_several_kernels_with_workspaces(stages):
    x, y = torch.randn(4, 32), torch.zeros(4, 32)
    launches, _ = run_both(stages, (x, y), (4,), y)
    assert torch.equal(y, (2 * x + torch.arange(4)[:, None] % 2).flip(0).roll(-1, 0))
    assert [it["attributes"] for it in launches] == [{CLUSTER: [2, 1, 1]}, {DEPENDENT: [1]}, {COOPERATIVE: [1]}]
    assert (stages.device.allocations_left, stages.device.live_allocations) == (98, 0)
    assert stages(x, y, 4, stream=0x50) == (OK, "")
    assert [it["stream"] for it in DRIVER.launches] == [0x50] * 3


def test_a_later_kernels_refusal_comes_before_any_launch(stages):
    x, y = torch.zeros(2, 8, 32)
    assert "a multiple of 2" in refusal(stages(x, y, 3))
    assert refusal(stages(x, y, 6)) == "T.sync_grid needs all 6 blocks to run at once, and this device holds 4"
    stages.device.allocations_left = 1
    assert refusal(stages(x, y, 4), CUDA_ERROR) == "cannot allocate a workspace: out of memory"
    assert stages.device.live_allocations == 0


@pytest.mark.parametrize("number", [1 / 3, -0.0, 3e-7, 1 + 2**-11, -65519.0, math.inf, math.nan])
def test_scalars_arrive_whole(scalars, number):
    out, behind = torch.zeros(8, dtype=torch.float64), torch.tensor([77], dtype=torch.int32)
    run_both(scalars, (out, None, -5, 2**63 + 2**11, True, number, number, number, number, behind), (), out)
    rounded = [torch.tensor(number, dtype=it).item() for it in (torch.float32, torch.float16, torch.bfloat16)]
    expected = torch.tensor([-5, 2.0**63 + 2**11, 1, *rounded, number, 77], dtype=torch.float64)
    torch.testing.assert_close(out, expected, rtol=0, atol=0, equal_nan=True)


def test_scalars_are_checked(scalars):
    out = torch.zeros(8, dtype=torch.float64)
    assert refusal(scalars(out, None, -100, 0, False, 0, 0, 0, 0, out)) == kernels.MESSAGE
    assert refusal(scalars(out, None, 0, 0, False, 0, 0, 0, 0.5, out)) == kernels.MESSAGE
    assert "größe is 65520" in refusal(scalars(out, None, 0, 0, False, 0, 65520, 0, 0, out))
    assert "multiple of" in refusal(scalars(out, None, 0, 0, False, 0, 0, 0, 0, out.data_ptr() + 1))


@pytest.mark.parametrize(("a", "b"), [(23, 4), (-23, 4), (23, -4), (-22, -5), (28, 4)])
def test_a_grid_is_computed_as_python_would(grids, a, b):
    marks, expected = torch.zeros(2, 5, 72, dtype=torch.int32)[..., :64]
    run_both(grids, (marks, a, b), (5, 72), marks)
    expected[: 2 if a < 0 else 5, : (a // b) % 7 + (a & 3)] = 1
    assert torch.equal(marks, expected)


def test_grids_are_checked(grids):
    marks = torch.zeros(1, 64, dtype=torch.int32)
    assert "divide by zero" in refusal(grids(marks, 1, 0, 1, 64))
    assert "axis 1 of the grid has 65536 blocks" in refusal(grids(marks, 1, 1, 65536, 64))
