"""Scoring the weights that a run ends with."""

from typing import Any

from lightning.pytorch import Callback, Trainer


class FinalValidation(Callback):
    """Lightning validates a run that is told to stop, but not one that reaches `max_steps` mid-epoch."""

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        trainer.should_stop |= trainer.global_step == trainer.max_steps
