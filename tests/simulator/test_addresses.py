"""Accesses that are out of range or misaligned. Each kernel runs with a good `at` first."""

import pytest

from .harness import Kernel, TensorMap, random_words

LOAD = "barrier_arrive_expect(barriers, 64), tma_load({}, map, barriers, {}), barrier_wait(barriers, 0)"
STORE = "tma_store(map, {}, {}), tma_store_commit(), tma_store_wait<0>()"
WGMMA = "wgmma<8, float, half, half, false, false>(c, 0ull, at / 16, false), wgmma_commit(), wgmma_wait<0>()"


@pytest.mark.parametrize(
    ("threads", "statement", "good", "bad", "cause"),
    [
        (1, "out[0] = in_range(at, 10)", 9, [10, -1], r"^out of range.*index -?\d+ on an axis of 10 elements"),
        (1, "out[0] = words[at]", 1023, [1024, -1, 1 << 24], "^out of range.*a read .* the block has 4096 bytes"),
        (1, "words[at] = 1", 1023, [1024], "^out of range.*a write of thread 0 touches 4 bytes at offset 4096"),
        (1, "atomic_add(words + at, 1)", 0, [1024], "^out of range.*an atomic"),
        (1, "cp_async<16>(bytes + at, in)", 4080, [4096], "^out of range.*a cp.async"),
        (1, "cp_async<4>(at ? out : words, in)", 0, [1], "^out of range.*outside shared memory"),
        (1, LOAD.format("bytes + at", 0), 128, [4096], "^out of range.*a TMA load"),
        (1, STORE.format("bytes", "at"), 4, [-4], "^out of range.*a TMA store starts at coordinate -4"),
        (128, WGMMA, 1024, [4000], "^out of range.*a WGMMA"),
        (1, "move<16>(bytes + at, in)", 16, [8], "^misaligned.*16 bytes at once in shared memory, 8 bytes past"),
        (1, "move<8>(bytes, in + at)", 2, [1], "^misaligned.*8 bytes at once in global or local memory"),
        (1, "*reinterpret_cast<u32 *>(bytes + at) = 1", 4, [2], "^misaligned.*4 bytes at once"),
        (1, "cp_async<8>(bytes + at, in)", 8, [4], "^misaligned.*a cp.async .* not a multiple of 8"),
        (1, "cp_async<16>(bytes, in + at)", 4, [2], "^misaligned.*global"),
        (1, LOAD.format("bytes + at", 0), 128, [64], "^misaligned.*a TMA load .* not a multiple of 128"),
        (1, LOAD.format("bytes", "at"), 4, [1, -2], "^misaligned.*a TMA load starts at element"),
        (1, "barrier_init(reinterpret_cast<u64 *>(bytes + at), 1)", 8, [4], "^misaligned.*an mbarrier"),
        (32, "ldmatrix<4, false>(four, bytes + at * lane)", 16, [8], "^misaligned.*an ldmatrix of thread 1"),
        (32, "stmatrix(bytes + at * lane, four)", 16, [24], "^misaligned.*an stmatrix of thread 1"),
    ],
)
def test_bad_address(threads, statement, good, bad, cause):
    kernel = Kernel(
        f"""
        float c[4];
        u32 four[4] = {{}};
        if (thread == 0) barrier_init(barriers, 1);
        {statement};  // @access
        out[thread] = 1;
        """,
        threads,
        "Map map, int *in, int at",
        shared=4096,
    )
    values = random_words(64)
    tensor = TensorMap(values, (16,))
    assert kernel(tensor, values, good).all()
    for at in bad:
        kernel.fails(tensor, values, at, at="access", match=cause)
