"""Showing the networks the way to the goal."""

from typing import Any

from lightning_sac.core.spec import GOAL_OFFSET, DataSpec, Feature
from lightning_sac.networks.parts import InputStep


class GoalOffset(InputStep):
    """Adds the desired goal less the achieved one. `keys` are those of the two."""

    takes_arrays = static = True

    def __init__(self, spec: DataSpec, keys: tuple[str, str]) -> None:
        super().__init__()
        self.keys, self.features = keys, {GOAL_OFFSET: Feature(spec.observations[keys[0]].shape)}

    def forward(self, observation: dict[str, Any]) -> dict[str, Any]:
        achieved, desired = (1.0 * observation[key] for key in self.keys)  # They may be bytes or flags.
        return observation | {GOAL_OFFSET: desired - achieved}
