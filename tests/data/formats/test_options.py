from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
import pytest
from jsonargparse import ArgumentParser

from lightning_sac.data import formats
from lightning_sac.data.formats import ReadOptions, images
from lightning_sac.data.formats.columns import Column
from lightning_sac.errors import UsageError
from tests.data.formats import builders

pytestmark = pytest.mark.filterwarnings("error")


def progress(episode):
    state = episode["observation.state"][:, 0]
    return state - state[0]


def test_training_without_rewards_lists_the_columns_and_the_options(tmp_path):
    found = formats.read(builders.lerobot(tmp_path, next__reward=None, score=np.ones(12)))
    with pytest.raises(
        UsageError, match=r"no rewards.*score.*--data.read.reward.*column.*success flag.*function"
    ):
        formats.require_rewards(found)
    formats.require_rewards(formats.read(tmp_path, ReadOptions(reward="score")))


def test_rewards_that_training_never_sees():
    with pytest.warns(UserWarning, match="every transition is zero.*--data.read.reward"):
        formats.require_rewards(replace(builders.recording(["n n u?"]), rewards=np.zeros(3)))
    with pytest.raises(UsageError, match=r"would be lost.*--data.read.done"):
        formats.require_rewards(replace(builders.recording(["n n u?"]), rewards=np.array([0, 0, 1])))


def test_a_reward_function_gets_one_episode_at_a_time(tmp_path):
    builders.lerobot(tmp_path, camera="image")
    assert formats.read(tmp_path, ReadOptions(reward=progress, episodes=[1, 2])).rewards.tolist() == [
        0,
        1,
        2,
        0,
        1,
        2,
        3,
    ]
    seen = ReadOptions(reward=lambda episode: builders.numbers_in(episode[builders.CAMERA]))
    assert formats.read(tmp_path, seen).rewards.tolist() == list(range(12))


def test_another_column_as_the_action(tmp_path):
    assert formats.read(builders.lerobot(tmp_path), ReadOptions(action="observation.state")).actions[
        3
    ].tolist() == [3, -3]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"reward": "prize"}, r"no column `prize`.*next.reward.*--data.read.reward"),
        ({"reward": lambda episode: 1.0}, "episode 0: .*one number for each of the 5 rows"),
        ({"reward": lambda episode: episode["action"] * np.nan}, "episode 0: `reward` is NaN"),
        ({"keys": ["state"]}, "`state` cannot be read.*observation.state"),
        ({"keys": []}, "at least one"),
        ({"episodes": [1, 7]}, "no episode 7.*from 0 to 2"),
        ({"episodes": []}, "no steps"),
        ({"episodes": [0.5]}, "whole numbers"),
        ({"episodes": "test"}, "splits are: train, val"),
        ({"done": "success"}, "no success flag"),
        ({"done": "terminal"}, "one of auto, terminated"),
        ({"image_size": [1, 2, 3]}, "height, width"),
        ({"image_size": 0}, "height, width"),
        ({"time_limit": 5}, "stores where its episodes end"),
    ],
)
def test_mistakes_in_options(tmp_path, options, message):
    with pytest.raises(UsageError, match=message):
        formats.read(builders.lerobot(tmp_path), ReadOptions(**options))


def test_options_become_plain_values():
    options = ReadOptions(
        keys=("a",), episodes=range(2), skip_episodes={np.int64(1)}, image_size=(4, 6), cache_dir=Path("c")
    )
    plain = ReadOptions(keys=["a"], episodes=[0, 1], skip_episodes=[1], image_size=[4, 6], cache_dir="c")
    assert repr(asdict(options)) == repr(asdict(plain))


@pytest.mark.parametrize(
    ("flag", "expected"),
    [
        ("reward=next.success", "next.success"),
        ("reward=shaping:reward", "shaping:reward"),
        ("episodes=[5,9]", [5, 9]),
        ("episodes=train", "train"),
        ("image_size=84", 84),
    ],
)
def test_options_parse_from_the_command_line(flag, expected):
    parser = ArgumentParser(exit_on_error=False)
    parser.add_argument("--read", type=ReadOptions)
    assert parser.parse_args([f"--read.{flag}"]).read[flag.partition("=")[0]] == expected


@pytest.mark.parametrize("layout", ["h w", "h w 1", "h w 3", "h w 4", "3 h w", "4 h w", "2 h w 3", "2 3 h w"])
def test_resizing_keeps_the_layout_and_the_channels(layout):
    def picture(height, width):
        """Each plane is flat and has a value of its own."""
        shape = [{"h": height, "w": width}.get(axis) or int(axis) for axis in layout.split()]
        planes = [1 if axis in "hw" else int(axis) for axis in layout.split()]
        return np.broadcast_to(
            20 * np.arange(2 * np.prod(planes), dtype=np.uint8).reshape(2, *planes), (2, *shape)
        )

    np.testing.assert_array_equal(
        images.resized(Column.of(picture(12, 10)), (6, 8)).read(), picture(6, 8), strict=True
    )
