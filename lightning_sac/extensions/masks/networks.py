"""Which choices an observation allows."""

import numpy as np
import torch
from torch import Tensor

from lightning_sac.core.actions import slices
from lightning_sac.core.batch import Observation
from lightning_sac.core.spec import ACTION_MASK, DataSpec, short_key
from lightning_sac.errors import require
from lightning_sac.networks.parts import ActionMap


class ActionMask(ActionMap):
    """Reads the observation key `action_mask`, or the keys below it."""

    def __init__(self, spec: DataSpec) -> None:
        super().__init__()
        self._counts, self._columns = spec.choices, {}
        spans = _spans(spec)
        for key in spec.mask_keys:
            feature, name = spec.observations[key], short_key(key)
            require(name in spans, f"{key} names no discrete action. A mask is one of {', '.join(spans)}.")
            count = spans[name].stop - spans[name].start
            require(
                feature.size == count,
                f"{key} has {feature.size} values, and must have one for each of {count} choices.",
            )
            self._columns[key] = spans[name]

    def restrict(self, inputs: Observation, allowed: Tensor | None) -> Tensor:
        return self(inputs)

    def forward(self, observation: Observation) -> Tensor:
        """`[B, choices]` bool. Where an element has no choice left, it gets its first, as in Gymnasium."""
        blocks, end = [], 0
        for key, columns in sorted(self._columns.items(), key=lambda item: item[1].start):
            mask = observation[key].reshape(-1, columns.stop - columns.start) != 0
            blocks += [_free(mask, columns.start - end), mask]
            end = columns.stop
        joined = torch.cat([*blocks, _free(mask, sum(self._counts) - end)], dim=1)
        return torch.cat([_never_empty(element) for element in joined.split(self._counts, dim=1)], dim=1)


def _spans(spec: DataSpec) -> dict[str, slice]:
    """Each name that a mask may have, with the columns of the choices that it covers."""
    starts = np.cumsum([0, *spec.choices]).tolist()
    groups = {ACTION_MASK: list(range(len(spec.choices)))}
    for part, span in zip(spec.action_parts, slices(spec.action_parts), strict=True):
        inside = [i for i, index in enumerate(spec.discrete_actions) if span.start <= index < span.stop]
        groups |= {f"{ACTION_MASK}.{part.name}": inside} if inside else {}
    arrays = list(groups.items())[1:] or list(groups.items())
    for name, elements in arrays:
        groups |= {f"{name}.{i}": [element] for i, element in enumerate(elements) if len(elements) > 1}
    return {name: slice(starts[group[0]], starts[group[-1] + 1]) for name, group in groups.items()}


def _free(like: Tensor, count: int) -> Tensor:
    return torch.ones_like(like[:, :1]).expand(-1, count)


def _never_empty(mask: Tensor) -> Tensor:
    return torch.cat([mask[:, :1] | ~mask.any(1, keepdim=True), mask[:, 1:]], dim=1)
