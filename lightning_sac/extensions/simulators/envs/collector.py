"""Storing the steps of a batched simulator."""

from typing import Any

import numpy as np
import torch

from lightning_sac.core.batch import Episodes
from lightning_sac.envs.collector import Collector, rows_of
from lightning_sac.envs.vector import EnvStep
from lightning_sac.errors import require
from lightning_sac.extensions.simulators.envs.simulator import Simulator

NO_ROW = -1


class BatchedCollector(Collector):
    """The `Collector` of a batched simulator, whose observations and actions may be tensors on its device."""

    envs: Simulator

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        count = self.envs.count
        require(
            self.ring.capacity >= 2 * count,
            f"The buffer's capacity must be at least twice the simulator's {count} environments.",
        )
        self._last_rows, self._succeeded = np.full(count, NO_ROW), np.full(count, np.nan)
        self._latest = np.zeros((len(Episodes._fields), count), np.float32)
        self._returns, self._lengths = np.zeros(count), np.zeros(count, np.int64)

    @property
    def longest_open(self) -> int:
        return int(self._lengths.max())

    def latest_episodes(self) -> Episodes:
        """The one that each environment has finished last, if any."""
        return Episodes(*torch.from_numpy(self._latest[:, self._latest[1] > 0]))

    def _store_step(self, step: EnvStep, actions: Any, outcome: Any) -> int:
        ends = step.terminated, step.truncated
        columns: Any = self._last_rows, self._episode, self._observation, actions, step.reward, outcome, *ends
        columns, kept = (*columns, step.extras), np.flatnonzero(step.valid)
        if len(kept) < self.envs.count:
            self._truncate(~step.valid)
            columns = [rows_of(column, kept) for column in columns]
        self._last_rows[kept] = self.ring.append_after(*columns)
        self._count_all(step)
        return len(kept)

    def _count_all(self, step: EnvStep) -> None:
        """A time limit's last step counts towards its episode's return, even if it was not stored."""
        done = step.terminated | step.truncated
        stepped = step.valid | (done & step.first & (self._lengths > 0))
        self.rewards.add_all(stepped, step.reward, step.terminated, self.discount)
        self._returns += step.reward * stepped
        self._lengths += stepped
        np.fmax(self._succeeded, step.success, out=self._succeeded, where=stepped)
        if (ended := done & stepped).any():
            results = self._returns, self._lengths, step.success, self._succeeded
            self._latest[:, ended], self._succeeded[ended] = [result[ended] for result in results], np.nan
            self.finished.extend(
                zip(self._returns[ended].tolist(), self._lengths[ended].tolist(), strict=True)
            )
            self._begin_episodes(ended)

    def _truncate(self, envs: np.ndarray) -> None:
        """End the episodes of these environments at the rows that are stored."""
        self.ring.truncate(self._last_rows[envs & (self._last_rows != NO_ROW)])
        self._last_rows[envs] = NO_ROW

    def _begin_episodes(self, envs: np.ndarray) -> None:
        first, self.next_episode = self.next_episode, self.next_episode + int(envs.sum())
        self._episode[envs] = np.arange(first, self.next_episode)
        self._last_rows[envs], self._returns[envs], self._lengths[envs] = NO_ROW, 0, 0
