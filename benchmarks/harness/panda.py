"""Scripted demonstrations for gym-hil's PandaPickCube, with a sparse reward and the cube anywhere."""

from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np

from harness.logs import record_episode
from harness.robots import Shadowless, is_closed, script
from lightning_sac import ReplayBuffer
from lightning_sac.envs.wrappers import render_offscreen

ENV = "gym_hil:gym_hil/PandaPickCube-v0"
OPTIONS = {"random_block_position": True, "reward_type": "sparse", "reset_delay_seconds": 0}
NOISE = 0.1
"""The deviation of the script's noise."""
MISS, FAILURE_STEPS = 0.07, 40
"""The metres by which a failure misses the cube, and its length."""


def demonstrate(episodes: int, seed: int, cameras: bool, failures: int = 0) -> ReplayBuffer:
    """In the further `failures`, the script closes the gripper beside the cube, and lifts it empty."""
    render_offscreen()
    env, rng = gym.make(ENV, image_obs=cameras, **OPTIONS), np.random.default_rng(seed)
    env = Shadowless(env) if cameras else env
    buffer, space, robot = ReplayBuffer(100 * (episodes + failures)), env.action_space, env.unwrapped

    def noisy(action: np.ndarray) -> np.ndarray:
        action = action.clip(space.low, space.high) + np.append(rng.normal(0, NOISE, 3), 0)
        return action.clip(space.low, space.high)

    def fail(error: np.ndarray, _: Any) -> np.ndarray:
        return noisy(np.array([0, 0, 0.6, 2]) if is_closed(robot) else script(robot, error))

    for _ in range(episodes):
        record_episode(env, lambda _: noisy(script(robot)), buffer)
    for angle in rng.uniform(0, 2 * np.pi, failures):
        error = MISS * np.array([np.cos(angle), np.sin(angle), 0])
        record_episode(gym.wrappers.TimeLimit(env, FAILURE_STEPS), partial(fail, error), buffer)
    return buffer
