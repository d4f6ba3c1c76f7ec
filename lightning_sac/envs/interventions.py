"""Steps in which a person overrode the action."""

from dataclasses import replace

import numpy as np

from lightning_sac.core.observations import as_array
from lightning_sac.core.spec import DataSpec
from lightning_sac.data.build import sample_window
from lightning_sac.data.replay.ring import Layout, RingBuffer, Transitions


class Interventions:
    """Keeps those steps as demonstrations. Its ring grows, so they outlive the online buffer's copies.

    Each unbroken run of them is an episode here. Frames are stored stacked, as the steps before are absent.
    """

    def __init__(self, spec: DataSpec, layout: Layout, capacity: int = 1) -> None:
        """`layout` is that of the online buffer. A key that it lacks holds earlier actions."""
        dtypes = {key: dtype for key, (_, dtype) in layout.observations.items()}
        stacked = {key: (f.shape, dtypes.get(key, layout.action[1])) for key, f in spec.observations.items()}
        self.ring = RingBuffer(capacity, replace(layout, observations=stacked))
        self._window = sample_window(spec)
        self._runs: dict[int, int] = {}  # The run that ends at each of these online transitions.

    def add(self, online: RingBuffer, number: int) -> None:
        """Copy that transition of the online buffer."""
        if self.ring.size == self.ring.capacity:
            self.ring = self.ring.copy(2 * self.ring.capacity)
        row = number % online.capacity
        previous = number - (row - int(online.storage.previous[row])) % online.capacity
        run = self._runs[number] = self._runs.pop(previous, self.ring.count)
        batch = online.storage.gather(np.array([row]), self._window)
        self.ring.append(np.array([run]), Transitions._make([*batch[:6], batch.extras]).map(as_array))
