"""Layouts that store each episode apart. Each is written here as its recorder writes it."""

import io
import json
import logging
import resource

import h5py
import numpy as np
import pytest
from PIL import Image

from lightning_sac import ReplayBuffer, UsageError
from lightning_sac.data import formats
from lightning_sac.data.formats import ReadOptions

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
LENGTHS = range(3, 15)  # More than ten, so that an alphabetical order would show.


def episodes(lengths=LENGTHS):
    """States have a row more than actions and rewards."""
    rng = np.random.default_rng(0)
    return [[rng.normal(size=shape).astype("f4") * 3 for shape in ((n + 1, 3), (n, 2), n)] for n in lengths]


def at_end(actions, flag=True):
    return np.append(np.zeros(len(actions) - 1, bool), flag)


def assert_holds(table, written, terminal=(), finals=True, key="observation", rewarded=True):
    rows = np.flatnonzero(table.usable)
    kept = [len(arrays[1]) - (not finals and number not in terminal) for number, arrays in enumerate(written)]

    def expected(part):
        return np.concatenate(
            [part(number, *arrays)[:n] for number, (arrays, n) in enumerate(zip(written, kept, strict=True))]
        )

    states, ends = table.observations[key], expected(lambda n, s, a, r: at_end(a, n in terminal))
    np.testing.assert_array_equal(states[rows], expected(lambda n, s, a, r: s))
    np.testing.assert_array_equal(table.actions[rows], expected(lambda n, s, a, r: a))
    np.testing.assert_array_equal(table.terminated[rows], ends)
    known = ~ends | finals
    np.testing.assert_array_equal(
        states[table.successor[rows]][known], expected(lambda n, s, a, r: s[1:])[known]
    )
    if rewarded:
        np.testing.assert_array_equal(table.rewards[rows], expected(lambda n, s, a, r: r))


@pytest.mark.parametrize(
    ("member", "key"), [("obs", "observation"), ("obs/agent/qpos", "agent.qpos"), ("env_states/cube", "cube")]
)
def test_maniskill(tmp_path, member, key):
    with h5py.File(tmp_path / "trajectory.h5", "w") as file:
        for number, (states, actions, rewards) in enumerate(episodes()):
            group = file.create_group(f"traj_{number}")
            group[member], group["rewards"] = states, rewards
            group["actions/arm"], group["actions/gripper"] = actions[:, :1], actions[:, 1]
            group["terminated"], group["truncated"] = (
                at_end(actions, number == 10),
                at_end(actions, number == 2),
            )
            group["env_states/robot" if member.startswith("obs") else "fail"] = np.zeros(len(states))
            group.require_group("obs") if member.startswith("env") else None
    (tmp_path / "trajectory.json").write_text(json.dumps({"env_info": {"env_id": "PushCube-v1"}}))
    table = formats.read(tmp_path)
    assert_holds(table, episodes(), {10}, key=key)
    assert table.metadata.env_id == "PushCube-v1"
    assert table.metadata.left_out == ["env_states.robot" if member.startswith("obs") else "fail"]


def write_d3rlpy(path, tuples=False, actions_of=lambda actions: actions):
    with h5py.File(path, "w") as file:
        file["columns"], file["num_episodes"] = (
            ["observations", "actions", "rewards", "terminated"],
            len(LENGTHS),
        )
        for number, (states, actions, rewards) in enumerate(episodes()):
            for suffix in ("_0", "_1") if tuples else ("",):
                file[f"observations_{number}{suffix}"] = states[:-1] * (-1 if suffix == "_0" else 1)
            file[f"actions_{number}"], file[f"rewards_{number}"] = actions_of(actions), rewards[:, None]
            file[f"terminated_{number}"] = number in (1, 10)
    return formats.read(path)


def test_d3rlpy_2(tmp_path):
    assert_holds(table := write_d3rlpy(tmp_path / "a.h5"), episodes(), {1, 10}, finals=False)
    assert table.metadata.discrete_actions is None
    assert_holds(write_d3rlpy(tmp_path / "b.h5", tuples=True), episodes(), {1, 10}, finals=False, key="1")


@pytest.mark.parametrize("observed", [True, False])
def test_isaac_lab(tmp_path, observed):
    with h5py.File(tmp_path / "demos.hdf5", "w") as file:
        for number, (states, actions, _) in enumerate(episodes()):
            demo = file.create_group(f"data/demo_{3 * number}")
            demo.attrs["success"], demo["actions"] = number != 2, actions
            demo["initial_state/arm"], demo["states/arm"] = states[:1], states[1:]
            if observed:
                demo["obs/arm"] = states[:-1]
    table, solved = formats.read(tmp_path / "demos.hdf5", ReadOptions(reward="success")), {*range(12)} - {2}
    assert_holds(table, episodes(), solved, finals=not observed, key="arm", rewarded=False)
    np.testing.assert_array_equal(table.rewards, table.terminated)
    assert table.episode[-1] == 33


@pytest.mark.parametrize("compress", [False, True])
def test_aloha(tmp_path, compress):
    frame = np.full((16, 16, 3), [200, 100, 0], np.uint8)
    Image.fromarray(frame[..., ::-1]).save(jpeg := io.BytesIO(), "JPEG", quality=100)
    padded = np.frombuffer(jpeg.getvalue() + bytes(9), np.uint8)
    for number, (states, actions, _) in enumerate(episodes()):
        with h5py.File(tmp_path / f"episode_{number}.hdf5", "w") as file:
            file.attrs.update(sim=False, compress=compress)
            file["observations/qpos"], file["action"], file["base_action"] = (
                states[:-1],
                actions[:, :1],
                actions[:, 1:],
            )
            file["observations/images/top"] = [padded if compress else frame] * len(actions)
            if compress:
                file["compress_len"] = np.full((1, len(actions)), len(padded) - 9.0)
    table = formats.read(tmp_path)
    assert_holds(table, episodes(), finals=False, key="qpos", rewarded=False)
    assert np.abs(table.observations["images.top"].astype(int) - frame).max() <= 2
    assert not table.metadata.left_out
    assert_holds(
        formats.read(tmp_path / "episode_11.hdf5"), episodes()[11:], finals=False, key="qpos", rewarded=False
    )


@pytest.mark.parametrize("shifted", [False, True])
def test_a_dummy_first_row(tmp_path, shifted):
    for number, (states, actions, rewards) in enumerate(episodes()):
        steps = {
            "action": actions,
            "reward": rewards[:, None],
            "discount": ~at_end(actions, number == 10)[:, None],
        }
        arrays = {
            name: np.float32(np.insert(array, 0, name == "discount", axis=0)) for name, array in steps.items()
        }
        np.savez(
            tmp_path / f"20260101T000000_{number}_{len(actions)}.npz",
            observation=states,
            physics=states,
            **arrays,
        )
    options = ReadOptions(observation_after_action=shifted)
    assert_holds(table := formats.read(tmp_path, options), episodes(), {10})
    assert table.metadata.left_out == ["physics"]
    assert_holds(formats.read(tmp_path / "20260101T000000_10_13.npz", options), episodes()[10:11], {0})


@pytest.mark.parametrize("finals", [False, True])
@pytest.mark.parametrize("name", ["episode_{}.npz", "ep{:03}/rollout.npz"])
def test_npz_files_with_one_success_value(tmp_path, name, finals):
    for number, (states, actions, rewards) in enumerate(episodes()):
        (path := tmp_path / name.format(number)).parent.mkdir(exist_ok=True)
        np.savez(
            path,
            obs_arm=states if finals else states[:-1],
            actions=actions,
            rewards=rewards,
            success=number == 10,
        )
    assert_holds(formats.read(tmp_path), episodes(), {10}, finals, key="arm")
    assert_holds(formats.read(tmp_path, ReadOptions(keys="obs_arm")), episodes(), {10}, finals, key="obs_arm")


def test_a_faulty_episode_is_named_and_can_be_skipped(tmp_path):
    for number, (states, actions, rewards) in enumerate(written := episodes((5, 6, 7))):
        np.savez(
            tmp_path / f"episode_{number}.npz",
            obs=states[: 4 if number == 0 else None],
            acts=actions,
            rews=rewards,
        )
    with pytest.raises(UsageError, match="episode 0: `obs` has 4 rows, but 5 steps need 6"):
        formats.read(tmp_path)
    assert_holds(formats.read(tmp_path, ReadOptions(skip_episodes=[0])), written[1:])
    np.savez(tmp_path / "statistics.npz", mean=[0])
    with pytest.warns(UserWarning, match="without statistics.npz"):
        formats.read(tmp_path, ReadOptions(skip_episodes=[0]))


def test_more_files_than_may_be_open(tmp_path):
    for number in range(300):
        np.savez(tmp_path / f"episode_{number}.npz", obs=np.full((3, 40), number), actions=np.zeros(2))
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
    try:
        table = formats.read(tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    np.testing.assert_array_equal(table.observations["observation"][:600, 0], np.arange(600) // 2)


def test_every_column_that_is_left_out_is_named(tmp_path, caplog):
    steps = {name: np.zeros((4, 2)) for name in ("obs", "actions", "cost", "infos/qpos", "infos/qvel")}
    np.savez(tmp_path / "logs.npz", **steps, timeouts=np.zeros(4), obs_mean=np.zeros(2))
    with caplog.at_level(logging.WARNING, "lightning_sac"):
        logging.getLogger("lightning_sac").addHandler(caplog.handler)
        ReplayBuffer.load(tmp_path / "logs.npz", extras="cost")
        logging.getLogger("lightning_sac").removeHandler(caplog.handler)
    assert "left out: infos.qpos, infos.qvel, obs_mean." in caplog.text
    table = formats.read(
        tmp_path / "logs.npz", ReadOptions(keys={"arm": ["infos.q*", "obs"]}, action=["cost", "actions"])
    )
    assert (table.observations["arm"].shape, table.actions.shape) == ((4, 6), (4, 4))
    assert table.metadata.left_out == ["obs_mean"]
