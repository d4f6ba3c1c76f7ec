"""Showing the networks what a controller reacts to."""

from typing import Any

from lightning_sac.core.spec import PREVIOUS_ACTIONS, DataSpec, Feature
from lightning_sac.networks.parts import InputStep

ERRORS, CHANGES, ACTION_CHANGES = "plant.errors", "plant.changes", "plant.action_changes"


class Differences(InputStep):
    """Adds the tracking errors, and the changes of readings and actions.

    They are small beside the range of the values, so a network would be slow to find them.
    """

    takes_arrays = static = True

    def __init__(self, spec: DataSpec) -> None:
        super().__init__()
        assert spec.controller is not None
        (self.key,), pairs = spec.history_keys, spec.controller.setpoints
        self.readings, self.setpoints = [pair[0] for pair in pairs], [pair[1] for pair in pairs]
        steps, size = spec.observations[self.key].shape
        shapes = {CHANGES: (steps - 1, size), ACTION_CHANGES: (steps - 2, len(spec.action_low))}
        shapes |= {ERRORS: (steps, len(pairs))} if pairs else {}
        self.features = {key: Feature(shape) for key, shape in shapes.items()}

    def forward(self, observation: dict[str, Any]) -> dict[str, Any]:
        states, actions = observation[self.key], observation[PREVIOUS_ACTIONS]
        added = {CHANGES: states[:, 1:] - states[:, :-1], ACTION_CHANGES: actions[:, 1:] - actions[:, :-1]}
        if self.readings:
            added[ERRORS] = states[..., self.setpoints] - states[..., self.readings]
        return observation | added
