"""Progress bars that cost the training little."""

from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ProgressBar, RichProgressBar
from tqdm.auto import tqdm

from lightning_sac.training import compat

SHOWN = ("val/return", "train/return", "val/td_error")
REFRESH_INTERVAL = 25


def calm_default_bar(callbacks: list[Callback]) -> None:
    """Lightning's bar redraws 100 times a second by default, which takes a quarter of a small run's time."""
    for bar in callbacks:
        if isinstance(bar, RichProgressBar) and bar.refresh_rate == RichProgressBar().refresh_rate:
            compat.set_refresh_rate(bar, 2)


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
        total = trainer.max_steps if trainer.max_steps >= 0 else None
        self._bar = tqdm(
            total=total,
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
        self._bar.update(trainer.global_step - self._bar.n)

    def _close(self, trainer: Trainer) -> None:
        if self._bar is not None:
            self._refresh(trainer)
            self._bar.close()
            self._bar = None
