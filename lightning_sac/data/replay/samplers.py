"""`Sampler`: which rows make a batch."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import numpy as np

from lightning_sac.core.batch import Batch
from lightning_sac.core.parts import Part


class RowPool(NamedTuple):
    """The rows that one rank can draw from its data set or its online buffer.

    Attributes:
        name: Which of the two it is. A mixed run has both.
        rows: Their numbers. Online rows are numbered as they arrive, and a number is never used again.
        capacity: The most rows that it will hold at once.
        read: Gives the transitions of some rows.
        client_sizes: A data set's rows run client by client, with so many each. The public rows follow.
        client_masses: Each client's probability under `sampling.clients`, or None if it follows the size.
        public_share: The part of a batch that `sampling` gives to the public rows.
        recency: `sampling.recency`, for online rows.
        locate: Gives the `Storage` of some rows, their indices in it, and how many steps each may span.
    """

    name: Literal["dataset", "online"]
    rows: range
    capacity: int
    read: Callable[[np.ndarray], Batch]
    client_sizes: np.ndarray | None = None
    client_masses: np.ndarray | None = None
    public_share: float = 0.0
    recency: float = 0.0
    locate: Callable[[np.ndarray], tuple[Any, np.ndarray, np.ndarray | None]] | None = None

    def probabilities(self) -> np.ndarray:
        """How likely the settings in `sampling` make each row."""
        if self.recency:
            return np.diff(np.linspace(0, 1, len(self.rows) + 1) ** (1 + self.recency))
        sizes = np.array([len(self.rows)]) if self.client_sizes is None else self.client_sizes
        masses = sizes / max(sizes.sum(), 1) if self.client_masses is None else self.client_masses
        sizes = np.append(sizes, len(self.rows) - sizes.sum())
        masses = np.append(masses * (1 - self.public_share), self.public_share)
        return np.repeat(masses / np.maximum(sizes, 1), sizes)


Draw = Callable[[RowPool, int], tuple[np.ndarray, np.ndarray | None]]
"""Gives so many rows of a pool, and their weights if they have any."""


class Sampler(Part, ABC):
    """Give one to `ReplayDataModule(sampler=...)`. Each rank has its own."""

    @abstractmethod
    def sample(
        self, pool: RowPool, count: int, rng: np.random.Generator
    ) -> np.ndarray | tuple[np.ndarray, np.ndarray]:
        """`count` of `pool.rows`, and optionally their weights in the critics' loss. Draw with `rng`."""

    def update(self, pool: RowPool, rows: np.ndarray, td_errors: np.ndarray) -> None:
        """Hear the absolute TD errors of those rows, in scaled rewards, after their update."""

    def state_dict(self) -> dict[str, Any]:
        """Tensors and plain values, for the checkpoint."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take back what `state_dict` gave."""

    def reset(self) -> None:
        """A run begins with other rows, so forget what was learned about the earlier ones."""


class ClientSampler(Sampler):
    """The default. As `sampling` says, it favours recent online rows and weights a data set's clients."""

    def sample(self, pool: RowPool, count: int, rng: np.random.Generator) -> np.ndarray:
        if pool.recency:
            fractions = rng.random(count) ** (1 / (1 + pool.recency))  # The root may round up to 1.
            return np.minimum(pool.rows.start + (fractions * len(pool.rows)).astype(np.int64), pool.rows[-1])
        if (sizes := pool.client_sizes) is None:
            return rng.integers(pool.rows.start, pool.rows.stop, count)
        private = sizes.sum()
        public = rng.binomial(count, pool.public_share) if private < len(pool.rows) else 0
        if pool.client_masses is None or public == count:
            rows = rng.integers(max(private, 1), size=count - public)
        else:
            clients = rng.choice(len(sizes), size=count - public, p=pool.client_masses)
            rows = (sizes.cumsum() - sizes)[clients] + rng.integers(sizes[clients])
        return np.append(rows, rng.integers(private, len(pool.rows), public)) if public else rows
