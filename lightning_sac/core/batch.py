"""What the loaders yield. `B` is the batch size."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_sac.core.devices import to_device

Observation = dict[str, Tensor]


class RewardSummary(NamedTuple):
    """The size of the rewards seen so far, and of their running discounted sum."""

    return_std: float = 0.0
    return_peak: float = 0.0
    lowest: float = 0.0
    highest: float = 0.0


class Batch(NamedTuple):
    """Transitions in raw units. With n-step returns, each spans `steps` environment steps.

    Attributes:
        observation: `[B, ...]` a key.
        action: `[B, ...]`.
        reward: `[B]`, discounted and summed over the steps.
        next_observation: The observation after the last step.
        terminated: `[B]` bool. Only this flag stops the bootstrap.
        truncated: `[B]` bool.
        steps: `[B]`, or None for single steps.
        client: `[B]`, on held-out rows: each row's position in the list of clients.
        rewards_seen: On training batches, for scaling the rewards.
        env_steps: On training batches: the environment steps of all ranks so far.
        weight: `[B]`, if a sampler gives each row a weight in the critics' loss.
        extras: `[B, ...]` a name: further `info` keys or columns, from each row's first step.
        summed_extras: The same, discounted and summed over the steps as the reward is. Use it for costs.
        chunk: `[B, steps, ...]`, for a base that plays chunks: `action` and those after it. Past the end of
            an episode, the last one repeats.
        narrowness: `[B]`, under a base: each row's weight in the cloning loss.
        above_average: `[B]`, under a fitted base. It is 0 but for logged rows of the better episodes.
            For those it is how many times as long as the others these episodes are, and at least 1.
    """

    observation: Observation
    action: Tensor
    reward: Tensor
    next_observation: Observation
    terminated: Tensor
    truncated: Tensor
    steps: Tensor | None = None
    client: Tensor | None = None
    rewards_seen: RewardSummary | None = None
    env_steps: float | None = None
    weight: Tensor | None = None
    extras: Mapping[str, Tensor] = {}
    summed_extras: Mapping[str, Tensor] = {}
    chunk: Tensor | None = None
    narrowness: Tensor | None = None
    above_average: Tensor | None = None

    def to(self, device: torch.device | str) -> "Batch":
        if self.action.device == device:
            return self
        return Batch(*(_move(column, device) for column in self))


class Episodes(NamedTuple):
    """The results of whole episodes, `[B]` each. A success is NaN where the environment reports none.

    Attributes:
        success: What the last step reported.
        success_once: The most that any step reported.
    """

    returns: Tensor
    lengths: Tensor
    success: Tensor
    success_once: Tensor | None = None


class Rows(NamedTuple):
    """Rows of a data set for prediction. `row` is each one's number in the data set."""

    observation: Observation
    action: Tensor
    row: Tensor
    episode: Tensor


def concatenate(parts: list[Any]) -> Any:
    """Join batches, observations or tensors along the batch axis."""
    first = parts[0]
    if len(parts) == 1 or isinstance(first, RewardSummary | int | float | None):
        return first
    if isinstance(first, Batch):
        if any(part.above_average is not None for part in parts):
            parts = [_with_above_average(part) for part in parts]
        return Batch(*(concatenate(list(column)) for column in zip(*parts, strict=True)))
    if isinstance(first, dict):
        return {key: torch.cat([part[key] for part in parts]) for key in first}
    return torch.cat(parts)


def _with_above_average(batch: Batch) -> Batch:
    """Online rows have no such column."""
    if batch.above_average is not None:
        return batch
    return batch._replace(above_average=torch.zeros_like(batch.terminated, dtype=torch.float32))


def _move(column: Any, device: torch.device | str) -> Any:
    if isinstance(column, dict):
        return {key: _move(value, device) for key, value in column.items()}
    return to_device(column, device) if isinstance(column, Tensor) else column
