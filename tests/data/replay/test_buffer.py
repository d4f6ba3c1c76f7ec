import h5py
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lightning_sac import ReplayBuffer, UsageError, create_dataloader_from_indices
from lightning_sac.data.map_style import read_map_style
from lightning_sac.data.rewards import RewardTracker, summarize_rewards
from tests.toys import logs


def test_a_saved_buffer_comes_back_whole(tmp_path):
    logs().save(tmp_path / "logs")
    loaded = ReplayBuffer.load(tmp_path / "logs")
    assert len(loaded) == 120
    torch.testing.assert_close(list(loaded), list(logs()), rtol=0, atol=0)
    with pytest.raises(UsageError, match="read-only"):
        loaded.add(np.zeros(3), np.zeros(2), 0, np.zeros(3), False)


def test_a_few_transitions_in_a_large_buffer_never_show_an_unwritten_row():
    buffer = ReplayBuffer(100)
    for t in (1.0, 2.0, 3.0):
        buffer.add({"a": {"b": [t]}}, t, t, {"a": {"b": [t + 1]}}, False)
    batch = buffer.sample(1000)
    assert set(batch.reward.tolist()) == {1, 2, 3}
    assert torch.equal(batch.next_observation["a.b"][:, 0], batch.reward + 1)


def test_a_reset_without_a_flag_begins_a_new_episode():
    buffer = ReplayBuffer(10)
    for t in (0.0, 1.0, 7.0):
        buffer.add([t], [0.0], 1, [t + 1], False)
    assert [step["next_observation"]["observation"].item() for step in buffer] == [1, 2, 8]
    assert buffer.sample(100, n_step=3).steps.max() == 2


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({0: [0.0, 1]}, r"as \(1,\), not \(2,\)"),
        ({2: np.nan}, "reward: it is not finite"),
        ({3: {"x": [0.0]}}, "keys"),
    ],
)
def test_a_step_that_does_not_fit_is_refused_and_not_stored(change, message):
    buffer, step = ReplayBuffer(10), [[0.0], [0.0], 1.0, [1.0], False]
    buffer.add(*step)
    with pytest.raises(UsageError, match=message):
        buffer.add(*(change.get(i, value) for i, value in enumerate(step)))
    assert len(buffer) == 1


def test_an_index_names_a_stored_row_and_rows_without_a_transition_shift_nothing(tmp_path):
    with h5py.File(tmp_path / "flat.h5", "w") as file:
        file["observations"] = file["actions"] = np.arange(6.0)[:, None]
        file["rewards"], file["terminals"], file["timeouts"] = (
            np.arange(6.0),
            np.zeros(6),
            np.arange(6) % 3 == 2,
        )
    buffer = ReplayBuffer.load(tmp_path / "flat.h5")
    assert (len(buffer), buffer.num_rows) == (4, 6)
    assert set(buffer.sample(200).reward.tolist()) == {0, 1, 3, 4}
    (batch,) = create_dataloader_from_indices(buffer, [4, 2, 1, 5], batch_size=4, shuffle=False)
    assert batch["next_observation"]["observation"].flatten().tolist() == [5, 2]
    assert buffer.positions([4, 2, 0]).tolist() == [3, 0]
    with pytest.raises(IndexError, match=r"has 4 transitions.*use `positions`"):
        buffer[4]


@pytest.mark.parametrize(
    ("options", "rewards"),
    [
        ({}, [0, 1, 3, 4, 6, 7]),
        ({"episodes": [2, 0]}, [0, 1, 6, 7]),
        ({"capacity": 4}, [5, 6, 7, 8]),
        ({"capacity": 20}, list(range(9))),
    ],
)
def test_length_indexing_iteration_and_loaders_agree(options, rewards):
    rows = np.arange(9.0)
    if "capacity" in options:
        buffer = ReplayBuffer(**options)
        assert list(buffer) == buffer.__getitems__([]) == []
        for row in rows:
            buffer.add([row], [0.0], row, [row + 1], False)
    else:
        np.savez("logs.npz", obs=rows, actions=rows, rewards=rows, timeouts=rows % 3 == 2)
        buffer = ReplayBuffer.load("logs.npz", **options)
    size = len(buffer)
    assert [step["reward"] for step in buffer] == rewards
    assert [buffer[i]["reward"] for i in np.arange(-size, size)] == rewards * 2
    assert [step["reward"] for step in reversed(buffer)] == rewards[::-1]
    assert [batch["reward"].item() for batch in torch.utils.data.DataLoader(buffer)] == rewards
    for position, error in ((size, IndexError), (-size - 1, IndexError), (0.5, TypeError)):
        with pytest.raises(error):
            buffer[position]


@pytest.mark.parametrize(
    ("first", "later"), [(np.float32(0), 1e39), (np.int8(0), 200), (np.float16(0), np.float32(1e5))]
)
def test_a_value_too_large_for_the_first_steps_dtype_is_refused(first, later):
    buffer = ReplayBuffer(10)
    buffer.add({"x": [first]}, [0.0], 0, {"x": [first]}, True)
    buffer.add({"x": [type(later)(100)]}, [0.0], 0, {"x": [first]}, True)
    with pytest.raises(UsageError, match=f"holds x as {first.dtype}.* too large"):
        buffer.add({"x": [later]}, [0.0], 0, {"x": [first]}, True)
    assert [step["observation"]["x"].item() for step in buffer] == [0, 100]


@pytest.mark.parametrize("form", ["tuple", "dict", "lerobot"])
def test_a_map_style_dataset_keeps_its_order_and_stores_observations_once(form):
    items = [
        (torch.tensor([t]), torch.ones(2), t, torch.tensor([t + 1]), t == 2, t == 6)
        for t in (0.0, 1.0, 2.0, 5.0, 6.0)
    ]
    if form == "dict":
        items = [
            dict(zip(["obs", "action", "reward", "next_obs", "terminated", "truncated"], i, strict=True))
            for i in items
        ]
    elif form == "lerobot":
        items = [
            {"state": s, "action": a, "reward": r, "next_state": n, "done": d or t, "truncated": t}
            for s, a, r, n, d, t in items
        ]
    recording = read_map_style(items)
    assert recording.observations["observation"].flatten().tolist() == [0, 1, 2, 5, 6, 3, 7]
    assert (recording.terminated.nonzero()[0], recording.truncated.nonzero()[0]) == ([2], [4])


def test_a_dataset_of_other_things_is_named():
    with pytest.raises(UsageError, match=r"Item 0 of list: A transition is .* has image, label"):
        read_map_style([{"image": 0, "label": 1}])


@given(st.lists(st.tuples(st.floats(-10, 10), st.booleans()), min_size=1, max_size=70), st.floats(0, 1))
def test_stored_and_live_reward_statistics_agree(steps, discount):
    tracker = RewardTracker([0.0])
    for reward, terminated in steps:
        tracker.add(0, reward, terminated, discount)
    summary = summarize_rewards(*map(np.array, zip(*steps, strict=True)), discount)
    assert summary == pytest.approx(tracker.summary(), abs=1e-5)
