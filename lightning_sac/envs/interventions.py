"""Steps in which a person overrode the action."""

from typing import Any

import numpy as np

from lightning_sac.core.observations import Arrays
from lightning_sac.data.replay.ring import Layout, RingBuffer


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
