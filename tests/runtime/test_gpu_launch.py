"""The path to a GPU, through cuda-python and the launcher, against a stand-in for the driver."""

import ctypes
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from types import SimpleNamespace

import pytest
import torch
from handmade import compiled, kernel_source, launch, program, tensor
from stand_in import StandIn, build_library

import pytile
import pytile.language as T
from pytile import ArgumentError, PerformanceWarning, ToolchainError
from pytile.export import export_kernel
from pytile.ir.expressions import Var
from pytile.ir.statements import TensorMap
from pytile.runtime import devices, toolchains
from pytile.targets import TARGETS

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="the real driver is loaded")

CAPABILITIES = {0: (9, 0), 1: (9, 0), 2: (8, 6), 3: (7, 0)}
SOURCE = kernel_source("", "") + kernel_source("", "", "narrow")
n, pitch = Var("n"), Var("pitch")


class Driver(StandIn):
    @property
    def context(self):
        context = ctypes.c_uint64()
        self.library.cuCtxGetCurrent(ctypes.byref(context))
        return context.value


@pytest.fixture(scope="session")
def library(tmp_path_factory):
    return build_library("stand_in_driver.cpp", tmp_path_factory.mktemp("driver") / "libcuda.so.1")


@pytest.fixture
def driver(library, monkeypatch):
    library.cuCtxSetCurrent(ctypes.c_uint64(0))
    return Driver(library, monkeypatch, CAPABILITIES)


def simple(target="sm_90a", shared_bytes=65536, **manner):
    a = tensor("A", [n])
    launches = [launch(a, grid=(n, 2, 3), threads=128, shared_bytes=shared_bytes, **manner)]
    return compiled(program([a], SOURCE, launches, target=target))


def with_tensor_map():
    a = tensor("A", [1, n, 64], "bfloat16", strides=[7, pitch, 1])
    wide = program([a], SOURCE, [launch(TensorMap(a, (1, 8, 32), 64))], alignments={a: 16})
    return compiled(wide, launches=(launch(a, symbol="narrow"),), alignments={a: 2})


def test_a_call_loads_once_and_launches_on_the_current_stream(driver):
    kernel, a = simple(), driver.place(torch.zeros(5))
    kernel(a)
    kernel(a)
    launched = {"function": 3, "shape": [5, 2, 3, 128, 1, 1, 65536], "stream": 700, "first": a.data_ptr()}
    assert driver.calls() == [
        {"call": "load", "context": 100, "magic": list(b"\x7fELF")},
        {"call": "set", "context": 100, "attribute": 8, "value": 65536},
        *[{"call": "launch", "context": 100, **launched}] * 2,
    ]


def test_a_kernel_that_is_made_again_shares_the_module_unless_its_launch_differs(driver):
    a = driver.place(torch.zeros(5))
    for shared_bytes in (65536, 65536, 1024, 65536):
        simple(shared_bytes=shared_bytes)(a)
    assert [call["call"] for call in driver.calls()] == ["load", "set", "launch", "launch"] * 2


def test_a_call_runs_on_its_tensors_device_and_restores_the_current_one(driver):
    kernel = simple()
    driver.library.cuCtxSetCurrent(ctypes.c_uint64(100))
    for gpu in (1, 0, 1):
        kernel(driver.place(torch.zeros(5), gpu))
        assert driver.context == 100
    assert [(call["context"], call["stream"]) for call in driver.calls("launch")] == [
        (101, 701),
        (100, 700),
        (101, 701),
    ]


def test_a_thread_needs_no_context_of_its_own(driver):
    kernel, a = with_tensor_map(), driver.place(torch.zeros(1, 9, 64, dtype=torch.bfloat16))
    with ThreadPoolExecutor(1) as pool:
        pool.submit(kernel, a).result()
    assert [call["context"] for call in driver.calls()] == [100] * 4


def test_threads_that_race_to_the_first_call_each_launch_their_own_tensor(driver):
    kernel, start = simple(), threading.Barrier(8)
    tensors = [driver.place(torch.zeros(n + 1)) for n in range(8)]

    def call(a):
        start.wait()
        for _ in range(20):
            kernel(a)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(call, tensors))
    launched = sorted((call["shape"][0], call["first"]) for call in driver.calls("launch"))
    assert launched == sorted([(len(a), a.data_ptr()) for a in tensors] * 20)


def test_tensors_on_two_devices(driver):
    kernel = compiled(program([tensor("A", [2]), tensor("B", [2])]))
    for b in (torch.zeros(2), driver.place(torch.zeros(2), 1)):
        with pytest.raises(ArgumentError, match=r"B is on the device .*, but A is on"):
            kernel(driver.place(torch.zeros(2)), b)


def test_a_negated_view_is_refused_through_torchs_public_interface(driver):
    with pytest.raises(ArgumentError, match="A is a negated view"):
        simple()(driver.place(torch._neg_view(torch.zeros(5))))


def test_outputs_skip_the_dispatcher_only_on_the_current_device(driver, monkeypatch):
    requests = []

    def allocate(*request):
        requests.append(request)
        return torch.empty(3)

    monkeypatch.setattr(torch._C, "_cuda_getDevice", lambda: 1, raising=False)
    monkeypatch.setattr(torch._C._dynamo.guards, "_empty_strided_cuda", allocate)
    kernel = compiled(program([tensor("A", [2]), tensor("B", [3])]), out_idx=1)
    kernel(driver.place(torch.zeros(2), 0))
    assert not requests
    kernel(driver.place(torch.zeros(2), 1))
    assert requests == [((3,), (1,), torch.float32)]


def test_a_tensor_map_of_a_fixed_shape_follows_its_address(driver):
    a, memory = tensor("A", [8, 64], "bfloat16"), torch.zeros(1024, dtype=torch.bfloat16)
    wide = program([a], SOURCE, [launch(TensorMap(a, (8, 32), 64))], alignments={a: 16})
    kernel = compiled(wide, launches=(launch(a, symbol="narrow"),), alignments={a: 2})
    views = [driver.place(memory[start : start + 512].view(8, 64)) for start in (0, 8, 1, 0)]
    with pytest.warns(PerformanceWarning, match="A is empty, or has an address or rows"):
        for view in views:
            kernel(view)
    launched = [(call["function"], call["first"]) for call in driver.calls("launch")]
    assert launched == [(len("narrow" if view is views[2] else "run"), view.data_ptr()) for view in views]


def test_rows_that_start_inside_a_sector_take_the_smaller_l2_promotion(driver):
    with_tensor_map()(driver.place(torch.zeros(1, 9, 72, dtype=torch.bfloat16)[..., :64]))
    assert [call["modes"] for call in driver.calls("encode")] == [[0, 2, 2, 0, 0]]


def test_a_tensor_map_is_encoded_once_for_each_address_and_shape(driver):
    kernel, rows = with_tensor_map(), torch.zeros(1, 9, 80, dtype=torch.bfloat16)
    a, shorter, later = (driver.place(view) for view in (rows[..., :64], rows[:, :5, :64], rows[..., 8:72]))
    for given in (a, shorter, later) * 2:
        kernel(given)
    calls = driver.calls()
    encoded = [call for call in calls if call["call"] == "encode"]
    assert [call["extents"] for call in encoded] == [[64, 9, 1], [64, 5, 1], [64, 9, 1]]
    expected = {"type": 9, "strides": [160, 1440], "box": [32, 8, 1], "steps": [1, 1, 1], "modes": [0, 2, 3, 0, 0]}
    assert encoded[0].items() >= expected.items()
    addresses = [given.data_ptr() for given in (a, shorter, later)]
    assert [call["first"] for call in calls if call["call"] == "launch"] == addresses * 2


def test_more_tensors_than_the_cache_of_maps_holds(driver):
    kernel = with_tensor_map()
    tensors = [driver.place(torch.zeros(1, 2, 64, dtype=torch.bfloat16)) for _ in range(40)]
    order = tensors + tensors[::-1]
    for given in order:
        kernel(given)
    assert [call["first"] for call in driver.calls("launch")] == [given.data_ptr() for given in order]


@pytest.mark.parametrize(("rows", "width", "start"), [(4, 72, 1), (4, 68, 0), (0, 64, 0)])
def test_what_tma_cannot_take_runs_the_other_variant(driver, rows, width, start):
    kernel = with_tensor_map()
    with pytest.warns(PerformanceWarning, match="A is empty, or has an address or rows"):
        kernel(driver.place(torch.zeros(1, rows, width, dtype=torch.bfloat16)[..., start : start + 64]))
    kernel(driver.place(torch.zeros(1, 4, 64, dtype=torch.bfloat16)))
    assert [call["function"] for call in driver.calls("launch")] == [len("narrow"), len("run")]


def test_portable_source_is_built_for_the_gpu_that_is_present(driver, monkeypatch):
    built, build = [], toolchains.build_for_gpu
    monkeypatch.setattr(toolchains, "build_for_gpu", lambda *given: built.append(given[1]) or build(*given))
    kernel = simple("sm_80")
    for gpu in (0, 2):
        kernel(driver.place(torch.zeros(5), gpu))
    assert built == ["sm_90", "sm_86"]


def test_a_gpu_that_cannot_run_the_kernel(driver):
    with pytest.raises(ArgumentError, match="compiled for sm_90a, which cuda:2, an sm_86, cannot run"):
        simple()(driver.place(torch.zeros(5), 2))
    with pytest.raises(
        ToolchainError, match="needs 120000 bytes of shared memory, and a block on cuda:2 may have 100000"
    ):
        simple("sm_80", 120000)(driver.place(torch.zeros(5), 2))


def test_a_gpu_that_no_target_fits(driver):
    with pytest.raises(
        ArgumentError, match=r"(?s)an sm_70, cannot run.*no target for this GPU, only sm_75, .*sm_121a\."
    ):
        simple()(driver.place(torch.zeros(5), 3))


@pytest.mark.parametrize(
    ("version", "rows", "is_cleared"), [(13010, 511, True), (13010, 513, False), (13020, 9, False)]
)
def test_a_small_tensors_map_is_mended_for_the_drivers_that_need_it(driver, monkeypatch, version, rows, is_cleared):
    monkeypatch.setattr(ctypes.c_int.in_dll(driver.library, "driver_version"), "value", version)
    a = tensor("A", [n, 64], "bfloat16", strides=[128, 1])
    launches = [launch(TensorMap(a, (8, 32), 64), symbol="with_a_map")]
    kernel = compiled(program([a], kernel_source("", "", "with_a_map"), launches, alignments={a: 16}))
    kernel(driver.place(torch.zeros(rows, 128, dtype=torch.bfloat16)[:, :64]))
    assert [call["second"] for call in driver.calls("launch")] == [2**64 - 1 - (is_cleared << 21)]


@pytest.fixture
def present(driver, monkeypatch):
    """Makes a Hopper with 50 SMs the current GPU."""
    monkeypatch.delenv("PYTILE_TARGET", raising=False)
    monkeypatch.setattr(devices, "_has_gpu", lambda: True)
    monkeypatch.setattr(devices, "_fitted_target", cache(devices._fitted_target.__wrapped__))
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    properties = SimpleNamespace(name="Stand-in", multi_processor_count=50)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: properties)


def staged_copy(length):
    @T.prim_func
    def main(A: T.Tensor((length,), "float32"), B: T.Tensor((length,), "float32")):
        with T.Kernel(1, threads=1024):
            tile = T.alloc_shared((length,), "float32")
            T.copy(A, tile)
            for i in T.Parallel(length):
                B[i] = tile[length - 1 - i]

    return main


def test_a_plan_is_for_the_gpu_present_unless_a_target_is_named(present):
    found = devices.choose_target()
    assert (found.name, found.sm_count, found.shared_bytes) == ("sm_90a", 50, 100000)
    assert (found.gpu.name, found.gpu.terabytes_per_second, found.gpu.cache_megabytes) == ("Stand-in", 2.048, 40)
    assert pytile.JITKernel(staged_copy(32768), target="sm_90a").target == TARGETS["sm_90a"]
    with pytest.raises(pytile.CompileError, match="needs 131,072 bytes of shared memory, and sm_90a has 100,000"):
        pytile.JITKernel(staged_copy(32768))


def test_an_export_is_not_planned_for_the_gpu_present(present, monkeypatch, tmp_path):
    built = []
    monkeypatch.setattr(pytile.JITKernel, "build", lambda kernel: built.append(kernel.target))
    export_kernel(pytile.JITKernel(staged_copy(1024)), "copy", tmp_path)
    assert built == [TARGETS["sm_90a"]]


@pytest.mark.filterwarnings("ignore::pytile.PerformanceWarning")
def test_a_cache_that_was_built_elsewhere_serves_a_gpu_with_fewer_sms(present, monkeypatch):
    @T.prim_func
    def main(
        A: T.Tensor((8192, 256), "float16"), B: T.Tensor((8192, 256), "float16"), C: T.Tensor((8192, 8192), "float16")
    ):
        with T.Kernel(128, 128, threads=128) as (x, y):
            a, b = T.alloc_shared((64, 64), "float16"), T.alloc_shared((64, 64), "float16")
            c = T.alloc_fragment((64, 64), "float32")
            T.clear(c)
            for k in T.Pipelined(4, num_stages=2):
                T.copy(A[y * 64, k * 64], a)
                T.copy(B[x * 64, k * 64], b)
                T.gemm(a, b, c, transpose_B=True)
            T.copy(c, C[y * 64, x * 64])

    shipped = pytile.compile(main, target="sm_90a").get_kernel_source()
    assert pytile.JITKernel(main).get_kernel_source() != shipped
    monkeypatch.setattr(toolchains, "find_device_compiler", lambda *_: None)
    assert pytile.compile(main).get_kernel_source() == shipped


def test_a_failed_launch_gives_the_drivers_words(driver):
    with driver.failing_with(700), pytest.raises(ToolchainError, match="CUDA_ERROR_ILLEGAL_ADDRESS: as the test asked"):
        simple()(driver.place(torch.zeros(5)))
    assert driver.context == 0


@pytest.mark.parametrize(
    ("manner", "attributes"),
    [
        ({"cluster": (2, 1, 3)}, {"attribute 4": [2, 1, 3]}),
        ({"is_cooperative": True}, {"attribute 2": [1, 0, 0]}),
        ({"cluster": (1, 2, 1), "is_dependent": True}, {"attribute 4": [1, 2, 1], "attribute 6": [1, 0, 0]}),
    ],
)
def test_launch_attributes_reach_the_driver(driver, manner, attributes):
    simple(**manner)(driver.place(torch.zeros(4)))
    (call,) = driver.calls("launch")
    assert {name: value for name, value in call.items() if name.startswith("attribute")} == attributes


def test_a_grid_that_its_cluster_does_not_divide(driver):
    with pytest.raises(ArgumentError, match="axis 0 of the grid has 5 blocks, which is not a multiple of the cluster"):
        simple(cluster=(2, 1, 1))(driver.place(torch.zeros(5)))
    assert not driver.calls("launch")


def test_a_cooperative_grid_that_the_driver_finds_too_large(driver):
    with driver.failing_with(720), pytest.raises(ArgumentError, match="cuda:0 holds at most 150 of them"):
        simple(is_cooperative=True)(driver.place(torch.zeros(26)))
