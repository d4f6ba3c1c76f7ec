"""Whatever is wrong with a file, reading it gives a recording or a UsageError, and nothing else."""

import json
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from lightning_sac.data import formats
from lightning_sac.data.formats import parsing
from lightning_sac.data.summary import summarize
from lightning_sac.errors import UsageError
from tests.data.formats import builders
from tests.data.formats.test_minari import written_by_minari

pytestmark = pytest.mark.filterwarnings("ignore")
fuzz = settings(max_examples=40, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
SCALARS = st.sampled_from(
    [None, True, -1, 0, 2, 0.5, 10**12, 10**400, 1e-320, np.nan, np.inf, "", "{", "video", "a\0"]
)
JUNK = st.recursive(
    SCALARS, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.just("type"), inner), max_leaves=4
)
METADATA = [
    "v2/meta/info.json",
    "v2/meta/episodes.jsonl",
    "v2/meta/tasks.jsonl",
    "v3/meta/info.json",
    "arrow/data/metadata.json",
    "arrow/data/0/metadata.json",
    "replay/replay.json",
]
BINARY = ["v3/data/chunk-000/file-000.parquet", "replay/successor.npy", "flat.npz"]


@pytest.fixture(scope="module")
def sets(tmp_path_factory):
    root = tmp_path_factory.mktemp("sets")
    builders.lerobot(root / "v2", "v2.1", [2], "video")
    builders.lerobot(root / "v3", "v3.0", [2, 2], "image")
    written_by_minari(root / "arrow", "arrow", count=1)
    formats.write(builders.recording(), root / "replay")
    np.savez(root / "flat.npz", **builders.steps(4), timeouts=builders.flags(4, 3))
    return root


def read_with(sets, name, content):
    original = (sets / name).read_bytes()
    (sets / name).write_bytes(content)
    try:
        return summarize(formats.read(sets / name.partition("/")[0]))
    finally:
        (sets / name).write_bytes(original)


def mutated(value, data):
    """`value` with junk somewhere inside, also inside the JSON text that Minari nests."""
    if isinstance(value, str) and value.startswith("{") and data.draw(st.integers(0, 5)):
        return json.dumps(mutated(json.loads(value), data))
    if not isinstance(value, dict | list) or not value or not data.draw(st.integers(0, 5)):
        return data.draw(JUNK)
    key = data.draw(st.sampled_from(list(value) if isinstance(value, dict) else range(len(value))))
    value[key] = mutated(value[key], data)
    return value


@pytest.mark.parametrize("name", METADATA)
@fuzz
@given(data=st.data())
def test_junk_in_metadata(sets, name, data):
    text = (sets / name).read_text("utf-8")
    first, *rest = text.splitlines() if name.endswith(".jsonl") else [text]
    with suppress(UsageError):
        read_with(sets, name, "\n".join([json.dumps(mutated(json.loads(first), data)), *rest]).encode())


@pytest.mark.parametrize("name", BINARY)
@fuzz
@given(data=st.data())
def test_changed_bytes(sets, name, data):
    content = bytearray((sets / name).read_bytes())
    content[data.draw(st.integers(0, len(content) - 1))] = data.draw(st.integers(0, 255))
    with suppress(UsageError):
        read_with(sets, name, content)


def test_an_image_name_that_is_no_text(sets):
    name = "v3/data/chunk-000/file-000.parquet"
    with pytest.raises(UsageError, match=r"episode 0: .* cannot be read"):
        read_with(sets, name, (sets / name).read_bytes().replace(b"0.png", b"\x80.png"))


def test_metadata_that_is_too_deep_or_too_large(sets, monkeypatch):
    with pytest.raises(UsageError, match=r"info.json cannot be read"):
        read_with(sets, "v3/meta/info.json", b"[" * 200_000)
    with pytest.raises(UsageError, match="task number"):
        read_with(sets, "v2/meta/tasks.jsonl", b'{"task_index": 1000000000000, "task": "far"}')
    monkeypatch.setattr(parsing, "MAX_JSON_BYTES", 100)
    with pytest.raises(UsageError, match="above the limit"):
        formats.read(sets / "v3")


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("successor", lambda values: values + 500, "in episode 0, successor.npy points at no observation"),
        ("rewards", lambda values: values[1:], "rewards.npy has 25 rows and actions.npy has 26"),
        ("terminated", lambda values: values.astype(str), "terminated.npy holds"),
        ("actions", lambda values: values.astype(object), "actions.npy cannot be read"),
        ("observation_0", lambda values: values[:5], "too few"),
        (
            "observation_0",
            lambda values: np.vstack([values[:26], values[26:] * np.nan]),
            r"episode \d: .*NaN",
        ),
    ],
)
def test_a_damaged_replay_folder(tmp_path, name, change, message):
    formats.write(builders.recording(), tmp_path / "set")
    np.save(tmp_path / f"set/{name}.npy", change(np.load(tmp_path / f"set/{name}.npy")))
    with pytest.raises(UsageError, match=message):
        formats.read(tmp_path / "set")


def test_a_later_version_of_our_format_is_named(sets):
    with pytest.raises(UsageError, match=r"replay.json has format version 3.*Upgrade"):
        read_with(sets, "replay/replay.json", b'{"version": 3}')
