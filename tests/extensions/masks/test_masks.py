"""Masks outside the observation: in `info`, or from `action_masks()`."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

from lightning_sac import ReplayBuffer, TrainingError, UsageError
from lightning_sac.cli import main
from lightning_sac.envs.settings import GymSettings
from lightning_sac.envs.vector import Environments
from tests.toys import fit, online, tiny, unit_box


class Machines(gym.Env):
    """Two arms must each choose the one free machine. `source` says how that is told."""

    action_space = spaces.MultiDiscrete([3, 3])

    def __init__(self, source="info"):
        self.source, self.observation_space = source, unit_box(1)
        if source == "method":
            self.action_masks = lambda: [bool(free) for free in np.concatenate(self.free)]
        if source == "key":
            self.observation_space = spaces.Dict(x=unit_box(1), mask=spaces.MultiBinary(6))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.observe()

    def step(self, action):
        assert all(free[choice] for free, choice in zip(self.free, action, strict=True))
        self.t += 1
        observation, info = self.observe()
        return observation, 1.0, False, self.t == 4, info

    def observe(self):
        self.free = tuple(np.eye(3, dtype=np.int8)[self.np_random.integers(3, size=2)])
        infos = {"info": {"action_mask": self.free}, "short": {"action_mask": self.free[0]}}
        infos["late"] = infos["info"] if self.t else {}
        return self.observation_space.sample(), infos.get(self.source, {})


@pytest.mark.parametrize("source", ["info", "method"])
def test_training_evaluation_and_the_policy_keep_to_it(source):
    data = online(lambda: gym.wrappers.TimeLimit(Machines(source), 3), num_envs=2, updates_per_epoch=3)
    model = tiny(backend="eager")
    assert fit(model, data, steps=3).callback_metrics["val/return"] == 3
    policy, state = model.to_policy(), np.float32([0])
    assert policy(state, action_mask=([0, 0, 1], [0, 1, 0])).tolist() == [2, 1]
    with pytest.raises(UsageError, match="no action_mask"):
        policy(state)
    assert list(policy.spec.observations) == ["action_mask", "observation"]


def test_collect_records_it():
    main(["collect", "logs.h5", f"--env={__name__}:Machines", "--steps=12"])
    for row in ReplayBuffer.load("logs.h5"):
        assert np.asarray(row["observation"]["action_mask"]).reshape(2, 3).argmax(1).tolist() == list(
            row["action"]
        )


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (partial(Machines, "key"), "mask may be an action mask"),
        (partial(Machines, "short"), "3 values; expected one for each of 6"),
        (partial(Machines, "late"), r"reset\(\) must too"),
        (lambda: gym.vector.SyncVectorEnv([partial(Machines, "method")]), "vector environment must have"),
    ],
)
def test_one_that_is_unclear_is_refused_unless_masks_are_off(env, message):
    def step(masks):
        envs = Environments(env, 1, GymSettings(masks=masks), training=True)
        envs.reset(0)
        bare = getattr(envs.original, "envs", [envs.original])[0].unwrapped
        return envs.step(np.argmax(bare.free, 1)[None])

    with pytest.raises((UsageError, TrainingError), match=message):
        step(masks=True)
    assert "action_mask" not in step(masks=False).observation
