"""Indices and counts that pass 32 bits. Of the large tensors, only a few pages are touched."""

import pytest
import torch

import pytile
import pytile.language as T
from pytile.jit.variants import Variant

BLOCK = 1 << 22
LARGE = 2**31 + BLOCK


def ints(*values, device):
    return torch.tensor(values, dtype=torch.int32, device=device)


def large(device, size=LARGE):
    """A tensor whose first elements in each block are 0, and the same elements of the 2 GiB before it."""
    memory = torch.empty(2**31 + size, dtype=torch.int8, device=device)
    heads = memory.view(-1, BLOCK)[:, :256].zero_()
    return memory[2**31 :], heads[2**31 // BLOCK :], heads[: 2**31 // BLOCK]


@pytest.fixture
def widened(monkeypatch):
    """Gains an item for each 64-bit variant that a launch asks for."""
    found, widen = [], Variant.widened
    monkeypatch.setattr(Variant, "widened", lambda *given, **named: found.append(1) or widen(*given, **named))
    return found


@T.macro
def start_of(block):
    start = block * BLOCK
    return start


def test_every_way_to_a_flat_index(hopper):
    rows = LARGE // BLOCK

    @T.prim_func
    def main(Y: T.Tensor((LARGE,), "int8"), Rows: T.Tensor((rows,), "int32")):
        with T.Kernel(rows, threads=32) as b:
            tile, row = T.alloc_fragment((32,), "int8"), Rows[b]
            T.fill(tile, 4)
            for i in T.Parallel(32):
                Y[b * BLOCK + i] = 1
                at = start_of(b) + 32 + i
                if at < LARGE - BLOCK + 48:
                    Y[at] = at % 101
                Y[row * BLOCK + 64 + i] = 3
                Y[(b << 22) + 160 + i] = T.if_then_else(b * BLOCK + i < 2**31 - 1, 6, 7)
            T.copy(tile, Y[b * BLOCK + 96])
            T.fill(Y[b * BLOCK + 128 : b * BLOCK + 160], 5)
            for at in range(b * BLOCK + 192, b * BLOCK + 224):
                Y[at] = 8

    y, heads, before = large(hopper.device)
    hopper.compile(main)(y, torch.randperm(rows).int().to(y.device))
    wanted = torch.tensor([1, 0, 3, 4, 5, 6, 8, 0]).repeat_interleave(32).repeat(rows, 1)
    wanted[:, 32:64] = (torch.arange(rows)[:, None] * BLOCK + torch.arange(32, 64)) % 101
    wanted[-1, 48:64], wanted[-1, 160:192] = 0, 7
    assert torch.equal(heads.cpu().long(), wanted) and not before.any()


def test_large_run_time_sizes_take_a_wider_variant(hopper, widened):
    rows, columns = T.dynamic("rows, columns")

    @T.prim_func
    def main(Y: T.Tensor((rows, columns), "int8")):
        flat, words = T.reshape(Y, (rows * columns,)), T.view(Y, (rows * columns // 4,), "int32")
        with T.Kernel(rows, threads=32) as b:
            for i in T.Parallel(32):
                if b * columns + i < rows * columns:
                    flat[b * columns + i] = 1
            for i in T.Parallel(8):
                T.atomic_add(words[(b * columns + 32) // 4 + i], 0x02020202)

    kernel, wanted = hopper.compile(main), torch.tensor([1, 2, 0, 0], dtype=torch.int8).repeat_interleave(32)
    small = torch.zeros(3, 128, dtype=torch.int8, device=hopper.device)
    kernel(small)
    assert (small.cpu() == wanted).all() and "b * columns + i" in hopper.source and not widened
    y, heads, before = large(hopper.device)
    for _ in range(2):
        heads.zero_()
        kernel(y.view(-1, BLOCK))
        assert (heads[:, :128].cpu() == wanted).all() and not before.any() and len(widened) == 1
    assert not kernel.program_for_all_sizes().size_limits


def test_a_size_that_its_dtype_cannot_hold_is_refused():
    size = T.dynamic("size")

    @T.prim_func
    def main(Y: T.Tensor((size,), "int8")):
        with T.Kernel(1, threads=1):
            Y[size - 1] = 1

    with pytest.raises(pytile.ArgumentError, match="int32 cannot hold"):
        pytile.compile(main)(torch.empty(LARGE, dtype=torch.int8))


def test_an_int32_variable_that_cannot_hold_an_index_stops_the_kernel():
    @T.prim_func
    def main(Y: T.Tensor((LARGE,), "int8"), steps: T.int32):
        with T.Kernel(1, threads=1):
            at = T.alloc_var("int32", 0)
            for _ in range(steps):
                at += BLOCK
                Y[at] = 1

    kernel, (y, heads, _) = pytile.compile(main), large("cpu")
    kernel(y, 511)
    assert heads[:, 0].tolist() == [0, *[1] * 511, 0]
    with pytest.raises(pytile.SimulationError, match="declare that int64"):
        kernel(y, 512)


def test_a_constant_past_int32_in_the_last_partial_vector(hopper):
    n, pitch = T.dynamic("n", "int64"), 2**30

    @T.prim_func
    def main(X: T.Tensor((n,), "int8"), Y: T.Tensor((2, 512), "int8")):
        with T.Kernel(2, threads=128) as block:
            for i in T.Parallel(512):
                Y[block, i] = X[(block + 2) * pitch + i]

    x, y = torch.empty(3 * pitch + 251, dtype=torch.int8), torch.ones(2, 512, dtype=torch.int8)
    x[-251:], x[2 * pitch :][:512] = 7, 5
    hopper.run(main, x, y)
    assert y.tolist() == [[5] * 512, [7] * 251 + [0] * 261]


def test_an_index_that_overflows_does_not_wrap_into_the_tensor(arch):
    @T.prim_func
    def main(X: T.Tensor((256, 64), "float16"), Tiles: T.Tensor((4,), "int32"), Y: T.Tensor((5, 64, 64), "float16")):
        with T.Kernel(1, threads=128):
            tile = T.alloc_shared((64, 64), "float16")
            for k in T.Pipelined(4, num_stages=2):
                T.copy(X[Tiles[k] * 64, 0], tile)
                T.copy(tile, Y[k, :, :])
            for i, j in T.Parallel(64, 64):
                Y[4, i, j] = X[Tiles[i % 4] * 64 + i, j]

    x, y = torch.randn(256, 64).half(), torch.ones(5, 64, 64).half()
    arch.run(main, x, ints(2**26 + 1, 2, -(2**26), 2**31 - 1, device="cpu"), y)
    wanted = torch.zeros_like(y)
    wanted[1], wanted[4, 1::4] = x[128:192], x[129:192:4]
    assert torch.equal(y, wanted)
    assert arch.target != "sm_90a" or "tma_load" in arch.source


def test_the_bounds_of_a_bulk_copy_do_not_wrap():
    @T.prim_func
    def main(X: T.Tensor((4096,), "float32"), Rows: T.Tensor((1,), "int32"), Y: T.Tensor((512,), "float32")):
        with T.Kernel(1, threads=128):
            row, barrier = T.alloc_shared((512,), "float32"), T.alloc_barrier(128)
            at = Rows[0]
            T.tma_copy(X[at * 512 : at * 512 + 512], row, barrier=barrier)
            T.barrier_arrive(barrier)
            T.barrier_wait(barrier, 0)
            T.copy(row, Y)

    kernel, x, y = pytile.compile(main, target="sm_90a"), torch.randn(4096), torch.empty(512)
    kernel(x, ints(3, device="cpu"), y)
    assert torch.equal(y, x[1536:2048])
    with pytest.raises(pytile.SimulationError, match="passes the bounds of X"):
        kernel(x, ints(2**23 + 3, device="cpu"), y)


def test_loops_and_ceildiv_near_the_ends_of_int32(hopper):
    @T.prim_func
    def main(Given: T.Tensor((3,), "int32"), Y: T.Tensor((6,), "int32"), start: T.int32, stop: T.int32, step: T.int32):
        with T.Kernel(1, threads=1):
            for way in T.static_range(2):
                count, last = T.alloc_var("int32", 0), T.alloc_var("int32", 0)
                for i in range(Given[0], Given[1], Given[2]) if way else range(start, stop, step):
                    count += 1
                    last = i // 3
                Y[2 * way], Y[2 * way + 1] = count, last
            Y[4], Y[5] = T.ceildiv(Given[1], 64), T.ceildiv(Given[1], T.abs(Given[2]))

    kernel, top, y = hopper.compile(main), 2**31 - 1, torch.zeros(6, dtype=torch.int32, device=hopper.device)
    for given in [
        (0, 10, top),
        (-top, top, 2**30),
        (top, -top - 1, -(2**30)),
        (top, -top, 1),
        (top - 5, top, 2),
        (1, 9, 3),
    ]:
        kernel(ints(*given, device=y.device), y, *given)
        numbers = range(*given)
        loop = [len(numbers), numbers[-1] // 3 if numbers else 0]
        assert y.tolist() == [*loop, *loop, -(-given[1] // 64), -(-given[1] // abs(given[2]))], given
    if hopper.device == "cpu":
        with pytest.raises(pytile.SimulationError, match="2\\^31 iterations"):
            kernel(ints(-top, top, 1, device="cpu"), y, 0, 0, 1)


def test_simplifying_adds_no_overflow(hopper):
    @T.prim_func
    def main(X: T.Tensor((128,), "int32"), Y: T.Tensor((128,), "int32")):
        with T.Kernel(1, threads=128):
            for i in T.Parallel(128):
                v = X[i]
                Y[i] = (v - v // 1024 * 1024) * 255 // 1024

    x, y = torch.arange(128).int() * 601 + 10_000_000, torch.empty(128).int()
    hopper.run(main, x, y)
    assert torch.equal(y, x % 1024 * 255 // 1024) and "i64" not in hopper.source


def test_an_index_width_of_64_widens_arithmetic_on_data_too(hopper):
    @T.prim_func
    def main(X: T.Tensor((2,), "int32")):
        with T.Kernel(1, threads=1):
            X[0] = X[0] * X[1] // 1000

    x, key = ints(2_000_000, 30_000, device="cpu"), pytile.PassConfigKey.TL_CONFIG_INDEX_BITWIDTH
    hopper.run(main, x, pass_configs={key: 64})
    assert x[0] == 60_000_000
    with pytest.raises(pytile.CompileError, match="32 or 64"):
        hopper.compile(main, pass_configs={key: 16})
