"""Stored transitions as NumPy arrays. For a few short rows, torch's dispatch costs more than the copying."""

from typing import NamedTuple

import numpy as np
import torch
from numpy import ndarray

from lightning_sac.core.batch import Batch

LONGEST_ROW = 8192
"""Bytes. Longer rows, such as images, are worth torch's threads."""


class HostColumns(NamedTuple):
    """Views of a `Storage`'s columns of the same names."""

    observations: dict[str, ndarray]
    actions: ndarray
    rewards: ndarray
    terminated: ndarray
    truncated: ndarray
    successor: ndarray
    continuation: ndarray
    previous: ndarray

    def suits_numpy(self) -> bool:
        """Rewards in float16 do not: torch would discount them in a higher precision."""
        longest = max([frames.strides[0] for frames in self.observations.values()], default=0)
        return longest <= LONGEST_ROW and self.rewards.itemsize >= 4

    def gather(self, rows: ndarray, n_step: int, discount: float, reach: ndarray | None) -> Batch:
        """`Storage.gather` for single frames, equal to it bit for bit."""
        last, reward, steps = rows, self.rewards.take(rows), None
        for step in range(1, n_step):
            continuation = self.continuation.take(last)
            if reach is not None:
                continuation = np.where(reach > step, continuation, last)
            moved, last = continuation != last, continuation
            reward += self.rewards.take(last) * moved * float(discount) ** step
            steps = moved + (1 if steps is None else steps)
        successor, share = self.successor.take(last), torch.from_numpy
        return Batch(
            observation={key: share(frames.take(rows, 0)) for key, frames in self.observations.items()},
            action=share(self.actions.take(rows, 0)),
            reward=share(reward),
            next_observation={
                key: share(frames.take(successor, 0)) for key, frames in self.observations.items()
            },
            terminated=share(self.terminated.take(last)),
            truncated=share(self.truncated.take(last)),
            steps=None if steps is None else share(steps),
            extras={},
            summed_extras={},
        )
