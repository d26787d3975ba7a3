"""The matrix of targets. Each case is built by the device compiler, and run on the GPU if it can, else simulated."""

import os
import subprocess
import warnings
from dataclasses import dataclass

import pytest
import torch
from cuda.pathfinder import find_nvidia_binary_utility

import pytile
from pytile.runtime import devices
from pytile.targets import TARGETS

GUARD_BYTES, POISON = 256, 0x7B


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["PYTILE_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def same_random_data():
    torch.manual_seed(0)


@dataclass
class Chip:
    target: str
    kernel: pytile.JITKernel | None = None  # the last one compiled
    warnings: tuple[str, ...] = ()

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
        """Calls the function on copies of the arguments between guard bands, and writes the results back."""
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

    def machine_code(self, folder):
        (folder / "kernel.cubin").write_bytes(self.kernel.build().cubin)
        command = [find_nvidia_binary_utility("cuobjdump"), "-sass", folder / "kernel.cubin"]
        tools = os.path.dirname(find_nvidia_binary_utility("nvdisasm"))
        return subprocess.check_output(command, text=True, env={**os.environ, "NVDISASM_PATH": tools})


def _all_bytes(tensor):
    return torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())


@pytest.fixture(params=TARGETS)
def chip(request):
    return Chip(request.param)


@pytest.fixture
def hopper():
    return Chip("sm_90a")
