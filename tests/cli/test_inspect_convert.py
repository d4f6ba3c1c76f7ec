import json
import pickle
import re

import pytest

from lightning_sac.cli.datasets import convert, inspect
from lightning_sac.data import formats
from lightning_sac.errors import UsageError
from tests.data.formats import builders


@pytest.fixture
def dataset(tmp_path):
    """Episodes of 5, 3 and 4 rows; the second is truncated. Row i has the reward i / 100."""
    return str(builders.lerobot(tmp_path / "my [bold] set", camera="image"))


@pytest.fixture
def report(capsys):
    def report(*argv):
        capsys.readouterr()
        inspect([*map(str, argv), "--json"])
        return json.loads(capsys.readouterr().out)

    return report


def test_json(dataset, report):
    summary = report(dataset)
    assert [summary[name] for name in ("format", "episodes", "frames", "transitions")] == [
        "lerobot",
        3,
        12,
        11,
    ]
    assert [summary[f"{name}_return"] for name in ("min", "mean", "max")] == pytest.approx([0.10, 0.22, 0.38])
    assert summary["dropped"] == {"truncated, with no final observation": 1}
    assert summary["observations"][builders.CAMERA] == {"shape": [16, 32, 3], "dtype": "uint8"}


def test_observations_are_checked_but_not_cached(dataset, tmp_path, report):
    assert report(dataset, "--cache", "--cache_dir", tmp_path / "cache")["frames"] == 12
    assert not (tmp_path / "cache").exists()
    with pytest.raises(UsageError, match="NaN"):
        report(builders.lerobot(tmp_path / "bad", observation__state=[[float("nan")]] * 12))


def test_every_dropped_row_has_a_reason(tmp_path, report):
    formats.write(builders.recording(["n u?", "u n u", "u", "s!"]), tmp_path / "set")
    summary = report(tmp_path / "set")
    assert list(summary["dropped"].values()) == [1, 2, 1]
    assert summary["episode_ends"] == {"terminated": 1, "truncated": 1, "unfinished": 2}


def test_data_without_rewards_is_inspected_and_converted(tmp_path, report):
    source = builders.lerobot(tmp_path / "set", next__reward=None)
    convert([str(source), str(tmp_path / "out.h5")])
    assert report(source)["mean_return"] is report(tmp_path / "out.h5")["mean_return"] is None


def test_text_with_a_table_of_clients(dataset, tmp_path, capsys, report, monkeypatch):
    files = {
        "train_indices/client_3_indices.pkl": [4, 5, 7],
        "val_indices/client_3_indices.pkl": [],
        "public_indices.pkl": [11],
    }
    for name, rows in files.items():
        (tmp_path / "splits" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "splits" / name).write_bytes(pickle.dumps(rows))
    monkeypatch.setenv("COLUMNS", "250")
    inspect([dataset, "--index_dir", str(tmp_path / "splits")])
    text = capsys.readouterr().out
    assert dataset in text
    assert re.search(r"Transitions +11\b.*Dropped rows +1 truncated.*mean 0.22", text, re.S)
    assert re.search(r"3\W+train\W+3\W+2\W+2\W+0.045.*public\W+public\W+1\W+1", text, re.S)
    clients = report(dataset, "--index_dir", tmp_path / "splits", "--episodes", 1)["clients"]
    assert [(client["rows"], client["transitions"]) for client in clients] == [(3, 1), (0, 0), (1, 0)]


@pytest.mark.parametrize(
    ("flags", "name", "expected"),
    [
        (["--episodes", "0", "2"], "frames", 9),
        (["--data.read.episodes=[0, 2]"], "frames", 9),
        (["--episodes", "val"], "frames", 4),
        (["--skip_episodes", "0,1"], "frames", 4),
        (["--done", "truncated"], "transitions", 9),
        (["--observation_after_action"], "frames", 9),
        (["--reward", "frame_index"], "max_return", 10),
        (["--reward", f"{__name__}:constant"], "max_return", 5),
        (
            ["--keys", builders.CAMERA, "--image_size", "8", "--cache", "false"],
            "observation_bytes",
            12 * 8 * 8 * 3,
        ),
    ],
)
def test_read_options(dataset, report, flags, name, expected):
    assert report(dataset, *flags)[name] == expected


def constant(episode):
    return [1] * len(episode["action"])


@pytest.mark.filterwarnings("ignore:.*Minari needs")
def test_a_chain_through_every_format_keeps_the_transitions(dataset, tmp_path):
    source = dataset
    for format in ("hdf5", "lerobot", "replay", "minari", "lerobot"):
        convert([source, source := f"{source}-{format}", "--format", format])
    builders.assert_same_transitions(formats.read(source), formats.read(dataset))


def test_convert_checks_the_target_before_it_reads(dataset, tmp_path):
    with pytest.raises(UsageError, match="already exists"):
        convert([str(tmp_path / "absent"), dataset])
    convert([dataset, dataset, "--format", "lerobot", "--video", "--overwrite"])
    assert builders.numbers_in(formats.read(dataset).observations[builders.CAMERA]) == list(range(12))


@pytest.mark.parametrize("command", [inspect, convert])
def test_help_explains_the_read_options(command, capsys):
    with pytest.raises(SystemExit):
        command(["--help"])
    assert "Episode numbers to leave out" in " ".join(capsys.readouterr().out.split())
