"""Whatever ends a run, it ends soon and its work is saved."""

import errno
import logging
import os
import signal
import subprocess
import threading
import time
from functools import partial
from pathlib import Path

import pytest
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.plugins.environments import SLURMEnvironment

from lightning_sac import SAC, LossTerm, ReplayBuffer, ReplayDataModule, UsageError
from lightning_sac.callbacks import signals
from lightning_sac.cli import main
from tests.forkserver import PYTHON
from tests.toys import At, Counter, fit, logs, online, step_of, tiny, trainer, write_indices

LAST = "checkpoints/last.ckpt"
pytestmark = pytest.mark.skipif(os.name != "posix", reason="sends signals")


@pytest.fixture(autouse=True)
def _short_grace(monkeypatch):
    monkeypatch.setattr(signals, "GRACE_ALONE", 0.2)
    handler = signal.getsignal(signal.SIGINT)
    yield
    signal.signal(signal.SIGINT, handler)  # Lightning leaves Ctrl-C ignored.


class Stalls(Counter):
    """From its step number `at` on, each step takes `seconds`. The signal comes with that step."""

    def __init__(self, at, seconds, number=signal.SIGTERM):
        super().__init__()
        self.at, self.seconds, self.number = at, seconds, number

    def step(self, action):
        if len(self.actions) + 1 == self.at:
            os.kill(os.getpid(), self.number)
        if len(self.actions) + 1 >= self.at:
            time.sleep(self.seconds)
        return super().step(action)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
@pytest.mark.parametrize(
    ("options", "at", "seconds", "updates"),
    [
        ({"random_steps": 500}, 20, 0.05, 0),
        ({}, 5, 60, 0),
        ({}, 20, 60, 8),
        ({"env": Counter, "updates_per_epoch": 7}, 3, 60, 7),
    ],
    ids=["slow warm-up", "hang in the warm-up", "hang in training", "hang in validation"],
)
def test_a_signal_interrupts_an_environment_and_nothing_is_lost(
    tmp_path, options, at, seconds, updates, number
):
    stalls = partial(Stalls, at, seconds, number)
    data = online(**{"env": stalls, "eval_env": stalls} | options)
    with pytest.raises(SystemExit) as stopped:
        fit(tiny(), data, tmp_path, steps=100)
    assert stopped.value.code == (143 if number == signal.SIGTERM else 1)
    assert step_of(LAST) == updates
    before = [step["action"] for step in data.replay]
    assert len(before) < 50
    fit(SAC(), resumed := online(), steps=updates + 1, ckpt_path=LAST)
    assert [step["action"] for step in resumed.replay][: len(before)] == before


def test_a_warm_up_that_was_stopped_goes_on_at_random(tmp_path, monkeypatch):
    with pytest.raises(SystemExit):
        fit(tiny(), online(partial(Stalls, 5, 60)), tmp_path)
    monkeypatch.setattr(SAC, "explore", lambda *_: pytest.fail("The untrained policy acted."))
    fit(SAC(), data := online(), steps=1, ckpt_path=LAST)
    assert len(data.replay) == 12


def test_a_signal_is_honoured_without_checkpoints_and_reaches_the_users_handler():
    heard = []
    earlier = signal.signal(signal.SIGTERM, own := lambda number, _: heard.append(number))
    threads = threading.active_count()
    with pytest.raises(SystemExit):
        fit(tiny(), online(partial(Stalls, 20, 60)), steps=100)
    assert signal.signal(signal.SIGTERM, earlier) is own
    assert (heard, threading.active_count()) == ([signal.SIGTERM], threads)


def test_a_signal_at_the_last_moment_still_ends_the_process(tmp_path):
    late = LambdaCallback(on_train_epoch_end=lambda *_: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(SystemExit):
        fit(tiny(), ReplayDataModule(logs()), tmp_path, steps=3, callbacks=[late])
    assert step_of(LAST) == 3


STUCK = """
import hashlib, os, signal, threading
from lightning_sac.callbacks import signals
from tests.toys import At, fit, online, tiny

def stick():
    threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGTERM)).start()
    hashlib.pbkdf2_hmac("sha256", b"", b"", 2**30)  # Minutes in C, where no handler runs.

signals.DEADLINE = 0.5
fit(tiny(backend="eager"), online(), callbacks=[At(2, stick)])
"""


def test_sigterm_ends_a_process_that_never_returns_to_python():
    result = subprocess.run([PYTHON, "-c", STUCK], capture_output=True, text=True, timeout=120)
    assert (result.returncode, "did not answer SIGTERM" in result.stderr) == (143, True)


def test_slurms_signal_saves_after_the_update_and_requeues_once(tmp_path, monkeypatch):
    calls = []
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setattr("lightning.pytorch.trainer.connectors.signal_connector.call", calls.append)
    callbacks = [At(4, partial(signal.raise_signal, signal.SIGUSR1))]
    options = {"callbacks": callbacks, "plugins": [SLURMEnvironment()], "limit_val_batches": 0}
    fit(tiny(), online("Pendulum-v1", buffer={"capacity": 16}), tmp_path, steps=40, **options)
    assert (calls, step_of("hpc_ckpt_1.ckpt")) == ([["scontrol", "requeue", "7"]], 5)
    monkeypatch.setattr("lightning_sac.SAC.on_fit_end", lambda model: calls.append(model.trainer))
    main(["fit", "--ckpt_path=hpc", "--trainer.max_steps=6", "--trainer.limit_val_batches=0"])
    assert (calls[-1].ckpt_path, len(calls[-1].datamodule.replay)) == (str(tmp_path / "hpc_ckpt_1.ckpt"), 16)


class Bug(Exception):
    pass


def raise_at(step, trainer, *_):
    if trainer.global_step == step:
        raise Bug


class BuggyTerm(LossTerm):
    def before_update(self, batch, step):
        self.step = step

    def actor_losses(self, batch, update):
        if self.step == 6:
            raise Bug
        return {}


@pytest.mark.parametrize(
    "hook",
    [
        *("on_train_batch_start", "on_train_batch_end", "on_train_epoch_start", "on_train_epoch_end"),
        *("on_validation_start", "on_validation_batch_end", "on_validation_end", "on_before_backward"),
    ],
)
def test_an_exception_anywhere_saves_the_updates_so_far(tmp_path, hook):
    callbacks = [LambdaCallback(**{hook: partial(raise_at, 6)})]
    with pytest.raises(Bug):
        fit(tiny(), online(updates_per_epoch=3), tmp_path, steps=20, callbacks=callbacks)
    assert step_of(LAST) == 6
    assert fit(SAC(), data := online(updates_per_epoch=3), steps=10, ckpt_path=LAST).global_step == 10
    assert len(data.replay) in (21, 22)  # The step for an update that failed is kept.


def test_an_exception_in_a_loss_saves_too(tmp_path):
    with pytest.raises(Bug):
        fit(tiny(losses=[BuggyTerm]), ReplayDataModule(logs()), tmp_path, steps=20)
    assert step_of(LAST) == 6


def test_an_interrupted_validation_is_repeated_whole(tmp_path):
    splits = write_indices(tmp_path / "splits", train={0: range(60)}, val={0: range(60, 120)})
    data = partial(ReplayDataModule, logs(), index_dir=splits, batch_size=8, updates_per_epoch=3)
    rows = []

    class FailsMidway(SAC):
        def validation_step(self, batch, index):
            if index == 4:
                raise Bug
            super().validation_step(batch, index)

    with pytest.raises(Bug):
        fit(FailsMidway(), data(), tmp_path)
    note = LambdaCallback(on_validation_end=lambda t, _: rows.append(t.callback_metrics["val/client_0/rows"]))
    with pytest.warns(UserWarning, match="loaded as SAC"):
        fit(SAC(), data(), steps=6, ckpt_path=LAST, callbacks=[note])
    assert rows == [60, 60]


def test_max_env_steps_lifts_lightnings_default_limit_on_epochs():
    run = trainer(steps=-1, limit_val_batches=0)
    run.fit(tiny(), datamodule=online(max_env_steps=15, updates_per_epoch=1))
    assert (run.max_epochs, run.global_step) == (-1, 4)
    run = fit(tiny(), online(max_env_steps=15, updates_per_epoch=1), steps=-1, max_epochs=2)
    assert run.global_step == 2


def test_a_run_that_never_validated_says_so(tmp_path, caplog):
    with caplog.at_level(logging.INFO, "lightning_sac.callbacks.checkpoints"):
        logging.getLogger("lightning_sac.callbacks.checkpoints").addHandler(caplog.handler)
        fit(tiny(), online(), tmp_path, steps=2)
        logging.getLogger("lightning_sac.callbacks.checkpoints").removeHandler(caplog.handler)
    assert "ended before its first validation" in caplog.text


def test_a_folder_that_cannot_be_written_is_refused_before_any_step(tmp_path):
    Path("file").touch()
    with pytest.raises(UsageError, match=r"Cannot write checkpoints to .*file"):
        fit(tiny(), data := online(), tmp_path / "file")
    assert not len(data.replay)


@pytest.mark.parametrize("code", ["ENOSPC", "EACCES", "EROFS", "EDQUOT"])
def test_a_disk_that_refuses_gets_one_line_with_the_output(tmp_path, monkeypatch, capsys, code):
    def refuse(descriptor):
        raise OSError(getattr(errno, code), os.strerror(getattr(errno, code)))

    fit(tiny(), online(), tmp_path, steps=1)
    monkeypatch.setattr(os, "fsync", refuse)
    capsys.readouterr()
    with pytest.raises(SystemExit):
        main(["export", "last", "out/policy"])
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith(f"error: {os.strerror(getattr(errno, code))}: out/policy")
    assert not [path for path in Path("out").rglob("*") if path.is_file()]


def test_collect_keeps_its_steps_on_sigterm():
    with pytest.raises(SystemExit, match="143"):
        main(["collect", "out", f"--env={__name__}:Stalls", "--gym={kwargs: {at: 8, seconds: 60}}"])
    assert len(ReplayBuffer.load("out")) == 7


@pytest.mark.parametrize("hook", ["on_train_epoch_start", "on_train_epoch_end", "on_validation_start"])
def test_an_exception_between_epochs_costs_no_epoch(tmp_path, hook):
    options = {"steps": -1, "max_epochs": 3}
    with pytest.raises(Bug):
        fit(
            tiny(),
            online(updates_per_epoch=4),
            tmp_path,
            callbacks=[LambdaCallback(**{hook: partial(raise_at, 4)})],
            **options,
        )
    assert fit(SAC(), online(updates_per_epoch=4), ckpt_path=LAST, **options).global_step == 12


def test_max_env_steps_holds_against_min_steps_and_may_be_raised():
    model, data = tiny(), online(max_env_steps=15, updates_per_epoch=10)
    assert (fit(model, data, steps=-1, min_steps=20).global_step, len(data.replay)) == (20, 15)
    data.max_env_steps = 18
    assert (fit(model, data, steps=-1).global_step, len(data.replay)) == (3, 18)


def test_a_signal_interrupts_a_callback_that_hangs_in_validation(tmp_path):
    def hang(trainer, model):
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(60)

    options = {"callbacks": [LambdaCallback(on_validation_epoch_end=hang)], "num_sanity_val_steps": 0}
    with pytest.raises(SystemExit):
        fit(tiny(), online(updates_per_epoch=4), tmp_path, **options)
    assert step_of(LAST) == 4
