"""Steps in which a person overrode the action."""

from typing import Any

import numpy as np

from lightning_sac.core.observations import Arrays, as_array
from lightning_sac.data.replay.ring import Layout, RingBuffer
from lightning_sac.errors import EnvironmentFailure

FLAG = "is_intervention"
ACTION_KEYS = ("teleop_action", "action_intervention")
"""Where gym-hil and its earlier releases report the action that was taken."""


def overrides(info: dict[str, Any], shape: tuple[int, ...]) -> dict[int, np.ndarray]:
    """From a vector environment's `info`: the action taken in each member that was overridden."""
    taken = overrides(info["final_info"], shape) if "final_info" in info else {}
    if FLAG not in info:
        return taken
    reported = np.ones(len(info[FLAG]), bool)
    # A member whose episode ended has been reset, and only its final info is about the step.
    flagged = as_array(info[FLAG]).astype(bool) & ~info.get("_final_info", ~reported)
    for env in np.flatnonzero(flagged).tolist():
        key = next((key for key in ACTION_KEYS if key in info and info.get(f"_{key}", reported)[env]), None)
        action = np.zeros(0) if key is None else as_array(info[key][env]).astype(float)
        if action.size != np.prod(shape) or not np.isfinite(action).all():
            raise EnvironmentFailure(
                f"Environment {env} reports {FLAG}, so info['{key or ACTION_KEYS[0]}'] must hold the action "
                f"that was taken, finite and of the shape {shape}. That step was not stored."
            )
        taken[env] = action.reshape(shape)
    return taken


class Interventions:
    """Keeps those steps as demonstrations. Its ring grows, so they outlive the online buffer's copies.

    Each unbroken run of them is an episode here. Frames are stored stacked, as the steps before are absent.
    """

    def __init__(self, layout: Layout, capacity: int = 1) -> None:
        self.ring = RingBuffer(capacity, layout)
        self._runs: dict[int, int] = {}

    def add(self, env: int, observation: Arrays, *step: Any) -> None:
        """One transition as `RingBuffer.append` takes it, with a batch axis of 1."""
        if self.ring.size == self.ring.capacity:
            self.ring = self.ring.copy(2 * self.ring.capacity)
        self.ring.append(np.array([self._runs.setdefault(env, self.ring.count)]), observation, *step)

    def end_runs(self, going_on: list[int]) -> None:
        self._runs = {env: run for env, run in self._runs.items() if env in going_on}
