import re

import pytest
from lightning.pytorch.callbacks import RichProgressBar

from lightning_sac import ReplayDataModule
from lightning_sac.callbacks import progress
from lightning_sac.callbacks.progress import RunProgress
from tests.toys import fit, last, logs, online, tiny


@pytest.mark.parametrize(("callbacks", "rate"), [([], 2), ([RichProgressBar(refresh_rate=30)], 30)])
def test_only_the_default_redraw_rate_is_lowered(callbacks, rate):
    run = fit(tiny(), ReplayDataModule(logs()), steps=1, enable_progress_bar=True, callbacks=callbacks)
    assert run.progress_bar_callback.refresh_rate == rate


class Totals(RunProgress):
    def on_train_start(self, trainer, pl_module):
        super().on_train_start(trainer, pl_module)
        self.total = self._bar.total


@pytest.mark.parametrize("resumed", [False, True])
@pytest.mark.parametrize(
    ("limits", "env_steps", "per_step"),
    [
        ({"steps": 9}, None, 1),
        ({"steps": -1, "max_epochs": 3}, None, 1),
        ({"steps": 50, "max_epochs": 2}, 99, 1),
        ({"steps": -1}, 30, 0.3),
        ({"steps": 99}, 17, 3),
    ],
)
def test_the_bars_total_is_where_the_run_ends(tmp_path, limits, env_steps, per_step, resumed):
    def start(**options):
        data = online(max_env_steps=env_steps, updates_per_epoch=4)
        return fit(tiny(updates_per_step=per_step), data, tmp_path, limit_val_batches=0, **options)

    path, bar = last(start(steps=5)) if resumed else None, Totals()
    assert start(ckpt_path=path, callbacks=[bar], enable_progress_bar=True, **limits).global_step == bar.total


def test_a_time_limit_gives_the_bar_a_total(capsys):
    options = {"max_time": {"seconds": 0.3}, "callbacks": [RunProgress()], "enable_progress_bar": True}
    fit(tiny(), ReplayDataModule(logs()), steps=-1, **options)
    assert "100%" in capsys.readouterr().err


def test_lightnings_bar_counts_the_epochs_that_max_steps_gives(capsys):
    fit(tiny(), ReplayDataModule(logs(), updates_per_epoch=4), steps=10, enable_progress_bar=True)
    assert re.findall(r"Epoch \S+", capsys.readouterr().out)[-1] == "Epoch 2/2"


def test_lightnings_bar_hears_of_few_batches_and_always_of_the_last(monkeypatch):
    heard, data = [], ReplayDataModule(logs(), updates_per_epoch=4)
    monkeypatch.setattr(progress, "RICH_PAUSE", 1e6)
    monkeypatch.setattr(
        RichProgressBar, "on_train_batch_end", lambda _, run, *__: heard.append(run.global_step)
    )
    fit(tiny(), data, steps=10, enable_progress_bar=True)
    assert heard == [1, 4, 8, 10]
