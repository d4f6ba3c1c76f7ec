"""Each run has its own checkpoints, wherever and however Lightning stores them."""

import json
import os
import pickle
import shutil
import tempfile
import time
import uuid
from contextlib import nullcontext
from datetime import timedelta
from functools import partial
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from lightning.pytorch import LightningModule
from lightning.pytorch import callbacks as lightning_callbacks
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins.io import AsyncCheckpointIO, TorchCheckpointIO
from lightning.pytorch.tuner import Tuner
from torch.utils.data import DataLoader

from lightning_sac import SAC, Policy, ReplayDataModule, TrainingError, UsageError
from lightning_sac.callbacks import Checkpoints
from lightning_sac.cli import main
from lightning_sac.export.checkpoint import find_checkpoint, read_checkpoint
from lightning_sac.export.runs import newest_run, record_run
from lightning_sac.utils import remote
from tests.toys import At, Counter, differing, fit, last, logs, online, step_of, trainer, weights

PLACES = [
    *("root/lightning_logs/version_9/checkpoints", "root/lightning_logs/version_10/checkpoints"),
    *("root/checkpoints", "root/checkpoints-v1", "root/project/a1b2/checkpoints", "else[where]/x"),
]


def tiny():
    """With few weights, since these tests spend their time on saving and loading."""
    network = {"hidden": [4], "norm": "none"}
    return SAC(actor=network, critic=network, backend="eager")


def test_a_subclass_with_callbacks_of_its_own_still_saves_by_time(tmp_path):
    class Configured(SAC):
        def configure_callbacks(self):
            return []

    steps, network = [], {"hidden": [4]}
    callbacks = [
        Checkpoints(every_seconds=0),
        At(3, lambda: steps.append(step_of(tmp_path / "checkpoints/last.ckpt"))),
    ]
    model = Configured(actor=network, critic=network, backend="eager")
    fit(model, ReplayDataModule(logs()), tmp_path, steps=4, callbacks=callbacks)
    assert steps == [3]


def leave_run(folder, root=None):
    os.makedirs(folder, exist_ok=True)
    Path(folder, "last.ckpt").touch()
    if root is not None:
        record_run(str(folder), str(root))


@settings(max_examples=30)
@given(starts=st.lists(st.sampled_from(PLACES), min_size=1, max_size=6), random=st.randoms())
def test_last_is_the_run_that_started_last_whatever_the_file_times(starts, random):
    with tempfile.TemporaryDirectory() as name:
        top = Path(name).resolve()
        for place in starts:
            leave_run(top / place, top / "root")
        for path in top.rglob("*"):
            os.utime(path, (random.randrange(2**30),) * 2)
        assert newest_run(top / "root") == str(top / starts[-1])


def test_runs_without_a_record_go_by_their_numbers_or_are_named(tmp_path):
    for version in (10, 9):
        leave_run(tmp_path / f"logs/version_{version}/checkpoints")
    assert newest_run(tmp_path).endswith("version_10/checkpoints")
    leave_run(tmp_path / "other/checkpoints")
    with pytest.raises(UsageError, match=r"newest: .*version_10.*other"):
        newest_run(tmp_path)
    leave_run(tmp_path / "a", tmp_path)
    assert newest_run(tmp_path) == str(tmp_path / "a")


def test_a_record_of_version_2_opens(tmp_path):
    Path("root/.lightning_sac_runs").mkdir(parents=True)
    leave_run(tmp_path / "a")
    record = {"version": 2, "folder": "<private cwd_0a1b2c3d>/a"}
    Path("a/run.json").write_text(json.dumps(record | {"started": 1}))
    Path("root/.lightning_sac_runs/x.json").write_text(json.dumps(record))
    assert newest_run("root") == str(tmp_path / "a")


def test_a_record_of_version_1_opens(tmp_path):
    for name, started in (("a", 2), ("b", 1)):
        leave_run(tmp_path / name)
        (tmp_path / name / "run.json").write_text(
            json.dumps({"version": 1, "started": started, "folder": name})
        )
    Path("root/.lightning_sac_runs").mkdir(parents=True)
    Path("root/.lightning_sac_runs/x.json").write_text(
        json.dumps({"version": 1, "folder": str(tmp_path / "b")})
    )
    assert (newest_run(tmp_path), newest_run("root")) == (str(tmp_path / "a"), str(tmp_path / "b"))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "place",
    [
        ["--trainer.logger=CSVLogger", "--trainer.logger.save_dir=NAME"],
        [
            "--trainer.logger=TensorBoardLogger",
            "--trainer.logger.save_dir=logs",
            "--trainer.logger.name=NAME",
        ],
        ["--trainer.callbacks+=lightning_sac.callbacks.Checkpoints", "--trainer.callbacks.dirpath=NAME"],
        ["--config={trainer: {logger: [{class_path: CSVLogger, init_args: {save_dir: ., version: NAME}}]}}"],
    ],
)
def test_two_jobs_in_one_folder_each_resume_their_own_run(place, monkeypatch):
    starts = []
    monkeypatch.setattr(SAC, "on_train_start", lambda model: starts.append(model.global_step))
    tiny_run = ["--data.random_steps=9", "--data.batch_size=4", "--trainer.limit_val_batches=0"]
    tiny_run += ["--model.backend=eager", "--model.actor.hidden=[4]", "--model.critic.hidden=[4]"]
    for name, steps in (("a", 2), ("b", 1), ("a", 3)):
        own = [option.replace("NAME", name) for option in place]
        main(["fit", "--ckpt_path=last", *own, *tiny_run, f"--trainer.max_steps={steps}"])
    assert starts == [0, 0, 2]
    assert step_of(find_checkpoint("last")) == 3


def test_a_run_that_has_not_saved_yet_keeps_its_folder(tmp_path):
    others = []
    start_other = At(0, lambda: others.append(fit(tiny(), online(), tmp_path, steps=2)))
    first = fit(tiny(), online(), tmp_path, steps=3, callbacks=[start_other])
    assert (step_of(last(first)), step_of(last(others[0]))) == (3, 2)


def test_two_resumes_of_one_checkpoint_at_once_do_not_share_a_folder(tmp_path):
    path, others = last(fit(tiny(), online(), tmp_path, steps=1)), []
    start_other = At(1, lambda: others.append(fit(SAC(), online(), tmp_path, 2, path)))
    first = fit(SAC(), online(), tmp_path, 3, path, callbacks=[start_other])
    assert (last(first), step_of(path), step_of(last(others[0]))) == (path, 3, 2)


def test_last_in_python_is_the_newest_run(tmp_path):
    for steps in (1, 2):
        fit(tiny(), online(), tmp_path, steps=steps)
    resumed = fit(SAC(), online(), tmp_path, 3, "last", callbacks=[Checkpoints()])
    assert resumed.ckpt_path == last(resumed) == str(tmp_path / "checkpoints-v1/last.ckpt")


class Scored(Counter):
    """Each validation returns the next of these numbers."""

    scores = iter(())

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, next(Scored.scores) if self.t == self.length else 0, *rest


def scored(root, scores, steps, path=None, **options):
    Scored.scores = iter(scores)
    return fit(tiny(), online(eval_env=Scored, updates_per_epoch=2), root, steps, path, **options)


def test_a_new_run_leaves_an_earlier_best_alone(tmp_path):
    os.unlink(last(scored(tmp_path, [5], 2)))
    assert not scored(tmp_path, [], 1).checkpoint_callback.best_model_path
    assert step_of("checkpoints/best.ckpt") == 2
    with pytest.raises(UsageError, match=r"no best\.ckpt"):
        find_checkpoint("best")


def test_a_best_that_is_newer_than_the_last_save_is_not_replaced_by_a_worse_one(tmp_path):
    path = last(scored(tmp_path, [1], 3))
    shutil.copy(path, "early.ckpt")
    scored(tmp_path, [9], 5, path)
    shutil.copy("early.ckpt", path)  # As if the run had been killed before its next save.
    scored(tmp_path, [2, 3], 7, path)
    assert read_checkpoint("checkpoints/best.ckpt")["about"]["scores"]["val/return"] == 9


def test_a_resume_takes_only_its_own_runs_best_along(tmp_path):
    path = last(scored(tmp_path / "a", [1], 3))
    shutil.copy(scored(tmp_path / "b", [9], 2).checkpoint_callback.best_model_path, "a/checkpoints")
    assert step_of(scored(tmp_path / "c", [2], 5, path).checkpoint_callback.best_model_path) == 4


def test_a_chosen_folder_takes_one_run_and_its_later_files():
    first = scored(".", [1], 2, callbacks=[Checkpoints("models")])
    with pytest.raises(UsageError, match="models already holds the checkpoints of another run"):
        scored(".", [], 1, callbacks=[Checkpoints("models")])
    first.save_checkpoint("hpc_ckpt_1.ckpt")
    scored(".", [2], 4, "hpc_ckpt_1.ckpt", callbacks=[Checkpoints("models")])
    assert (step_of("models/best.ckpt"), list(Path().glob("models-*"))) == (4, [])


def test_a_best_of_another_task_is_set_aside(tmp_path):
    path = last(scored(tmp_path, [9], 2))
    fit(tiny(), online(eval_env=Scored, gym={"kwargs": {"length": 2}}), tmp_path, 3, path)
    with pytest.raises(UsageError, match=r"no best\.ckpt"):
        find_checkpoint("best")
    assert [*map(step_of, Path("checkpoints").glob("earlier-best-*.ckpt"))] == [2]


def test_scores_compare_only_within_one_task(monkeypatch):
    def scoring(env=Counter, **options):
        return online(env, **options).scoring

    def with_length(length):
        return lambda: Counter(length)

    monkeypatch.syspath_prepend(".")
    Path("edited_task.py").write_text("REWARD = 1")
    tasks = [Counter, Scored, partial(Counter, length=2), partial(Counter, length=3), "edited_task:Task"]
    tasks += [with_length(2), with_length(3), "Pendulum-v1", "MountainCarContinuous-v0"]
    changes = [{"kwargs": {"length": 2}}, {"max_episode_steps": 3}, {"action_repeat": 2}]
    changes.append({"wrappers": ["gymnasium.wrappers.ClipAction"]})
    checksums = [*map(scoring, tasks), *(scoring(gym=gym) for gym in changes), scoring(eval_episodes=2)]
    Path("edited_task.py").write_text("REWARD = 2")
    assert len({*checksums, scoring("edited_task:Task")}) == len(checksums) + 1

    kwargs = {"token": "first", "scene": str(Path("scene.xml").absolute())}
    before = scoring(gym={"kwargs": kwargs})
    monkeypatch.chdir("..")
    assert scoring(gym={"kwargs": kwargs | {"token": "second"}, "eval_copies": 2}) == before


def test_best_is_the_newest_runs_even_without_its_last(tmp_path):
    for name in ("a", "b"):
        leave_run(tmp_path / name, tmp_path)
        Path(name, "best.ckpt").touch()
    os.unlink("b/last.ckpt")
    assert find_checkpoint("best", tmp_path) == str(tmp_path / "b/best.ckpt")


class Line(LightningModule):
    def __init__(self):
        super().__init__()
        self.automatic_optimization, self.layer = False, torch.nn.Linear(1, 1)

    def training_step(self, batch, index):
        self.manual_backward(self.layer(batch).square().mean())
        self.optimizers().step()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("fails", [False, True])
def test_the_trainer_serves_another_module_and_then_ours_again(tmp_path, fails):
    run, model = trainer(tmp_path, 2, max_epochs=9, enable_progress_bar=True, limit_val_batches=0), tiny()
    with pytest.raises(TrainingError) if fails else nullcontext():
        run.fit(model, datamodule=online(partial(Counter, fail_at=13 if fails else None)))
    ours, run.fit_loop.epoch_loop.max_steps = run.checkpoint_callback, 5
    run.fit(Line(), DataLoader(torch.ones(8, 1)))
    assert (run.global_step, run.datamodule) == (5, None)
    assert "layer.weight" in torch.load(run.checkpoint_callback.best_model_path)["state_dict"]
    run.fit_loop.epoch_loop.max_steps = 7
    run.fit(model, datamodule=online())
    assert (run.checkpoint_callbacks, step_of(last(run))) == ([ours], 7)


def test_a_lost_side_file_ends_one_episode_and_no_later_one(tmp_path):
    def run(steps, path=None):
        data, callbacks = online(partial(Counter, length=1000)), [Checkpoints(every_n_steps=3)]
        fit(tiny(), data, tmp_path, steps, path, callbacks=callbacks, limit_val_batches=0)
        return data.replay

    run(12)
    shutil.rmtree(sorted(Path("checkpoints/replay").iterdir())[1])
    with pytest.warns(UserWarning, match="without 2 transitions"):
        replay = run(13, "checkpoints/last.ckpt")
    assert [float(step["reward"]) for step in replay if step["truncated"]][:2] == [12, 23]


def test_resuming_best_keeps_the_later_last(tmp_path):
    scored(tmp_path, [9, 1, 1], 6)
    resumed = scored(tmp_path, [1], 3, "checkpoints/best.ckpt")
    assert (step_of("checkpoints/last.ckpt"), step_of(last(resumed))) == (6, 3)


@pytest.fixture
def url():
    return f"memory://bucket/{uuid.uuid4().hex}"


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_run_lives_and_resumes_in_a_remote_folder(url):
    data, options = (lambda: online("Pendulum-v1", buffer={"capacity": 12})), {"limit_val_batches": 0}
    callbacks, logger = [Checkpoints(every_n_steps=6)], CSVLogger(url)
    run = fit(model := tiny(), first := data(), url, steps=30, logger=logger, callbacks=callbacks, **options)
    assert last(run) == f"{url}/lightning_logs/version_0/checkpoints/last.ckpt"
    assert len(remote.names_in(f"{url}/lightning_logs/version_0/checkpoints/replay")) <= 4
    assert not differing(weights(model), weights(SAC.load_from_checkpoint(last(run))))
    assert Policy.load(last(run))([1, 0, 0]) == pytest.approx(model([1, 0, 0]).numpy(), abs=1e-5)

    fit(SAC(), resumed := data(), url, steps=31, ckpt_path=last(run), **options)
    assert [step["action"] for step in resumed.replay][:-1] == [step["action"] for step in first.replay][1:]
    remote.filesystem(url).rm(f"{url}/lightning_logs", recursive=True)
    main(
        [
            "fit",
            "--ckpt_path=last",
            f"--trainer.default_root_dir={url}",
            "--trainer.max_steps=32",
            "--trainer.logger=false",
        ]
    )
    assert step_of(find_checkpoint("last", url)) == 32
    assert not os.listdir()


def test_a_checkpoint_does_not_choose_the_server_of_its_side_files(url):
    run = fit(tiny(), online(), url, steps=1)
    Path("copy.ckpt").write_bytes(remote.read_bytes(last(run)))
    with pytest.warns(UserWarning, match="without 12 transitions"):
        fit(SAC(), online(), steps=2, ckpt_path="copy.ckpt")


class SlowDisk(TorchCheckpointIO):
    def save_checkpoint(self, *arguments, **options):
        time.sleep(0.05)
        super().save_checkpoint(*arguments, **options)


def test_asynchronous_saving(tmp_path):
    run = fit(
        model := tiny(), online(updates_per_epoch=2), tmp_path, 5, plugins=[AsyncCheckpointIO(SlowDisk())]
    )
    assert not differing(weights(model), weights(last(run)))
    assert not list(tmp_path.rglob("*.partial"))


@pytest.mark.parametrize(("seconds", "steps"), [(0, [1, 2, 3]), (3600, [])])
def test_a_users_callback_saves_by_time(tmp_path, seconds, steps):
    own = ModelCheckpoint("own", train_time_interval=timedelta(seconds=seconds), save_top_k=-1)
    fit(tiny(), ReplayDataModule(logs()), tmp_path, steps=3, callbacks=[own])
    assert sorted(map(step_of, Path("own").glob("*.ckpt"))) == steps


@pytest.mark.parametrize(
    ("where", "device"),
    [
        ({"cuda:0": "cpu"}, "cpu"),
        (lambda storage, _: storage, "cpu"),
        (torch.device("cpu"), "cpu"),
        ("meta", "meta"),
    ],
)
def test_map_location_is_that_of_torch_load(tmp_path, where, device):
    path = last(fit(tiny(), ReplayDataModule(logs()), tmp_path, steps=1))
    assert SAC.load_from_checkpoint(path, map_location=where).agent.action_scaler.low.device.type == device


def test_a_trainer_that_has_loaded_a_checkpoint_fits_a_new_model(tmp_path):
    run = trainer(steps=3)
    run.test(SAC(), online(), ckpt_path=last(fit(tiny(), online(), tmp_path, steps=1)), verbose=False)
    run.fit(tiny(), datamodule=online())
    assert run.global_step == 3


@pytest.mark.parametrize(
    ("name", "arguments"), [("EMAWeightAveraging", ()), ("StochasticWeightAveraging", (0.1,))]
)
def test_weight_averaging_is_refused_by_name(name, arguments):
    with pytest.raises(UsageError, match=f"{name} is not supported"):
        fit(tiny(), online(), callbacks=[getattr(lightning_callbacks, name)(*arguments)])


@pytest.mark.parametrize("search", ["lr_find", "scale_batch_size"])
def test_the_tuner_is_refused_and_leaves_the_trainer_usable(search):
    run = trainer(steps=2)
    with pytest.raises(UsageError, match="The Tuner"):
        getattr(Tuner(run), search)(tiny(), datamodule=online())
    run.fit(tiny(), datamodule=online())
    assert run.global_step == 2


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_other_commands_write_to_a_url_or_refuse_it(url, capsys):
    logs().save("logs")
    path = last(fit(tiny(), ReplayDataModule("logs"), url, steps=1))
    main(["predict", "--ckpt_path=last", f"--trainer.default_root_dir={url}", "--trainer.logger=false"])
    assert remote.exists(f"{url}/predictions.parquet")
    for output in ("policy", "policy.pt2"):
        with pytest.raises(SystemExit):
            main(["export", path, f"{url}/{output}"])
        assert "looks like a URL" in capsys.readouterr().err
    assert os.listdir() == ["logs"]


@pytest.mark.parametrize("root", ["runs", "memory://python-last"])
def test_a_new_trainer_takes_last_for_the_newest_run(root):
    runs = [fit(tiny(), online(), root, steps=steps) for steps in (2, 1)]
    tester = trainer(root)
    tester.test(SAC(), online(), ckpt_path="last", verbose=False)
    assert tester.ckpt_path == fit(SAC(), online(), root, 3, "last").ckpt_path == last(runs[1])


def test_a_backup_is_not_last_and_a_moved_root_keeps_its_runs(tmp_path):
    for folder in ("lightning_logs/version_0/checkpoints", "logs/version_0/checkpoints"):
        leave_run(tmp_path / "before" / folder, tmp_path / "before")
    shutil.copytree("before/logs/version_0", "before/logs/version_0_backup")
    shutil.copytree("before", "after")
    assert newest_run("after") == str(tmp_path / "after/logs/version_0/checkpoints")
    os.chdir("after")
    assert newest_run(None) == str(tmp_path / "after/logs/version_0/checkpoints")


def test_a_checkpoint_outside_its_runs_folder_resumes_with_that_runs_best(tmp_path):
    scored(tmp_path, [9], 3).save_checkpoint("elsewhere.ckpt")
    assert step_of(scored(tmp_path, [1], 5, "elsewhere.ckpt").checkpoint_callback.best_model_path) == 2


def test_a_second_fit_is_the_same_run_only_with_the_same_model(tmp_path):
    run, paths = fit(model := tiny(), online(), tmp_path, steps=1), []
    fit(other := tiny(), online(), steps=1)
    for steps, learner in ((2, model), (3, other)):
        run.fit_loop.epoch_loop.max_steps = steps
        run.fit(learner, datamodule=online())
        paths.append(last(run))
    assert [step_of(path) for path in paths] == [2, 3]


@pytest.mark.parametrize("data", [online, lambda: ReplayDataModule(logs())])
def test_a_trainer_can_be_pickled_after_fit(tmp_path, data):
    run = fit(tiny(), data(), tmp_path, steps=2, limit_val_batches=0)
    assert last(pickle.loads(pickle.dumps(run))) == last(run)
