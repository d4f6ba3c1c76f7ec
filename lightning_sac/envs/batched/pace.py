"""The defaults that follow from the number of a simulator's environments."""

from typing import NamedTuple

UPDATES_PER_STEP, SMALLEST_BATCH, LARGEST_BATCH, SHORTEST_EPOCH = 8, 128, 2048, 1000
RANDOM_STEPS, MOST_RANDOM_STEPS, MANY_ENVIRONMENTS = 50, 250_000, 64


class Pace(NamedTuple):
    """`updates` are those for each transition, and `random_steps` the fewest transitions of the warm-up."""

    batch_size: int = SMALLEST_BATCH
    updates: float = 1.0
    random_steps: int = 0

    @staticmethod
    def of(environments: int) -> "Pace":
        batch_size = min(max(environments // 8, SMALLEST_BATCH), LARGEST_BATCH)
        random_steps = min(RANDOM_STEPS * environments, MOST_RANDOM_STEPS)
        return Pace(batch_size, min(UPDATES_PER_STEP / environments, 1.0), random_steps)


def epoch_length(time_limit: int | None, updates_per_step: float) -> int:
    """Validation cuts the training episodes short, so an epoch is a little longer than a whole one."""
    return max(SHORTEST_EPOCH, round(((time_limit or 1000) + 2) * updates_per_step))
