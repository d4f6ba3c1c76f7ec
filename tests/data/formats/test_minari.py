"""Minari itself writes what we read here, and reads what we write."""

import json

import h5py
import minari
import numpy as np
import pytest
from gymnasium import spaces
from minari.data_collector import EpisodeBuffer
from minari.dataset.minari_storage import MinariStorage

from lightning_sac.data import formats
from lightning_sac.data.formats import ReadOptions
from lightning_sac.data.formats.locate import minari_root
from lightning_sac.errors import UsageError
from tests.data.formats import builders
from tests.data.formats.builders import flags, pairs

SPACE = spaces.Dict(
    arm=spaces.Tuple([spaces.Box(-np.inf, np.inf, (2, 3)), spaces.Discrete(200)]),
    camera=spaces.Box(0, 255, (32, 32, 3), np.uint8),
    grey=spaces.Box(0, 255, (32, 32), np.uint8),
    mission=spaces.Text(5),
)


def written_by_minari(root, storage="hdf5", jpeg=False, count=3):
    """Episode k observes 10k to 10k + 3. The first terminates, the second is truncated, others go on."""
    root.mkdir(parents=True)
    store = MinariStorage.new(
        root / "data", SPACE, spaces.Box(-2, 2, (2,)), data_format=storage, jpeg_encoding=jpeg
    )
    episodes = []
    for k in range(count):
        seen = 10 * k + np.arange(4)
        observations = {
            "arm": (np.ones((4, 2, 3), np.float32) * seen[:, None, None].astype(np.float32), seen),
            "camera": np.stack([np.tile(builders.painted(number), (2, 1, 1)) for number in seen]),
            "grey": np.full((4, 32, 32), k, np.uint8),
            "mission": ["go"] * 4,
        }
        actions = np.linspace(-1, 1, 6, dtype=np.float32).reshape(3, 2)
        ends = {"terminations": flags(3, 2) & (k == 0), "truncations": flags(3, 2) & (k == 1)}
        infos = {"success": flags(4, 3).tolist(), "clock": seen[:, None]}
        episodes.append(
            EpisodeBuffer(
                observations=observations, actions=actions, rewards=actions[:, 0], infos=infos, **ends
            )
        )
    store.update_episodes(episodes)
    store.update_metadata({"dataset_id": "ours-v0", "minari_version": minari.__version__})
    return root


@pytest.mark.parametrize("jpeg", [False, True])
@pytest.mark.parametrize("storage", ["hdf5", "arrow", "parquet"])
def test_we_read_what_minari_reads(tmp_path, storage, jpeg):
    root = written_by_minari(tmp_path / "set", storage, jpeg)
    theirs = list(minari.MinariDataset(root / "data"))
    # Files from before the flag existed are raw or JPEG without saying which.
    builders.edit_json(root / "data/metadata.json", lambda record: record.pop("jpeg_encoding"))
    found = formats.read(root)
    assert list(found.observations) == ["arm.0", "arm.1", "camera", "grey"]
    assert (
        pairs(found, "arm.0")
        == pairs(found, "arm.1")
        == [(t, t + 1) for t in (0, 1, 2, 10, 11, 12, 20, 21, 22)]
    )
    assert found.observations["arm.0"].shape == (12, 2, 3)
    for key in ("camera", "grey"):
        following = np.concatenate([episode.observations[key][1:] for episode in theirs])
        np.testing.assert_array_equal(found.observations[key][found.successor], following, strict=True)
    np.testing.assert_array_equal(found.actions, np.concatenate([episode.actions for episode in theirs]))
    np.testing.assert_array_equal(found.rewards, found.actions[:, 0])
    assert (found.terminated.nonzero()[0].tolist(), found.truncated.nonzero()[0].tolist()) == ([2], [5])
    assert found.metadata.action_high == [2, 2]


def test_episodes_are_in_numeric_order_and_infos_line_up_with_their_use(tmp_path):
    root = written_by_minari(tmp_path / "set", count=11)
    found = formats.read(root, ReadOptions(episodes=[2, 10], reward="infos.success", keys=["infos.clock"]))
    assert found.index.tolist() == [6, 7, 8, 30, 31, 32]
    assert found.rewards.tolist() == [0, 0, 1] * 2
    assert pairs(found, "infos.clock") == [(t, t + 1) for t in (20, 21, 22, 100, 101, 102)]


def test_an_episode_with_too_few_observations_is_named(tmp_path):
    root = written_by_minari(tmp_path / "set")
    with h5py.File(root / "data/main_data.hdf5", "a") as file:
        file["episode_1/observations/camera"].resize(3, axis=0)
    with pytest.raises(UsageError, match=r"main_data.hdf5, episode 1: .* has 3 rows, but 3 steps need 4"):
        formats.read(root)
    assert formats.read(root, ReadOptions(skip_episodes=[1])).episode.tolist() == [0, 0, 0, 2, 2, 2]


def test_old_files_keep_their_metadata_inside_and_no_environment_is_built(tmp_path):
    root = written_by_minari(tmp_path / "set")
    record = json.loads((root / "data/metadata.json").read_text())
    (root / "data/metadata.json").unlink()
    with h5py.File(root / "data/main_data.hdf5", "a") as file:
        spec = json.dumps({"id": "Door-v1", "entry_point": "pytest:fail"})
        file.attrs.update(
            minari_version="~=0.4", total_episodes=3, action_space=record["action_space"], env_spec=spec
        )
    found = formats.read(root)
    assert (found.num_rows, found.metadata.env_id, found.metadata.action_low) == (9, "Door-v1", [-2, -2])


def test_wrong_metadata_is_reported(tmp_path):
    root = written_by_minari(tmp_path / "set")
    builders.edit_json(root / "data/metadata.json", lambda record: record.update(total_episodes=4))
    with pytest.raises(UsageError, match=r"declares 4 episodes, but 3.*`episodes`"):
        formats.read(root)
    assert formats.read(root, ReadOptions(episodes=range(3))).episode.max() == 2
    builders.edit_json(root / "data/metadata.json", lambda record: record.update(minari_version="1.0.4"))
    with pytest.raises(UsageError, match=r"metadata.json has the Minari version 1\.0\.4"):
        formats.read(root)


@pytest.mark.parametrize(
    "features",
    [
        {"observation": ((32, 32, 3), "u1")},
        {"0": ((), "i8"), "1": ((4,), bool)},
        {"arm.angle": ((2, 2), "f8"), "stack": ((32, 32, 6), "u1")},
    ],
)
def test_minari_reads_what_we_write(features):
    original = builders.recording(["n n e!", "n e", "n n u?", "n s!"], features)
    with pytest.warns(UserWarning, match="1 rows have no next observation"):
        formats.write(original, minari_root() / "lab" / "swing-v3", "minari")
    dataset = minari.load_dataset("lab/swing-v3")
    assert (dataset.id, dataset.total_steps, dataset.env_spec.id) == ("lab/swing-v3", 9, "Pendulum-v1")
    assert dataset.action_space == spaces.Box(-2, 3, (2,))
    episodes = list(dataset)
    assert [(e.terminations[-1], e.truncations[-1]) for e in episodes] == [(1, 0), (0, 1), (0, 1), (1, 0)]
    for episode, rows in zip(episodes, ([0, 1, 2], [3, 4], [5, 6], [8, 9]), strict=True):
        np.testing.assert_array_equal(episode.actions, original.actions[rows], strict=True)
        np.testing.assert_array_equal(episode.rewards, original.rewards[rows], strict=True)
        for key, array in original.observations.items():
            member = int(key) if key.isdigit() else key
            stored = episode.observations if key == "observation" else episode.observations[member]
            np.testing.assert_array_equal(stored, array[[*rows, original.successor[rows[-1]]]], strict=True)
