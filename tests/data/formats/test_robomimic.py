import json

import h5py
import numpy as np
import pytest

from lightning_sac.data import formats
from lightning_sac.data.formats import ReadOptions
from lightning_sac.errors import UsageError
from tests.data.formats.builders import flags, pairs, write_h5


def demos(path, following=True, **changes):
    """Eleven demos of three steps. Demo k observes 10k, 10k + 1, ... and the odd ones succeed."""
    arrays = {"mask/valid": np.array([b"demo_10", b"demo_2"])}
    for k in range(11):
        state = 10.0 * k + np.arange(4)[:, None]
        image = np.broadcast_to(state[..., None, None], (4, 8, 8, 3)).astype(np.uint8)
        demo = {"actions": np.full((3, 2), 0.5), "rewards": np.ones(3), "states": np.zeros((3, 9))}
        demo |= {"dones": flags(3, 1, 2) * (k % 2), "obs/eef": state[:3], "obs/image": image[:3]}
        demo |= {"next_obs/eef": state[1:], "next_obs/image": image[1:]} if following else {}
        arrays |= {f"data/demo_{k}/{name}": values for name, values in demo.items()}
    write_h5(path, arrays | {f"data/demo_4/{name}": values for name, values in changes.items()})
    with h5py.File(path, "a") as file:
        file["data"].attrs["env_args"] = json.dumps({"env_name": "Lift", "type": 1})
    return path


def test_demos_come_in_numeric_order_and_repeated_dones_do_not_split_them(tmp_path):
    found = formats.read(demos(tmp_path / "lift.hdf5"))
    expected = [(10 * k + t, 10 * k + t + 1) for k in range(11) for t in range(3)]
    assert pairs(found, "eef") == pairs(found, "image") == expected
    assert len(found.observations["image"]) == 11 * 4
    assert found.terminated[:6].tolist() == [False, False, False, False, True, True]
    assert found.truncated[:6].tolist() == [False, False, True, False, False, False]
    assert (found.metadata.format, found.metadata.action_low, found.metadata.env_id) == (
        "robomimic",
        [-1, -1],
        None,
    )


def test_a_mask_is_a_split_and_next_obs_is_optional(tmp_path):
    found = formats.read(
        demos(tmp_path / "lift.hdf5", following=False), ReadOptions(episodes="valid", done="truncated")
    )
    assert pairs(found, "eef") == [(20, 21), (21, 22), (100, 101), (101, 102)]
    assert found.index.tolist() == [6, 7, 8, 30, 31, 32]


def test_actions_outside_the_bounds(tmp_path):
    path = demos(tmp_path / "lift.hdf5", actions=[[0, 1.00001], [0, -4], [0, 0]])
    with pytest.raises(
        UsageError, match=r"lift.hdf5, episode 4: the action in row 13 has -4 .*1 such.*out_of_bounds"
    ):
        formats.read(path, ReadOptions(done="truncated"))
    assert formats.read(path, ReadOptions(done="truncated", out_of_bounds="clip")).actions.min() == -1
    kept = formats.read(path, ReadOptions(done="truncated", out_of_bounds="keep"))
    assert (kept.actions.min(), kept.metadata.action_low) == (-4, None)


def test_a_short_column_is_named_and_its_demo_can_be_skipped(tmp_path):
    path = demos(tmp_path / "lift.hdf5", dones=np.zeros(2))
    with pytest.raises(UsageError, match="episode 4: `dones` has 2 rows, but 3 steps need 3"):
        formats.read(path)
    assert formats.read(path, ReadOptions(skip_episodes=[4], done="terminated")).num_rows == 30
