"""What all base policies share. `K` counts the steps that are played, and `C` the continuous values."""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import torch
from torch import Tensor, nn

from lightning_sac.core.batch import Observation
from lightning_sac.networks.modes import evaluating
from lightning_sac.settings import BaseSettings

FIRST_PART = 0.25
"""The part of `base.scale` that a correction has at once, unless the logs have given it some room."""
NARROW, BROAD = 0.4, 0.9
"""Rooms. Two deviations of uniformly random actions are 1.15."""
ADDED_ROOM_WEIGHT, SETTLING_STEPS = 0.04, 30_000
"""In room that the logs did not give, the cloning loss falls to this weight as the critics get to know it."""
FURTHEST = 2.0
"""A logged action far outside the range counts as a correction of this size."""


class Proposal(NamedTuple):
    """What a base would do, in the learner's units.

    Attributes:
        center: `[B, K, C]`.
        room: How far the actor may go from there by the logs, in a shape that broadcasts.
        logits: `[B, choices]`, if there are discrete actions.
    """

    center: Tensor
    room: Tensor | float = 0.0
    logits: Tensor | None = None


class Range(NamedTuple):
    """The actions that the actor chooses among. Its correction is -1 and 1 at the ends. All are `[B, K, C]`.

    Attributes:
        radius: Half the width. The range lies within the action's bounds.
        room: What the radius would be without those bounds.
        logged_room: What the room would be by the logs alone.
    """

    middle: Tensor
    radius: Tensor
    room: Tensor
    logged_room: Tensor | float = 0.0

    def to_actions(self, correction: Tensor) -> Tensor:
        """`[B, A]` to `[B, K, A]`. One correction moves all steps of a chunk. Choices stay as they are."""
        steps, size = self.middle.shape[1:]
        correction = correction[:, None].expand(-1, steps, -1)
        values = self.middle + self.radius * correction[..., :size].clamp(-1, 1)
        return torch.cat([values, correction[..., size:]], dim=2)

    def to_correction(self, actions: Tensor, steps: Tensor | None = None) -> Tensor:
        """`[B, C]`: the correction that comes closest to the first `steps` of the actions `[B, any, A]`."""
        middle, radius = self.middle[:, : actions.shape[1]], self.radius[:, : actions.shape[1]]
        offset = actions[:, : middle.shape[1], : middle.shape[2]] - middle
        if steps is not None and radius.shape[1] > 1:
            radius = radius * (torch.arange(radius.shape[1], device=steps.device) < steps[:, None])[..., None]
        correction = (offset * radius).sum(1) / radius.square().sum(1).clamp(min=1e-20)
        return correction.clamp(-FURTHEST, FURTHEST)

    def narrowness(self, env_steps: float | None, above_average: Tensor | None = None) -> Tensor:
        """`[B]`: 1 where the logs tried few actions, down to 0 where they tried most.

        Rows of episodes that did `above_average` have at least the mean weight of such rows. Where a good and
        a poor policy both start, the room is wide, and too few rows tell the critics which way is better.
        If the poor episodes are short, they far outnumber the good ones there, so that weight is multiplied.
        """
        weight = ((BROAD - self.room.mean((1, 2))) / (BROAD - NARROW)).clamp(0, 1).square()
        if above_average is not None:
            better = above_average > 0
            typical = (weight * better).sum() / better.sum().clamp(min=1)
            outnumbered = (above_average - 1).clamp(min=0)
            weight = weight.maximum(typical * better) + typical * (1 - weight) * outnumbered
        if not env_steps:
            return weight
        logged_part = (self.logged_room / self.room.clamp(min=1e-12)).square().mean((1, 2))
        return weight * logged_part.clamp(min=ADDED_ROOM_WEIGHT ** min(env_steps / SETTLING_STEPS, 1))


class Base(nn.Module, ABC):
    """Gives a range of actions for each observation.

    Attributes:
        played: The steps for which it acts at once.
        chunk: The logged actions that it needs for each row of a batch.
        least_room: The room that the actor has in every state. It grows with the environment's steps.
        follows_logs: Whether the logs decide its room.
    """

    least_room: Tensor
    follows_logs = False

    def __init__(self, played: int = 1, chunk: int = 1) -> None:
        super().__init__()
        self.played, self.chunk = played, chunk
        self.register_buffer("least_room", torch.zeros(()))

    @abstractmethod
    def propose(self, inputs: Observation) -> Proposal:
        """`inputs` are those of `PolicyNetwork.inputs`."""

    def forward(self, inputs: Observation) -> Proposal:
        with evaluating(self), full_precision(self.least_room):
            return self.propose(inputs)

    def range_at(self, inputs: Observation) -> Range:
        center, logged_room, _ = self(inputs)
        center, room = center.clamp(-1, 1), self.least_room.clamp(min=logged_room).expand_as(center)
        low, high = (center - room).clamp(min=-1), (center + room).clamp(max=1)
        return Range((low + high) / 2, (high - low) / 2, room, logged_room)

    def allowed(self, inputs: Observation, mask: Tensor | None) -> Tensor | None:
        """`[B, choices]` bool: those of the environment's `mask` that the actor may make."""
        return mask

    def widen(self, settings: BaseSettings, env_steps: float) -> None:
        """The critics know nothing of the new room yet, so it comes slowly."""
        assert settings.scale is not None
        assert settings.ramp_steps is not None
        first = 0.0 if settings.deviations else FIRST_PART
        part = first + (1 - first) * env_steps / settings.ramp_steps
        self.least_room.clamp_(min=settings.scale * part).clamp_(max=settings.scale)


def full_precision(like: Tensor) -> AbstractContextManager[object]:
    """A range may be narrower than the rounding of bfloat16."""
    device = like.device.type
    return torch.autocast(device, enabled=False) if torch.is_autocast_enabled(device) else nullcontext()
