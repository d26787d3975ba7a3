"""Blocks that work together: in clusters, across a grid barrier, and through flags."""

import numpy as np
import pytest

from pytile.errors import SimulationError

from .harness import Kernel, random_words

PAIR = {"grid": (2, 1, 1), "cluster": (2, 1, 1)}


def test_a_multicast_waits_for_the_readers_of_every_block():
    kernel = Kernel(
        """
        const int rank = cluster_rank();
        u64 *full = barriers, *empty = barriers + 1;
        if (thread == 0) barrier_init(full, 1), barrier_init(empty, planted == 1 ? 1 : 2);  // @init
        planted == 2 ? sync_block() : sync_cluster();
        for (int step = 0; step < 3; ++step) {
          if (thread == 0) barrier_arrive_expect(full, 256);
          if (thread == 0 && rank == 0) {
            barrier_wait_in_cluster(empty, step % 2 ^ 1);  // @empty
            bulk_multicast(words, in + 64 * step, 256, full, planted == 3 ? 1 : planted == 4 ? 7 : 3);  // @load
          }
          barrier_wait_in_cluster(full, step % 2);  // @wait
          out[64 * block_index<0>() + thread] += words[thread];  // @read
          sync_block();
          if (thread == 0 && (planted != 1 || rank == 0)) barrier_arrive_in(empty, 0);
        }
        sync_cluster();
        """,
        parameters="int *in",
        **PAIR,
    )
    values = random_words(3, 64)
    assert np.array_equal(kernel(values, grid=(4, 1, 1)), np.tile(values.sum(0), 4))
    other = r"of block \(1, 0, 0\)"
    kernel.fails(values, at="load", match=f"^race.*TMA load of thread 0 writes .* shared memory {other}")
    kernel.fails(values, planted=2, at="load", match=f"{other}, which is not initialised|{other} wrote at init:1")
    kernel.fails(values, planted=3, at="wait|empty", match=f"^deadlock.*threads 0-63 {other} wait .* lacks 256 bytes")
    kernel.fails(values, planted=4, at="load", match="multicasts to rank 2 of a cluster of 2 blocks")


@pytest.mark.parametrize("sender", [0, 1])
def test_a_block_outlives_what_is_sent_to_it(sender):
    kernel = Kernel(
        f"""
        if (thread == 0) barrier_init(barriers, 1), barrier_init(barriers + 1, 1);
        if (thread == 0) barrier_arrive_expect(barriers + 1, 16);
        sync_cluster();
        if (cluster_rank() == {sender}) {{
          if (planted != 2) barrier_arrive_in(barriers, {1 - sender});  // @signal
          if (planted != 1) bulk_multicast(words, in, 16, barriers + 1, {2 >> sender});  // @load
        }} else if (!planted) {{
          barrier_wait_in_cluster(barriers, 0), barrier_wait_in_cluster(barriers + 1, 0);
          out[0] = words[0];
        }}
        """,
        1,
        "int *in",
        **PAIR,
    )
    values = random_words(4)
    assert kernel(values)[0] == values[0]
    kernel.fails(
        values, at="signal", match="^exited block.*(signals block .* has exited|may exit before .* signals it)"
    )
    kernel.fails(values, planted=2, at="load", match="multicasts to block .* has exited|exits while a TMA load")


def test_a_cluster_barrier_waits_for_all_that_have_not_exited():
    kernel = Kernel(
        """
        if (cluster_rank() == 1 && warp == 1) return planted ? sync_threads(1, 64) : void();  // @stuck
        sync_cluster();  // @cluster
        out[64 * cluster_rank() + thread] = 1;
        """,
        **PAIR,
    )
    assert kernel().sum() == 96
    assert kernel.fails(at="stuck", match="^deadlock").cause.splitlines()[1:] == [
        "  threads 0-63 of block (0, 0, 0) wait at cluster:1 for the cluster's barrier, which lacks 32 threads",
        "  threads 0-31 of block (1, 0, 0) wait at cluster:1 for the cluster's barrier, which lacks 32 threads",
        "  threads 32-63 of block (1, 0, 0) wait at stuck:1 for barrier 1, which lacks 1 warp",
    ]
    with pytest.raises(SimulationError, match=r"grid is \(3, 1, 1\), in clusters of \(2, 1, 1\)"):
        kernel(grid=(3, 1, 1))


def test_a_grid_barrier_over_a_whole_h100():
    kernel = Kernel(
        """
        const int block = block_index<0>();
        if ((planted == 1 && block == 5) || (planted == 2 && thread == 0)) return;
        words[thread] = thread, out[256 * block + thread] = block;
        sync_grid();  // @grid
        const int next = out[256 * ((block + 1) % 132)] * 256 + words[255 - thread];
        sync_grid();
        out[256 * block + thread] = next;
        """,
        256,
        shared=128 << 10,
        grid=(132, 1, 1),
        cooperative=True,
    )
    assert np.array_equal(kernel().reshape(132, 256), np.roll(np.arange(132 * 256).reshape(132, 256), -1, 0)[:, ::-1])
    kernel.fails(grid=(9, 1, 1), at="grid", match="threads 0-255 wait at grid:1 for the grid's .* lacks 1 of 9 blocks")
    kernel.fails(planted=2, at="grid", match="after thread 0 has exited")
    with pytest.raises(SimulationError, match="all 133 blocks to run at once, and an H100 holds 132"):
        kernel(grid=(133, 1, 1))
    kernel.manner = {}
    kernel.fails(planted=0, at="grid", match="not cooperative")


def test_blocks_may_spin_on_later_ones_that_fit_beside_them():
    kernel = Kernel(
        """
        const int block = block_index<0>();
        int later = 0;
        if (thread == 0 && block < last) while (!(later = atomic_load<Order::acquire>(out + block + 1))) {}  // @spin
        sync_block();
        if (thread == 0) atomic_store<Order::release>(out + block, later + 1);
        """,
        32,
        "int last",
        shared=128 << 10,
    )
    assert np.array_equal(kernel(131, grid=(132, 1, 1))[:132], np.arange(132, 0, -1))
    kernel.fails(133, grid=(134, 1, 1), at="spin", match="^deadlock.*spins.*no room to start the other 2 blocks")
