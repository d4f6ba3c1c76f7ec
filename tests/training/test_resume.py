import errno
import os
import shutil
import signal
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_sac import SAC, ReplayDataModule, TrainingError, UsageError
from lightning_sac.callbacks import Checkpoints
from tests.toys import At, Counter, Delayed, differing, fit, last, logs, online, step_of, tiny, weights

BUSY = {
    "critic": {"dropout": 0.1, "num_critics": 3, "target_subset": 2},
    "schedule": {"updates": 80},
    "n_step": 2,
}


@pytest.mark.parametrize(
    ("epoch", "steps"), [(1000, 100), (5, 20), (7, 20)], ids=["first epoch", "end of an epoch", "later epoch"]
)
def test_an_offline_run_equals_its_first_half_a_resume_and_the_rest(tmp_path, epoch, steps):
    data = partial(ReplayDataModule, logs(), batch_size=8, updates_per_epoch=epoch)
    fit(whole := tiny(**BUSY), data(), steps=steps)
    torch.manual_seed(0)
    half = fit(tiny(**BUSY), data(), tmp_path, steps=steps // 2)
    torch.manual_seed(1)
    assert fit(resumed := SAC(), data(), tmp_path, steps=steps, ckpt_path=last(half)).global_step == steps
    assert not differing(weights(whole), weights(resumed))


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_saves_after_the_update_and_the_resumed_run_is_exact(tmp_path, number):
    data, handler = (
        partial(ReplayDataModule, logs(), batch_size=8, updates_per_epoch=7),
        signal.getsignal(signal.SIGINT),
    )
    fit(whole := tiny(**BUSY), data(), steps=16)
    torch.manual_seed(0)
    with pytest.raises(SystemExit) as stopped:
        fit(
            tiny(**BUSY),
            data(),
            tmp_path,
            steps=16,
            callbacks=[At(13, partial(os.kill, os.getpid(), number))],
        )
    signal.signal(signal.SIGINT, handler)  # Lightning leaves Ctrl-C ignored.
    path = tmp_path / "checkpoints/last.ckpt"
    assert stopped.value.code
    assert step_of(path) == 14
    fit(resumed := SAC(), data(), tmp_path, steps=16, ckpt_path=path)
    assert not differing(weights(whole), weights(resumed))


def test_the_evaluation_interval_does_not_change_the_weights():
    results = []
    for epoch in (3, 1000):
        torch.manual_seed(0)
        fit(model := tiny(**BUSY), online(Delayed, updates_per_epoch=epoch), steps=20)
        results.append(weights(model))
    assert not differing(*results)


@pytest.mark.parametrize(("capacity", "num_envs"), [(None, 1), (None, 3), (17, 1)])
def test_online_nothing_is_lost_or_repeated_over_two_resumes(tmp_path, capacity, num_envs):
    path, before = None, []
    for stage, steps in enumerate((10, 22, 31)):
        data = online(num_envs=num_envs, buffer={"capacity": capacity})
        run = fit(tiny(), data, tmp_path / str(stage), steps, path, callbacks=[Checkpoints(every_n_steps=4)])
        shutil.rmtree(tmp_path / str(stage - 1), ignore_errors=True)  # Each run's folder stands alone.
        path, held = last(run), [step["action"].item() for step in data.replay]
        assert data.take_progress()[0] == 11 + steps
        assert len(held) == min(11 + steps, capacity or 99)
        assert set(before[-5:] if capacity else before) <= set(held)
        before = held
    recording = data.replay.recording()
    states = recording.observations["observation"]
    assert (states[recording.successor] == states[: recording.num_rows] + np.array([0, 1])).all()
    ends = recording.episode_bounds()[1:] - 1
    assert (~recording.truncated[ends]).sum() <= num_envs  # Only the episodes under way are open.
    if capacity:
        assert len(list((Path(path).parent / "replay").iterdir())) <= 7


def test_a_save_writes_only_the_new_transitions(tmp_path):
    fit(tiny(), online(), tmp_path, steps=12, callbacks=[Checkpoints(every_n_steps=5)])
    segments = torch.load(tmp_path / "checkpoints/last.ckpt")["ReplayDataModule"]["ranks"][0]["online"][
        "segments"
    ]
    assert [(segment["start"], segment["stop"]) for segment in segments] == [
        (0, 12),
        (12, 16),
        (16, 21),
        (21, 23),
    ]


def test_a_moved_folder_resumes_and_missing_side_files_are_announced(tmp_path):
    fit(tiny(), online(), tmp_path / "run", callbacks=[Checkpoints(every_n_steps=5)])
    folder = (tmp_path / "run/checkpoints").rename(tmp_path / "moved é")
    fit(SAC(), data := online(), steps=11, ckpt_path=folder / "last.ckpt")
    assert len(data.replay) == 22
    shutil.rmtree(sorted((folder / "replay").iterdir())[1])
    with pytest.warns(UserWarning, match="without 4 transitions .* is missing"):
        fit(SAC(), data := online(), steps=11, ckpt_path=folder / "last.ckpt")
    assert len(data.replay) == 18
    shutil.rmtree(folder / "replay")
    with pytest.warns(UserWarning, match="without 21 transitions"):
        assert fit(SAC(), online(), steps=11, ckpt_path=folder / "last.ckpt").global_step == 11


def test_a_changed_setting_is_applied_or_refused(tmp_path):
    path = last(fit(tiny(actor={"lr": 0.5e-3}, discount=0.9), ReplayDataModule(logs()), tmp_path))
    model = SAC(critic={"lr": 0.0, "unit_norm": True}, discount=0.99)
    run = fit(model, ReplayDataModule(logs()), steps=12, ckpt_path=path)
    assert [optimizer.param_groups[0]["lr"] for optimizer in run.optimizers] == [0, 0.5e-3]
    assert model.settings.discount == 0.99
    changed = differing(weights(path), weights(model))
    assert "agent.critic.mlp.output.weight" not in changed
    assert "agent.temperature.log_value" in changed
    with pytest.raises(UsageError, match=r"critic.hidden from \[8, 8\] to \[9\]; temperature.initial"):
        fit(SAC(critic={"hidden": [9]}, temperature={"initial": 1}), ReplayDataModule(logs()), ckpt_path=path)
    with pytest.raises(UsageError, match="trained with action bounds"):
        fit(SAC(), ReplayDataModule(logs(), action_low=-5), ckpt_path=path)


def test_the_best_model_is_kept_apart_while_the_return_falls(tmp_path):
    class Falling(Counter):
        def step(self, action):
            observation, _, *rest = super().step(action)
            return observation, -self.episode, *rest

    run = fit(tiny(), online(Falling, updates_per_epoch=3), tmp_path, steps=11)
    assert (step_of(run.checkpoint_callback.best_model_path), step_of(last(run))) == (3, 11)


def test_the_time_trigger_saves_in_mid_run(tmp_path):
    steps, path = [], tmp_path / "checkpoints/last.ckpt"
    callbacks = [Checkpoints(every_seconds=0), At(6, lambda: steps.append(step_of(path)))]
    fit(tiny(), ReplayDataModule(logs()), tmp_path, callbacks=callbacks)
    assert steps == [6]


def test_another_runs_checkpoint_is_not_overwritten_and_a_users_callback_is_kept(tmp_path):
    first = last(fit(tiny(), online(), tmp_path, steps=2))
    custom = ModelCheckpoint(tmp_path / "custom", every_n_epochs=1)
    run = fit(tiny(), online(updates_per_epoch=3), tmp_path, steps=3, callbacks=[custom])
    assert (step_of(first), step_of(run.checkpoint_callbacks[-1].last_model_path)) == (2, 3)
    fit(SAC(), data := online(), steps=4, ckpt_path=custom.best_model_path)
    assert len(data.replay) == 15


@pytest.mark.parametrize("failing", ["torch.save", "lightning_sac.data.formats.cache.save_array"])
def test_a_full_disk_leaves_the_previous_checkpoint_and_its_replay_whole(tmp_path, monkeypatch, failing):
    def full(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    callbacks = [Checkpoints(every_n_steps=10), At(25, partial(monkeypatch.setattr, failing, full))]
    with pytest.raises(TrainingError, match=r"Could not save .*No space left"):
        fit(tiny(), online(buffer={"capacity": 12}), tmp_path, steps=40, callbacks=callbacks)
    monkeypatch.undo()
    path = tmp_path / "checkpoints/last.ckpt"
    assert step_of(path) == 20
    assert not list(tmp_path.rglob("*.partial"))
    fit(SAC(), data := online(), steps=21, ckpt_path=path)
    assert len(data.replay) == 13


@pytest.mark.parametrize("fail_at", [6, 20])
def test_when_the_environment_dies_the_run_says_why_and_loses_nothing(tmp_path, fail_at):
    with pytest.raises(TrainingError, match=f"failed at step {fail_at}: ConnectionError: the robot is gone"):
        fit(tiny(), broken := online(partial(Counter, fail_at=fail_at)), tmp_path, steps=30)
    fit(SAC(), data := online(), steps=30, ckpt_path=tmp_path / "checkpoints/last.ckpt")
    assert len(data.replay) == 41
    assert [step["action"] for step in data.replay][: fail_at - 1] == [
        step["action"] for step in broken.replay
    ]


def test_an_offline_checkpoint_goes_online(tmp_path):
    fit(tiny(), source := online(), steps=2)
    path = last(fit(tiny(), ReplayDataModule(source.replay, eval_env=Counter), tmp_path))
    assert fit(SAC(), data := online(), steps=15, ckpt_path=path).global_step == 15
    assert len(data.replay) == 16


def zero(path):
    np.save(path, np.zeros_like(np.load(path)))


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[-3] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("observation_0.npy", zero),
        ("rewards.npy", flip_a_bit),
        ("actions.npy", lambda path: np.save(path, np.load(path)[::-1])),
        ("successor.npy", lambda path: path.write_bytes(path.read_bytes()[:-8])),
        ("truncated.npy", Path.unlink),
    ],
)
def test_a_changed_side_file_is_named_and_left_out(tmp_path, name, damage):
    path = last(fit(tiny(), online(), tmp_path, steps=5))
    first, second = sorted((tmp_path / "checkpoints/replay").iterdir())
    damage(first / name)
    (second / ".DS_Store").touch()
    with pytest.warns(UserWarning, match=f"without 12 transitions .*{first.name} has changed"):
        fit(SAC(), data := online(), steps=6, ckpt_path=path)
    assert len(data.replay) == 5
