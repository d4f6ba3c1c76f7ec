"""The functions of a goal environment, in the form that relabelling calls."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
from gymnasium.vector import SyncVectorEnv
from numpy import ndarray

from lightning_sac.core.observations import example_batch
from lightning_sac.core.spec import DataSpec
from lightning_sac.data.replay.goals import GoalTask, give_up
from lightning_sac.data.settings import GoalSettings
from lightning_sac.envs.rollout import ObservationAdapter
from lightning_sac.envs.vector import Environments
from lightning_sac.errors import require

Function = Callable[[ndarray, ndarray], ndarray]


def goal_task(envs: Environments | None, spec: DataSpec, settings: GoalSettings) -> GoalTask | None:
    """None if there is nothing to relabel, or no way to."""
    if settings.relabel == 0:
        return None
    if envs is None or spec.goal_keys is None:
        require(
            settings == GoalSettings(),
            "goals needs an env or eval_env with compute_reward, whose observation has the arrays "
            "achieved_goal and desired_goal in one shape.",
        )
        return None
    if (env := envs.original) is None:
        give_up(
            settings, "The environment is in an actor's process. Give an eval_env that has compute_reward."
        )
        return None
    if isinstance(env, SyncVectorEnv):
        env = env.envs[0]
    achieved, desired = spec.goal_keys
    goals = example_batch({achieved: spec.observations[achieved]}, 7)[achieved]
    if (dtype := envs.dtypes[ObservationAdapter(envs, spec).names[achieved]]).kind != "f":
        goals = goals.round().astype(dtype)
    name, terminated = "compute_reward", None
    try:
        reward = _batched(_method(env, name), goals, float)
        if _has(env, name := "compute_terminated"):
            with suppress(NotImplementedError):
                terminated = _batched(_method(env, name), goals, bool)
    except Exception as error:  # It is the user's code.
        give_up(settings, f"{name}(achieved, desired, {{}}) fails: {type(error).__name__}: {error}.")
        return None
    return GoalTask(achieved, desired, goals[:1], reward, terminated)


def _has(env: Any, name: str) -> bool:
    return env.has_wrapper_attr(name) if hasattr(env, "has_wrapper_attr") else hasattr(env, name)


def _method(env: Any, name: str) -> Callable[..., Any]:
    return env.get_wrapper_attr(name) if hasattr(env, "get_wrapper_attr") else getattr(env, name)


def _batched(method: Callable[..., Any], goals: ndarray, dtype: type) -> Function:
    """Some take a batch, and others would quietly treat it as one goal. These `goals` tell which."""
    one_by_one, at_once = partial(_one_by_one, method, dtype), partial(_at_once, method, dtype)
    others = np.concatenate([goals[:3], goals[:2:-1]])
    expected = one_by_one(goals, others)
    with suppress(Exception):
        if np.allclose(at_once(goals, others), expected):
            return at_once
    return one_by_one


def _one_by_one(method: Callable[..., Any], dtype: type, achieved: ndarray, desired: ndarray) -> ndarray:
    values = [method(own, goal, {}) for own, goal in zip(achieved, desired, strict=True)]
    return np.array(values, dtype).reshape(len(achieved))


def _at_once(method: Callable[..., Any], dtype: type, achieved: ndarray, desired: ndarray) -> ndarray:
    return np.asarray(method(achieved, desired, np.full(len(achieved), {})), dtype).reshape(len(achieved))
