"""The short loop against Lightning's own."""

from datetime import timedelta

import lightning
import pytest
import torch
from lightning.pytorch.loggers import Logger
from lightning.pytorch.loops import _TrainingEpochLoop
from lightning.pytorch.profilers import SimpleProfiler

from lightning_sac import SAC, ReplayDataModule
from lightning_sac.training import compat
from tests.toys import At, Counter, differing, fit, last, online, tiny, tiny_settings, weights

HOOKS = [name for name in vars(lightning.Callback) if name.startswith(("on_train", "on_validation"))]
pytestmark = pytest.mark.skipif(
    not lightning.__version__.startswith(compat.CHECKED_RELEASES), reason="It runs its own loop."
)


class Trace(lightning.Callback):
    """Notes every hook, with all that it can see of the loop."""

    def __init__(self):
        self.calls = []
        for name in HOOKS:
            setattr(self, name, lambda *arguments, name=name: self.note(name, *arguments))

    def note(self, name, trainer, model, *arguments):
        plain = [value for value in arguments if isinstance(value, int | dict)]
        metrics = {key: float(value) for key, value in trainer.callback_metrics.items() if "own" in key}
        state = trainer.fit_loop.state_dict(), trainer._logger_connector._first_loop_iter
        self.calls.append((name, model._current_fx_name, trainer.global_step, plain, metrics, state))


class Rows(Logger):
    name, version = "rows", 0

    def __init__(self):
        self.rows = []

    def log_hyperparams(self, params):
        pass

    def log_metrics(self, metrics, step=None):
        self.rows.append((step, {key: value for key, value in metrics.items() if "second" not in key}))


class Talkative(SAC):
    def training_step(self, batch, batch_idx):
        super().training_step(batch, batch_idx)
        self.log("own_step", batch.reward.mean(), on_step=True, on_epoch=True, prog_bar=True)
        return {"index": batch_idx} if batch_idx % 2 else None

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.log("own_end", float(len(outputs)))


class Stop(lightning.Callback):
    def on_train_batch_end(self, trainer, *_):
        trainer.should_stop |= trainer.global_step == 6


@pytest.fixture
def long_steps(monkeypatch):
    """The updates that Lightning's own loop has made."""
    steps, advance = [], _TrainingEpochLoop.advance

    def counted(loop, fetcher):
        steps.append(loop.global_step)
        advance(loop, fetcher)

    monkeypatch.setattr(_TrainingEpochLoop, "advance", counted)
    return steps


@pytest.mark.parametrize(
    ("cls", "options"),
    [
        (SAC, {}),
        (Talkative, {}),
        (Talkative, {"val_check_interval": 2}),
        (Talkative, {"val_check_interval": 3, "check_val_every_n_epoch": None}),
        (SAC, {"val_check_interval": timedelta(hours=1)}),
        (SAC, {"check_val_every_n_epoch": 2, "limit_train_batches": 3}),
        (SAC, {"precision": "64-true", "limit_val_batches": 0}),
        (Talkative, {"precision": "bf16-mixed", "callbacks": [Stop()], "min_steps": 8}),
    ],
)
def test_both_loops_call_count_log_and_learn_the_same(cls, options, tmp_path, monkeypatch, long_steps):
    def run_and_resume(root):
        torch.manual_seed(0)
        trace, logger, path = Trace(), Rows(), None
        arguments = options | {"callbacks": [*options.get("callbacks", []), trace], "log_every_n_steps": 2}
        for steps in (8, 14):
            model, data = cls(**tiny_settings(backend="eager")), online(updates_per_epoch=5)
            path = last(fit(model, data, root, steps, path, logger=logger, **arguments))
        return trace.calls, logger.rows, weights(model)

    calls, rows, learned = run_and_resume(tmp_path / "short")
    assert long_steps == [0, 8]
    monkeypatch.setattr(compat, "CHECKED_RELEASES", ())
    expected_calls, expected_rows, expected = run_and_resume(tmp_path / "long")
    assert len(long_steps) > 10
    assert calls == expected_calls
    assert rows == expected_rows
    assert not differing(learned, expected)


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        ("model", "on_train_batch_start"),
        ("model", "training_step"),
        ("model", "on_train_batch_end"),
        ("model", "on_before_batch_transfer"),
        ("model", "on_after_batch_transfer"),
        ("data", "transfer_batch_to_device"),
        ("data", "on_before_batch_transfer"),
        ("data", "on_after_batch_transfer"),
        ("callback", "on_train_batch_start"),
        ("callback", "on_train_batch_end"),
    ],
)
def test_a_hook_that_is_set_in_the_middle_of_a_run_is_called_for_each_later_update(owner, name):
    parts, calls = {"model": tiny(backend="eager"), "data": online(), "callback": lightning.Callback()}, []
    original = getattr(parts[owner], name)

    def hook(first, second, *others):
        calls.append(parts["model"].global_step)
        return original(first, second, *others)

    class Patch(lightning.Callback):
        def on_train_batch_end(self, trainer, *_):
            if trainer.global_step == 3:
                setattr(parts[owner], name, hook)

    fit(parts["model"], parts["data"], steps=7, callbacks=[parts["callback"], Patch()], limit_val_batches=0)
    at_the_end = [3, 4, 5, 6, 7] if owner == "model" else [4, 5, 6, 7]  # The model's comes after the patch.
    assert calls == (at_the_end if name == "on_train_batch_end" else [3, 4, 5, 6])


def test_a_profiler_sees_every_update():
    profiler = SimpleProfiler()
    fit(tiny(backend="eager"), online(), steps=6, profiler=profiler, limit_val_batches=0)
    assert len(profiler.recorded_durations["run_training_batch"]) == 6


def test_another_loader_may_yield_nothing():
    class Gaps(ReplayDataModule):
        def train_dataloader(self):
            batch = next(iter(super().train_dataloader()))
            return iter([batch, batch, None, batch])

    with pytest.warns(UserWarning, match="yielded None"):
        fit(tiny(backend="eager"), Gaps(env=Counter, random_steps=9), max_epochs=1, limit_val_batches=0)


def test_the_trainer_gets_its_loop_back_however_the_run_ends():
    run = fit(tiny(backend="eager"), online(), steps=3, limit_val_batches=0)
    assert "advance" not in vars(run.fit_loop.epoch_loop)
    model = tiny(backend="eager")
    with pytest.raises(ZeroDivisionError):
        fit(model, online(), callbacks=[At(2, lambda: 1 / 0)], limit_val_batches=0)
    assert "advance" not in vars(model.trainer.fit_loop.epoch_loop)
