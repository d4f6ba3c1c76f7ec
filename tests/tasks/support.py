"""Environments with choices, goals and hidden state, and what their tests share."""

import gymnasium as gym
import numpy as np
import onnxruntime
from gymnasium import spaces

from tests.toys import unit_box

WORKBENCH = "LightningSAC/Workbench-v0"
ACTION_SPACES = {
    "discrete": spaces.Discrete(3, start=-1),
    "multi": spaces.MultiDiscrete([[2, 3], [1, 4]], start=[[0, 5], [2, -2]]),
    "binary": spaces.MultiBinary(3),
    "dict": spaces.Dict(tool=spaces.Discrete(3, start=1), force=spaces.Box(0, 5, (2,))),
    "nested": spaces.Tuple(
        [spaces.Dict(b=spaces.MultiBinary(2), a=spaces.Box(-3, 3, (1, 2), np.float64)), spaces.Discrete(2)]
    ),
}


class Strict(gym.Env):
    """Observes (episode, t), and refuses an action that its space does not contain."""

    observation_space = spaces.Box(0, np.inf, (2,), np.float32)

    def __init__(self, kind="dict", length=5):
        self.action_space, self.length, self.episode = ACTION_SPACES[kind], length, -1

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.episode, self.t = self.episode + 1, 0
        return np.float32([self.episode, 0]), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        self.t += 1
        reward = float(spaces.flatten(self.action_space, action)[0])
        return np.float32([self.episode, self.t]), reward, False, self.t == self.length, {}


class Line(gym.Env):
    """Walks one unit to the right on each step, from 100 times the episode's number. Its goal is far away."""

    position = spaces.Box(-np.inf, np.inf, (1,), np.float32)
    observation_space = spaces.Dict(observation=position, achieved_goal=position, desired_goal=position)
    action_space, episodes = unit_box(1), 0

    def __init__(self, length=6, moves_every=1):
        self.length, self.moves_every = length, moves_every

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        Line.episodes += 1
        self.speed, self.x, self.t = Line.episodes % self.moves_every == 0, 100.0 * Line.episodes, 0
        return self.observe(), {}

    def step(self, action):
        self.x, self.t = self.x + self.speed, self.t + 1
        seen = self.observe()
        reward = self.compute_reward(seen["achieved_goal"], seen["desired_goal"], {})
        return seen, float(reward), False, self.t == self.length, {"is_success": self.t == 2}

    def observe(self):
        values = {"observation": self.t, "achieved_goal": self.x, "desired_goal": -50}
        return {key: np.float32([value]) for key, value in values.items()}

    def compute_reward(self, achieved, desired, info):
        return -(np.linalg.norm(achieved - desired, axis=-1) > 0.5).astype(float)


def onnx_outputs(policy, observation, folder):
    """By name, for a batch of observations."""
    policy.export(path := folder / "policy.onnx", overwrite=True)
    session = onnxruntime.InferenceSession(path)
    assert {node.name for node in session.get_inputs()} == observation.keys()
    names = [node.name for node in session.get_outputs()]
    return dict(zip(names, session.run(None, observation), strict=True))
