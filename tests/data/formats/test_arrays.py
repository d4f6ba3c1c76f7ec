"""Known episodes, written as arrays in the layouts that people use, are read back as they happened."""

import re
from collections import Counter

import h5py
import numpy as np
import pytest
import zarr
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from lightning_sac import ReplayDataModule
from lightning_sac.data import formats
from lightning_sac.data.formats import ReadOptions
from lightning_sac.errors import UsageError
from tests.data.formats.builders import flags, pairs, steps, write_h5

pytestmark = pytest.mark.filterwarnings("ignore:.*steps are absent")
LIMIT = 14
NAMES = [
    {"obs": "observations", "next": "next_observations", "act": "actions", "rew": "rewards"},
    {"obs": "obs", "next": "new_obs", "act": "actions", "rew": "rewards"},
    {"obs": "obs", "next": "obs_next", "act": "act", "rew": "rew"},
    {"obs": "state", "next": "next_state", "act": "action", "rew": "reward"},
]
FLAGS = [
    lambda terminal, last: {"terminals": terminal, "timeouts": last & ~terminal},
    lambda terminal, last: {"terminateds": terminal, "truncateds": last & ~terminal},
    lambda terminal, last: {"terminals": 1.0 * terminal, "episode_terminals": 1.0 * last},
    lambda terminal, last: {"masks": 1.0 - terminal, "dones_float": 1.0 * last},
    lambda terminal, last: {"not_done": 1.0 - terminal, "episode_starts": np.roll(last, 1)},
    lambda terminal, last: {"dones": last},
]


def happened(rng):
    """Rows of episodes that terminate early or meet the limit. No two states or actions are the same."""
    lengths = rng.permutation([LIMIT] * 4 + [*rng.choice(np.arange(4, LIMIT), 4, replace=False)])
    paths = [rng.normal(0, 3, 3) + np.cumsum(rng.normal(0, 0.1, (n + 1, 3)), 0) for n in lengths]
    episode, step = np.repeat(range(8), lengths), np.concatenate([np.arange(n) for n in lengths])
    last = step == lengths[episode] - 1
    return {
        "obs": np.concatenate([path[:-1] for path in paths]),
        "next": np.concatenate([path[1:] for path in paths]),
        "act": rng.uniform(-1, 1, (len(step), 2)),
        "rew": rng.uniform(0, 1, len(step)),
    }, (episode, step, last, last & (step < LIMIT - 1))


def flat(rng, arrays, episode, step):
    return arrays


def located(rng, arrays, episode, step):
    lengths = np.bincount(episode)
    ways = {"episode_lengths": lengths, "episode_ends": lengths.cumsum(), "episode_index": episode}
    return arrays | {(name := rng.choice(list(ways))): ways[name]}


def unwritten(rng, arrays, episode, step):
    told = [{}, {"size": len(step), "ptr": len(step)}, {"pos": len(step), "full": False}][rng.integers(3)]
    rest = {name: array[:30] if told else np.zeros_like(array[:30]) for name, array in arrays.items()}
    return {name: np.concatenate([array, rest[name]]) for name, array in arrays.items()} | told


def wrapped(rng, arrays, episode, step):
    pointer = rng.integers(len(step))
    return {name: np.roll(array, pointer, 0) for name, array in arrays.items()} | {"ptr": pointer}


def shuffled(rng, arrays, episode, step):
    order = rng.permutation(len(step))
    return {name: array[order] for name, array in (arrays | {"eps_id": 907 - episode, "t": step}).items()}


def sampled(rng, arrays, episode, step):
    order = rng.permutation(len(step))
    return {name: array[order] for name, array in arrays.items()}


def interleaved(rng, arrays, episode, step):
    env = episode // 4
    order = np.lexsort((env, np.arange(len(env)) - np.searchsorted(env, env)))
    return {name: array[order] for name, array in (arrays | {"env_id": env}).items()}


def sessions(rng, arrays, episode, step):
    return arrays | {"episode": episode % 3}


def newest_first(rng, arrays, episode, step):
    return {
        name: array[::-1] for name, array in (arrays | {"timestamp": 600.0 * episode + step / 20}).items()
    }


def padded(rng, arrays, episode, step):
    way, lengths = rng.choice(["zeros", "nan", "lengths", "valid"]), np.bincount(episode)

    def pad(values):
        grid = np.zeros((8, LIMIT, *values.shape[1:]))
        grid += {"zeros": 0, "nan": np.nan}.get(way, rng.integers(2, size=grid.shape))
        grid[episode, step] = values
        return grid

    told = {"lengths": lengths, "valid": np.arange(LIMIT) < lengths[:, None]}
    return {name: pad(array) for name, array in arrays.items()} | ({way: told[way]} if way in told else {})


LAYOUTS = [flat, located, unwritten, wrapped, shuffled, sampled, interleaved, sessions, newest_first, padded]


def save(folder, format, arrays):
    if format == "npz":
        np.savez(path := folder / "set.npz", **arrays)
        return path
    if format == "hdf5":
        return write_h5(folder / "set.h5", arrays)
    group = zarr.open_group(path := folder / "set.zarr", mode="w", zarr_format=2)
    group.create_array("meta/episode_ends", data=arrays.pop("episode_ends"))
    for name, values in arrays.items():
        group.create_array(f"data/{name}", data=values, config={"write_empty_chunks": True})
    return path


def transitions(obs, act, rew, following, terminal):
    """A terminal row's next observation is never used."""
    rows = np.column_stack([obs, act, rew, following * ~terminal[:, None], terminal])
    return sorted(map(tuple, rows))


def test_any_layout_gives_the_true_transitions_or_a_refusal_that_names_the_cause(tmp_path):
    outcomes = Counter()

    @settings(max_examples=120, deadline=None, derandomize=True, database=None, phases=[Phase.generate])
    @given(st.sampled_from(LAYOUTS), st.sampled_from(FLAGS), st.booleans(), st.integers(0, 2**32))
    def check(layout, flagged, with_next, seed):
        rng = np.random.default_rng(seed)
        true, (episode, step, last, terminal) = happened(rng)
        names, with_next = NAMES[rng.integers(len(NAMES))], with_next or layout is sampled
        arrays = {names[role]: array for role, array in true.items() if with_next or role != "next"}
        arrays, format = (
            layout(rng, arrays | flagged(terminal, last), episode, step),
            rng.choice(["npz", "hdf5"]),
        )
        if layout is flat and seed % 2:
            arrays, format = arrays | {"episode_ends": np.flatnonzero(last) + 1}, "zarr"
        try:
            table = formats.read(save(tmp_path, format, arrays))
        except UsageError as error:
            outcomes["refused"] += 1
            assert (layout, "dones" in arrays) == (sampled, True), error  # noqa: PT017
            assert re.search("shuffled.*`dones`", str(error))  # noqa: PT017
            return
        outcomes["read"] += 1
        (states,), rows, kept = table.observations.values(), table.usable, ~last | terminal | with_next
        found = states[: len(rows)], table.actions, table.rewards, states[table.successor], table.terminated
        expected = true["obs"], true["act"], true["rew"], true["next"], terminal
        assert transitions(*(array[rows] for array in found)) == transitions(
            *(array[kept] for array in expected)
        )
        stored = arrays[names["act"]].reshape(-1, 2)
        np.testing.assert_array_equal(stored[table.index], table.actions)

    check()
    assert outcomes["read"] > 10 * outcomes["refused"]


def read(folder, arrays, **options):
    return formats.read(save(folder, "npz", arrays), ReadOptions(**options))


@pytest.mark.parametrize("final", [0, 1])
@pytest.mark.parametrize("axes", [(0, 1), (1, 0)], ids=["episodes, steps", "steps, environments"])
def test_either_axis_may_count_the_steps(tmp_path, axes, final):
    states = 100.0 * np.array([3, 1, 4, 2])[:, None] + np.arange(6 + final)
    arrays = {"obs": states[..., None], "actions": np.ones((4, 6, 2)), "rewards": np.ones((4, 6))}
    table = read(tmp_path, {name: np.moveaxis(array, (0, 1), axes) for name, array in arrays.items()})
    assert pairs(table) == [(now, now + 1) for now in states[:, :-1].ravel()]


def test_after_an_end_within_a_stream_comes_a_reset_and_no_final_observation(tmp_path):
    states = np.array([[1, 2, 10, 11, 20], [31, 32, 33, 34, 35]], float).T
    arrays = {"obs": states[..., None], "actions": np.ones((4, 2, 1)), "rewards": np.ones((4, 2))}
    table = read(tmp_path, arrays | {"truncated": flags(8, 2, 6).reshape(4, 2)})
    assert pairs(table) == [(1, 2), (10, 11), (31, 32), (32, 33), (33, 34), (34, 35)]


def test_axes_that_could_be_either_are_refused_and_an_action_may_have_two(tmp_path):
    rng = np.random.default_rng(0)
    arrays = {
        "obs": rng.normal(size=(30, 20, 3)),
        "actions": np.ones((30, 20, 2)),
        "rewards": np.ones((30, 20)),
    }
    with pytest.raises(UsageError, match=r"\[episodes, steps\] or \[steps, environments\].*time_limit"):
        read(tmp_path, arrays)
    assert [read(tmp_path, arrays, time_limit=limit).episode.max() + 1 for limit in (20, 30)] == [30, 20]
    assert read(tmp_path, arrays | {"rewards": np.ones(30)}).actions.shape == (30, 20, 2)


@pytest.mark.parametrize(
    "ends",
    [
        {"dones": np.arange(4) >= [[1], [3]]},
        {"lengths": [2, 4], "terminated": [True, True]},
    ],
)
def test_padding_that_repeats_the_last_step(tmp_path, ends):
    states = np.array([[1, 2, 2, 2], [11, 12, 13, 14]], float)[..., None]
    table = read(tmp_path, {"obs": states, "actions": states, "rewards": states} | ends)
    assert pairs(table) == [(1, 2), (2, 2), (11, 12), (12, 13), (13, 14), (14, 14)]


@pytest.mark.parametrize(
    ("told", "options"),
    [
        ({"episode_starts": [0, 2]}, {}),
        ({"episode_ends": [1, 4]}, {}),
        ({"flight": [7, 7, 3, 3, 3]}, {"episode": "flight"}),
        ({"time": [0, 1, 60, 61, 62]}, {}),
    ],
)
def test_other_ways_to_tell_episodes(tmp_path, told, options):
    assert sorted(pairs(read(tmp_path, steps(5) | told, **options))) == [(0, 1), (2, 3), (3, 4)]


def test_a_value_for_each_episode_does_not_make_episodes_rows(tmp_path):
    states = 100.0 * np.array([3, 1, 4, 2])[:, None, None] + np.arange(6)[:, None]
    table = read(tmp_path, {"obs": states, "actions": states, "terminated": flags(4, 1)})
    assert (table.num_rows, table.terminated.nonzero()[0].tolist()) == (24, [11])
    with pytest.raises(UsageError, match="`rewards` has 4 rows and `actions` has 24"):
        read(tmp_path, {"obs": states, "actions": states, "rewards": np.ones(4)})


def test_a_size_that_may_not_be_a_rings_drops_no_rows(tmp_path):
    with pytest.raises(UsageError, match="beyond the row that its `size` names"):
        read(tmp_path, steps(20) | {"size": 5})


def test_history_needs_the_steps_before(tmp_path):
    arrays = steps(20) | {"next_observations": steps(21)["observations"][1:], "timeouts": flags(20, 19)}
    path = save(tmp_path, "npz", sampled(np.random.default_rng(0), arrays, None, range(20)))
    with pytest.raises(UsageError, match=r"shuffled.*history"):
        ReplayDataModule(path, history=2).setup()


@pytest.mark.parametrize("lost", [None, "observations", "actions", "rewards"])
def test_hdf5_chunks_that_were_never_written(tmp_path, lost):
    """A recorder has filled 12 of 20 rows, and has written its flags only where they are set."""
    with h5py.File(path := tmp_path / "set.h5", "w") as file:
        for name, values in steps(12).items():
            array = file.create_dataset(name, (20, *values.shape[1:]), "f4", chunks=(4, 1)[: values.ndim])
            array[:4], array[8:12] = values[:4] + 1, values[8:] + 1
            if name != lost:
                array[4:8] = values[4:8] + 1
            elif values.shape[1:] == (2,):
                array[4:8, 0] = 1
        file.create_dataset("timeouts", (20,), "f4", chunks=(4,))[3] = 1
    if lost is None:
        assert pairs(formats.read(path)) == [(now, now + 1) for now in range(1, 12) if now != 4]
        return
    with pytest.raises(UsageError, match=f"`{lost}` lacks chunks"):
        formats.read(path)
    assert formats.read(path, ReadOptions(episodes=[0])).num_rows == 4


@pytest.mark.parametrize(("now", "later", "keys"), [("obs_x", "obs_x_next", None), ("x", "next_x", ["*x"])])
def test_an_array_of_next_states_is_no_observation(tmp_path, now, later, keys):
    states = np.array([[5.0], [1.0], [9.0], [3.0]])
    table = read(tmp_path, {now: states, later: states + 1, "actions": np.ones(4)}, keys=keys)
    assert (list(table.observations), pairs(table, "x")) == (["x"], [(5, 6), (1, 2), (9, 10), (3, 4)])
