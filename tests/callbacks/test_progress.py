import pytest
from lightning.pytorch.callbacks import RichProgressBar

from lightning_sac import SAC, ReplayDataModule
from lightning_sac.callbacks.progress import RunProgress
from tests.toys import fit, last, logs, online, tiny, tiny_settings


def test_a_bar_with_settings_of_the_users_stays():
    bar = RichProgressBar(refresh_rate=30)
    run = fit(tiny(), ReplayDataModule(logs()), steps=1, enable_progress_bar=True, callbacks=[bar])
    assert (run.progress_bar_callback, bar.refresh_rate) == (bar, 30)


def test_a_run_says_that_it_replaces_a_bar_that_equals_the_default(monkeypatch):
    monkeypatch.setattr("lightning_sac.callbacks.defaults.rank_zero_info", (said := []).append)
    run = fit(
        tiny(), ReplayDataModule(logs()), steps=1, enable_progress_bar=True, callbacks=[RichProgressBar()]
    )
    assert isinstance(run.progress_bar_callback, RunProgress)
    assert ["To keep a RichProgressBar" in line for line in said] == [True]


def test_the_default_bar_counts_updates_and_shows_what_the_model_logs_and_prints(capsys):
    class Talks(SAC):
        def on_train_epoch_end(self):
            self.log("mine", 7.0, prog_bar=True)
            self.print("epoch", self.current_epoch, sep=":")

    data = ReplayDataModule(logs(), updates_per_epoch=4)
    run = fit(Talks(**tiny_settings()), data, steps=10, enable_progress_bar=True)
    out, err = capsys.readouterr()
    assert isinstance(run.progress_bar_callback, RunProgress)
    assert ("10/10" in err, "mine=7" in err, "epoch:1" in out) == (True, True, True)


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
