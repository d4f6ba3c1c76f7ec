import numpy as np
import pytest

from lightning_sac import ReplayDataModule
from lightning_sac.envs.noise import held_noise
from tests.toys import Counter, fit, tiny


@pytest.mark.parametrize("longest", [1, 4])
def test_noise_is_standard_normal_and_held_for_lengths_that_fall_with_their_square(longest):
    noise = held_noise(3, 2, longest, np.random.default_rng(0))
    draws = np.stack([noise() for _ in range(6000)])
    assert (draws.mean(), draws.std()) == pytest.approx((0, 1), abs=0.03)
    changes = np.diff(draws[..., 0], axis=0) != 0
    lengths = np.concatenate([np.diff(np.flatnonzero(env)) for env in changes.T])
    weights = np.array([1, 1 / 4, 1 / 9, 1 / 16])[:longest]
    assert np.bincount(lengths)[1:] / len(lengths) == pytest.approx(weights / weights.sum(), abs=0.015)
    assert (changes[:, 0] != changes[:, 1]).any() == (longest > 1)


@pytest.mark.parametrize("hold", [1, 16])
def test_the_policy_explores_with_it(hold):
    data = ReplayDataModule(env=Counter, random_steps=4, batch_size=4)
    fit(tiny(actor={"noise_hold": hold, "output_init": 0.0, "lr": 0.0}), data, steps=30)
    repeats = (np.diff(data.replay.recording().actions[:, 0]) == 0).sum()
    assert repeats > 5 if hold > 1 else repeats == 0
