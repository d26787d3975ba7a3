"""What the simulator knows of a call's tensors: their names, their bounds, and which of them are new."""

import resource

import pytest
import torch

import pytile
import pytile.language as T

UNGUARDED = {pytile.PassConfigKey.TL_DISABLE_SAFE_MEMORY_ACCESS: True}


def report(kernel, *arguments):
    with pytest.raises(pytile.SimulationError) as caught:
        kernel(*arguments)
    return caught.value


@pytest.mark.parametrize("target", ["sm_90a", "gfx942"])
def test_overlapping_tiles_of_two_blocks_are_reported(target):
    @T.prim_func
    def main(X: T.Tensor((128, 128)), Y: T.Tensor((128, 128)), step: T.int32):
        with T.Kernel(2, 2, threads=128) as (col, row):
            x = T.alloc_fragment((64, 64), "float32")
            T.copy(X[row * 64, col * 64], x)
            T.copy(x, Y[row * step, col * 64])

    kernel, x = pytile.compile(main, [1], target=target), torch.randn(128, 128)
    assert torch.equal(kernel(x, 64), x)
    error = report(kernel, x, 63)
    assert error.cause.startswith("race in block (0, 1, 0): thread 0 writes `Y[63, 0]`, which thread ")
    assert "of block (0, 0, 0) wrote" in error.cause
    assert "T.copy(x, Y[" in error.location.text


def test_a_race_through_two_names_for_one_tensor():
    @T.prim_func
    def main(X: T.Tensor((64,)), Y: T.Tensor((64,))):
        with T.Kernel(2, threads=32) as block:
            T.annotate_restrict_buffers(X, Y)
            for i in T.Parallel(32):
                Y[block * 32 + i] = 2 * X[block * 32 + i]

    kernel, data = pytile.compile(main), torch.ones(96)
    kernel(data[:64], data[:64])
    assert data.tolist() == [2] * 64 + [1] * 32
    assert "writes `Y[32]`, which thread 0 of block (0, 0, 0) read" in report(kernel, data[32:], data[:64]).cause


def test_accesses_outside_a_tensor():
    @T.prim_func
    def main(X: T.StridedTensor((4, 6), (8, 1)), Y: T.Tensor((8,)), source: T.int32, target: T.int32):
        with T.Kernel(1, threads=1):
            Y[target] = X[0, source]

    kernel, memory = pytile.compile(main, pass_configs=UNGUARDED), torch.arange(256.0)
    x, y = memory[128:160].view(4, 8)[:, :6], memory[64:72]
    kernel(x, y, 5, 7)
    for source, target, cause in [
        (0, 8, "writes 4 bytes just past the end of `Y`"),
        (0, -3, "writes 4 bytes outside every tensor, 12 bytes before `Y`"),
        (0, 65, "writes 4 bytes at `X[0, 1]`, which the kernel should only read"),
        (6, 0, "reads 4 bytes in a gap between the elements of `X`"),
        (1 << 28, 0, "bytes past the end of `X`"),
    ]:
        error = report(kernel, x, y, source, target)
        assert error.cause.startswith("out of range")
        assert cause in error.cause
        assert "Y[target]" in error.location.text
    assert (memory != torch.arange(256.0)).nonzero().tolist() == [[71]]


def test_raw_pointers_are_checked_too():
    @T.prim_func
    def main(Table: T.Tensor((2,), T.ptr)):
        with T.Kernel(2, threads=32) as block:
            T.fill(T.make_tensor(Table[block], (32,), "int32"), block + 1)

    kernel, data = pytile.compile(main), torch.zeros(2, 32, dtype=torch.int32)
    first, second = (row.data_ptr() for row in data)
    kernel(torch.tensor([first, second]))
    assert data.tolist() == [[1] * 32, [2] * 32]
    assert f"writes global memory at {first:#x}" in report(kernel, torch.tensor([first, first])).cause
    for wild in (0, 1 << 62):
        assert "the process has no memory" in report(kernel, torch.tensor([first, wild])).cause


def test_thread_fences_in_imported_code_order_relaxed_atomics():
    @T.prim_func
    def main(Done: T.Tensor((1,), "int32"), Y: T.Tensor((1,), "int32"), fences: T.int32):
        Parts = T.alloc_global((4,), "int32")
        with T.Kernel(4, threads=1) as block:
            Parts[block] = block
            if fences:
                T.call_extern("void", "__threadfence")
            if T.atomic_add(Done[0], 1, return_prev=True) == 3:
                T.call_extern("void", "__threadfence")
                Y[0] = Parts[1] + Parts[2]

    kernel = pytile.compile(main, [1])
    assert kernel(torch.zeros(1, dtype=torch.int32), 1).item() == 3
    assert "reads `Parts[" in report(kernel, torch.zeros(1, dtype=torch.int32), 0).cause


def test_outputs_and_workspaces_are_poisoned():
    @T.prim_func
    def main(Y: T.Tensor((4,), "float16"), Z: T.Tensor((4,), "int16"), X: T.Tensor(1)):
        Scratch = T.alloc_global((4,), "float32")
        with T.Kernel(1, threads=1):
            Y[0], Y[1], Z[0] = X[0], Scratch[2], 1

    y, z = pytile.compile(main, [0, 1])(torch.ones(1))
    assert y.isnan().tolist() == [False, True, True, True]
    assert z.view(torch.uint16).tolist() == [1, 0xA5A5, 0xA5A5, 0xA5A5]


def test_a_huge_tensor_costs_only_the_pages_that_are_touched():
    @T.prim_func
    def main(Y: T.Tensor((1024, 1 << 20)), X: T.Tensor(8)):
        with T.Kernel(8, threads=32) as block:
            Y[block * 128, T.get_thread_binding()] = X[block]

    kernel = pytile.compile(main, [0])
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    y = kernel(torch.arange(8.0))
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before < 256 << 10  # KiB
    assert y[::128, 31].tolist() == list(range(8))
    assert y[::128, 32].isnan().all()
    assert y[-1, -1].isnan()
