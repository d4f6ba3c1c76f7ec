"""Wild values, unusual units, and values that the critics cannot hold."""

import warnings
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from lightning_sac import SAC, DataSpec, ReplayBuffer, ReplayDataModule
from lightning_sac.algorithm.reward_estimate import estimate_rewards
from lightning_sac.core.batch import Batch, RewardSummary
from lightning_sac.core.distributed import DistributedContext
from lightning_sac.data.replay.transforms import BatchTransform
from lightning_sac.data.returns import RewardTracker, summarize_rewards
from lightning_sac.data.statistics import describe_rows
from lightning_sac.networks import CategoricalHead
from lightning_sac.networks.normalizers import ObservationNormalizer, RunningNormalizer
from lightning_sac.settings import NormalizationSettings
from tests.toys import Sampled, differing, fit, last, tiny, tiny_settings, trainer, unit_box, weights

STEPS, DISCOUNT = 1024, 0.9
ALONE = DistributedContext()


@contextmanager
def told(pattern):
    """The list gets the warnings that match."""
    found = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield found
    found += [str(warning.message) for warning in caught if pattern in str(warning.message)]


def online(rewards, terminated):
    tracker = RewardTracker([0.0])
    for step, (reward, ended) in enumerate(zip(rewards.tolist(), terminated.tolist(), strict=True)):
        tracker.add(0, reward, ended, DISCOUNT)
        if step == STEPS // 2:
            tracker = RewardTracker.from_state(tracker.state())
    return tracker.summary()


def own_loader(rewards, terminated):
    """Three passes, so that each row comes again."""
    seen, rng = RewardSummary(), np.random.default_rng(0)
    for rows in np.concatenate([rng.permutation(STEPS) for _ in range(3)]).reshape(-1, 64):
        state, reward, ended = (
            torch.tensor(column[rows]) for column in (np.arange(STEPS), rewards, terminated)
        )
        batch = Batch({"x": state}, torch.zeros(64, 1), reward, {"x": state}, ended, ended)
        seen = estimate_rewards(batch, DISCOUNT, seen)
    return seen


SUMMARIES = {"online": online, "offline": partial(summarize_rewards, discount=DISCOUNT), "own": own_loader}


@pytest.mark.parametrize("source", SUMMARIES)
@pytest.mark.parametrize("seed", range(12))
def test_a_few_wild_rewards_leave_the_summary_as_it_was_and_are_reported(source, seed):
    rng = np.random.default_rng(seed)
    unit, count = 10 ** rng.uniform(-6, 6), rng.integers(1, 6)
    rewards, terminated = unit * rng.normal(rng.choice([-2, 0, 2]), 1, STEPS), np.full(STEPS, seed % 3 == 0)
    clean = SUMMARIES[source](rewards, terminated)
    rows = [[0, STEPS - 1][seed % 2], *rng.integers(STEPS, size=count - 1)]
    rewards[rows] = unit * rng.choice([-1, 1], count) * 10 ** rng.uniform(3, 12, count)
    with told("is an outlier") as said:
        assert tuple(SUMMARIES[source](rewards, terminated)) == pytest.approx(tuple(clean), rel=0.15)
    assert len(said) == 1


@pytest.mark.parametrize("source", SUMMARIES)
@pytest.mark.parametrize(
    ("shaping", "reward", "times", "terminal"),
    [
        (0, 1, 1, False),
        (0, -1e6, 1, False),
        (0.01, 100, 1, True),
        (0.01, -100, 2, True),
        (0.01, 100, 6, False),
        (1, -1e4, 8, False),
    ],
)
@pytest.mark.parametrize("glitch", [False, True])
def test_sparse_and_recurring_rewards_count_in_full(source, shaping, reward, times, terminal, glitch):
    rewards, terminated = -shaping * np.random.default_rng(0).uniform(size=STEPS), np.zeros(STEPS, bool)
    rows = 100 * np.arange(1, times + 1)
    rewards[rows], terminated[rows] = reward, terminal
    if glitch and shaping:
        rewards[-5] = 1e12
    with told("is an outlier") as said:
        seen = SUMMARIES[source](rewards, terminated)
    assert seen.return_peak == pytest.approx(abs(reward), rel=0.01)
    assert source == "own" or len(said) == (glitch and shaping > 0)


def test_a_reward_that_turns_out_to_recur_counts_from_its_first_time():
    tracker, returns = RewardTracker([0.0]), [0.0]
    with told("outlier") as said:
        for reward in ([1.0] * 19 + [1000.0]) * 6:
            tracker.add(0, reward, False, 0.5)
            returns.append(returns[-1] / 2 + reward)
            seen = tracker.summary()
    assert tuple(seen) == pytest.approx((np.std(returns[1:]), max(returns), 1, 1000))
    assert ["recur" in message for message in said] == [False, True]


def buffer_of(states, rewards=0.0, terminated=False):
    rng, buffer = np.random.default_rng(0), ReplayBuffer(len(states))
    for row, reward in enumerate(np.broadcast_to(rewards, len(states) - 1)):
        buffer.add(states[row], rng.uniform(-1, 1, 2), reward, states[row + 1], terminated, False)
    return buffer


def uniform(rows=101):
    return np.random.default_rng(0).uniform(-1, 1, (rows, 3)).astype(np.float32)


class Rewards(SAC):
    largest = 0.0

    def update_networks(self, batch, update):
        self.largest = max(self.largest, float(batch.reward.max()))
        super().update_networks(batch, update)


class Glitch(gym.Wrapper):
    """Rewards are 1, and the third is a billion."""

    def __init__(self):
        super().__init__(Sampled(unit_box(3)))
        self.steps = 0

    def step(self, action):
        self.steps += 1
        observation, _, *rest = super().step(action)
        return observation, 1e9 if self.steps == 3 else 1.0, *rest


@pytest.mark.parametrize("source", SUMMARIES)
@pytest.mark.parametrize(("scaled", "expected"), [(True, 10), (False, 1e9)])
def test_the_learner_gets_a_wild_reward_clipped_unless_rewards_are_unscaled(source, scaled, expected):
    logs = buffer_of(uniform(), np.where(np.arange(100) == 50, 1e9, 1))
    loaders = {
        "online": {"datamodule": ReplayDataModule(env=Glitch, random_steps=30, batch_size=32)},
        "offline": {"datamodule": ReplayDataModule(logs, batch_size=64)},
        "own": {"train_dataloaders": DataLoader(logs, batch_size=20)},
    }
    settings = tiny_settings(critic={"bins": None, "scale_rewards": scaled}, discount=0.5)
    model = Rewards(spec=DataSpec.from_spaces(unit_box(3), unit_box(2)), **settings)
    torch.manual_seed(0)
    with told("is an outlier") as said:
        trainer(steps=8, limit_val_batches=0).fit(model, **loaders[source])
    assert model.largest == expected
    assert model.agent.reward_scale.value < 2
    assert said or not scaled


def test_a_resumed_run_goes_on_leaving_a_wild_reward_out(tmp_path):
    with told("is an outlier"):
        run = fit(tiny(), ReplayDataModule(env=Glitch, random_steps=30), tmp_path, 2, limit_val_batches=0)
        data = ReplayDataModule(env=partial(Sampled, unit_box(3)), random_steps=30)
        fit(model := tiny(), data, steps=17, ckpt_path=last(run), limit_val_batches=0)
    assert model.agent.reward_scale.value < 20


class Hundredfold(BatchTransform):
    def __call__(self, batch, generator):
        return batch._replace(reward=100 * batch.reward)


@pytest.mark.parametrize(
    ("settings", "reward", "transforms", "cause"),
    [
        ({"critic": {"scale_rewards": False}}, -1.0, [], "returns reach 63.4"),
        ({"critic": {"scale_rewards": False, "support": 100}}, -1.0, [], None),
        ({"critic": {"scale_rewards": False, "bins": None}}, 1e3, [], None),
        ({}, 1e6, [], None),
        ({"discount": 0.5}, 1.0, [Hundredfold], "a reward of size 100"),
        (
            {"temperature": {"initial": 100}, "critic": {"lr": 0.1, "norm": "none"}, "actor": {"std": 0.8}},
            0.0,
            [],
            "mean value has reached",
        ),
    ],
)
def test_values_beyond_the_support_are_reported_once(settings, reward, transforms, cause):
    torch.manual_seed(0)
    with told("support") as said:
        data = ReplayDataModule(buffer_of(uniform(), reward), batch_size=16, transforms=transforms)
        fit(tiny(**settings), data, steps=33)
    assert [cause in message for message in said] == ([True] if cause else [])


def test_rewards_are_scaled_to_the_support_of_a_given_head():
    head = {"class_path": CategoricalHead, "init_args": {"support": 2.0}}
    data = ReplayDataModule(buffer_of(uniform(), 10.0, terminated=True))
    fit(model := tiny(critic={"head": head}), data, steps=1)
    assert model.agent.reward_scale.value == 5


def stored_normalizer(states, method="mean_std"):
    recording = buffer_of(np.concatenate([states, states[:1]])).recording()
    spec = DataSpec(describe_rows(recording, np.arange(len(states))), (1,), [-1], [1])
    return ObservationNormalizer(spec, NormalizationSettings(method)).parts[0]


def running_normalizer(states):
    normalizer = RunningNormalizer(states.shape[1:])
    for rows in np.random.default_rng(0).integers(len(states), size=(20, 128)):
        normalizer.update(torch.tensor(states[rows]), ALONE)
    return normalizer


NORMALIZERS = {
    "mean_std": stored_normalizer,
    "min_max": partial(stored_normalizer, method="min_max"),
    "running": running_normalizer,
}


@pytest.mark.parametrize("method", NORMALIZERS)
@pytest.mark.parametrize("seed", range(8))
def test_neither_units_nor_wild_observations_change_the_features(method, seed):
    rng, plain = np.random.default_rng(seed), uniform(200)
    expected = NORMALIZERS[method](plain)(torch.tensor(plain))
    unit = 10 ** (rng.uniform(-10, 8) + rng.uniform(-2, 2, 3))
    states = np.float32(unit * (plain + rng.uniform(-1000, 1000, 3)))
    logged = states.copy()
    logged[rng.integers(200, size=seed % 4)] = unit * rng.choice([-1, 1], 3) * 10 ** rng.uniform(4, 20, 3)
    with told("has outliers") as said:
        normalizer = NORMALIZERS[method](logged)
    torch.testing.assert_close(normalizer(torch.tensor(states)), expected, rtol=0, atol=0.06)
    assert len(said) == (seed % 4 > 0 and method != "running")
    normalizer.update(torch.tensor(logged), ALONE)
    assert normalizer(torch.tensor(logged)).abs().max() <= 10


@pytest.mark.filterwarnings("error")
def test_flags_contacts_and_heavy_tails_are_no_outliers():
    rng = np.random.default_rng(0)
    rare = rng.uniform(size=(2, 2000)) < [[0.001], [0.02]]
    states = np.float32([rare[0], rare[1] * rng.lognormal(3, 1, 2000), rng.standard_t(4, 2000)]).T
    assert stored_normalizer(states).spread.tolist() == pytest.approx(states.std(0), rel=1e-4)
    rows = np.random.default_rng(0).integers(2000, size=20 * 128)
    assert running_normalizer(states).spread.tolist() == pytest.approx(states[rows].std(0), rel=1e-4)


def test_a_constant_is_only_shifted_and_an_overflow_is_reported():
    states = np.float32(uniform() * [1, 0, 1e-17] + [0, 0.3, 0])
    assert running_normalizer(states).spread[1:].tolist() == [1, 1]
    with pytest.warns(UserWarning, match="too large to be normalised"):
        running_normalizer(uniform() * np.float32(1e25))


@pytest.mark.parametrize(("jitter", "seen_as"), [(0, 0), (1e-5, 5)])
def test_a_joint_that_stood_still_is_clipped_until_the_model_trains_on_its_motion(jitter, seen_as, tmp_path):
    states = np.float32(uniform() * [1, 1, jitter] + [0, 0, 0.3])
    fit(model := tiny(actor={"output_init": None}), ReplayDataModule(buffer_of(states)), steps=3)
    moved = np.float32([[0, 0, 0.31], [0, 0, 500]])
    assert model.encode(moved)[:, 2].tolist() == pytest.approx([seen_as] * 2)
    assert model.to_policy()(moved) == pytest.approx(model(moved).numpy(), abs=1e-5)

    data = ReplayDataModule(env=partial(Sampled, unit_box(3)), random_steps=50)
    fit(model, data, steps=1, limit_val_batches=0)
    near, far = model.encode(np.float32([[0, 0, 0.4], [0, 0, 0.8]]))[:, 2]
    assert far / near == pytest.approx(5, rel=1e-3)


def test_a_spec_without_a_reach_clips_nothing():
    """That is how earlier releases stored it."""
    features = describe_rows(buffer_of(uniform()).recording(), np.arange(100))
    spec = DataSpec({key: replace(f, reach=None) for key, f in features.items()}, (2,), [-1] * 2, [1] * 2)
    assert tiny(spec=replace(spec, mode="offline")).encode([100.0, 0, 0])[0] > 100


def test_a_run_with_outliers_resumes_exactly(tmp_path):
    def run(steps, root=None, ckpt_path=None):
        torch.manual_seed(0)
        states = uniform()
        states[7] = 1e8
        data = ReplayDataModule(buffer_of(states, np.where(np.arange(100) == 50, 1e9, 1)), batch_size=32)
        with told("outlier"):
            return fit(tiny(), data, root, steps, ckpt_path)

    resumed = run(20, ckpt_path=last(run(7, tmp_path)))
    assert not differing(weights(resumed.lightning_module), weights(run(20).lightning_module))


def test_a_run_on_an_own_loader_with_outliers_resumes_exactly(tmp_path):
    def run(steps, root=None, ckpt_path=None):
        torch.manual_seed(0)
        loader = DataLoader(buffer_of(uniform(), np.where(np.arange(100) == 10, 1e9, 1)), batch_size=20)
        model = tiny(spec=DataSpec.from_spaces(unit_box(3), unit_box(2)))
        with told("outlier"):
            trainer(root, steps, limit_val_batches=0).fit(model, loader, ckpt_path=ckpt_path)
        return model

    resumed = run(20, ckpt_path=last(run(5, tmp_path).trainer))
    assert not differing(weights(resumed), weights(run(20)))
