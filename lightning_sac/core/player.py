"""`Player`: what happens between an observation and its action, apart from the policy itself."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor

from lightning_sac.core.devices import dtype_on, on_device, torch_dtype
from lightning_sac.core.observations import Arrays
from lightning_sac.core.spec import DataSpec
from lightning_sac.errors import TrainingError

Act = Callable[[Arrays], Any]
"""A policy: from a batch of stacked observations to actions in the environment's units."""


class NaNAction(TrainingError):
    """A policy gave NaN."""


class Player:
    """Acts in a batch of environments, on arrays or on tensors.

    This one remembers nothing. Those that do wrap another player, and `envs.build.new_player` chooses them.
    """

    def __init__(self, spec: DataSpec) -> None:
        bounds: Any = {"action_low": np.array(spec.action_low), "action_high": np.array(spec.action_high)}
        self._spec = replace(spec, **bounds)  # Its `clip` need not convert lists on every step.
        self._tensor_bounds: list[Tensor] = []

    def act(self, policy: Act, observation: Arrays) -> Any:
        """All of the methods below, for a caller whose episodes all begin with the player."""
        actions = self.clip(self.choose(policy, self.observe(observation)))
        self.record(actions)
        return actions

    def observe(self, observation: Arrays, first: np.ndarray | None = None) -> Arrays:
        """The next observations as the policy takes them. `first` marks those that begin an episode."""
        return observation

    def choose(self, policy: Act, observation: Arrays) -> Any:
        """One action for each environment, given what `observe` returned."""
        return policy(observation)

    def clip(self, actions: Any) -> Any:
        """Inside the bounds, and in the shape and dtype that they are stored in."""
        spec = self._spec
        if not isinstance(actions, Tensor):  # Checking a tensor would wait for its device.
            if math.isnan(np.vdot(actions, actions)):
                raise NaNAction("The policy gave NaN, which was not played. Check its weights and inputs.")
            return spec.clip(actions)
        device, dtype = actions.device, dtype_on(actions.device, torch_dtype(spec.action_dtype))
        if not self._tensor_bounds:
            self._tensor_bounds = list(on_device(device, [spec.action_low, spec.action_high]).to(dtype))
        flat = actions.reshape(len(actions), -1)
        flat = flat.round() if flat.is_floating_point() and not dtype.is_floating_point else flat
        return flat.to(dtype).clamp(*self._tensor_bounds).reshape(-1, *spec.action_shape)

    def record(self, actions: Any, overridden: Sequence[int] = ()) -> None:
        """Note the actions that were taken. In the `overridden` environments, they were a person's."""
