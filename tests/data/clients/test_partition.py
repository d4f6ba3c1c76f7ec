import pickle
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_sac.data.clients.partition import SKEWS, PartitionSettings, partition_episodes, write_partition
from lightning_sac.data.episodes import NO_SUCCESSOR, EpisodeTable
from lightning_sac.data.formats import ReadOptions
from lightning_sac.errors import UsageError


def record(episodes, tasks=3):
    """Episode e has 1 + e % 4 rows, the return -e and the task e % tasks. The index starts at 100."""
    lengths = 1 + np.arange(episodes) % 4
    episode = np.repeat(np.arange(episodes), lengths)
    rows, last = np.arange(len(episode)), np.diff(episode, append=episodes) > 0
    return EpisodeTable(
        observations={"observation": rows[:, None]},
        actions=rows[:, None],
        rewards=-1.0 * episode * last,
        terminated=last,
        truncated=np.zeros_like(last),
        successor=rows + ~last,
        episode=episode,
        index=rows + 100,
        task=episode % tasks,
    )


def owned(recording, **options):
    partition = partition_episodes(recording, PartitionSettings(**options))
    return [sorted(np.concatenate(list(client.values())).tolist()) for client in partition.clients.values()]


def sizes(partition):
    return [[len(part) for part in client.values()] for client in partition.clients.values()]


def files(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*.pkl")}


@settings(max_examples=100, deadline=None, derandomize=True, database=None)
@given(st.integers(2, 12), st.integers(0, 30), st.integers(2, 15), st.sampled_from(SKEWS), st.floats(0, 0.49))
def test_each_episode_has_one_owner_and_each_client_trains(clients, spare, tasks, skew, share):
    options = PartitionSettings(clients, skew, alpha=0.05, val=share, test=share, seed=spare)
    partition = partition_episodes(record(clients + spare, tasks), options)
    assert len(partition.clients) == clients
    assert all(len(client["train"]) for client in partition.clients.values())
    dealt = [episode for client in partition.clients.values() for part in client.values() for episode in part]
    assert sorted(dealt) == list(range(clients + spare))


def test_shares():
    partition = partition_episodes(record(100), PartitionSettings(4, val=0.1, test=0.25, public=0.2))
    assert len(partition.public) == 20
    assert sizes(partition) == [[13, 2, 5]] * 4
    small = partition_episodes(record(5), PartitionSettings(2))
    assert sizes(small) == [[1, 1, 1], [1, 0, 1]]


def test_skews():
    data = record(300)
    assert np.ptp([len(group) for group in owned(data, clients=7)]) == 1
    spread = [np.std([len(g) for g in owned(data, clients=6, skew="size", alpha=a)]) for a in (0.1, 1000)]
    assert spread[0] > 40 > 15 > spread[1]
    assert owned(record(6), clients=3, skew="return") == [[4, 5], [2, 3], [0, 1]]
    assert all(len({e % 3 for e in group}) == 1 for group in owned(data, clients=7, skew="task"))
    first, second = ({e % 6 for e in group} for group in owned(record(60, 6), clients=2, skew="task"))
    assert len(first) == len(second) == 3


def test_an_episode_without_transitions_is_left_out():
    data = record(3)
    data.successor[0] = NO_SUCCESSOR
    assert sorted(owned(data, clients=2)) == [[1], [2]]


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (record(1), {}, "has 1 with transitions"),
        (record(0), {}, "has 0 with transitions"),
        (record(2), {"public": 0.1}, "1 would be public"),
        (replace(record(4), rewards=None), {"skew": "return"}, "needs rewards"),
        (replace(record(4), task=None), {"skew": "task"}, "two tasks"),
        (record(4, tasks=1), {"skew": "task"}, "two tasks"),
        (record(4), {"val": 0.5, "test": 0.5}, "nothing to train on"),
        *[(record(4), {name: -1}, f"--{name}") for name in ("clients", "alpha", "val", "seed", "skew")],
        (record(4), {"public": float("nan")}, "--public"),
    ],
)
def test_mistakes(data, options, message):
    with pytest.raises(UsageError, match=message):
        owned(data, **{"clients": 2} | options)


def write(out, overwrite=False, **options):
    data = record(30)
    write_partition(
        partition_episodes(data, PartitionSettings(**options)), data, ReadOptions(), out, overwrite
    )
    return files(out)


def test_files_are_plain_lists_of_whole_episodes(tmp_path):
    data = record(30)
    lists = [pickle.loads(content) for content in write(tmp_path / "out", clients=2, public=0.1).values()]
    assert len(lists) == 7
    assert all(type(rows) is list and {type(row) for row in rows} == {int} for rows in lists)
    assert sorted(row for rows in lists for row in rows) == data.index.tolist()
    assert sum(len(set(data.episode[np.array(rows) - 100])) for rows in lists) == 30


def test_the_seed_fixes_the_files(tmp_path):
    a, b, c = (
        write(tmp_path / name, clients=2, seed=seed) for name, seed in {"a": 1, "b": 1, "c": 2}.items()
    )
    assert a == b != c


def test_overwriting(tmp_path):
    out = tmp_path / "out"
    before = write(out, clients=3)
    with pytest.raises(UsageError, match="already exists"):
        write(out, clients=2)
    (out / "logs.h5").touch()
    with pytest.raises(UsageError, match=r"would delete .*logs\.h5"):
        write(out, overwrite=True, clients=2)
    assert files(out) == before
    (out / "logs.h5").unlink()
    assert "train_indices/client_2_indices.pkl" in before.keys() - write(out, True, clients=2).keys()


def test_a_failed_write_keeps_the_old_folder(tmp_path, monkeypatch):
    before = write(tmp_path / "out", clients=3)
    contents = [b"new", b"new"]

    def dumps(*_):
        if not contents:
            raise OSError(28, "No space left on device")
        return contents.pop()

    monkeypatch.setattr(pickle, "dumps", dumps)
    with pytest.raises(UsageError, match="No space left"):
        write(tmp_path / "out", overwrite=True, clients=2)
    assert files(tmp_path / "out") == before
    assert [path.name for path in tmp_path.iterdir()] == ["out"]
