"""A model knows the columns of its logs by name, and whole numbers are choices only if that is clear."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from lightning_sac import SAC, ReplayBuffer, ReplayDataModule, UsageError
from lightning_sac.core.spec import ACTION_KEY
from lightning_sac.data import formats
from lightning_sac.data.episodes import EpisodeTable
from tests.data.formats import builders
from tests.toys import fit, tiny, trainer

READ = {"keys": ["temp_*"], "action": "cmd_*"}
NAMES = {"observation": ["temp_in", "temp_mid", "temp_out"], ACTION_KEY: ["cmd_fan", "cmd_valve"]}
VALUES = np.random.default_rng(0).normal([20, 50, 80, -0.5, 0.5], 0.05, (30, 5))
MARCH = pd.DataFrame(VALUES, columns=[*NAMES["observation"], *NAMES[ACTION_KEY]]).assign(reward=1.0)
APRIL = MARCH.iloc[:, [4, 1, 2, 0, 3, 5]].rename(columns={"temp_in": "Temp_In"})


@pytest.fixture(autouse=True)
def in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def logs(source, **options):
    return ReplayDataModule(source, read=READ, batch_size=8, **options)


def values_of(table: EpisodeTable):
    return np.hstack([table.observations["observation"], table.actions])


def test_a_model_takes_its_columns_in_any_order_and_no_others(tmp_path):
    path = fit(
        model := tiny(backend="eager"), logs(MARCH), tmp_path, steps=1
    ).checkpoint_callback.last_model_path
    model.to_policy().export("policy")
    assert json.loads(Path("policy/config.json").read_text())["spec"]["names"] == NAMES

    for other, start in ((tiny(backend="eager"), path), (SAC.load_from_checkpoint(path), None)):
        trainer(steps=2).fit(other, datamodule=(data := logs(APRIL)), ckpt_path=start)
        stored = data._offline.storage
        np.testing.assert_array_equal(np.hstack([stored.observations["observation"], stored.actions]), VALUES)
    march, april = (trainer().predict(model, datamodule=logs(month)) for month in (MARCH, APRIL))
    assert str(march) == str(april)
    with pytest.raises(UsageError, match=r"trained on the columns.*temp_out.*has.*temp_oil"):
        trainer().predict(model, datamodule=logs(MARCH.rename(columns={"temp_out": "temp_oil"})))


def test_the_files_of_a_fleet_are_matched_by_name():
    table = ReplayBuffer.load([MARCH, APRIL], **READ).recording()
    np.testing.assert_array_equal(values_of(table), np.tile(VALUES, (2, 1)))
    may = MARCH.rename(columns={"cmd_fan": "cmd_pump"})
    with pytest.raises(UsageError, match=r"differ in their columns.*cmd_fan.*cmd_pump"):
        ReplayBuffer.load([MARCH, may], **READ)
    chosen = {"a": MARCH, "b": {"path": may, "action": ["cmd_pump", "cmd_valve"]}}
    table = ReplayBuffer.load(chosen, **READ).recording()
    np.testing.assert_array_equal(values_of(table), np.tile(VALUES, (2, 1)))
    assert list(table.metadata.names) == ["observation"]


@pytest.mark.parametrize("format", ["replay", "hdf5", "lerobot", "minari"])
@pytest.mark.filterwarnings("ignore:.*Minari needs")
def test_names_survive_a_conversion(format):
    ReplayBuffer.load(MARCH, **READ).save("copy", format)
    for options in ({}, {"episodes": [0]}):
        assert ReplayBuffer.load("copy", **options).recording().metadata.names == NAMES


def test_lerobot_names_its_values(tmp_path):
    for folder, names in (("a", ["x", "y"]), ("b", {"motors": ["y", "x"]})):
        info = builders.lerobot(tmp_path / folder) / "meta/info.json"
        builders.edit_json(info, lambda meta: meta["features"]["observation.state"].update(names=names))  # noqa: B023
    states = ReplayBuffer.load(["a", "b"]).recording().observations["observation.state"]
    assert states[[1, 13]].tolist() == [[1, -1], [-1, 1]]


def test_names_count_under_any_spelling_of_a_key_and_bounds_follow_their_names():
    table = ReplayBuffer.load(MARCH, **READ).recording()
    bounded = replace(table.metadata, action_low=[-1, -1], action_high=[1, 2])
    formats.write(replace(table, metadata=bounded), "a")
    names = {"state": NAMES["observation"][::-1], ACTION_KEY: NAMES[ACTION_KEY][::-1]}
    backwards = replace(table, observations={"state": VALUES[:, 2::-1]}, actions=VALUES[:, :2:-1])
    formats.write(replace(backwards, metadata=replace(bounded, names=names, action_high=[2, 1])), "b")
    joined = ReplayBuffer.load(["a", "b"]).recording()
    np.testing.assert_array_equal(values_of(joined), np.tile(VALUES, (2, 1)))
    assert (joined.metadata.names, joined.metadata.action_high) == (NAMES, [1, 2])
    formats.write(replace(backwards, metadata=replace(bounded, names=names)), "c")
    with pytest.raises(UsageError, match="differ in their action bounds"):
        ReplayBuffer.load(["a", "c"])


def test_a_few_whole_numbers_must_be_declared():
    def discrete(actions, **options):
        frame = pd.DataFrame({"obs": VALUES[:, 0], "action": np.resize(actions, 30), "reward": 1.0})
        (data := ReplayDataModule(frame, **options)).setup()
        return data.spec.discrete_actions

    with pytest.raises(UsageError, match=r"whole numbers.*choices.*\[0\].*amounts.*\[\]"):
        discrete([0, 30, 60])
    assert discrete([0, 30, 60], discrete_actions=[]) == discrete([0, 30, 60], action_high=60) == []
    assert discrete([0, 1500, 3000]) == discrete([0.0, 1.0, 2.0]) == []
    assert discrete([0, 1, 2], discrete_actions=[0]) == discrete([0, 1]) == [0]


def test_a_trained_model_says_what_its_whole_numbers_are(tmp_path):
    frame = pd.DataFrame({"obs": VALUES[:, 0], "action": np.arange(30) % 3, "reward": 1.0})
    with pytest.raises(UsageError, match="whole numbers"):
        fit(tiny(backend="eager"), ReplayDataModule(frame), steps=1)
    run = fit(tiny(backend="eager"), ReplayDataModule(frame, discrete_actions=[0]), tmp_path, steps=1)
    path = run.checkpoint_callback.last_model_path
    fit(model := tiny(backend="eager"), data := ReplayDataModule(frame), tmp_path, steps=2, ckpt_path=path)
    assert model.agent.spec.choices == data.spec.choices == [3]
