"""Saving `last.ckpt` and `best.ckpt`."""

import itertools
import logging
import math
import shutil
import time
import warnings
from contextlib import nullcontext
from pathlib import Path
from typing import Any, cast
from weakref import proxy

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_sac.callbacks.signals import DeferredSignals, exit_for
from lightning_sac.data.replay import segments
from lightning_sac.errors import EnvironmentFailure, TrainingError, UsageError, require
from lightning_sac.export.checkpoint import BEST, LAST
from lightning_sac.training import compat
from lightning_sac.training.protocols import Learner, data_source
from lightning_sac.utils.files import atomic_write

log = logging.getLogger(__name__)

SCORE = "val/return"
POLL_INTERVAL = 16
"""Updates between two votes of the ranks on whether a signal came or the time is up."""


class Checkpoints(ModelCheckpoint):
    """Keeps `last.ckpt`, to resume from, and `best.ckpt`, with the best validation return.

    `last.ckpt` is written after the first update, by steps, by time, at the end, and on SIGTERM or Ctrl-C.
    `SAC` puts this in place of Lightning's default callback, whose time trigger never fires under manual
    optimization. Add it yourself only to change its settings.

    Args:
        dirpath: The folder. By default, `checkpoints` in the logger's folder.
        every_n_steps: Updates between two saves.
        every_seconds: Seconds between two saves.
    """

    def __init__(
        self, dirpath: str | None = None, every_n_steps: int | None = 5000, every_seconds: float | None = 60
    ) -> None:
        super().__init__(dirpath)
        self._chosen_folder, self.every_n_steps, self.every_seconds = dirpath, every_n_steps, every_seconds
        self._signals = DeferredSignals()
        self._best = -math.inf
        self._saved_step = self._saved_time = -math.inf

    @property
    def state_key(self) -> str:
        return "Checkpoints"

    def state_dict(self) -> dict[str, Any]:
        return {"best": self._best}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._best = state_dict["best"]

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit":
            self.dirpath = self._chosen_folder
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Checkpoint directory")  # Nothing in it gets overwritten.
                super().setup(trainer, pl_module, stage)
            require(
                "://" not in str(self.dirpath),
                f"Checkpoints need a local or mounted folder, not {self.dirpath}.",
            )

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        resumed_from = Path(trainer.ckpt_path).resolve().parent if trainer.ckpt_path else None
        folder = Path(str(self.dirpath)).resolve()
        if trainer.is_global_zero and not _dry_run(trainer):
            folder = self._free_folder(folder, resumed_from)
            if resumed_from and resumed_from != folder and (earlier := resumed_from / BEST).is_file():
                with atomic_write(folder / BEST, overwrite=True) as partial:
                    shutil.copyfile(earlier, partial)
        folder, has_best = trainer.strategy.broadcast((folder, (folder / BEST).is_file()))
        self.dirpath, data_source(trainer).replay_folder = str(folder), folder / segments.FOLDER
        self.best_model_path = str(folder / BEST) if has_best else ""
        self._best = self._best if has_best else -math.inf
        self._saved_step, self._saved_time = -math.inf, time.monotonic()
        self._signals.install()
        compat.skip_sigterm_broadcast(trainer)  # Our handler has taken the place of Lightning's.

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        step, ranks = trainer.global_step, cast(Learner, pl_module).ranks
        signal, late = 0, False
        if ranks.count == 1 or step % POLL_INTERVAL == 0:
            late = (
                self.every_seconds is not None and time.monotonic() - self._saved_time >= self.every_seconds
            )
            signal = self._signals.received
            if ranks.count > 1:
                signal, late = ranks.max_(torch.tensor([signal, late], device=pl_module.device)).tolist()
        due = self.every_n_steps and step % self.every_n_steps == 0
        if signal or late or due or self._saved_step < 0:
            self._save_last(trainer)
        if signal:
            self._announce(trainer, f"Stopped by a signal after update {step}")
            exit_for(signal)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        score = trainer.callback_metrics.get(SCORE)
        if (
            trainer.state.fn == "fit"
            and not trainer.sanity_checking
            and score is not None
            and score > self._best
        ):
            self._best, self.best_model_score = float(score), score
            self.best_model_path = self._write(trainer, BEST)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """An epoch's end means nothing here."""

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._save_last(trainer)
        self._signals.uninstall()
        if self.last_model_path and trainer.is_global_zero:
            log.info(f"Last checkpoint: {self.last_model_path}")
            if self.best_model_path:
                log.info(f"Best checkpoint ({SCORE} {self._best:.1f}): {self.best_model_path}")

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._signals.uninstall()
        # Saving needs all ranks, and is safe only between two updates: where environments are stepped.
        if isinstance(exception, EnvironmentFailure) and trainer.world_size == 1 and self._saved_time > 0:
            self._save_last(trainer)
        if isinstance(exception, TrainingError):
            self._announce(trainer, "The run failed")

    def _announce(self, trainer: Trainer, event: str) -> None:
        if self.last_model_path and trainer.is_global_zero:
            log.info(
                f"{event}. Resume from update {self._saved_step} with --ckpt_path {self.last_model_path}"
            )

    def _free_folder(self, folder: Path, resumed_from: Path | None) -> Path:
        """Another run's checkpoints are never overwritten."""
        candidates = itertools.chain(
            [folder], (folder.with_name(f"{folder.name}-v{n}") for n in itertools.count(1))
        )
        own = Path(self.last_model_path).parent if self.last_model_path else None
        return next(path for path in candidates if path in (resumed_from, own) or not (path / LAST).exists())

    def _save_last(self, trainer: Trainer) -> None:
        self.last_model_path = self._write(trainer, LAST)
        self._saved_step, self._saved_time = trainer.global_step, time.monotonic()
        data_source(trainer).prune_replay()

    def _write(self, trainer: Trainer, name: str) -> str:
        if _dry_run(trainer):
            return ""
        path = Path(str(self.dirpath)) / name
        try:
            with (
                atomic_write(path, overwrite=True) if trainer.is_global_zero else nullcontext(path) as partial
            ):
                trainer.save_checkpoint(partial, weights_only=False)
        except (OSError, UsageError) as error:
            raise TrainingError(
                f"Could not save {path}: {error}. The previous checkpoint is untouched."
            ) from error
        # Until rank 0 has moved the file into place, the previous checkpoint still needs its replay.
        trainer.strategy.barrier()
        for logger in trainer.loggers if trainer.is_global_zero else ():
            logger.after_save_checkpoint(proxy(self))
        return str(path)


def use_our_checkpoints(callbacks: list[Callback]) -> None:
    """Add `Checkpoints` to a Trainer that saves any, and drop Lightning's default callback."""
    if not any(isinstance(callback, ModelCheckpoint) for callback in callbacks):
        return
    callbacks[:] = [callback for callback in callbacks if not compat.is_default_checkpoint(callback)]
    if not any(isinstance(callback, Checkpoints) for callback in callbacks):
        callbacks.append(Checkpoints())


def _dry_run(trainer: Trainer) -> bool:
    return bool(cast(Any, trainer).fast_dev_run)
