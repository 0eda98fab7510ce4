"""A few of the faults that `make soak` inflicts by the hundred."""

import pytest

from tests.soak import BRIEF, Soak


@pytest.mark.heavy
def test_a_short_soak(lab, dense):
    soak = Soak(lab, dense, seed=1)
    soak.run([*BRIEF, "kill"])
    assert soak.tally.total() == len(BRIEF) + 1
