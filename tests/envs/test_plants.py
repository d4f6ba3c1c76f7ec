"""What lies outside a run's own state: a plant that evaluation shares, wrappers' statistics and processes."""

import os
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.wrappers import NormalizeObservation, NormalizeReward, TransformReward, vector

from lightning_sac import TrainingError, UsageError
from lightning_sac.envs.make import make_one
from lightning_sac.envs.settings import GymSettings
from lightning_sac.envs.vector import Environments
from lightning_sac.training.environments import Opener
from tests.toys import Counter, fit, online, tiny, unit_box


class Rig(gym.Env):
    """A connection to a plant that counts its steps since it was reset."""

    observation_space, action_space = gym.spaces.Box(0, 99, (1,)), unit_box(1)

    def __init__(self, plant):
        self.plant = plant

    def reset(self, *, seed=None, options=None):
        self.plant[:] = 0
        return self.plant, {}

    def step(self, action):
        self.plant += 1
        return self.plant, 0.0, self.plant[0] == 9, False, {}


@pytest.mark.parametrize(
    ("separate", "limit", "whole"), [(False, None, True), (True, 50, True), (True, None, False)]
)
def test_validation_moves_no_plant_under_a_training_episode(separate, limit, whole):
    plant, settings = np.zeros(1, np.float32), {"eval_copies": 1, "max_episode_steps": limit}
    evaluated = (lambda: Rig(plant)) if separate else None
    data = online(lambda: Rig(plant), eval_env=evaluated, gym=settings, updates_per_epoch=4, eval_episodes=2)
    assert fit(tiny(backend="eager"), data, steps=16).callback_metrics["val/episode_length"] == 9
    table = data.replay.recording()
    states = table.observations["observation"][:, 0]
    assert (states[table.successor] == states[: table.num_rows] + 1).all()
    assert (states[table.episode_bounds()[:-1]] == 0).all()
    assert table.truncated.any() != whole


def several(wrapper=lambda env: env):
    return gym.vector.SyncVectorEnv([lambda: wrapper(Counter())] * 2)


@pytest.mark.parametrize(
    ("env", "name"),
    [
        (lambda: TransformReward(NormalizeObservation(Counter()), abs), "NormalizeObservation"),
        (lambda: NormalizeReward(Counter()), "NormalizeReward"),
        (lambda: vector.ClipReward(vector.NormalizeReward(several()), -1, 1), "NormalizeReward"),
        (lambda: vector.NormalizeObservation(several()), "NormalizeObservation"),
        (partial(several, NormalizeObservation), "NormalizeObservation"),
    ],
)
def test_running_statistics_are_refused_at_any_depth(env, name):
    with pytest.raises(UsageError, match=f"running statistics of {name}"):
        make_one(env, GymSettings())


def test_statistics_that_stand_still_are_a_transform_like_any_other():
    (env := NormalizeObservation(Counter())).update_running_mean = False
    assert make_one(lambda: env, GymSettings()) is env


def test_num_envs_beside_a_vector_environment_of_another_size_is_refused():
    with pytest.raises(UsageError, match=r"num_envs is 3.*its own 2"):
        Opener().open(several, 3, GymSettings(), training=True)


class Crashing(Counter):
    def __init__(self, crashes):
        super().__init__()
        self.crashes = crashes

    def step(self, action):
        return os._exit(139) if self.crashes else super().step(action)

    def close(self):
        Path("closed").touch()


@pytest.mark.filterwarnings("ignore:.*Calling `close` while waiting")
def test_a_crashed_process_is_named_and_the_others_are_closed():
    workers = gym.vector.AsyncVectorEnv([partial(Crashing, flag) for flag in (True, False)], context="fork")
    Path("closed").unlink()  # Gymnasium has made one to read its spaces.
    (envs := Environments(lambda: workers, 2, GymSettings(), training=True)).reset(0)
    with pytest.raises(TrainingError, match=r"failed at step 1.*process has ended"):
        envs.step(np.zeros((2, 1), np.float32))
    envs.close()
    assert Path("closed").exists()
