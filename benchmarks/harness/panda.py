"""Scripted demonstrations for gym-hil's PandaPickCube, with a sparse reward and the cube anywhere."""

from typing import Any

import gymnasium as gym
import numpy as np

from harness.logs import record_episode
from harness.robots import Shadowless, script
from lightning_sac import ReplayBuffer
from lightning_sac.envs.wrappers import render_offscreen

ENV = "gym_hil:gym_hil/PandaPickCube-v0"
OPTIONS = {"random_block_position": True, "reward_type": "sparse", "reset_delay_seconds": 0}
NOISE = 0.1
"""The deviation of the script's noise."""


def demonstrate(episodes: int, seed: int, cameras: bool) -> ReplayBuffer:
    render_offscreen()
    env, rng = gym.make(ENV, image_obs=cameras, **OPTIONS), np.random.default_rng(seed)
    env = Shadowless(env) if cameras else env
    buffer, space = ReplayBuffer(100 * episodes), env.action_space

    def act(_: Any) -> np.ndarray:
        action = script(env.unwrapped).clip(space.low, space.high) + np.append(rng.normal(0, NOISE, 3), 0)
        return action.clip(space.low, space.high)

    for _ in range(episodes):
        record_episode(env, act, buffer)
    return buffer
