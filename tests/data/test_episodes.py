import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.data.formats import builders


def test_bounds_returns_and_masks():
    recording = builders.recording(["n u?", "e n s!"])
    assert recording.episode_bounds().tolist() == [0, 2, 5]
    np.testing.assert_allclose(
        recording.episode_returns(), [recording.rewards[:2].sum(), recording.rewards[2:].sum()]
    )
    assert recording.usable.tolist() == [True, False, True, True, True]
    assert recording.followed.tolist() == [True, False, False, True, False]


def test_the_first_extra_is_not_taken_for_a_next_row():
    recording = builders.recording(["n e?"])
    assert recording.successor.tolist() == [1, 2]
    assert recording.followed.tolist() == [True, False]


def test_an_empty_selection_has_no_episodes():
    empty = builders.recording().select(np.zeros(0, np.int64))
    assert (empty.episode_bounds().tolist(), len(empty.episode_returns()), len(empty.followed)) == ([0], 0, 0)


@settings(max_examples=50, deadline=None, derandomize=True)
@given(rows=st.lists(st.integers(0, 25), min_size=1).map(np.array))
def test_selected_rows_take_their_successors_along(rows):
    whole = builders.recording()
    part = whole.select(rows)
    usable = whole.usable[rows]
    np.testing.assert_array_equal(part.usable, usable)
    np.testing.assert_array_equal(part.index, rows)
    ours, theirs = part.observations["observation"], whole.observations["observation"]
    np.testing.assert_array_equal(ours[: len(rows)], theirs[rows])
    np.testing.assert_array_equal(ours[part.successor[usable]], theirs[whole.successor[rows][usable]])
