"""A short campaign. `python -m tests.fuzz` runs longer ones."""

from .generator import SHARED_BYTES
from .outcome import summary
from .workers import campaign


def test_random_kernels_match_the_reference():
    outcomes = dict(campaign(range(30), list(SHARED_BYTES)))
    assert all(outcome.verdict == "passed" for outcome in outcomes.values()), summary(outcomes)
