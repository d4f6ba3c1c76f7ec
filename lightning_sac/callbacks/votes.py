"""Decisions that all ranks must take after the same update, though each has its own clock and signals."""

import torch
from lightning.pytorch import Trainer

from lightning_sac.training.trainers import ranks_of, updates_between_waits

VOTE_INTERVAL, LONGEST_INTERVAL = 16, 200
"""Updates between two votes of several ranks on CPUs. On accelerators they vote as they log."""


def is_time_to_vote(trainer: Trainer) -> bool:
    if trainer.world_size == 1:
        return True
    between = updates_between_waits(trainer)
    # Rare logging must not leave a signal unanswered.
    return trainer.global_step % (VOTE_INTERVAL if between == 1 else min(between, LONGEST_INTERVAL)) == 0


def agree(trainer: Trainer, *votes: int) -> list[int]:
    """The highest of all ranks' votes on each question."""
    if trainer.world_size == 1:
        return list(votes)
    tensor = torch.tensor(votes, dtype=torch.int64, device=trainer.strategy.root_device)
    return ranks_of(trainer).max_(tensor).tolist()
