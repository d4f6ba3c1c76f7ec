"""A short way through Lightning's training loop. Like `compat.py`, it touches private names.

For every batch, Lightning inspects signatures, opens some twenty profiler contexts and collects metrics that
nobody has logged. That takes as long as a small update.
"""

from contextlib import suppress
from typing import Any

import lightning
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.loops import _TrainingEpochLoop
from lightning.pytorch.loops.fetchers import _PrefetchDataFetcher
from lightning.pytorch.profilers import PassThroughProfiler
from lightning.pytorch.strategies import SingleDeviceStrategy

from lightning_sac.training.protocols import DataSource

CHECKED_RELEASES = ("2.6.",)
"""The releases of Lightning whose loop `ShortLoop` follows. Any other runs its own."""
REPLACED = ("advance", "on_advance_end")
IDLE_HOOKS = [
    LightningModule.on_train_batch_start,
    LightningModule.on_before_batch_transfer,
    LightningModule.transfer_batch_to_device,
    LightningModule.on_after_batch_transfer,
    LightningModule.on_before_batch_transfer,
    LightningModule.on_after_batch_transfer,
]
"""What `ShortLoop._skipped_hooks` gives while neither the model nor the data module defines one."""


def shorten_loop(trainer: Trainer) -> None:
    """For a run on one device, with the batches of a `ReplayDataModule`. Call it as training starts."""
    loop, data = trainer.fit_loop.epoch_loop, getattr(trainer, "datamodule", None)
    if (
        lightning.__version__.startswith(CHECKED_RELEASES)
        and type(loop) is _TrainingEpochLoop
        and vars(loop).keys().isdisjoint(REPLACED)
        and type(trainer.strategy) is SingleDeviceStrategy
        and isinstance(data, DataSource)
        and _has_our_loader(data)
    ):
        short = ShortLoop(trainer)
        vars(loop).update({name: getattr(short, name) for name in REPLACED})


def restore_loop(trainer: Trainer) -> None:
    own = vars(trainer.fit_loop.epoch_loop)
    for name in REPLACED:
        if isinstance(getattr(own.get(name), "__self__", None), ShortLoop):
            del own[name]


class ShortLoop:
    """Calls the same hooks as Lightning's loop, with the same arguments and counters.

    It hands each batch that is out of the ordinary to Lightning: the first after a resume, and all while
    there is a profiler, a transfer hook, or an `on_train_batch_start` of the model's.
    """

    def __init__(self, trainer: Any) -> None:
        self.trainer, self.loop = trainer, trainer.fit_loop.epoch_loop
        self.model, self.data, self.strategy = trainer.lightning_module, trainer.datamodule, trainer.strategy
        self._known_step: Any = None  # The `training_step` that takes a batch and its index.

    def advance(self, fetcher: Any) -> None:
        """One batch, from the loader to the loggers."""
        trainer, loop, model, strategy = self.trainer, self.loop, self.model, self.strategy
        if not self._is_ordinary():
            _TrainingEpochLoop.advance(loop, fetcher)
            if type(fetcher) is _PrefetchDataFetcher and len(loop._build_kwargs({}, None, 0)) == 2:
                self._known_step = model.training_step
            return
        progress, logged, connector = loop.batch_progress, loop._results, trainer._logger_connector
        batch, index = next(fetcher)[0], progress.current.ready
        progress.is_last_batch = fetcher.done
        batch = strategy.precision_plugin.convert_input(batch)
        batch = self.data.transfer_batch_to_device(batch, strategy.root_device, 0)
        progress.increment_ready()
        connector._first_loop_iter = connector._first_loop_iter is None
        logged.batch, logged.batch_size, logged.dataloader_idx = batch, None, None

        # `self.log` reads the name of the running hook. A module's own `__setattr__` is slow.
        state = vars(model)
        outer_hook, state["_current_fx_name"] = state["_current_fx_name"], "on_train_batch_start"
        for callback in trainer.callbacks:
            if callable(hook := callback.on_train_batch_start):
                hook(trainer, model, batch, index)
        progress.increment_started()

        state["_current_fx_name"], outputs = "training_step", {}
        with suppress(StopIteration):
            if (returned := strategy.training_step(batch, index)) is not None:
                results = loop.manual_optimization.output_result_cls
                outputs = results.from_training_step_output(returned).asdict()
        progress.increment_processed()

        state["_current_fx_name"] = "on_train_batch_end"
        for callback in trainer.callbacks:
            if callable(hook := callback.on_train_batch_end):
                hook(trainer, model, outputs, batch, index)
        if callable(hook := model.on_train_batch_end):
            hook(outputs, batch, index)
        state["_current_fx_name"] = outer_hook

        if logged:
            connector.on_batch_end()
        logged.batch = None
        progress.increment_completed()
        if logged:
            connector.update_train_step_metrics()

    def on_advance_end(self, fetcher: Any) -> None:
        """Lightning decides on validating and stopping, wherever either may be due."""
        trainer, loop = self.trainer, self.loop
        progress, interval = loop.batch_progress, trainer.val_check_batch
        if (
            progress.is_last_batch
            or trainer.should_stop
            or trainer.received_sigterm
            or loop._skip_next_val
            or loop.restarting
            or trainer._val_check_time_interval is not None
            or not isinstance(interval, int)
            or interval == 0
            or progress.current.ready % interval == 0
            or progress.total.ready % interval == 0
        ):
            _TrainingEpochLoop.on_advance_end(loop, fetcher)
        else:
            loop._batches_that_stepped += 1

    def _is_ordinary(self) -> bool:
        return (
            not self.loop.restarting
            and type(self.trainer.profiler) is PassThroughProfiler
            and self.model.training_step == self._known_step
            and self._skipped_hooks() == IDLE_HOOKS
        )

    def _skipped_hooks(self) -> list[Any]:
        model, data = self.model, self.data
        hooks = (
            model.on_train_batch_start,
            model.on_before_batch_transfer,
            model.transfer_batch_to_device,
            model.on_after_batch_transfer,
            data.on_before_batch_transfer,
            data.on_after_batch_transfer,
        )
        return [getattr(hook, "__func__", None) for hook in hooks]


def _has_our_loader(data: Any) -> bool:
    """Another may yield None, which Lightning skips with a warning."""
    return getattr(data.train_dataloader, "__module__", None) == "lightning_sac.datamodule"
