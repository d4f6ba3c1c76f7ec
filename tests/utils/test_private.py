"""What counts as private, and how it comes back."""

import os
import shutil
from pathlib import Path

import pytest

from lightning_sac import ReplayDataModule, UsageError
from lightning_sac.utils.private import with_private, without_private

SECRETS = [
    *({name: "hunter"} for name in ("api_key", "apiKey", "password", "PLC_PASSWD", "hf_token", "secret_id")),
    *({name: "hunter"} for name in ("auth", "passphrase", "license_key", "dsn", "AWS_ACCESS_KEY_ID", "user")),
    {"auth": ["operator", "hunter"]},
    {"headers": {"X-Plant": "hunter"}},
    {"robot": {"storage_options": {"key": "hunter"}}},
    {"links": [{"credentials": {"word": "hunter"}}]},
    {"weights": {"https://operator:hunter@plant.invalid": 1}},
    {"pin": 4711},
    {"url": "opc.tcp://operator:hunter@plant.invalid:4840"},
    {"url": "https://hunter@plant.invalid/x"},
    {"url": "https://operator:a/hunter@plant.invalid/x"},
    {"url": "https://plant.invalid/logs.h5?X-Amz-Signature=hunter"},
    {"source": "/tmp/https:/plant.invalid/logs.h5?X-Amz-Signature=hunter"},
    {"host": "operator:hunter@plant.invalid"},
    {"db": "Server=plant;Uid=me;Pwd=hunter"},
    {"db": "host=plant password=hunter"},
    {"blob": "AccountName=plant;AccountKey=hunter"},
    {"options": '{"token": "hunter"}'},
    {"command": "connect --password hunter"},
    {"greeting": "Bearer hunter"},
    {"key": "hunter-7f3a9c"},
    {"key": "hf_hunterAbCdEfGhIjKlMnOpQrStUvWxYzAb"},
    {"key": "/hunter7f3a9c+x"},
]
ORDINARY = {
    "render_mode": "rgb_array",
    "task": "PandaPickCube-v0",
    "robot": "ur5e_2f85",
    "key": "points",
    "obs_key": "state",
    "max_tokens": 4096,
    "token_dim": 1024,
    "cls_token": True,
    "pin": 17,
    "low_pass": 5000.0,
    "compass": "north",
    "device": "cuda:0",
    "url": "opc.tcp://plant.invalid:4840/line/2",
    "model": "hf://models/lab/arm@main",
    "xml_file": "assets/arm.xml",
    "unit": "m/s",
}


@pytest.mark.parametrize("kwargs", SECRETS, ids=str)
def test_a_secret_is_kept_nowhere(kwargs):
    stored = str(without_private({"gym": {"kwargs": kwargs}}))
    notes = [path.read_text() for path in Path(os.environ["XDG_CACHE_HOME"]).rglob("*") if path.is_file()]
    assert not [text for text in (stored, *notes) if "hunter" in text or "4711" in text]


def test_ordinary_values_and_the_names_of_columns_and_clients_stay():
    values = {
        "gym": {"kwargs": ORDINARY},
        "dataset": {"secret": "lab/a1b2c3", "token": "logs.h5"},
        "read": {"keys": ["/tmp/x", "password"], "action": "/cmd_vel"},
        "normalization": {"per_key": {"/tmp/x": "none"}},
        "clients": ["a1b2c3"],
    }
    assert without_private(values) == values


@pytest.mark.parametrize(
    "text",
    [
        "/home/ada/arm.xml",
        "/plant/ada/",
        "file:///home/ada/x",
        "sim --scene=/home/ada/x",
        r"C:\Users\ada@lab\x",
        "/tmp/10:30/ada@lab/x",
    ],
)
def test_a_path_comes_back_only_for_its_user(text, monkeypatch, tmp_path):
    stored = without_private({"kwargs": {"scene": text}})
    assert "ada" not in str(stored)
    assert without_private(stored) == stored
    assert with_private(stored) == {"kwargs": {"scene": text}}
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "other"))
    assert with_private(stored) == stored


def test_a_path_in_the_working_directory_moves_with_it(monkeypatch, tmp_path):
    (tmp_path / "before/data").mkdir(parents=True)
    (tmp_path / "before/data/logs.h5").touch()
    monkeypatch.chdir(tmp_path / "before")
    stored = without_private([str(tmp_path / "before/data" / name) for name in ("logs.h5", "*.h5")])
    monkeypatch.chdir(tmp_path)
    shutil.move("before", "after")
    monkeypatch.chdir("after")
    for cache in (os.environ["XDG_CACHE_HOME"], str(tmp_path / "other")):
        monkeypatch.setenv("XDG_CACHE_HOME", cache)
        assert with_private(stored) == [str(tmp_path / "after/data" / name) for name in ("logs.h5", "*.h5")]


def test_a_mark_reaches_no_environment_and_a_variable_fills_it(monkeypatch):
    stored = dict(ReplayDataModule(env="Pendulum-v1", gym={"kwargs": {"api_key": "hunter"}}).hparams)
    with pytest.raises(UsageError, match=r"gym.kwargs.api_key .* LIGHTNING_SAC_PRIVATE_GYM_KWARGS_API_KEY"):
        ReplayDataModule(**stored)
    monkeypatch.setenv("LIGHTNING_SAC_PRIVATE_GYM_KWARGS_API_KEY", "other")
    assert ReplayDataModule(**with_private(stored)).gym.kwargs == {"api_key": "other"}
