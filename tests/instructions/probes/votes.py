"""Probes of the instructions that poll a warp, print, and stop a kernel."""

import numpy as np

from ..probe import Probe, poisoned, random_below

THREADS = 56  # the last warp is short


def probes():
    values = random_below(3, "votes", THREADS).astype(np.uint64)
    values |= random_below(2, "upper halves", THREADS).astype(np.uint64) << np.uint64(32)
    narrow = values.astype(np.uint32)
    calls = {
        "ballot": ("ballot(u32(x), mask)", np.broadcast_to(narrow != 0, (THREADS, THREADS))),
        "match-32": ("match_bits(u32(x), mask)", narrow[:, None] == narrow),
        "match-64": ("match_bits(x, mask)", values[:, None] == values),
    }
    t = np.arange(THREADS)
    for name, (call, agree) in calls.items():
        for group in (32, 8):
            code = f"""
                const int t = thread_index();
                const u64 x = static_cast<u64 *>(values)[t];
                const u32 mask = ~0u >> (32 - {group}) << t % 32 / {group} * {group};
                static_cast<u32 *>(out)[t] = {call};"""
            expected = ((agree & (t[:, None] // group == t // group)) @ (1 << t % 32)).astype(np.uint32)
            out = poisoned(THREADS, dtype=np.uint32)
            yield Probe(f"{name}-by-{group}", code, out, {"values": values}, threads=THREADS, expected=expected)

    for name, test in [("assertion_holds", "thread_index() < 0"), ("assertion_fails", "thread_index() == 5")]:
        code = f'if ({test}) fail_assertion("probe", "votes.py", 1);\nprint("%s", "");'
        yield Probe(name, code, poisoned(1), threads=32)
