"""Trainers that only train, and what a benchmark records of them."""

import math
import time
from pathlib import Path
from typing import Any

import lightning

from harness.records import Rows, grouped, table
from lightning_sac import SAC, ReplayDataModule

QUIET: dict[str, Any] = {
    "accelerator": "cpu",
    "limit_val_batches": 0,
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
}
VALIDATING = QUIET | {"limit_val_batches": 1.0, "max_epochs": -1}


def score(model: SAC, env: str, episodes: int, **data: Any) -> float:
    """The mean return on the test episodes."""
    task = ReplayDataModule(eval_env=env, eval_episodes=episodes, **data)
    return round(lightning.Trainer(**QUIET).test(model, datamodule=task, verbose=False)[0]["test/return"], 1)


class CpuLimit(lightning.Callback):
    """Stops after so many CPU seconds of training. Writing the `checkpoints` is not counted."""

    def __init__(self, seconds: float, checkpoints: dict[float, Path]) -> None:
        self.seconds, self.checkpoints = seconds, checkpoints

    def on_train_start(self, *_: Any) -> None:
        self.start = time.process_time()

    def on_train_batch_end(self, trainer: lightning.Trainer, *_: Any) -> None:
        now = time.process_time()
        trainer.should_stop |= now - self.start >= self.seconds
        for due in [due for due in self.checkpoints if due <= now - self.start]:
            trainer.save_checkpoint(self.checkpoints.pop(due), weights_only=False)
            self.start += time.process_time() - now


class Curve(lightning.Callback):
    """Keeps a row for each validation. It can stop the run at a `target` return."""

    def __init__(self, target: float = math.inf) -> None:
        self.target, self.start = target, time.time()
        self.rows: list[dict[str, Any]] = []

    def on_validation_end(self, trainer: lightning.Trainer, _: lightning.LightningModule) -> None:
        if trainer.sanity_checking:
            return
        mean_return = float(trainer.callback_metrics["val/return"])
        steps = len(trainer.datamodule.replay) if trainer.state.fn == "fit" else 0
        seconds = round(time.time() - self.start)
        self.rows.append({"env_steps": steps, "seconds": seconds, "return": round(mean_return, 1)})
        trainer.should_stop |= mean_return >= self.target


def curve_ends(rows: Rows) -> str:
    """A table of the curves in a file. The columns before `env_steps` name a curve."""
    labels = list(rows[0])[: list(rows[0]).index("env_steps")]
    lines = []
    for key, curve in sorted(grouped(rows, *labels).items()):
        lowest, last = min(curve, key=lambda row: float(row["return"])), curve[-1]
        returns = curve[0]["return"], lowest["return"], last["return"]
        lines.append([*key, *returns, last["env_steps"], last["seconds"]])
    return table([*labels, "First return", "Lowest", "Last", "Steps", "Seconds"], lines)
