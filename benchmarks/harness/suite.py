"""The tasks of the learning benchmark, and what a score on each is measured against."""

from typing import NamedTuple


class Task(NamedTuple):
    random: float
    """The mean return of random actions over 90 episodes: results/random.csv."""
    reference: float
    """The return that is normalised to 1."""
    target: float
    """The return to which the time is measured."""


TASKS = {
    # The references are published scores of SAC after a million steps, on v4 of these tasks.
    "HalfCheetah-v5": Task(-287.1, 11_321, 4000),
    "Hopper-v5": Task(16.6, 2787, 3000),
    "Walker2d-v5": Task(2.4, 4536, 3000),
    "Ant-v5": Task(-46.7, 5734, 2000),
    "Humanoid-v5": Task(112.2, 4826, 1000),
    # The references are Gymnasium's reward thresholds.
    "Reacher-v5": Task(-43.2, -3.75, -5),
    "LunarLanderContinuous-v3": Task(-234.9, 200, 200),
}
SEEDS = [101, 102, 103]
"""For reporting. Tuning uses seeds below 100."""
