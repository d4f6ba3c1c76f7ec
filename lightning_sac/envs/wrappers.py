"""Checking an environment, holding its actions, and seeing through `render()`."""

import os
import sys
from collections.abc import Sequence
from ctypes.util import find_library
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv

from lightning_sac.core.observations import Arrays
from lightning_sac.envs.checks import ObservationCheck, checked_flag, checked_result, checked_reward
from lightning_sac.envs.infos import SUCCESS_KEYS, is_overridden, seal, used_keys
from lightning_sac.envs.interventions import ACTION_KEYS, FLAG
from lightning_sac.errors import UsageError, require

OFFSCREEN_LIBRARIES = {"EGL_nvidia": "egl", "OSMesa": "osmesa", "EGL": "egl"}


class Checked(gym.Wrapper):
    """Gives only what a vector environment can batch without casting or broadcasting.

    Observations become one flat dict of fixed-size arrays, and `info` keeps the keys that a run uses.
    """

    def __init__(self, env: gym.Env[Any, Any], max_points: int, extras: Sequence[str]) -> None:
        super().__init__(env)
        self._check, self._keys = ObservationCheck(env.observation_space, max_points), used_keys(extras)
        boxes: dict[str, Any] = {
            key: _any_value(feature.shape, self._check.wide_dtypes[key])
            for key, feature in self._check.features.items()
        }
        self.observation_space = gym.spaces.Dict(boxes)

    def keep(self, extras: Sequence[str]) -> None:
        self._keys = used_keys(extras)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Arrays, dict[str, Any]]:
        observation, _ = checked_result(self.env.reset(seed=seed, options=options), "reset")
        return self._check(observation, "the observation from reset()"), {}

    def step(self, action: Any) -> tuple[Arrays, float, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = _checked_step(self.env, action)
        name = "the final observation" if terminated or truncated else "the observation"
        return self._check(observation, name), reward, terminated, truncated, seal(info, self._keys)


class ActionRepeat(gym.Wrapper):
    """Holds each action for some steps, or until the episode ends, and sums the rewards.

    If a person overrode any of those steps, it reports the last action that they took.
    """

    def __init__(self, env: gym.Env[Any, Any], steps: int) -> None:
        super().__init__(env)
        self.steps = steps
        if fps := env.metadata.get("render_fps"):
            self.metadata = env.metadata | {"render_fps": fps / steps}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        total, overridden = 0.0, {}
        for _ in range(self.steps):
            observation, reward, terminated, truncated, info = _checked_step(self.env, action)
            total += reward
            if is_overridden(info):
                overridden = {key: info[key] for key in (FLAG, *ACTION_KEYS) if key in info}
            if terminated or truncated:
                break
        return observation, total, terminated, truncated, info | overridden


class Pixels(gym.ObservationWrapper):
    """The rendered picture as the observation, or as `pixels` beside the former `state`."""

    def __init__(self, env: gym.Env[Any, Any], keep_state: bool) -> None:
        super().__init__(env)
        self.keep_state = keep_state
        env.reset()
        picture = gym.spaces.Box(0, 255, render(env).shape, np.uint8)
        with_state = gym.spaces.Dict(pixels=picture, state=env.observation_space)
        self.observation_space = with_state if keep_state else picture

    def observation(self, observation: Any) -> Any:
        picture = render(self.env)
        return {"pixels": picture, "state": observation} if self.keep_state else picture


def layers(env: Any) -> list[Any]:
    """It, and all that it wraps. Of a vector environment in this process, that is the first member."""
    inner = getattr(env, "_env", None) or getattr(env, "env", None)
    inner = env.envs[0] if isinstance(env, SyncVectorEnv) else inner
    return [env, *layers(inner)] if isinstance(inner, gym.Env | VectorEnv) and inner is not env else [env]


def attribute(env: Any, name: str) -> Any:
    """That of the outermost layer that has it, or None. A method of a worker process is called there."""
    if isinstance(inner := layers(env)[-1], AsyncVectorEnv) and inner.call("has_wrapper_attr", name)[0]:
        return lambda *arguments: inner.call(name, *arguments)[0]
    return next((getattr(layer, name) for layer in layers(env) if hasattr(layer, name)), None)


def refuse_running_statistics(env: Any) -> None:
    """Those of a wrapper would be in no checkpoint or export, and would differ in each copy."""
    kinds = {"obs_rms": "NormalizeObservation", "return_rms": "NormalizeReward"}
    names = [kind for name, kind in kinds.items() if callable(attribute(env, name))]  # In worker processes.
    names += [
        type(layer).__name__
        for layer in layers(env)
        if getattr(layer, "update_running_mean", True)
        and any(type(value).__name__.startswith("RunningMean") for value in vars(layer).values())
    ]
    require(
        not names,
        f"The running statistics of {' and '.join(names)} would be in no checkpoint or export, and would "
        "change what stored steps and scores mean. Leave it out, with any clipping behind it: the model "
        "normalises observations and rewards itself.",
    )


def render(env: gym.Env[Any, Any]) -> np.ndarray:
    """The environment's picture. If it gives one for each of several cameras, they are side by side."""
    require(env.render_mode == "rgb_array", 'The environment must be made with render_mode="rgb_array".')
    try:
        frame: Any = env.render()
    except Exception as error:
        hint = " Without a display, MuJoCo needs EGL or OSMesa (libosmesa6)." * ("mujoco" in sys.modules)
        cause = str(error) or type(error).__name__
        raise UsageError(f"The environment cannot render: {cause.rstrip('.')}.{hint}") from error
    picture = np.hstack(frame) if np.ndim(frame) == 4 else np.asarray(frame)
    require(picture.dtype == np.uint8 and picture.ndim > 1, "render() must return a picture of bytes.")
    return picture


def render_offscreen() -> None:
    """Where there is no display, choose a backend for MuJoCo that needs none. Its default needs one."""
    if sys.platform != "linux" or any(map(os.environ.get, ("MUJOCO_GL", "DISPLAY", "WAYLAND_DISPLAY"))):
        return
    for library, backend in OFFSCREEN_LIBRARIES.items():
        if find_library(library):
            os.environ["MUJOCO_GL"] = backend
            return


def _checked_step(env: gym.Env[Any, Any], action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
    observation, reward, terminated, truncated, info = checked_result(env.step(action), "step")
    flags = checked_flag(terminated, "terminated"), checked_flag(truncated, "truncated")
    if "rerecord_episode" in info and any(flags):
        flags, info = _ending_in_gym_hil(flags[1], info)
    return observation, checked_reward(reward), *flags, info


def _ending_in_gym_hil(timed_out: bool, info: dict[str, Any]) -> tuple[tuple[bool, bool], dict[str, Any]]:
    """Its gamepad wrapper calls every ending terminal. A time limit is not, nor a request to record again."""
    success = bool(info.get("next.success")) or any(info.get(key) for key in SUCCESS_KEYS)
    cut = not success and (timed_out or bool(info["rerecord_episode"]))
    return (not cut, cut), {**info, SUCCESS_KEYS[0]: success}


def _any_value(shape: tuple[int, ...], dtype: Any) -> gym.spaces.Box:
    if dtype.kind == "f":
        return gym.spaces.Box(-np.inf, np.inf, shape, dtype)
    return gym.spaces.Box(0, 1, shape, dtype)  # Only its shape and dtype are used.
