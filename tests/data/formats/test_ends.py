"""Which ends are terminal, and that no reward is lost at an end."""

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest

from lightning_sac.data import formats
from lightning_sac.data.clients import fleet
from lightning_sac.data.formats import ReadOptions
from lightning_sac.data.map_style import read_map_style
from lightning_sac.errors import UsageError
from tests.data.formats.builders import flags

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def log(*lengths):
    """A state rises by 1 a step, and the episodes lie 1,000 apart. Returns the columns and the last rows."""
    episode = np.repeat(np.arange(len(lengths)), lengths)
    step = np.concatenate([np.arange(length) for length in lengths])
    rewards = np.random.default_rng(0).normal(-0.01, 0.05, len(step))
    columns = {"obs": 1000.0 * episode + step, "action": np.sin(step), "reward": rewards}
    return columns, flags(len(step), *np.cumsum(lengths) - 1)


@pytest.fixture(params=["npz", "table"])
def read(request, tmp_path):
    def read(columns, **options):
        np.savez(path := tmp_path / "log.npz", **columns)
        return formats.read(path if request.param == "npz" else pd.DataFrame(columns), ReadOptions(**options))

    return read


@pytest.mark.parametrize("paid", [[10, 10, 10, 10], [0, 0, 1, 0], [1, -1, 1, -1], [0, -2000, 0, 0]])
@pytest.mark.parametrize("mark", ["episode_terminals", "truncated"])
def test_a_reward_for_the_outcome_is_never_dropped_unasked(read, mark, paid):
    columns, last = log(9, 12, 9, 20)
    columns |= {mark: last}
    columns["reward"][last] += paid
    with pytest.raises(UsageError, match=r"last rewards .* row \d+.*`done`"):
        read(columns)
    table = read(columns, done="terminated")
    assert table.rewards[table.usable].sum() == columns["reward"].sum()
    assert (table.terminated.tolist(), table.truncated.any()) == (last.tolist(), False)
    assert read(columns, done="truncated").usable.tolist() == (~last).tolist()
    assert read(columns | {"next_obs": columns["obs"] + 1}).usable.all()


def test_a_larger_penalty_elsewhere_does_not_hide_the_last_rewards(read):
    columns, last = log(*[30] * 6)
    columns["reward"] += 10 * last - 100 * flags(180, 40)
    with pytest.raises(UsageError, match="last rewards"):
        read(columns | {"episode_terminals": last})


def test_ordinary_last_rewards_need_no_option(read):
    columns, last = log(9, 12, 9, 20)
    for rewards in (columns["reward"], np.ones(50), -1 / (1 + columns["obs"] % 1000), flags(50, 3, 20, 33)):
        table = read(columns | {"reward": rewards, "episode_terminals": last})
        assert (table.usable.tolist(), table.terminated.any()) == ((~last).tolist(), False)
    assert read(log(50)[0]).usable.sum() == 49


@pytest.mark.parametrize("flag", ["terminals", "dones", "not_done"])
def test_a_flag_for_both_kinds_of_end_is_a_timeout_at_the_common_length(read, flag):
    def ends(*lengths, bonus=0, **options):
        columns, last = log(*lengths)
        columns["reward"] += bonus * last
        table = read(columns | {flag: ~last if flag == "not_done" else last}, **options)
        assert table.usable.tolist() == (~table.truncated).tolist()
        return table.terminated.nonzero()[0].tolist(), table.truncated.nonzero()[0].tolist()

    assert ends(10, 4, 10, 10) == ends(10, 4, 10, 10, time_limit=10) == ([13], [9, 23, 33])
    assert ends(10, 10) == ([], [9, 19])
    assert ends(10, 10, done="terminated") == ends(10, 10, bonus=5) == ([9, 19], [])
    assert ends(7, 4, 10, 10) == ([6, 10, 20, 30], [])
    assert ends(1, 1, 1) == ([0, 1, 2], [])


def test_many_declared_terminals_at_one_length_are_questioned(read):
    columns, last = log(*[25] * 10)
    columns |= {"terminated": last, "truncated": flags(250)}
    with pytest.raises(UsageError, match=r"10 episodes are marked `terminated` after exactly 25 steps"):
        read(columns)
    assert read(columns, time_limit=25).truncated.tolist() == last.tolist()
    assert read(columns, done="terminated").terminated.tolist() == last.tolist()
    assert read(columns | {"reward": 1.0 * last}).terminated.tolist() == last.tolist()


def test_resets_that_no_flag_marks_are_refused(read):
    columns, last = log(20, 20, 7, 20, 20)
    columns["terminals"] = flags(87, 46)
    with pytest.raises(UsageError, match=r"jump every 20 steps.*time_limit"):
        read(columns)
    table = read(columns, time_limit=20)
    assert (table.terminated | table.truncated).tolist() == last.tolist()


def test_a_set_point_that_changes_on_schedule_is_no_reset(read):
    goal, level = np.repeat([3.0, 0, 5, 1, 4, 2], 20), np.sin(np.arange(120) / 9)
    columns = {"obs_level": level, "obs_goal": goal, "obs_error": goal - level, "action": level}
    assert read(columns | {"terminals": flags(120)}).usable.sum() == 119


@pytest.mark.parametrize("task", ["CartPole-v1", "Acrobot-v1"])
@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_the_steps_that_a_vector_environment_spends_on_resets(tmp_path, task, mode):
    envs = gym.make_vec(task, 2, "sync", {"autoreset_mode": mode}, max_episode_steps=25)
    state, rows, rng = envs.reset(seed=0)[0], [], np.random.default_rng(0)
    for action in rng.integers(2, size=(90, 2)):
        following, reward, terminated, truncated, _ = envs.step(action)
        rows.append((state, action, reward, following, terminated | truncated))
        state = following
    columns = dict(zip(["obs", "action", "reward", "next_obs", "done"], zip(*rows, strict=True), strict=True))
    np.savez(path := tmp_path / "log.npz", **columns)
    table = formats.read(path)
    # Both tasks pay something for every real step.
    assert sorted(table.index[table.usable]) == np.flatnonzero(columns["reward"]).tolist()
    assert task == "CartPole-v1" or not table.terminated.any()


def test_torchrls_names(read):
    columns, last = log(9, 12, 9, 20)
    later = {"next.obs": columns["obs"] + 1, "next.reward": columns.pop("reward"), "next.done": last}
    later |= {"next.terminated": flags(50, 8), "next.truncated": last & ~flags(50, 8)}
    table = read(columns | {"done": flags(50), "terminated": flags(50)} | later)
    states = table.observations["observation"].ravel()
    assert states[table.successor].tolist() == later["next.obs"].tolist()
    assert (table.rewards.tolist(), table.terminated.nonzero()[0]) == (later["next.reward"].tolist(), [8])


@pytest.mark.parametrize(("flag", "terminal"), [("done", [13]), ("terminated", [9, 13, 23, 33])])
def test_a_time_limit_in_a_dataset_of_dicts(flag, terminal):
    columns, last = log(10, 4, 10, 10)
    items = pd.DataFrame(columns | {"next_obs": columns["obs"] + 1, flag: last}).to_dict("records")
    table = read_map_style(items)
    assert (table.terminated.nonzero()[0].tolist(), table.usable.all()) == (terminal, True)


def test_done_in_shuffled_rows_must_be_declared(tmp_path):
    columns, last = log(10, 10, 10)
    order = np.random.default_rng(0).permutation(30)
    columns |= {"next_obs": columns["obs"] + 1, "done": last}
    np.savez(path := tmp_path / "log.npz", **{name: values[order] for name, values in columns.items()})
    with pytest.raises(UsageError, match=r"shuffled.*`done`"):
        formats.read(path)
    assert formats.read(path, ReadOptions(done="terminated")).terminated.tolist() == last[order].tolist()


def test_a_time_limit_shows_across_the_files_of_a_fleet():
    frames = [pd.DataFrame(columns | {"done": last}) for columns, last in map(log, (10, 4, 10, 10))]
    table = fleet.read(frames)
    assert (table.terminated.nonzero()[0].tolist(), table.truncated.nonzero()[0].tolist()) == (
        [13],
        [9, 23, 33],
    )
