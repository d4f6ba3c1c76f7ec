"""Wild values, unusual units, and values that the critics cannot hold."""

import warnings
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from lightning_sac import SAC, DataSpec, ReplayBuffer, ReplayDataModule, UsageError
from lightning_sac.core.distributed import DistributedContext
from lightning_sac.data.replay.transforms import BatchTransform
from lightning_sac.data.rewards import RewardSizes, RewardTracker, summarize_rewards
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


@pytest.mark.parametrize("seed", range(12))
def test_every_reward_counts_in_the_summary_online_and_offline(seed):
    rng = np.random.default_rng(seed)
    rewards, terminated = rng.normal(rng.choice([-2, 0, 2]), 1, STEPS), rng.uniform(size=STEPS) < 0.05
    rewards[rng.integers(STEPS, size=seed % 6)] = rng.choice([-1, 1], seed % 6) * 10 ** rng.uniform(2, 4)
    tracker, returns = RewardTracker([0.0]), [0.0]
    for step, (reward, ended) in enumerate(zip(rewards.tolist(), terminated.tolist(), strict=True)):
        returns.append(reward + DISCOUNT * returns[-1] * (not terminated[step - 1]))
        tracker.add(0, reward, ended, DISCOUNT)
        if step == STEPS // 2:
            tracker = RewardTracker.from_state(tracker.state())
    expected = np.std(returns[1:]), np.abs(returns).max(), rewards.min(), rewards.max()
    assert tuple(tracker.summary()) == pytest.approx(expected)
    assert tuple(summarize_rewards(rewards, terminated, DISCOUNT)) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("rewards", "is_held"),
    [
        ([0.0] * 99 + [1e9], True),
        ([1e-20] * 99 + [1.0], True),
        ([1e-3] * 99 + [-9999.0], True),
        ([0.5] + [3e7] * 99, True),
        (list(np.geomspace(1, 1e9, 100)), True),
        ([0.5] * 99 + [-1e5], False),
        ([3e38] + [40.0] * 97 + [3e38] * 2, False),
    ],
)
def test_only_rewards_that_would_hide_all_others_are_refused(rewards, is_held):
    with nullcontext() if is_held else pytest.raises(UsageError, match=f"row {np.abs(rewards).argmax()} is"):
        RewardSizes().add_all(np.array(rewards), "row {}".format).refuse_gap()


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


class Jackpot(gym.Wrapper):
    """Rewards are 1, but for the third."""

    def __init__(self, size):
        super().__init__(Sampled(unit_box(3)))
        self.steps, self.size = 0, size

    def step(self, action):
        self.steps += 1
        observation, _, *rest = super().step(action)
        return observation, self.size if self.steps == 3 else 1.0, *rest


def with_jackpot(source, size):
    logs = buffer_of(uniform(), np.where(np.arange(100) == 50, size, 1))
    loaders = {
        "online": {
            "datamodule": ReplayDataModule(env=partial(Jackpot, size), random_steps=30, batch_size=32)
        },
        "offline": {"datamodule": ReplayDataModule(logs, batch_size=64)},
        "own": {"train_dataloaders": DataLoader(logs, batch_size=20)},
    }
    model = Rewards(spec=DataSpec.from_spaces(unit_box(3), unit_box(2)), **tiny_settings(n_step=1))
    torch.manual_seed(0)
    trainer(steps=17, limit_val_batches=0).fit(model, **loaders[source])
    return model


@pytest.mark.parametrize("source", ["online", "offline", "own"])
def test_a_rare_large_reward_reaches_the_critics_whole_and_fits_their_support(source):
    model = with_jackpot(source, 5000.0)
    assert model.largest == 5000 <= 5 * model.agent.reward_scale.value


@pytest.mark.parametrize(
    ("source", "place"), [("online", "step 3 "), ("offline", "row 50"), ("own", "row 10 of batch 2")]
)
def test_a_reward_that_the_critics_cannot_hold_is_named(source, place):
    with pytest.raises(UsageError, match=rf"{place}.*1e\+09"):
        with_jackpot(source, 1e9)


def test_a_choice_with_rare_accidents_is_valued_at_its_mean():
    buffer, state = ReplayBuffer(200), np.zeros(1, np.float32)
    for row in range(200):
        buffer.add(state, [row % 2], -1000.0 if row in (1, 3) else row % 2, state, True, False)
    torch.manual_seed(0)
    model = tiny(critic={"lr": 0.02}, offline={"cloning": 0})
    fit(model, ReplayDataModule(buffer, discrete_actions=[0]), steps=300)
    safe, risky = model.q_values(np.zeros((2, 1)), [0, 1]).mean(0).tolist()
    assert (safe, risky) == pytest.approx((0, -19), abs=8)
    assert model.to_policy()(state) == 0


class Hundredfold(BatchTransform):
    def __call__(self, batch, generator):
        return batch._replace(reward=100 * batch.reward)


def test_the_scale_covers_the_rewards_of_a_transform():
    data = ReplayDataModule(buffer_of(uniform(), 1.0, terminated=True), transforms=[Hundredfold])
    fit(model := tiny(), data, steps=1)
    assert model.agent.reward_scale.value == 100 / 5


@pytest.mark.parametrize(
    ("critic", "reward", "fits"),
    [({}, -1.0, False), ({"support": 100}, -1.0, True), ({"bins": None}, 1e3, True)],
)
def test_unscaled_returns_beyond_the_support_are_refused(critic, reward, fits):
    with nullcontext() if fits else pytest.raises(UsageError, match=r"returns reach 63\.4"):
        fit(
            tiny(critic=critic | {"scale_rewards": False}),
            ReplayDataModule(buffer_of(uniform(), reward)),
            steps=1,
        )


def test_an_entropy_bonus_beyond_the_support_is_reported_once():
    torch.manual_seed(0)
    model = tiny(temperature={"initial": 100}, critic={"lr": 0.1, "norm": "none"}, actor={"std": 0.8})
    with told("mean value has reached") as said:
        fit(model, ReplayDataModule(buffer_of(uniform()), batch_size=16), steps=33)
    assert len(said) == 1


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
    expected = [*(states.max(0) - states.mean(0))[:2] / 5, states[:, 2].std()]
    assert stored_normalizer(states).spread.tolist() == pytest.approx(expected, rel=1e-4)
    rows = np.random.default_rng(0).integers(2000, size=20 * 128)
    assert running_normalizer(states).spread.tolist() == pytest.approx(states[rows].std(0), rel=1e-4)


@pytest.mark.parametrize("method", ["mean_std", "min_max"])
@pytest.mark.parametrize("flickers", [0, 0.02])
def test_a_sensor_that_ticked_once_cannot_swamp_the_others(method, flickers):
    states = np.float32(20 + 0.01 * (np.random.default_rng(0).uniform(size=(5000, 1)) < flickers))
    states[77] = 20.1
    normalizer = stored_normalizer(states, method)
    normalizer.update(torch.tensor(states), ALONE)
    assert normalizer(torch.tensor([[20.1], [25], [0]])).abs().max() < 7.6


def test_a_constant_is_only_shifted_and_an_overflow_is_reported():
    states = np.float32(uniform() * [1, 0, 1e-17] + [0, 0.3, 0])
    assert running_normalizer(states).spread[1:].tolist() == [1, 1]
    with pytest.raises(UsageError, match="too large to be normalised"):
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
        data = ReplayDataModule(buffer_of(states, np.where(np.arange(100) == 50, 1e3, 1)), batch_size=32)
        with told("outlier"):
            return fit(tiny(), data, root, steps, ckpt_path)

    resumed = run(20, ckpt_path=last(run(7, tmp_path)))
    assert not differing(weights(resumed.lightning_module), weights(run(20).lightning_module))


def test_a_run_on_an_own_loader_with_outliers_resumes_exactly(tmp_path):
    def run(steps, root=None, ckpt_path=None):
        torch.manual_seed(0)
        loader = DataLoader(buffer_of(uniform(), np.where(np.arange(100) == 10, 1e3, 1)), batch_size=20)
        model = tiny(spec=DataSpec.from_spaces(unit_box(3), unit_box(2)))
        trainer(root, steps, limit_val_batches=0).fit(model, loader, ckpt_path=ckpt_path)
        return model

    resumed = run(20, ckpt_path=last(run(5, tmp_path).trainer))
    assert not differing(weights(resumed), weights(run(20)))
