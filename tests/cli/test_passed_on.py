"""Secrets, paths and clients' names are planted, and looked for in all that the commands write."""

import json
import os
import zipfile
from pathlib import Path

import gymnasium as gym
import pyarrow.parquet as pq
import pytest
import torch
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.loggers import CSVLogger

from lightning_sac import SAC, Policy, ReplayDataModule, UsageError
from lightning_sac.cli import main
from lightning_sac.data import ClientSampler
from lightning_sac.export.checkpoint import find_checkpoint
from lightning_sac.utils import remote
from tests.toys import Counter, Delayed, OwnEncoder, fit, last, logs, online, step_of, tiny

pytestmark = pytest.mark.filterwarnings("ignore")

SECRET, HERE = "hunter2", __name__
QUICK = "--trainer.accelerator=cpu", "--trainer.enable_progress_bar=false", "--data.batch_size=8"
SMALL = "--model.actor.hidden=[8]", "--model.critic.hidden=[8]", "--model.backend=eager"


class Plant(Counter):
    def __init__(self, api_key, url, scene):
        assert (api_key, SECRET in url, Path(scene).is_file()) == (SECRET, True, True)
        super().__init__()


class Signed(gym.Wrapper):
    def __init__(self, env, headers):
        assert headers == {"X-Plant": SECRET}
        super().__init__(env)


class Licensed(OwnEncoder):
    def __init__(self, features, license_key):
        assert license_key == SECRET
        super().__init__(features)


class Audited(ClientSampler):
    def __init__(self, database: str):
        assert SECRET in database


class Reporting(SAC):
    def __init__(self, password: str = "", **settings):
        assert password == SECRET
        super().__init__(**settings)
        self.save_hyperparameters("password")


class Fetching(ReplayDataModule):
    def __init__(self, source: str = "", **options):
        assert SECRET in source
        super().__init__(**options)
        self.save_hyperparameters("source")


class Tracking(CSVLogger):
    def __init__(self, save_dir: str, tracking_uri: str):
        super().__init__(save_dir)


def contents(path):
    """Also what a compressed file holds."""
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            return b"".join(name.encode() + archive.read(name) for name in archive.namelist())
    if path.suffix == ".parquet":
        return path.read_bytes() + str(pq.read_table(path).to_pydict()).encode()
    return path.read_bytes()


def holders(folder, *texts):
    files = [path for path in Path(folder).rglob("*") if path.is_file()]
    assert files
    return {(str(path), text) for path in files for text in texts if str(text).encode() in contents(path)}


def run(*arguments):
    main([str(argument) for argument in arguments])


@pytest.fixture
def folders(tmp_path, monkeypatch):
    """The folders that no file may name. The commands run in `work`, and their inputs lie outside it."""
    for name in ("work", "inputs", "elsewhere"):
        (tmp_path / name).mkdir()
    monkeypatch.chdir(tmp_path / "work")
    return str(tmp_path), str(Path(__file__).parents[2]), str(Path(torch.__file__).parents[1])


def test_an_online_run_with_secrets_in_every_place(folders, tmp_path, monkeypatch, capsys):
    (scene := tmp_path / "inputs/scene.xml").touch()
    url = f"opc.tcp://operator:{SECRET}@plant.invalid:4840"
    fit(first := tiny(backend="eager"), online(), steps=1)
    first.to_policy().export(tmp_path / "inputs/base")
    gym = {"kwargs": {"api_key": SECRET, "url": url}}
    gym["wrappers"] = [{"class_path": f"{HERE}.Signed", "init_args": {"headers": {"X-Plant": SECRET}}}]
    secrets = {
        "model": {"password": SECRET, "encoder": {"init_args": {"license_key": SECRET}}},
        "data": {"source": f"https://plant.invalid/logs?sig={SECRET}", "gym": gym},
    }
    secrets["data"]["sampler"] = {"class_path": f"{HERE}.Audited", "init_args": {"database": f"Pwd={SECRET}"}}
    tracking = {"save_dir": str(tmp_path / "work/csv"), "tracking_uri": url}
    loggers = [{"class_path": "TensorBoardLogger", "init_args": {"save_dir": str(tmp_path / "work/tb")}}]
    loggers.append({"class_path": f"{HERE}.Tracking", "init_args": tracking})
    saver = {"class_path": "ModelCheckpoint", "init_args": {"dirpath": "own", "monitor": "val/return"}}
    run(
        *("fit", f"--model={HERE}.Reporting", f"--data={HERE}.Fetching", *QUICK, *SMALL),
        *(f"--model.encoder.class_path={HERE}.Licensed", f"--model.base.policy={tmp_path}/inputs/base"),
        *(f"--data.env={HERE}:Plant", "--data.random_steps=10"),
        *(f"--data.buffer.directory={tmp_path}/inputs/mapped", "--data.eval_episodes=1"),
        f"--config={json.dumps(secrets | {'trainer': {'logger': loggers, 'callbacks': [saver]}})}",
        *(f"--data.gym.kwargs.scene={scene}", "--data.updates_per_epoch=2", "--trainer.max_steps=2"),
    )
    path, resume = find_checkpoint("last"), ("fit", "--trust=true", "--trainer.max_steps=4", *QUICK)
    monkeypatch.chdir(tmp_path / "elsewhere")
    for given, missing in (({}, "password"), ({"model": secrets["model"]}, "source")):
        with pytest.raises(SystemExit):
            run(*resume, f"--ckpt_path={path}", f"--config={json.dumps(given)}")
        assert missing in capsys.readouterr().err
    run(*resume, f"--ckpt_path={path}", f"--config={json.dumps(secrets)}")
    assert step_of(find_checkpoint("last")) == 4

    with pytest.raises(UsageError, match="license_key is not stored"):
        Policy.load(path, trust=True)
    model = Reporting.load_from_checkpoint(path, trust=True, **secrets["model"])
    model.save_pretrained("model")
    model.to_policy().export("policy.pt2")
    torch.save(model.state_dict(), "weights.pt")
    monkeypatch.setenv("LIGHTNING_SAC_PRIVATE_SETTINGS_ENCODER_INIT_ARGS_LICENSE_KEY", SECRET)
    run("export", path, "policy", "--trust")
    run("collect", "steps", f"--ckpt_path={path}", "--trust", "--steps=5", f"--gym={gym}")
    run("plot", tmp_path / "work/tb", "lightning_logs", "--output=curves.svg")
    assert not holders(tmp_path / "work", SECRET, *folders) | holders(".", SECRET, *folders)
    assert not holders(os.environ["XDG_CACHE_HOME"], SECRET)


def test_a_fleets_logs_from_conversion_to_each_clients_export(folders, tmp_path, monkeypatch, capsys):
    inputs, clients = tmp_path / "inputs", ("lyon_works", "rival_plant")
    for seed, client in enumerate(clients):
        logs(seed=seed).save(inputs / f"fleet/{client}.h5")
    for format in ("replay", "hdf5", "minari", "lerobot"):
        run("convert", inputs / "fleet/lyon_works.h5", tmp_path / f"work/lyon/{format}", f"--format={format}")
    run("partition", inputs / "fleet", tmp_path / "work/splits")
    data = (
        f"--data.dataset={inputs}/fleet",
        f"--data.index_dir={tmp_path}/work/splits",
        "--data.personal=true",
    )
    run("fit", *data, f"--data.read.cache_dir={inputs}/cache", *QUICK, *SMALL, "--trainer.max_steps=2")
    path = find_checkpoint("last")
    for name in ("policy", "policy.pt2", "policy.onnx"):
        run("export", "last", f"lyon/{name}", "--client=lyon_works")
    run("export", "last", "each")
    assert not holders("lyon", "rival_plant") | holders("each/lyon_works", "rival_plant")

    monkeypatch.chdir(tmp_path / "elsewhere")
    run("test", f"--ckpt_path={path}", *QUICK)
    run("predict", f"--ckpt_path={path}", *QUICK)
    run("fit", f"--config={Path(path).parents[1]}/config.yaml")
    assert not holders(tmp_path / "work", *folders) | holders(".", *folders)

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "another user"))
    with pytest.raises(SystemExit):
        run("test", f"--ckpt_path={path}", *QUICK)
    assert "data.dataset is not stored" in capsys.readouterr().err
    run("fit", f"--ckpt_path={path}", data[0], *QUICK, "--trainer.max_steps=3")
    assert step_of(find_checkpoint("last")) == 3


def test_a_classifier_and_a_ranking(folders, tmp_path, capsys):
    frames = tmp_path / "inputs/frames"
    run("collect", frames, f"--env={Delayed.__module__}:Delayed", "--episodes=10")
    run("classifier", frames, "success.safetensors", "--updates=1")
    logs().save(tmp_path / "inputs/logs")
    fit(tiny(backend="eager"), ReplayDataModule(tmp_path / "inputs/logs"), ".", steps=1)
    capsys.readouterr()
    run("rank", "last", f"--dataset={tmp_path}/inputs/logs", "--updates=2", "--json")
    Path("ranking.json").write_text(capsys.readouterr().out)
    assert not holders(".", *folders) | holders(frames, *folders)


def test_the_app_that_sites_get(folders, tmp_path):
    data = {"eval_env": "Pendulum-v1", "gym": {"kwargs": {"api_key": SECRET, "scene": str(tmp_path / "x")}}}
    (tmp_path / "fleet.yaml").write_text(json.dumps({"data": data}))
    run("federate", "--write_app=app", f"--config={tmp_path}/fleet.yaml")
    assert not holders("app", SECRET, *folders)


def test_a_run_under_a_url_with_a_password_resumes_with_its_replay(tmp_path):
    root = f"memory://operator:{SECRET}@bucket/{tmp_path.name}"
    path = last(fit(tiny(backend="eager"), first := online(), root, steps=2))
    fit(SAC(), resumed := online(), root, steps=3, ckpt_path=path)
    assert len(resumed.replay) == len(first.replay) + 1
    remote.filesystem(root).get(root, "copy", recursive=True)
    assert not holders("copy", SECRET)


def test_a_users_own_command_takes_a_secret_again(monkeypatch):
    path = last(fit(Reporting(SECRET, actor={"hidden": [8]}, backend="eager"), online(), ".", steps=1))
    data = f"--data.env={Counter.__module__}:Counter", "--data.random_steps=11"
    options = [f"--ckpt_path={path}", f"--model.password={SECRET}", *data, *QUICK, "--trainer.max_steps=2"]
    monkeypatch.setattr("sys.argv", ["own"])
    command = LightningCLI(Reporting, ReplayDataModule, args=["fit", *options], save_config_callback=None)
    assert command.trainer.global_step == 2
    assert not holders(".", SECRET)
