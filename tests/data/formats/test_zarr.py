import json
import shutil

import numcodecs
import numpy as np
import pytest
import zarr

from lightning_sac import ReplayBuffer, ReplayDataModule, UsageError

STATE, ACTION = np.arange(1.0, 15).reshape(7, 2), np.linspace(1, 2, 7)[:, None]


def write(folder, ends=(3, 7), version=2, **arrays):
    group = zarr.open_group(path := folder / "demos.zarr", mode="w", zarr_format=version)
    group.create_array("meta/episode_ends", data=np.array(ends, np.int64), chunks=(8,))
    for name, values in ({"state": STATE, "action": ACTION} | arrays).items():
        group.create_array(f"data/{name}", data=values, chunks=(2, *values.shape[1:]))
    return path


def edit(path, array, **changes):
    file = path / "data" / array / ".zarray"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


PACKINGS = {
    "folder": lambda path: path,
    "parent": lambda path: path.parent,
    "zip": lambda path: shutil.make_archive(path, "zip", path),
    "zipped folder": lambda path: shutil.make_archive(path, "zip", path.parent, path.name),
}


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("packing", PACKINGS)
@pytest.mark.parametrize("version", [2, 3])
def test_it_reads_the_arrays_and_splits_them_at_the_ends(tmp_path, version, packing):
    path = write(tmp_path, version=version, **{"arm/speed": -STATE})
    rows = ReplayBuffer.load(PACKINGS[packing](path)).recording()
    assert {key: values.tolist() for key, values in rows.observations.items()} == {
        "arm.speed": (-STATE).tolist(),
        "state": STATE.tolist(),
    }
    assert rows.actions.tolist() == ACTION.tolist()
    assert rows.episode.tolist() == [0, 0, 0, 1, 1, 1, 1]
    assert rows.successor.tolist() == [1, 2, -1, 4, 5, 6, -1]
    assert rows.rewards is None


def test_rewards_and_flags_are_no_observations_and_success_alone_is_a_sparse_reward(tmp_path, caplog):
    won = np.arange(7) == 6
    rows = ReplayBuffer.load(write(tmp_path, reward=STATE[:, 0], terminated=won, success=won)).recording()
    assert (list(rows.observations), rows.rewards.tolist()) == (["state"], STATE[:, 0].tolist())
    assert rows.terminated.tolist() == won.tolist()

    path = write(tmp_path, terminated=won, success=won)
    assert ReplayBuffer.load(path).recording().rewards is None
    with caplog.at_level("INFO", "lightning_sac"):
        (data := ReplayDataModule(path)).setup()
    assert data._offline.storage.rewards.tolist() == won.tolist()
    assert "the reward is 1 where `success` is set" in caplog.text


@pytest.mark.parametrize("ends", [(3, 6), (3, 9), (5, 3, 7), (0, 7), (3, 3, 7)])
def test_ends_that_do_not_fit_the_rows_are_refused(tmp_path, ends):
    with pytest.raises(UsageError, match="must rise to the number of rows"):
        ReplayBuffer.load(write(tmp_path, ends))


def test_an_incomplete_copy_is_noticed(tmp_path):
    (path := write(tmp_path)).joinpath("data/state/1.0").unlink()
    with pytest.raises(UsageError, match="`data/state` lacks chunks"):
        ReplayBuffer.load(path)
    for file in list(path.rglob(".z*")):
        file.unlink()
    with pytest.raises(UsageError, match="hidden files"):
        ReplayBuffer.load(path)


@pytest.mark.parametrize("change", [{"filters": [{"id": "pickle"}]}, {"compressor": {"id": "pickle"}}])
def test_nothing_is_unpickled(tmp_path, monkeypatch, change):
    calls = []
    monkeypatch.setattr(numcodecs.Pickle, "decode", lambda *arguments, **_: calls.append(arguments))
    edit(path := write(tmp_path), "action", **change)
    with pytest.raises(UsageError, match=r"`data/action` .*pickle"):
        ReplayBuffer.load(path)
    assert not calls


@pytest.mark.parametrize("codec", ["imagecodecs_jpegxl", "base64"])
def test_an_observation_under_another_codec_is_named_and_can_be_left_out(tmp_path, codec):
    edit(path := write(tmp_path, camera=STATE), "camera", compressor={"id": codec})
    with pytest.raises(UsageError, match=f"`camera` cannot be read.*{codec}.*`keys`"):
        ReplayBuffer.load(path)
    assert list(ReplayBuffer.load(path, keys=["state"]).recording().observations) == ["state"]
