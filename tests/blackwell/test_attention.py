"""examples/hand_scheduled/blackwell_attention.py, and that the simulator misses none of its waits."""

import pytest
import torch

import pytile
from examples.hand_scheduled.blackwell_attention import SETTINGS, blackwell_attention
from pytile.ops import reference
from tests.explicit.examples import FOLDER
from tests.frontend.snippets import execute
from tests.ops.comparison import assert_rounded, randn

SOURCE = (FOLDER / "blackwell_attention.py").read_text()
WAITS = [line.strip() for line in SOURCE.splitlines() if "T.barrier_wait(" in line]


@pytest.mark.parametrize(
    ("length", "heads", "kv_heads", "dim", "causal", "stages", "configs"),
    [(600, 1, 1, 128, False, 2, SETTINGS), (420, 4, 2, 64, True, 3, SETTINGS), (5, 2, 1, 128, True, 2, {})],
)
def test_against_torch(sm_100a, length, heads, kv_heads, dim, causal, stages, configs):
    q, k, v = (randn(2, length, count, dim) for count in (heads, kv_heads, kv_heads))
    k[:, -1] *= 8  # so that some peaks move late
    out = torch.full_like(q, torch.nan)
    sm_100a.run(
        blackwell_attention(2, length, heads, kv_heads, dim, causal, stages), q, k, v, out, pass_configs=configs
    )
    assert_rounded(out, reference.attention(q, k, v, causal=causal))
    (usage,) = sm_100a.kernel.build().usage.values()
    assert not sm_100a.warnings and not usage.stack_bytes and "UTCHMMA" in sm_100a.machine_code()


@pytest.mark.parametrize("wait", WAITS)
def test_no_wait_can_be_left_out(wait):
    mutant = execute(SOURCE.replace(wait, "pass"), __name__="mutant")["blackwell_attention"](1, 640, 1, 1, 32)
    kernel = pytile.compile(mutant, target="sm_100a", pass_configs=SETTINGS)
    with pytest.raises(pytile.SimulationError):
        kernel(*torch.zeros(4, 1, 640, 1, 32, dtype=torch.bfloat16))
