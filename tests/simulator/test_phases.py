"""Arrivals that do not wait, bytes expected apart from arrivals, and parities that name the wrong phase."""

import numpy as np

from .harness import Kernel, TensorMap, random_words


def test_arriving_at_a_named_barrier_orders_only_what_came_before():
    kernel = Kernel("""
        if (warp == 0) {
          if (planted == 1) arrive_threads(1, 64);
          words[lane] = lane + 1;  // @write
          if (planted == 0) arrive_threads(1, 64);
        } else {
          sync_threads(1, 64);  // @wait
          out[lane] = words[31 - lane];  // @read
        }
    """)
    assert np.array_equal(kernel()[:32], np.arange(32, 0, -1))
    kernel.fails(at="read|write", match="^race")
    kernel.fails(planted=2, at="wait", match="threads 32-63 wait at wait:1 for barrier 1, which lacks 1 warp")


def test_bytes_are_expected_before_the_last_arrival():
    kernel = Kernel(
        """
        if (thread == 0) barrier_init(barriers, 1);
        sync_block();
        if (thread == 0) barrier_expect(barriers, 256);  // @expect
        if (thread == 0) bulk_load(words, in, planted == 2 ? 128 : 256, barriers);
        if (thread == (planted == 1)) barrier_arrive(barriers);  // @arrive
        barrier_wait(barriers, 0);  // @wait
        out[thread] = words[thread];
        """,
        parameters="int *in",
    )
    values = random_words(64)
    assert np.array_equal(kernel(values), values)
    kernel.fails(values, at="arrive", match="^race.*may end phase 0 .* before thread 0 expects its bytes at expect:1")
    kernel.fails(values, planted=2, at="wait", match="^deadlock.*lacks 128 bytes")


def test_an_arrival_after_copies_covers_only_earlier_ones_and_needs_no_fence():
    kernel = Kernel(
        """
        if (thread == 0) barrier_init(barriers, 32);
        sync_block();
        if (warp == 0) {
          if (planted == 1) barrier_arrive_after_copies(barriers);
          cp_async<4>(words + lane, in + lane);  // @copy
          if (planted == 0) barrier_arrive_after_copies(barriers);
          if (planted == 2) barrier_arrive(barriers);
          if (planted == 3) cp_async_commit(), cp_async_wait<0>(), barrier_arrive(barriers);
        }
        barrier_wait(barriers, 0);
        if (thread == 32) bulk_store(out, words, 128), tma_store_commit(), tma_store_wait<0>();  // @read
        """,
        parameters="int *in",
    )
    values = random_words(32)
    assert np.array_equal(kernel(values)[:32], values)
    for planted in (1, 2):
        kernel.fails(values, planted=planted, at="read", match="^missing wait.*cp.async .* started at copy:1")
    kernel.fails(values, planted=3, at="read", match="^missing proxy fence")


def test_an_arrival_after_copies_is_not_a_commit():
    kernel = Kernel(
        """
        barrier_init(barriers, 1);
        cp_async<4>(words, in), cp_async_commit();
        barrier_arrive_after_copies(barriers);
        if (!planted) cp_async_commit();
        cp_async_wait<1>();
        out[0] = words[0];  // @read
        """,
        1,
        "int *in",
    )
    values = random_words(1)
    assert kernel(values) == values
    kernel.fails(values, at="read", match="^missing wait")


def test_a_parity_that_lets_a_wait_pass_early():
    kernel = Kernel(
        """
        if (thread == 0) barrier_init(barriers, 1);
        for (int step = 0; step < 2; ++step) {
          const int parity = planted == 1 ? step ^ 1 : planted == 2 ? 0 : step;
          sync_block();
          if (warp == 1) barrier_wait(barriers, parity);  // @wait
          if (warp == 1) out[lane] += words[lane];  // @read
          if (thread == 0) for (int i = 0; i < 16; ++i) atomic_load(in);  // gives the readers the first turn
          if (thread == 0) barrier_arrive_expect(barriers, 128);
          if (thread == 0) bulk_load(words, in + 32 * step, 128, barriers);  // @load
        }
        """,
        parameters="int *in",
    )
    values = random_words(2, 32)
    assert np.array_equal(kernel(values)[:32], values.sum(0))
    kernel.fails(values, at="load", match="^race.*phase 0 .* may end before the wait .* at wait:1 on parity 1")
    kernel.fails(values, planted=2, at="load", match="^race.*read:1.*wait:1 can pass early: parity 0 also names")


def test_a_wait_that_skips_a_phase_is_caught_though_it_came_late_enough():
    kernel = Kernel("""
        if (thread == 0) barrier_init(barriers, 1), barrier_init(barriers + 1, 1);
        sync_block();
        if (thread == 0) {
          barrier_arrive(barriers), barrier_arrive(barriers + 1);
          words[0] = 7;  // @write
          barrier_arrive(barriers);
        }
        if (thread != 32) return;
        if (!planted) barrier_wait(barriers + 1, 0);
        barrier_wait(barriers, 1);  // @wait
        out[0] = words[0];  // @read
    """)
    assert kernel()[0] == 7
    kernel.fails(at="read", match="^race.*write:1.*thread 32 on .* at wait:1 can pass early: parity 1 also names")


def test_misused_bulk_copies():
    kernel = Kernel(
        """
        words[0] = 5, words[1] = words[2] = words[3] = 0, proxy_fence();
        bulk_add(out + (planted == 1), words + (planted == 2), planted == 3 ? 8 : 16);  // @add
        if (planted == 4) tma_add(map, words, 0);  // @map
        tma_store_commit();
        if (planted != 5) tma_store_wait<0>();
        """,
        1,
        "Map map",
    )
    of_bytes = TensorMap(random_words(4).view(np.uint8), (16,))
    assert kernel(of_bytes, results=4).tolist() == [5, 0, 0, 0]
    for planted, cause in [(1, "^misaligned.*global"), (2, "^misaligned.*shared"), (3, "moves 8 bytes"), (5, "exits")]:
        kernel.fails(of_bytes, planted=planted, at="add", match=cause)
    kernel.fails(of_bytes, planted=4, at="map", match="whose dtype it cannot add")


def test_a_barrier_that_could_lap_its_waiter():
    kernel = Kernel("""
        u64 *ready = barriers, *seen = barriers + 1;
        if (thread == 0) barrier_init(ready, 1), barrier_init(seen, 1);
        sync_block();
        if (thread == 0) {
          barrier_arrive(ready);
          if (planted) for (int i = 0; i < 16; ++i) atomic_load(out + 1);  // lets the waiter be in time
          else barrier_wait(seen, 0);
          barrier_arrive(ready);  // @again
        }
        if (warp == 1) barrier_wait(ready, 0);  // @wait
        if (thread == 32) barrier_arrive(seen), out[0] = 1;
    """)
    assert kernel()[0] == 1
    kernel.fails(at="again", match=r"^race.*phase 1 .* may end before the wait of thread \d+ at wait:1")


def test_a_race_names_a_wait_that_waited_for_nothing():
    kernel = Kernel(
        """
        if (thread == 0) barrier_init(barriers, 2);
        sync_block();
        if (thread == 63) barrier_arrive_expect(barriers, 256), bulk_load(words, in, 256, barriers);
        if (thread == 1) barrier_arrive(barriers);
        barrier_wait(barriers, planted);  // @wait
        out[thread] = words[thread];  // @read
        """,
        parameters="int *in",
    )
    values = random_words(64)
    assert np.array_equal(kernel(values), values)
    kernel.fails(values, at="read", match="wait:1 can pass early: parity 1 passes at once on a new mbarrier")
