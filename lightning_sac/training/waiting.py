"""When the host may wait for an accelerator. Between those updates, it only queues work."""

from typing import Any, cast

from lightning.pytorch import Trainer

WITHOUT_LOGGING = 50


def updates_between_waits(trainer: Trainer) -> int:
    """On an accelerator, those between two logging steps, which read the metrics anyway."""
    if trainer.strategy.root_device.type == "cpu":
        return 1
    return cast(Any, trainer).log_every_n_steps or WITHOUT_LOGGING
