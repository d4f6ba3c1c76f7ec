"""Progress bars that cost the training little."""

import math
import time
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ProgressBar, RichProgressBar, Timer
from tqdm.auto import tqdm

from lightning_sac.training import compat
from lightning_sac.training.protocols import data_source

SHOWN = ("val/return", "train/return", "val/td_error")
REFRESH_INTERVAL = 25
RICH_PAUSE = 0.1
"""Seconds between two reports to Lightning's bar."""


def calm_default_bar(callbacks: list[Callback]) -> None:
    """Lightning's bar redraws 100 times a second by default, which takes a quarter of a small run's time."""
    for bar in callbacks:
        if type(bar) is RichProgressBar:
            compat.describe_epochs_with(bar, _epoch_of_total)
            bar.on_train_batch_end = OccasionalUpdate(bar)  # type: ignore[method-assign]
        if isinstance(bar, RichProgressBar) and bar.refresh_rate == RichProgressBar().refresh_rate:
            compat.set_refresh_rate(bar, 2)


class OccasionalUpdate:
    """Lightning's bar collects all metrics for each batch. This tells it of a few, and of the last."""

    def __init__(self, bar: RichProgressBar) -> None:
        self._bar, self._due = bar, -math.inf

    def __call__(self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        now = time.monotonic()
        ends = trainer.is_last_batch or trainer.should_stop or trainer.global_step == trainer.max_steps
        if ends or now >= self._due:
            self._due = now + RICH_PAUSE
            RichProgressBar.on_train_batch_end(self._bar, trainer, pl_module, outputs, batch, batch_idx)


def _epoch_of_total(bar: RichProgressBar, epoch: int) -> str:
    """Lightning's own text ends in `/-2` when something other than `max_epochs` limits the run."""
    last, length = last_update(bar.trainer), bar.trainer.num_training_batches
    total = "" if last is None or math.isinf(length) else f"/{max(math.ceil(last / length) - 1, epoch)}"
    return f"Epoch {epoch}{total}".ljust(len(bar.validation_description))


def last_update(trainer: Trainer) -> int | None:
    """Where the first limit on steps, epochs or environment steps will end the run."""
    left = data_source(trainer).updates_left()
    ends: list[float] = [] if left is None else [trainer.global_step + left]
    if trainer.max_steps >= 0:
        ends.append(trainer.max_steps)
    if trainer.max_epochs is not None and trainer.max_epochs >= 0:
        epochs, done = trainer.max_epochs - trainer.current_epoch, compat.updates_in_epoch(trainer)
        ends.append(trainer.global_step + epochs * trainer.num_training_batches - done)
    end = min(ends, default=math.inf)
    return int(end) if math.isfinite(end) else None


class RunProgress(ProgressBar):
    """The command's bar: one for the whole run, counting updates, with the latest returns."""

    def __init__(self) -> None:
        super().__init__()
        self._enabled = True
        self._bar: Any = None

    def enable(self) -> None:
        self._enabled = True

    def disable(self) -> None:
        self._enabled = False

    def print(self, *args: Any, **kwargs: Any) -> None:
        tqdm.write(kwargs.get("sep", " ").join(map(str, args)))

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._last_update, self._first_update = last_update(trainer), trainer.global_step
        self._bar = tqdm(
            total=self._last_update,
            initial=trainer.global_step,
            unit=" updates",
            disable=not self._enabled,
            mininterval=0.5,
        )

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        if trainer.global_step % REFRESH_INTERVAL == 0:
            self._refresh(trainer)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._close(trainer)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._close(trainer)

    def _refresh(self, trainer: Trainer) -> None:
        metrics = trainer.callback_metrics
        self._bar.set_postfix(
            {name: f"{metrics[name]:.5g}" for name in SHOWN if name in metrics}, refresh=False
        )
        self._estimate_time_limit(trainer)
        self._bar.update(trainer.global_step - self._bar.n)

    def _estimate_time_limit(self, trainer: Trainer) -> None:
        for timer in compat.callbacks_of(trainer):
            if isinstance(timer, Timer) and (seconds := timer.time_remaining()) is not None:
                rate = (trainer.global_step - self._first_update) / (self._bar.format_dict["elapsed"] or 1)
                end = trainer.global_step + round(max(seconds, 0) * rate)
                self._bar.total = min(end, self._last_update or end)

    def _close(self, trainer: Trainer) -> None:
        if self._bar is not None:
            self._refresh(trainer)
            self._bar.close()
            self._bar = None
