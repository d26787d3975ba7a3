"""The launches that the example lacks, through the real CUDA runtime."""

import math
import subprocess
from ctypes import CDLL, c_char_p, c_int64, c_void_p

import pytest
import torch

import pytile
import pytile.testing
from pytile.export import export_kernel
from tests.export import kernels
from tests.export.stand_in import OK, needs_nvcc

pytestmark = [needs_nvcc, pytile.testing.requires_target("sm_90a")]


@pytest.fixture
def launch(tmp_path):
    def launch(function, tensors, sizes):
        _, source, _ = export_kernel(pytile.JITKernel(function, target="sm_90a"), "it", tmp_path)
        flags = "-std=c++17", "-gencode=arch=compute_90a,code=sm_90a", "-shared", "-Xcompiler=-fPIC"
        subprocess.run(["nvcc", *flags, source, "-o", tmp_path / "it.so"], check=True)
        library, stream = CDLL(tmp_path / "it.so"), torch.cuda.Stream()
        library.it_last_error.restype = c_char_p
        stream.wait_stream(torch.cuda.current_stream())
        addresses = (c_void_p(it.data_ptr()) for it in tensors)
        status = library.it_launch(*addresses, *map(c_int64, sizes), c_void_p(stream.cuda_stream))
        assert status == OK, library.it_last_error()
        stream.synchronize()

    return launch


def test_workspaces_clusters_a_dependent_launch_and_a_grid_barrier(launch):
    x = torch.randn(100, 32, device="cuda")
    y = torch.full_like(x, math.nan)
    launch(kernels.stages(), (x, y), (100,))
    assert torch.equal(y.cpu(), (2 * x.cpu() + torch.arange(100)[:, None] % 2).flip(0).roll(-1, 0))


def test_persistent_clusters_with_multicast(launch):
    m, k = 128 * 100, 200  # more tiles than blocks
    a, b = (torch.randint(-3, 4, shape, device="cuda").half() for shape in ((m, k), (k, 512)))
    c = a.new_full((m, 512), math.nan)
    launch(kernels.multicast_gemm(), (a, b, c), (m, k))
    assert torch.equal(c.float(), a.float() @ b.float())
