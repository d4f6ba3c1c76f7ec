"""The defaults that follow from the number of a simulator's environments."""

from typing import NamedTuple

SMALLEST_BATCH, LARGEST_BATCH, SHORTEST_EPOCH = 128, 2048, 1000
UPDATES_PER_EPISODE, FEWEST_UPDATES, MOST_UPDATES = 1600, 2, 8
"""All environments begin together. Many updates within one episode would perfect its early mistakes."""
RANDOM_STEPS, MOST_RANDOM_STEPS, MANY_ENVIRONMENTS = 50, 250_000, 64


class Pace(NamedTuple):
    """`updates` are those for each transition, and `random_steps` the fewest transitions of the warm-up."""

    batch_size: int = SMALLEST_BATCH
    updates: float = 1.0
    random_steps: int = 0

    @staticmethod
    def of(environments: int, time_limit: int | None) -> "Pace":
        batch_size = min(max(environments // 8, SMALLEST_BATCH), LARGEST_BATCH)
        random_steps = min(RANDOM_STEPS * environments, MOST_RANDOM_STEPS)
        updates = min(max(round(UPDATES_PER_EPISODE / (time_limit or 1)), FEWEST_UPDATES), MOST_UPDATES)
        return Pace(batch_size, min(updates / environments, 1.0), random_steps)


def epoch_length(time_limit: int | None, updates_per_step: float) -> int:
    """Validation scores the training episodes, so an epoch is a little longer than a whole one."""
    return max(SHORTEST_EPOCH, round(((time_limit or 1000) + 2) * updates_per_step))
