"""The part of a checkpoint that sites share, and the mean of several such parts."""

from collections.abc import Sequence
from typing import Any

import torch

from lightning_sac.errors import require
from lightning_sac.export.checkpoint import HEADER_KEY, METADATA_KEY, RUN_KEY, Header
from lightning_sac.training.stored_data import DATA_KEY

SHARED = (
    *("state_dict", "optimizer_states", "lr_schedulers", "global_step", "epoch", "loops"),
    *("pytorch-lightning_version", "hyper_parameters", METADATA_KEY),
)
DATA_SETTINGS = (
    "batch_size",
    "frame_stack",
    "history",
    "image_size",
    "eval_env",
    "eval_episodes",
    "gym",
    "personal",
)


def shared_part(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Weights, optimizers and counters. Nothing of it describes the site's rows, files or random numbers."""
    run = checkpoint[RUN_KEY]
    rank = {"device": "any", "base": run["ranks"][0].get("base", {})}
    return {name: checkpoint[name] for name in SHARED if name in checkpoint} | {
        RUN_KEY: run | {"ranks": [rank]},
        DATA_KEY: {name: checkpoint[DATA_KEY][name] for name in DATA_SETTINGS},
    }


def average(parts: Sequence[Any], weights: Sequence[float]) -> Any:
    """Of every floating-point tensor, wherever it is nested. All other values are the first part's."""
    first = parts[0]
    if isinstance(first, dict):
        return {
            name: average(
                *zip(*((p[name], w) for p, w in zip(parts, weights, strict=True) if name in p), strict=True)
            )
            for name in first
        }
    if isinstance(first, list):
        return [average(items, weights) for items in zip(*parts, strict=True)]
    if not (torch.is_tensor(first) and first.is_floating_point()):
        return first
    # Averaging the differences leaves constants exactly as they are.
    changes = (torch.where(p == first, 0, p - first) * w for p, w in zip(parts, weights, strict=True))
    return first + sum(changes) / sum(weights)


def check_update(update: dict[str, Any], sent: dict[str, Any]) -> None:
    """Raise unless it is the model that was `sent`, with sound weights."""
    ours, theirs = sent["state_dict"], update["state_dict"]
    require(ours.keys() == theirs.keys(), "Its model has other weights.")
    require(Header.of(ours).spec == Header.of(theirs).spec, "Its model is for another task.")
    for name in theirs.keys() - {HEADER_KEY}:
        weight = theirs[name]
        require(
            torch.is_tensor(weight) and weight.shape == ours[name].shape, f"Its {name} has another shape."
        )
        require((weight.isfinite() | (weight == ours[name])).all(), f"Its {name} is not finite.")
