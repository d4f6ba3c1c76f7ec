"""Random shifts of images (DrQ, Kostrikov et al., 2021)."""

import torch
from torch import Tensor

from lightning_sac.core.batch import Batch, Observation
from lightning_sac.core.spec import height_axis


def shifted(images: Tensor, offsets: Tensor, reach: int) -> Tensor:
    """`[B, ...]` images moved by `offsets - reach`, in their own dtype, with their edges repeated.

    `offsets` is `[2, B]`, from 0 to `2 * reach`. All frames of a stack move together.
    """
    axis = images.ndim + height_axis(images.shape[1:])
    padded = _padded(_padded(images, axis + 1, reach), axis, reach)
    # A view of every window, `[B, rows, columns, ...]`, from which each image takes one.
    count, strides = 2 * reach + 1, padded.stride()
    windows = padded.as_strided(
        (len(images), count, count, *images.shape[1:]), (strides[0], *strides[axis : axis + 2], *strides[1:])
    )
    return windows[torch.arange(len(images), device=images.device), offsets[0], offsets[1]]


def shift_batch(batch: Batch, keys: list[str], reach: int, generator: torch.Generator | None) -> Batch:
    """Each image under `keys` gets a shift of its own."""

    def moved(observation: Observation) -> Observation:
        shape = len(keys), 2, len(batch.action)
        offsets = torch.randint(2 * reach + 1, shape, generator=generator, device=batch.action.device)
        pairs = zip(keys, offsets, strict=True)
        return observation | {key: shifted(observation[key], own, reach) for key, own in pairs}

    return batch._replace(
        observation=moved(batch.observation), next_observation=moved(batch.next_observation)
    )


def _padded(images: Tensor, axis: int, reach: int) -> Tensor:
    first, last = images.narrow(axis, 0, 1), images.narrow(axis, -1, 1)
    return torch.cat([*[first] * reach, images, *[last] * reach], axis)
