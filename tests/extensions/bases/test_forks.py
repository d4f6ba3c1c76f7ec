"""Only two equally good ways of a continuous action make a fork, at which the rewards change little."""

import numpy as np
import pytest

from lightning_sac import ReplayBuffer, ReplayDataModule


@pytest.mark.parametrize(
    ("bonus", "penalty", "discrete", "forks"),
    [(0, 0, [], True), (0, 0, [0], False), (1, 0, [], False), (1, -2000, [], False), (1, -2000, [0], False)],
)
def test_choices_and_unequal_ways_are_no_fork(bonus, penalty, discrete, forks):
    buffer = ReplayBuffer(600)
    for row in range(600):
        way, state = row % 2, np.float32([row % 3])
        buffer.add(state, np.float32([way]), 1 + way * (bonus + penalty * (row < 10)), state, True, False)
    data = ReplayDataModule(buffer, discrete_actions=discrete)
    data.setup("fit")
    assert data.spec.forks == forks
