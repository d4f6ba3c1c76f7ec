"""Scripted demonstrations for gym-hil's PandaPickCube, with a sparse reward and the cube anywhere."""

from typing import Any

import gymnasium as gym
import numpy as np

from harness.logs import record_episode
from lightning_sac import ReplayBuffer
from lightning_sac.envs.wrappers import render_offscreen

ENV = "gym_hil:gym_hil/PandaPickCube-v0"
OPTIONS = {"random_block_position": True, "reward_type": "sparse", "reset_delay_seconds": 0}
STEP, NOISE = 0.025, 0.1
"""The metres that a full action moves the hand's target, and the deviation of the script's noise."""


def script(robot: Any) -> np.ndarray:
    """Go above the cube, go down, close the gripper and lift. A gripper command of 1 keeps it as it is."""
    cube, hand = (robot._data.sensor(name).data for name in ("block_pos", "2f85/pinch_pos"))
    closed = robot._data.joint("right_driver_joint").qpos[0] > 0.3
    grips = closed or np.linalg.norm(cube - hand) < 0.015
    height = 0.05 if closed else min(3 * np.linalg.norm((cube - hand)[:2]), 0.1)
    return np.append(0.3 * (cube + np.array([0, 0, height]) - hand) / STEP, 2 if grips else 0)


def demonstrate(episodes: int, seed: int, cameras: bool) -> ReplayBuffer:
    render_offscreen()
    env, rng = gym.make(ENV, image_obs=cameras, **OPTIONS), np.random.default_rng(seed)
    buffer, space = ReplayBuffer(100 * episodes), env.action_space

    def act(_: Any) -> np.ndarray:
        action = script(env.unwrapped).clip(space.low, space.high) + np.append(rng.normal(0, NOISE, 3), 0)
        return action.clip(space.low, space.high)

    for _ in range(episodes):
        record_episode(env, act, buffer)
    return buffer
