"""Scoring the weights that a run ends with."""

from typing import Any

from lightning.pytorch import Callback, Trainer


class FinalValidation(Callback):
    """Sets `should_stop` at `max_steps`, which makes Lightning validate even in the middle of an epoch."""

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        trainer.should_stop |= trainer.global_step == trainer.max_steps
