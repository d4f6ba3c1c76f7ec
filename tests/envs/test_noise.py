import numpy as np
import pytest

from lightning_sac import DataSpec, ReplayDataModule
from lightning_sac.envs.noise import HeldNoise, RandomActions
from tests.toys import Counter, fit, tiny, unit_box


@pytest.mark.parametrize("longest", [1, 4])
def test_noise_is_standard_normal_and_held_for_lengths_that_fall_with_their_square(longest):
    noise = HeldNoise(3, 2, longest, np.random.default_rng(0))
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
    repeats = (np.diff(data.replay.recording().actions[4:, 0]) == 0).sum()
    assert repeats > 5 if hold > 1 else repeats == 0


@pytest.mark.parametrize("hold", [1, None])
def test_the_warm_up_holds_its_actions_and_they_stay_uniform(hold):
    data = ReplayDataModule(env="Pendulum-v1", random_steps=3000, batch_size=4)
    fit(tiny(actor={"warm_up_hold": hold}), data, steps=1, limit_val_batches=0)
    actions = data.replay.recording().actions[:3000, 0]
    # A hold of up to 64 steps lasts 2.9 on average.
    assert (np.diff(actions) != 0).mean() == pytest.approx(1 if hold else 1 / 2.9, abs=0.07)
    assert np.histogram(actions, 2, (-2, 2))[0] / 3000 == pytest.approx([0.5, 0.5], abs=0.12)


def test_one_element_at_a_time_is_held_and_each_has_its_turn():
    spec = DataSpec.from_spaces(unit_box(1), unit_box(3))
    random = RandomActions(2, spec, 64, np.random.default_rng(0))
    repeats = np.diff([random({}, 2) for _ in range(3000)], axis=0) == 0
    assert repeats.sum(2).max() == 1
    assert repeats.mean((0, 1)) == pytest.approx([(1 - 1 / 2.9) / 3] * 3, abs=0.07)
