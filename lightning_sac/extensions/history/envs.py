"""What a policy remembers of an episode: the latest frames, states and actions."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from lightning_sac.core.devices import beside, library_of, torch_dtype, where_rows
from lightning_sac.core.observations import Arrays
from lightning_sac.core.player import Act, Player
from lightning_sac.core.spec import PREVIOUS_ACTIONS, DataSpec
from lightning_sac.errors import require


class HistoryPlayer(Player):
    """Stacks observations for a spec with `frame_stack` or `history`. A first one fills the whole stack."""

    def __init__(self, spec: DataSpec, inner: Player) -> None:
        super().__init__(spec)
        self._inner, self._blank = inner, spec.blank_action if spec.history > 1 else None
        keys = [*spec.stacked_keys, *spec.history_keys, *([PREVIOUS_ACTIONS] if spec.history > 1 else [])]
        self._lengths = {key: spec.observations[key].shape[0] for key in keys}
        self._stacks: Arrays = {}
        self._taken: Any = None

    def observe(self, observation: Arrays, first: np.ndarray | None = None) -> Arrays:
        like = next(iter(observation.values()))
        same_size = all(len(stack) == len(like) for stack in self._stacks.values())
        require(same_size, "The batch size changed within an episode. Call reset() first.")
        if self._blank is not None:
            taken = beside(like, np.tile(self._blank, (len(like), 1)) if self._taken is None else self._taken)
            taken = taken if first is None else where_rows(first, beside(like, self._blank), taken)
            observation = observation | {PREVIOUS_ACTIONS: taken}
        join = library_of(like).concatenate
        for key, length in self._lengths.items():
            new = observation[key][:, None]
            older = [self._stacks[key][:, 1:]] if key in self._stacks else [new] * (length - 1)
            self._stacks[key] = join([*older, new], axis=1)
            if first is not None and first.any():
                self._stacks[key] = where_rows(first, new, self._stacks[key])
        return self._inner.observe(observation | self._stacks, first)

    def choose(self, policy: Act, observation: Arrays) -> Any:
        return self._inner.choose(policy, observation)

    def record(self, actions: Any, overridden: Sequence[int] = ()) -> None:
        if self._blank is not None:
            flat, dtype = actions.reshape(len(actions), -1), self._blank.dtype
            self._taken = flat.to(torch_dtype(dtype)) if isinstance(flat, Tensor) else flat.astype(dtype)
        self._inner.record(actions, overridden)
