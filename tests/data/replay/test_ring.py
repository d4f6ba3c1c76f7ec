"""The ring against a plain list of the same transitions."""

import pickle
from copy import deepcopy
from dataclasses import replace
from multiprocessing.reduction import ForkingPickler
from unittest.mock import patch

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_sac import UsageError
from lightning_sac.data import ClientSampler
from lightning_sac.data.replay.ring import Layout, RingBuffer, Transitions
from lightning_sac.data.replay.storage import COLUMNS, SampleWindow, Storage
from lightning_sac.extensions.history.data import Stacks

FLOAT = np.dtype(np.float32)
LAYOUT = Layout({"x": ((2,), FLOAT)}, ((1,), FLOAT), FLOAT)
ENDS = st.sampled_from([None, None, None, "terminated", "truncated"])
SCRIPTS = st.integers(1, 3).flatmap(
    lambda n: st.lists(st.lists(ENDS, min_size=n, max_size=n), min_size=1, max_size=25)
)


def fill(ring, script):
    """Observations are (episode, t); actions and rewards are the transition's number."""
    count = len(script[0])
    history, episode, t, unused = [], np.arange(count), np.zeros(count), count
    for ends in script:
        numbers = np.arange(count) + len(history)
        flags = [np.array([end == name for end in ends]) for name in ("terminated", "truncated")]
        before, after = ({"x": np.stack([episode, t + shift], 1)} for shift in (0, 1))
        ring.append(episode.copy(), Transitions(before, numbers[:, None], numbers, after, *flags, {}))
        history += [(int(episode[i]), int(t[i]), ends[i]) for i in range(count)]
        for i, end in enumerate(ends):
            episode[i], t[i], unused = (unused, 0, unused + 1) if end else (episode[i], t[i] + 1, unused)
    return history


def check(storage, rows, history, first):
    batch = storage.gather(rows, SampleWindow(3, 0.5, stack=Stacks({"x": 3})))
    numbers = batch.action[:, 0].int().tolist()
    for i, number in enumerate(numbers):
        episode, t, _ = history[number]
        same = [n for n in range(first, len(history)) if history[n][0] == episode]
        window = [n for n in same if n >= number][:3]
        oldest = history[same[0]][1]
        assert batch.steps[i] == len(window)
        assert batch.reward[i] == sum(n * 0.5**k for k, n in enumerate(window))
        for frames, newest in ((batch.observation, t), (batch.next_observation, t + len(window))):
            assert frames["x"][i].tolist() == [[episode, max(newest - back, oldest)] for back in (2, 1, 0)]
        end = history[window[-1]][2]
        assert (batch.terminated[i], batch.truncated[i]) == (end == "terminated", end == "truncated")
    return set(numbers)


@settings(max_examples=60)
@given(SCRIPTS, st.integers(3, 30), st.integers(1, 9))
def test_every_window_stays_in_its_episode_and_survives_a_round_trip(script, capacity, segment):
    ring = RingBuffer(capacity, LAYOUT)
    history = fill(ring, script)
    first = max(0, len(history) - capacity)
    held = set(range(first, len(history)))
    assert set(ClientSampler().sample(ring.pool(SampleWindow()), 600, np.random.default_rng(0))) == held
    assert check(ring.storage, np.arange(ring.size), history, first) == held
    assert check(Storage.of(ring.recording()), np.arange(ring.size), history, first) == held

    smaller = RingBuffer(max(3, capacity // 2), LAYOUT)
    for start in range(first, len(history), segment):
        smaller.extend(ring.recording(start, min(start + segment, len(history))))
    first = len(history) - smaller.size
    assert check(smaller.storage, np.arange(smaller.size), history, first) == set(range(first, len(history)))


def test_a_ring_on_disk_holds_the_same_and_leaves_no_file(tmp_path):
    ring = RingBuffer(7, LAYOUT, directory=tmp_path / "ring")
    history = fill(ring, [[None, "truncated"], ["terminated", None]] * 5)
    assert len(check(ring.storage, np.arange(7), history, 13)) == 7
    assert not list((tmp_path / "ring").iterdir())


def test_frames_stay_bytes_and_are_stored_once():
    ring = RingBuffer(1000, Layout({"camera": ((3, 8, 8), np.dtype(np.uint8))}, ((1,), FLOAT), FLOAT))
    frame, no = {"camera": np.zeros((1, 3, 8, 8), np.uint8)}, np.array([False])
    for step in range(2500):
        ring.append(
            np.array([step // 25]),
            Transitions(frame, np.zeros((1, 1)), np.zeros(1), frame, no, no | (step % 25 == 24), {}),
        )
    assert ring.storage.observations["camera"].nbytes < 1.06 * 1000 * 3 * 8 * 8


@pytest.mark.parametrize("directory", [None, "disk"])
def test_a_ring_that_cannot_fit_says_so_at_once(tmp_path, directory):
    layout = Layout({"camera": ((3, 1000, 1000), np.dtype(np.uint8))}, ((1,), FLOAT), FLOAT)
    with pytest.raises(UsageError, match=r"needs 3,150,0\d\d\.\d GB.*buffer\.capacity.*buffer\.directory"):
        RingBuffer(10**9, layout, directory=directory and tmp_path / directory)


def contents(ring):
    """All that a ring holds, and how it is linked."""
    rows = np.arange(ring.size)
    storage, slots = ring.storage, np.union1d(rows, ring._successor[rows])
    columns = [getattr(storage, name)[rows].tolist() for name in COLUMNS]
    links = ring._successor[rows].tolist(), ring._episode[rows].tolist(), ring._free, ring._open
    return ring.count, columns, links, storage.observations["x"][slots].tolist()


class OneByOne:
    """Gives a ring the steps of several episodes one at a time."""

    def __init__(self, ring):
        self.ring = ring

    def append(self, episode, steps):
        for i in range(len(episode)):
            self.ring.append(episode[[i]], steps.only([i]))


@settings(max_examples=100)
@given(SCRIPTS, st.integers(1, 45))
def test_single_steps_are_stored_as_by_the_general_way(script, capacity):
    quick, general = RingBuffer(capacity, LAYOUT), RingBuffer(capacity, LAYOUT)
    fill(OneByOne(quick), script)
    with patch.object(Storage, "host", None):
        fill(OneByOne(general), script)
    assert contents(quick) == contents(general)


@settings(max_examples=60)
@given(SCRIPTS, st.integers(1, 5), st.floats(0, 1), st.booleans(), st.sampled_from(["f2", "f4", "f8"]))
def test_numpy_gathers_what_torch_does_bit_for_bit(script, n_step, discount, limited, dtype):
    ring, rng = RingBuffer(20, replace(LAYOUT, reward=np.dtype(dtype))), np.random.default_rng(0)
    fill(ring, script)
    ring.storage.rewards.copy_(torch.from_numpy(rng.normal(size=20)))
    rows, window = rng.integers(ring.size, size=16), SampleWindow(n_step, discount)
    reach = rng.integers(1, 4, 16) if limited else None
    batch = ring.storage.gather(rows, window, reach)
    with patch.object(Storage, "host", None):
        torch.testing.assert_close(batch, ring.storage.gather(rows, window, reach), rtol=0, atol=0)


@pytest.mark.parametrize("duplicate", [deepcopy, lambda ring: pickle.loads(ForkingPickler.dumps(ring))])
def test_a_ring_and_its_copy_go_on_writing_to_their_tensors(duplicate):
    ring = RingBuffer(40, LAYOUT)
    fill(ring, [[None], ["terminated"]])
    for each in (duplicate(ring), ring):
        each.storage.rewards[2:4] = -1
        fill(each, [[None], [None]])
        assert each.storage.rewards[:4].tolist() == [0, 1, 0, 1]
