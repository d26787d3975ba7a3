"""The matrix of targets. Each case is built by the device compiler, and run on the GPU if it can, else simulated."""

import gc
import os
import warnings
import zlib
from dataclasses import dataclass, replace

import pytest
import torch

import pytile
from pytile.jit import programs
from pytile.runtime import devices, disassembly, toolchains
from pytile.targets import TARGETS, find_target

GUARD_BYTES, POISON = 256, 0x7B
# The other targets are tested by `--targets`, and in tests/kernels/test_targets.py for what is particular to them.
AMD_TARGETS = ["gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1151", "gfx1201"]
BLACKWELL_TARGETS = ["sm_100a", "sm_120a"]
NVIDIA_TARGETS = ["sm_80", "sm_89", "sm_90a", *BLACKWELL_TARGETS]
# Of AMD's targets, one has waves of 64 and MFMA, and the other waves of 32 and WMMA.
# sm_89 gets sm_80's code but for fp8 gemms, so the files that have those add it with MORE_ARCHS.
USUAL_TARGETS = ["sm_80", "sm_90a", "gfx942", "gfx1100"]
MATRICES = {
    "arch": USUAL_TARGETS,
    "every_arch": [*NVIDIA_TARGETS, *AMD_TARGETS],
    "amd": AMD_TARGETS,
    "nvidia": NVIDIA_TARGETS,
    "blackwell": BLACKWELL_TARGETS,
}
CHOSEN = pytest.StashKey[list[str] | None]()


def pytest_addoption(parser):
    parser.addoption("--targets", help="the matrix: names such as sm_80,gfx950, or all, or native for the GPU present")


def pytest_configure(config):
    os.environ.setdefault("PYTILE_VERIFY_IR", "1")
    try:
        config.stash[CHOSEN] = _chosen_targets(config.getoption("--targets"))
    except pytile.CompileError as error:
        raise pytest.UsageError(str(error)) from None


def pytest_collection_finish():
    gc.freeze()  # or each full collection would walk all of torch
    gc.set_threshold(50_000)
    if "PYTEST_XDIST_WORKER" in os.environ:
        torch.set_num_threads(1)


def pytest_generate_tests(metafunc):
    chosen, given = metafunc.config.stash[CHOSEN], given_parameters(metafunc)
    for fixture, targets in MATRICES.items():
        if fixture in metafunc.fixturenames and fixture not in given:
            if chosen:
                targets = [name for name in chosen if _suits(fixture, TARGETS[name])]
            elif fixture == "arch":
                targets = [*all_but_one(metafunc, targets), *getattr(metafunc.module, "MORE_ARCHS", ())]
            metafunc.parametrize(fixture, targets, indirect=True)


def _suits(fixture, target):
    kinds = {"amd": target.is_amd, "nvidia": not target.is_amd}
    return (kinds | {"blackwell": kinds["nvidia"] and target.capability >= (10, 0)}).get(fixture, True)


def all_but_one(metafunc, targets):
    """To save time, each test leaves out one target, which its name picks. That is never sm_90a."""
    others = [name for name in targets if name != "sm_90a"]
    omitted = others[zlib.crc32(metafunc.function.__name__.encode()) % len(others)]
    return [name for name in targets if name != omitted]


def given_parameters(metafunc):
    marks = metafunc.definition.iter_markers("parametrize")
    return {name for mark in marks for name in _parameter_names(mark.args[0])}


def _parameter_names(names):
    return names.replace(",", " ").split() if isinstance(names, str) else names


def _chosen_targets(option):
    if option == "all":
        return list(TARGETS)
    if option == "native":
        target = devices.native_target()
        if not devices.architecture(target, devices.current_capability()):
            raise pytest.UsageError("--targets native needs a GPU that runs one of pytile's targets")
        return [target.name]
    return [find_target(name).name for name in option.split(",")] if option else None


def require_for_amd(present, hint):
    """Skips the test if something is missing, or fails it under PYTILE_REQUIRE_AMD_TOOLS."""
    if not present:
        (pytest.fail if os.environ.get("PYTILE_REQUIRE_AMD_TOOLS") else pytest.skip)(hint)
    return present


@pytest.fixture(scope="session", name="require_for_amd")
def require_for_amd_fixture():
    return require_for_amd


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """One for the run, so that workers share what they build."""
    base = tmp_path_factory.getbasetemp()
    os.environ["PYTILE_CACHE_DIR"] = str((base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "cache")


@pytest.fixture(autouse=True)
def same_random_data():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def every_slow_path_warns(request, monkeypatch):
    """The tests' kernels are so small that no line would cost enough."""
    if not request.node.get_closest_marker("real_threshold"):
        monkeypatch.setattr(programs, "COSTLY", 0)


@dataclass
class Architecture:
    target: str
    kernel: pytile.JITKernel | None = None  # the last one compiled
    warnings: tuple[str, ...] = ()

    def __post_init__(self):
        if self.is_amd:
            require_for_amd(toolchains.find_device_compiler(self.target), toolchains.HIP_COMPILER_HINT)

    @property
    def is_amd(self):
        return TARGETS[self.target].is_amd

    @property
    def device(self):
        return "cuda" if devices.architecture(TARGETS[self.target], devices.current_capability()) else "cpu"

    def compile(self, function, **settings):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", pytile.PerformanceWarning)
            self.kernel = pytile.compile(function, target=self.target, **settings)
        self.warnings = tuple(str(warning.message) for warning in caught)
        return self.kernel

    def run(self, function, *arguments, **settings):
        """Calls the function on copies of the arguments between guard regions, and writes the results back."""
        kernel = self.compile(function, **settings)
        kernel.build()
        staged = {id(it): self._between_guards(it) for it in arguments if isinstance(it, torch.Tensor)}
        kernel(*(staged[id(it)][1] if id(it) in staged else it for it in arguments))
        for argument in (it for it in arguments if id(it) in staged):
            storage, _ = staged[id(argument)]
            assert (storage[:GUARD_BYTES] == POISON).all() and (storage[-GUARD_BYTES:] == POISON).all()
            _all_bytes(argument).copy_(storage[GUARD_BYTES:-GUARD_BYTES])

    def _between_guards(self, tensor):
        guard = torch.full((GUARD_BYTES,), POISON, dtype=torch.uint8)
        storage = torch.cat([guard, _all_bytes(tensor), guard]).to(self.device)
        offset = GUARD_BYTES // tensor.element_size() + tensor.storage_offset()
        return storage, storage.view(tensor.dtype).as_strided(tensor.shape, tensor.stride(), offset)

    @property
    def source(self):
        return self.kernel.get_kernel_source()

    @property
    def applied(self):
        """The optimizations that the last kernel got."""
        return {it.optimization for launch in self.kernel.program.launches for it in launch.remarks if it.is_applied}

    def machine_code(self):
        if self.is_amd:
            require_for_amd(disassembly.find_llvm_objdump(), "install llvm-objdump (on Debian, llvm-22)")
        return disassembly.disassemble(self.kernel.build())


def _all_bytes(tensor):
    return torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())


def built_by_nvrtc(arch, monkeypatch):
    """NVRTC starts much faster than nvcc, and is all that some users have. The other fixtures keep to nvcc."""
    if not arch.is_amd and toolchains.find_nvrtc():
        monkeypatch.setattr(toolchains, "find_nvcc", lambda: None)
    return arch


@pytest.fixture
def arch(request, monkeypatch):
    return built_by_nvrtc(Architecture(request.param), monkeypatch)


@pytest.fixture
def every_arch(request):
    return Architecture(request.param)


@pytest.fixture
def amd(request):
    return Architecture(request.param)


@pytest.fixture
def nvidia(request):
    return Architecture(request.param)


@pytest.fixture
def blackwell(request):
    return Architecture(request.param)


@pytest.fixture
def sm_100a():
    return Architecture("sm_100a")


@pytest.fixture
def hopper():
    return Architecture("sm_90a")


@pytest.fixture
def small(monkeypatch):
    """A Hopper with two SMs, so that a persistent block takes several tiles."""
    monkeypatch.setitem(TARGETS, "sm_90a", replace(TARGETS["sm_90a"], sm_count=2))
    return Architecture("sm_90a")
