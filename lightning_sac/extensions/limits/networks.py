"""A bound on how far an action moves in one step."""

import torch
from torch import Tensor

from lightning_sac.core.batch import LEARNED_ACTION, Batch, Observation
from lightning_sac.core.spec import PREVIOUS_ACTIONS, DataSpec
from lightning_sac.errors import require
from lightning_sac.networks.normalizers import ActionScaler
from lightning_sac.networks.parts import ActionMap


class ChangeLimit(ActionMap):
    """Clips each action to `max_change` around the one before.

    Unless a base gives the actor's output another meaning, -1 and 1 are the ends of that range. So the actor
    never chooses an action that cannot be played.
    """

    change: Tensor

    def __init__(self, spec: DataSpec, max_change: float | list[float], remaps: bool) -> None:
        super().__init__()
        require(spec.history > 1, "max_change needs the previous action. Give a history of at least 2.")
        self.remaps, self.scaler = remaps, ActionScaler(spec)
        self.register_buffer("change", torch.tensor(spec.allowed_change(max_change)), persistent=False)

    def to_action(self, inputs: Observation, output: Tensor) -> Tensor:
        if not self.remaps:
            return output
        middle, radius = self._range(inputs)
        return middle + radius * output.clamp(-1, 1)

    def to_output(self, inputs: Observation, action: Tensor) -> Tensor:
        if not self.remaps:
            return action
        middle, radius = self._range(inputs)
        return ((action - middle) / radius.clamp(min=1e-12)).clamp(-2, 2)  # Logs may move further.

    def extras(
        self, inputs: Observation, batch: Batch, scaler: ActionScaler, env_steps: float | None
    ) -> dict[str, Tensor]:
        if not self.remaps:
            return {}
        output = self.to_output(inputs, scaler.to_unit(batch.action))
        return {LEARNED_ACTION: scaler.with_values(batch.action, output)}

    def limit(self, observation: Observation, actions: Tensor) -> Tensor:
        steps = [observation[PREVIOUS_ACTIONS][:, -1].to(actions.dtype)]
        for action in actions.unbind(1):
            steps.append(action.maximum(steps[-1] - self.change).minimum(steps[-1] + self.change))
        return torch.stack(steps[1:], dim=1)

    def _range(self, inputs: Observation) -> tuple[Tensor, Tensor]:
        previous = inputs[PREVIOUS_ACTIONS][:, -1]
        low, high = (self.scaler.to_unit(previous + end).clamp(-1, 1) for end in (-self.change, self.change))
        return (low + high) / 2, (high - low) / 2
