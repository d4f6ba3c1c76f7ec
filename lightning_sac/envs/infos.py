"""The `info` values that a run uses: success, interventions and extras."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from lightning_sac.core.actions import pack
from lightning_sac.core.observations import Arrays, as_array
from lightning_sac.data.action_spec import Actions
from lightning_sac.envs.checks import FLOAT64, BadValue, checked_array, checked_flag, numbers
from lightning_sac.envs.interventions import ACTION_KEYS, FLAG
from lightning_sac.errors import UsageError, require

SUCCESS_KEYS = ("is_success", "success", "succeed")
SEALED = "sealed"


@dataclass
class _Sealed:
    """A member's values. Gymnasium would cast and broadcast them to the type and shape of the first one's."""

    values: dict[str, Any]


def used_keys(extras: Sequence[str]) -> tuple[str, ...]:
    return (*SUCCESS_KEYS, FLAG, *ACTION_KEYS, *extras)


def seal(info: Mapping[str, Any], keys: Sequence[str]) -> dict[str, Any]:
    """An `info` that passes through a vector environment unchanged, with only these keys."""
    # Copies, because the reset that follows an episode's last step may overwrite the environment's arrays.
    used = {key: _copied(info[key]) for key in keys if key in info}
    return {SEALED: _Sealed(used)} if used else {}


class InfoReader:
    """Reads the `info` of a vector environment's step, for the members that took a step."""

    def __init__(
        self, count: int, actions: Actions, extras: Sequence[str], sealed: bool, training: bool
    ) -> None:
        self._count, self._actions, self._extras = count, actions, extras
        self._sealed, self._training = sealed, training
        self._keys = used_keys(extras)
        self._shapes: dict[str, tuple[int, ...]] = {}

    def __call__(
        self, info: Mapping[str, Any], valid: np.ndarray, done: np.ndarray
    ) -> tuple[np.ndarray, dict[int, np.ndarray], Arrays]:
        """`success`, `overrides` and `extras`, as `EnvStep` describes them."""
        success = np.full(self._count, np.nan)
        overrides: dict[int, np.ndarray] = {}
        extras: Arrays = {}
        if not info and not self._extras:
            return success, overrides, extras
        every_step = self._extras or self._sealed or FLAG in info or FLAG in info.get("final_info", ())
        every_step = every_step or (not self._training and any(key in info for key in SUCCESS_KEYS))
        for env in np.flatnonzero(valid if every_step else done).tolist():
            own = self._of_member(info, env, done)
            if done[env]:
                success[env] = _success(own)
            elif not self._training:
                with suppress(BadValue):  # Until the episode ends, the key may hold anything.
                    success[env] = _success(own)
            if is_overridden(own):
                overrides[env] = self._action_taken(own)
            for name in self._extras:
                value = self._extra(own, name)
                if name not in extras:
                    extras[name] = np.zeros((self._count, *value.shape))
                extras[name][env] = value
        return success, overrides, extras

    def _of_member(self, info: Mapping[str, Any], env: int, done: np.ndarray) -> dict[str, Any]:
        if "final_info" in info and info.get("_final_info", done)[env]:
            info = info["final_info"]  # The member has been reset, and only this is about the step.
        if self._sealed:
            held = info[SEALED][env] if SEALED in info else None
            return held.values if held else {}
        own = {}
        for key in self._keys:
            if key in info and (f"_{key}" not in info or info[f"_{key}"][env]):
                own[key] = member_of(info[key], f"info[{key!r}]", env, self._count)
        return own

    def _action_taken(self, info: dict[str, Any]) -> np.ndarray:
        key = next((key for key in ACTION_KEYS if key in info), ACTION_KEYS[0])
        taken, shape = info.get(key, ()), self._actions.low.shape
        if self._actions.parts and key in info and not hasattr(taken, "shape"):
            try:
                taken = pack(taken, self._actions.parts)
            except UsageError as error:
                raise BadValue(f"info[{key!r}] is not an action. {str(error).rstrip('.')}") from None
        action = numbers(taken, f"info[{key!r}]")
        fits = action.squeeze().shape in (tuple(side for side in shape if side != 1), (np.prod(shape),))
        if not fits or not np.isfinite(action).all():
            raise BadValue(
                f"it reports {FLAG}, so info[{key!r}] must hold the action that was taken, finite and of "
                f"the shape {shape}"
            )
        return action.reshape(shape).astype(float)

    def _extra(self, info: dict[str, Any], name: str) -> np.ndarray:
        """It must keep the shape that it first had."""
        if name not in info:
            require(
                name in self._shapes,
                f"extras asks for info[{name!r}], which the environment did not give. Check the name, and "
                "report it on every step.",
            )
            raise BadValue(f"info[{name!r}] is missing; extras asks for it on every step")
        value = numbers(info[name], named := f"info[{name!r}]")
        return checked_array(value, named, self._shapes.setdefault(name, value.shape), FLOAT64)


def member_of(column: Any, name: str, env: int, count: int) -> Any:
    """One member's entry in a column of a vector environment's `info`."""
    if isinstance(column, Mapping):
        return {key: member_of(value, name, env, count) for key, value in column.items()}
    has_rows = isinstance(column, list | tuple) or getattr(column, "ndim", 0) > 0
    length = len(column) if has_rows else None
    if length is None and count == 1:
        return column
    if length != count:
        raise BadValue(f"{name} has {length or 1} entries; expected one for each of {count} environments")
    return column[env]


def is_overridden(info: Mapping[str, Any]) -> bool:
    return info.get(FLAG) is not None and checked_flag(info[FLAG], f"info[{FLAG!r}]")


def _copied(value: Any) -> Any:
    if isinstance(value, list):
        return list(value)
    if isinstance(value, Mapping):
        return {key: _copied(member) for key, member in value.items()}
    return as_array(value).copy() if hasattr(value, "shape") else value


def _success(info: dict[str, Any]) -> float:
    """NaN if the episode reports none."""
    key = next((key for key in SUCCESS_KEYS if info.get(key) is not None), None)
    if key is None:
        return np.nan
    success = float(checked_array(info[key], f"info[{key!r}]", (), FLOAT64))
    if success < 0 or success > 1:
        raise BadValue(f"info[{key!r}] is {success:g}; expected True or False")
    return success
