"""Shuffles, barriers and register budgets, and the deadlocks that they can cause."""

import numpy as np
import pytest

from .harness import Kernel, TensorMap, random_words


def test_shuffles():
    kernel = Kernel(
        """
        out[thread] = shuffle_word(in[thread], in[thread]);
        out[64 + thread] = shuffle_word_xor(in[thread], 5);
        out[128 + thread] = shuffle_word_up(in[thread], 3);
        out[192 + thread] = shuffle_word_down(in[thread], 3);
        out[256 + thread] = shuffle_word(in[thread], lane & 16, lane < 16 ? 0xffff : 0xffff0000);
        """,
        parameters="int *in",
    )
    values, lane = random_words(64), np.arange(64) % 32
    up, down = np.where(lane < 3, lane, lane - 3), np.where(lane > 28, lane, lane + 3)
    sources = np.array([values % 32, lane ^ 5, up, down, lane & 16])
    assert np.array_equal(kernel(values, results=320), values[np.arange(64) - lane + sources].ravel())


def test_absent_and_exited_threads_are_not_waited_for():
    kernel = Kernel(
        """
        if (thread % 4 == 3 || warp == 1) return;
        words[thread] = shuffle_word_xor(thread, 4);
        sync_warp(), sync_threads(1, 64), sync_block();
        out[thread] = words[thread % 64 % 8 + (thread < 64) * 64];
        """,
        72,
    )
    thread = np.arange(72)
    expected = (thread % 8 + (thread < 64) * 64) ^ 4
    assert np.array_equal(kernel(), np.where((thread % 4 == 3) | (thread // 32 == 1), 0, expected))


def test_deadlock_says_who_waits_for_what():
    kernel = Kernel(
        """
        if (warp < 2) sync_threads(3, planted ? 96 : 64);  // @named
        if (planted && thread > 100) sync_warp();  // @warp
        sync_block();  // @block
        out[thread] = 1;
        """,
        128,
    )
    assert kernel().all()
    assert kernel.fails(at="named", match="^deadlock").cause.splitlines()[1:] == [
        "  threads 0-63 wait at named:1 for barrier 3, which lacks 1 warp",
        "  threads 64-95 wait at block:1 for the block's barrier, which lacks 3 warps",
        "  threads 96-100 wait at block:1 for 27 more lanes to reach a barrier",
        "  threads 101-127 wait at warp:1 for 5 more lanes to reach a warp sync",
    ]


def test_deadlock_on_an_mbarrier_counts_arrivals_and_bytes():
    kernel = Kernel(
        """
        if (thread == 0) barrier_init(barriers, count);
        sync_block();
        if (thread == 0) barrier_arrive_expect(barriers, expected), tma_load(words, map, barriers, 0);
        if (planted == 2 && thread == 0) barrier_arrive(barriers);  // @arrive
        barrier_wait(barriers, 0);  // @wait
        out[thread] = words[thread];
        """,
        parameters="Map map, int count, int expected",
    )
    values = TensorMap(random_words(64), (64,))
    assert np.array_equal(kernel(values, 1, 256), values.array)
    for count, expected, shortfall in [
        (3, 256, "lacks 2 of 3 arrivals$"),
        (2, 512, "lacks 1 of 2 arrivals and lacks 256 bytes"),
        (1, 240, "got 16 bytes more than it expects"),
    ]:
        kernel.fails(
            values, count, expected, at="wait", match=f"threads 0-63 wait at wait:1 for phase 0 .* {shortfall}"
        )
    kernel.fails(values, 1, 512, planted=2, at="arrive", match="has all its arrivals and lacks 256 bytes")


def test_spinning_on_a_flag_that_is_never_set():
    kernel = Kernel(
        """
        if (thread == 1 && !planted) atomic_store(out + 1, 5);
        if (thread == 0) while (!(out[0] = atomic_add(out + 1, 0))) {}  // @spin
        """,
        2,
    )
    assert kernel().tolist() == [5, 5]
    kernel.fails(at="spin", match="^deadlock.*thread 0 spins")


@pytest.mark.parametrize(("threads", "few", "many"), [(384, 40, 232), (384, 24, 240), (512, 32, 160)])
def test_register_budgets_must_fit(threads, few, many):
    kernel = Kernel(
        f"""
        const bool producer = thread >= {threads - 128};
        if (producer && planted == 2 && warp % 4) return;
        if (producer) planted == 3 ? shrink_registers<200>() : shrink_registers<{few}>();  // @shrink
        if (!producer) planted == 1 ? grow_registers<{many + 8}>() : grow_registers<{many}>();  // @grow
        out[thread] = 1;
        """,
        threads,
    )
    assert kernel().all()
    kernel.fails(at="grow", match=f"^deadlock.*registers: growing from \\d+ to {many + 8}")
    kernel.fails(planted=2, at="grow", match="at shrink:1 for 96 more threads of the warpgroup to reach setmaxnreg")
    kernel.fails(planted=3, at="shrink", match=r"shrinks from \d+ to 200")


def test_misused_warp_instructions():
    kernel = Kernel("""
        u32 word;
        sync_warp(planted == 1 ? 0xffff : ~0u);  // @mask
        sync_threads(1, planted == 2 ? 48 : planted == 3 && warp ? 96 : 64);  // @count
        sync_threads(planted == 4 ? 2 + lane / 16 : 2, 64);  // @split
        if (planted == 5 && lane == 7) return;
        ldmatrix<1, false>(&word, bytes);  // @load
        out[thread] = 1;
    """)
    assert kernel().all()
    kernel.fails(planted=1, at="mask", match="thread 16 runs a warp sync with a mask that omits it")
    kernel.fails(planted=2, at="count", match="barrier 1 for 48 threads")
    kernel.fails(planted=3, at="count", match="as one of 96 threads, while others wait on it as 64")
    kernel.fails(planted=4, at="split", match="split between barriers")
    kernel.fails(planted=5, at="load", match="ldmatrix with 31 of its 32 lanes")
