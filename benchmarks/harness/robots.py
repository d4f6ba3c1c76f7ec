"""Environments for the actor's benchmarks. Nothing here imports Lightning."""

import os
import time
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

STEP = 0.025
"""The metres that a full action moves the target of the Panda's hand."""


class Filmed(gym.Env):
    """Two cameras of 96x96 that show noise. As it closes, it writes the time of each step to `path`."""

    camera = spaces.Box(0, 255, (96, 96, 3), np.uint8)
    observation_space = spaces.Dict(front=camera, wrist=camera, joints=spaces.Box(-1, 1, (7,)))
    action_space = spaces.Box(-1, 1, (4,))

    def __init__(self, path: str) -> None:
        self.path, self.times = path, []

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        return self.observation_space.sample(), {}

    def step(self, action: np.ndarray) -> Any:
        self.times.append(time.monotonic())
        return self.observation_space.sample(), float(action[0]), False, False, {}

    def close(self) -> None:
        np.save(self.path, self.times)


class Counting(gym.Env):
    """Observes its process and the number of its steps, and keeps that number in the file `steps-PROCESS`."""

    observation_space, action_space = spaces.Box(0, np.inf, (2,)), spaces.Box(-1, 1, (1,))
    steps = 0

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        return np.float32([os.getpid(), self.steps]), {}

    def step(self, action: np.ndarray) -> Any:
        self.steps += 1
        with Path(f"steps-{os.getpid()}").open("ab") as file:
            file.write(b".")
        return self.reset()[0], float(action[0]), self.steps % 23 == 0, False, {}


def is_closed(robot: Any) -> bool:
    return robot._data.joint("right_driver_joint").qpos[0] > 0.3


def script(robot: Any, error: np.ndarray | float = 0.0) -> np.ndarray:
    """Go above the cube, go down, close the gripper and lift. It aims `error` metres beside the cube."""
    cube, hand = robot._data.sensor("block_pos").data + error, robot._data.sensor("2f85/pinch_pos").data
    closed = is_closed(robot)
    grips = closed or np.linalg.norm(cube - hand) < 0.015
    height = 0.05 if closed else min(3 * np.linalg.norm((cube - hand)[:2]), 0.1)
    return np.append(0.3 * (cube + np.array([0, 0, height]) - hand) / STEP, 2 if grips else 0)


class Helped(gym.Wrapper):
    """A scripted person for the Panda. In every second episode, it takes over after 30 steps."""

    episodes = 0

    def reset(self, **options: Any) -> Any:
        self.episodes, self.steps = self.episodes + 1, 0
        return self.env.reset(**options)

    def step(self, action: np.ndarray) -> Any:
        self.steps += 1
        if helps := self.steps > 30 and self.episodes % 2 == 0:
            action = script(self.unwrapped).clip(self.action_space.low, self.action_space.high)
        *result, info = self.env.step(action)
        return *result, info | {"is_intervention": helps, "teleop_action": action}


class Shadowless(gym.Wrapper):
    """The Panda's cameras without shadows and multisampling, which take nine tenths of OSMesa's time."""

    def __init__(self, env: gym.Env) -> None:
        import mujoco

        super().__init__(env)
        robot = env.unwrapped
        robot._viewer.close()
        robot.model.vis.quality.offsamples = 0
        robot._viewer = mujoco.Renderer(robot.model, robot._viewer.height, robot._viewer.width)
        robot._viewer.scene.flags[mujoco.mjtRndFlag.mjRND_SHADOW] = False


class Unmeasured(gym.Wrapper):
    """A Panda that cannot tell success. It gives no reward, and goes on once the cube is lifted."""

    def step(self, action: np.ndarray) -> Any:
        observation, _, terminated, truncated, info = self.env.step(action)
        lifted = info.pop("succeed")
        return observation, 0.0, terminated and not lifted, truncated, info
