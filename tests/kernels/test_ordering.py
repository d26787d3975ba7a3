"""Nothing passes an acquire or a release, phases of atomics stay apart, and the async proxy is fenced both ways."""

import threading

import pytest
import torch

import pytile
import pytile.language as T
from tests.kernels.data import assert_equal, poisoned, whole

NO_BARRIERS = {pytile.PassConfigKey.TL_DISABLE_THREAD_STORAGE_SYNC: True}


def zeros(*shape):
    return torch.zeros(shape, dtype=torch.int32)


def test_phases_of_atomics_run_in_order(arch):
    @T.prim_func
    def main(X: T.Tensor(512, "int32"), Y: T.Tensor(16, "int32"), Total: T.Tensor(2, "int32")):
        with T.Kernel(1, threads=128):
            bins, thread = T.alloc_shared(16, "int32"), T.get_thread_binding()
            T.clear(bins)
            for i in T.Parallel(512):
                T.atomic_add(bins[X[i]], 1)
            for b in T.Parallel(16):
                T.atomic_min(bins[b], 30)
            T.copy(bins, Y)
            T.atomic_add(Total[0], X[thread])
            T.atomic_min(Total[1], T.atomic_load(Total[0], "relaxed"))

    x, y, total = whole(512, dtype="int32", low=0, high=16), poisoned(16, dtype="int32"), torch.tensor([0, 9999]).int()
    arch.run(main, x, y, total)
    assert_equal(y, x.bincount().clamp(max=30))
    assert_equal(total, x[:128].sum().expand(2))


def test_vectorized_accesses_stay_between_an_acquire_and_a_release(arch):
    @T.prim_func
    def main(Flag: T.Tensor(1, "int32"), X: T.Tensor(512), Data: T.Tensor(512), Y: T.Tensor(512)):
        with T.Kernel(2, threads=128) as block:
            if block == 0:
                for i in T.Parallel(512):
                    while T.atomic_load(Flag[0], "acquire") < 512:
                        pass
                    Y[i] = Data[i]
            else:
                for i in T.Parallel(512):
                    Data[i] = X[i] + 1
                    T.atomic_add(Flag[0], 1, "release")

    x, y = whole(512), poisoned(512)
    arch.run(main, zeros(1), x, poisoned(512), y)
    assert_equal(y, x + 1)


def test_one_threads_acquire_and_release_speak_for_its_block(arch):
    @T.prim_func
    def main(Flag: T.Tensor(1, "int32"), X: T.Tensor(512), Data: T.Tensor(512), Y: T.Tensor(512)):
        with T.Kernel(2, threads=128) as block:
            if block == 0:
                if T.get_thread_binding() == 127:
                    while T.atomic_load(Flag[0], "acquire") == 0:
                        pass
                T.copy(Data, Y)
            else:
                T.copy(X, Data)
                if T.get_thread_binding() == 0:
                    T.atomic_store(Flag[0], 1, "release")

    x, y = whole(512), poisoned(512)
    arch.run(main, zeros(1), x, poisoned(512), y)
    assert_equal(y, x)


@pytest.mark.parametrize("target", ["sm_80", "sm_90a"])
def test_loads_of_a_pipelined_loop_wait_for_a_flag_before_it(target):
    """Always simulated, with a thread of the host as the peer. The kernel writes neither the flag nor the row."""

    @T.prim_func
    def main(Flag: T.Tensor(1, "int32"), Row: T.Tensor(1, "int32"), A: T.Tensor((128, 128)), Y: T.Tensor((64, 64))):
        with T.Kernel(1, threads=128):
            a, total = T.alloc_shared((64, 64), "float32"), T.alloc_fragment((64, 64), "float32")
            T.clear(total)
            while T.atomic_load(Flag[0], "acquire") == 0:
                pass
            row = Row[0]
            for k in T.Pipelined(2, num_stages=2):
                T.copy(A[row, k * 64], a)
                for i, j in T.Parallel(64, 64):
                    total[i, j] += a[i, j]
            T.copy(total, Y)

    kernel, flag, row, a = pytile.compile(main, [3], target=target), zeros(1) + 1, zeros(1), whole(128, 128)
    kernel(flag, row, a)  # which builds it
    flag.zero_()
    peer = threading.Timer(0.01, lambda: (row.fill_(64), flag.fill_(1)))
    peer.start()
    y = kernel(flag, row, a)
    peer.join()
    assert_equal(y, a[64:, :64] + a[64:, 64:])


def test_a_stage_is_not_reloaded_under_slow_loads(arch):
    """Bank conflicts keep the lookups in flight long after their stage could be released."""
    blocks, steps = (528, 512) if arch.device == "cuda" else (1, 64)

    @T.prim_func
    def main(Table: T.Tensor((512, 256), "int32"), Row: T.Tensor(128, "int32"), Y: T.Tensor((blocks, 128), "int32")):
        with T.Kernel(blocks, threads=128) as block:
            table, sums = T.alloc_shared((8, 256), "int32"), T.alloc_fragment((128, 32), "int32")
            row, total = T.alloc_fragment(128, "int32"), T.alloc_fragment(128, "int32")
            T.annotate_layout({sums: T.Fragment((128, 32), forward_fn=lambda i, j: (i, j))})
            T.clear(sums)
            T.copy(Row, row)
            for k in T.Pipelined(steps, num_stages=2):
                T.copy(Table[k % 64 * 8, 0], table)
                for i, j in T.Parallel(128, 32):
                    sums[i, j] += table[row[i] // 8 % 8, row[i] % 8 * 32 + j]
            T.reduce_sum(sums, total, dim=1)
            T.copy(total, Y[block, :])

    table, row = whole(512, 256, dtype="int32", high=1000), torch.arange(128).int() % 32
    arch.run(main, table, row, y := poisoned(blocks, 128, dtype="int32"))
    assert_equal(y, (table.view(64, 64, 32).sum((0, 2)) * (steps // 64))[row.long()].expand(blocks, 128))


def test_tma_loads_what_the_kernel_has_stored(hopper):
    @T.prim_func
    def main(X: T.Tensor((8, 64)), Scratch: T.Tensor((8, 64)), Y: T.Tensor((8, 64))):
        with T.Kernel(1, threads=128):
            tile, full = T.alloc_shared((8, 64), "float32"), T.alloc_barrier(128)
            for i, j in T.Parallel(8, 64):
                Scratch[i, j] = X[i, j] * 2
            T.tma_copy(Scratch, tile, barrier=full)
            T.barrier_arrive(full)
            T.barrier_wait(full, 0)
            T.copy(tile, Y)

    x, y = whole(8, 64), poisoned(8, 64)
    hopper.run(main, x, poisoned(8, 64), y)
    assert_equal(y, x * 2)


def test_tensors_that_may_overlap_are_read_after_they_are_written(hopper):
    @T.prim_func
    def main(X: T.Tensor(512), Same: T.Tensor(512), Y: T.Tensor(512)):
        T.annotate_restrict_buffers(X, Same)
        with T.Kernel(1, threads=128):
            for i in T.Parallel(512):
                Same[i] = i
                Y[i] = X[i]

    x, y = whole(512), poisoned(512)
    hopper.run(main, x, x, y)
    assert_equal(y, torch.arange(512))


def test_threads_pass_values_through_a_tensor(arch):
    @T.prim_func
    def main(X: T.Tensor(128)):
        with T.Kernel(1, threads=128):
            thread = T.get_thread_binding()
            for _ in range(3):
                neighbour = X[(thread + 1) % 128]
                X[thread] = neighbour

    x = whole(128)
    expected = x.roll(-3)
    arch.run(main, x)
    assert_equal(x, expected)


def test_without_automatic_barriers_sibling_ranges_sync_at_the_blocks(arch):
    @T.prim_func
    def main(Lengths: T.Tensor(200, "int32"), Y: T.Tensor(256, "int32")):
        with T.Kernel(1, threads=384):
            starts, thread = T.alloc_shared(201, "int32"), T.get_thread_binding()
            if thread < 128:
                if thread == 0:
                    starts[0] = 0
                    for i in T.serial(200):
                        starts[i + 1] = starts[i] + Lengths[i]
                T.sync_threads()
            elif thread < 256:
                T.sync_threads()
                Y[thread - 128] = starts[200]
            else:
                T.sync_threads()
                Y[thread - 128] = starts[200] + 1

    lengths, y = whole(200, dtype="int32", high=99), poisoned(256, dtype="int32")
    arch.run(main, lengths, y, pass_configs=NO_BARRIERS)
    assert_equal(y, lengths.sum() + torch.arange(256) // 128)


@pytest.mark.parametrize("ranges", [1, 2])
def test_without_automatic_barriers_a_tile_staged_by_two_copies_is_whole(hopper, ranges):
    """One range stores by TMA. Two that share the tensor store by their threads."""

    @T.prim_func
    def main(X: T.Tensor((128, 64), "float16"), Y: T.Tensor((128, 64), "float16")):
        with T.Kernel(1, threads=256):
            staged = T.alloc_shared((2, 64, 64), "float16")
            T.named_barrier_arrive(1, 256)
            for half in T.static_range(ranges):
                with T.ws(half):
                    rows, turned = T.alloc_fragment((64, 64), "float16"), T.alloc_fragment((64, 64), "float16")
                    T.copy(X[half * 64, 0], rows)
                    for i, j in T.Parallel(64, 64):
                        turned[j, i] = rows[i, j]
                    T.copy(turned, staged[half, :, :])
                    T.copy(staged[half, :, :], Y[half * 64 : half * 64 + 64, :])

    x, y = whole(128, 64, dtype="float16"), poisoned(128, 64, dtype="float16")
    hopper.run(main, x, y, pass_configs=NO_BARRIERS)
    assert_equal(y.view(2, 64, 64)[:ranges], x.view(2, 64, 64).mT[:ranges])
    assert ("tma_store" in hopper.source) == (ranges == 1)


@pytest.mark.parametrize("is_async", [False, True])
def test_a_copy_follows_its_loop_layout(hopper, is_async):
    """Each thread reads back only what it fetched, so it needs no barrier."""
    blocks = 4096 if hopper.device == "cuda" else 1
    warp_per_row = T.Fragment((4, 1024), forward_fn=lambda r, c: (r * 32 + c // 4 % 32, c // 128 * 4 + c % 4))

    @T.prim_func
    def main(X: T.Tensor((blocks, 4, 1024)), Y: T.Tensor((blocks, 128))):
        with T.Kernel(blocks, threads=128) as block:
            rows, total = T.alloc_shared((4, 1024), "float32"), T.alloc_var("float32", 0)
            thread = T.get_thread_binding()
            if is_async:
                T.async_copy(X[block, :, :], rows, loop_layout=warp_per_row)
                T.ptx_wait_group(0)
            else:
                T.copy(X[block, :, :], rows, loop_layout=warp_per_row)
            for step, column in T.grid(8, 4):
                total += rows[thread // 32, step * 128 + thread % 32 * 4 + column]
            Y[block, thread] = total

    x, y = whole(blocks, 4, 1024), poisoned(blocks, 128)
    hopper.run(main, x, y, pass_configs=NO_BARRIERS)
    assert_equal(y, x.view(blocks, 4, 8, 32, 4).sum((2, 4)).view(blocks, 128))


def test_a_row_appended_at_a_run_time_position_is_read_by_other_threads(hopper):
    @T.prim_func
    def main(Key: T.Tensor(128), Cache: T.Tensor((128, 128)), Y: T.Tensor(128), position: T.int32):
        with T.Kernel(1, threads=128):
            thread, total = T.get_thread_binding(), T.alloc_var("float32", 0)
            Cache[position, thread] = Key[thread]
            for column in range(128):
                total += Cache[thread, column]
            Y[thread] = total

    key, cache, y = whole(128), whole(128, 128), poisoned(128)
    expected = cache.index_copy(0, torch.tensor([9]), key[None]).sum(1)
    hopper.run(main, key, cache, y, 9)
    assert_equal(y, expected)
