"""A time limit never lowers the discount."""

from dataclasses import replace
from functools import partial

import gymnasium as gym
import pytest

from lightning_sac import SAC, DataSpec, ReplayDataModule
from lightning_sac.envs.settings import GymSettings
from lightning_sac.envs.vector import Environments
from tests.toys import Batches, Counter, fit, last, logs, online, tiny


def pendulum(**gym):
    return ReplayDataModule(env="Pendulum-v1", random_steps=8, batch_size=4, gym=gym)


def trained(model, data, **options):
    fit(model, data, limit_val_batches=0, **{"steps": 1} | options)
    return model


def limited(env, *limits):
    for limit in limits:
        env = gym.wrappers.TimeLimit(env, limit)
    return env


@pytest.mark.parametrize(
    ("source", "settings", "limit"),
    [
        ("Pendulum-v1", {}, 200),
        ("Pendulum-v1", {"max_episode_steps": 700}, 700),
        ("Pendulum-v1", {"action_repeat": 3}, 67),
        (Counter, {}, None),
        (Counter, {"max_episode_steps": 30, "action_repeat": 2}, 15),
        (lambda: limited(Counter(), 40, 90), {}, 40),
        (lambda: limited(gym.make("Pendulum-v1"), 120), {}, 120),
        (partial(gym.make_vec, "Pendulum-v1", 2, "sync"), {}, 200),
        (lambda: gym.vector.SyncVectorEnv([Counter, lambda: limited(Counter(), 9)]), {}, None),
    ],
)
def test_the_time_limit_is_counted_in_the_policys_steps(source, settings, limit):
    assert Environments(source, 1, GymSettings(**settings), training=True).time_limit == limit


@pytest.mark.parametrize(("limit", "n_step"), [(100, 1), (101, 3)])
def test_the_time_limit_decides_the_steps_of_a_target_and_not_the_discount(limit, n_step):
    model = trained(tiny(), pendulum(max_episode_steps=limit))
    assert (model.settings.discount, model.hparams.discount, model.settings.n_step) == (0.99, 0.99, n_step)


def test_the_rewards_of_a_batch_are_summed_with_it():
    data = ReplayDataModule(env=partial(Counter, 50), random_steps=8, gym={"max_episode_steps": 50})
    trained(tiny(n_step=2), data, callbacks=[batches := Batches()])
    batch = batches.seen[0]
    first = batch.observation["observation"][:, 1] + 1
    assert batch.reward.tolist() == pytest.approx((first + 0.99 * (first + 1) * (batch.steps - 1)).tolist())


def test_a_model_that_was_built_from_spaces_takes_it_too():
    env = gym.make("Pendulum-v1")
    spec = DataSpec.from_spaces(env.observation_space, env.action_space)
    model = trained(tiny(spec=spec, base={"policy": lambda _: [0.0]}), pendulum(max_episode_steps=600))
    assert model.settings.discount == 0.995
    assert model.agent.reward_scale.horizon == pytest.approx(200)


def test_without_a_time_limit_or_an_environment_it_is_the_usual_one():
    assert trained(tiny(), ReplayDataModule(env=Counter, random_steps=8)).settings.discount == 0.99
    assert trained(tiny(), ReplayDataModule(dataset=logs())).settings.discount == 0.99


@pytest.mark.parametrize(("given", "stored"), [(0.9, 0.9), (None, 0.99)])
def test_a_stored_model_keeps_its_own(given, stored, tmp_path):
    path = last(fit(tiny(discount=given), pendulum(), tmp_path, steps=2, limit_val_batches=0))
    for model, options in ((SAC(discount=None), {"ckpt_path": path}), (SAC.load_from_checkpoint(path), {})):
        data = pendulum(max_episode_steps=50)
        assert trained(model, data, steps=3, **options).settings.discount == stored
        assert data._stream.window.discount == data._online.replay.writer.discount == stored


@pytest.mark.parametrize(("limit", "expected"), [(600, 0.995)])
def test_a_correction_looks_further_ahead_in_long_episodes(limit, expected):
    model = tiny(base={"policy": lambda observation: [0.0]})
    fit(model, online(gym={"max_episode_steps": limit}), steps=1, limit_val_batches=0)
    assert model.settings.discount == expected


def test_what_a_subclass_writes_into_its_settings_counts_as_chosen():
    class Patient(SAC):
        def __init__(self):
            super().__init__()
            self.settings = replace(self.settings, discount=0.999)

    assert trained(Patient(), pendulum()).settings.discount == 0.999
