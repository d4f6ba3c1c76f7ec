"""Small data sets for the tests. Foreign formats are written here by hand, not by the writers under test."""

import io
import json
from fractions import Fraction

import av
import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from lightning_sac.data.episodes import NO_SUCCESSOR, EpisodeTable, Metadata

CAMERA = "observation.images.top"
FPS = 10
# A row's letter says where its successor is: the next row, an extra, itself, or nowhere.
# Behind it, "!" marks the row terminated and "?" truncated.
EVERY_ENDING = ("n n e!", "n e?", "n n s!", "n u?", "n n e", "n e n u n e!?", "u", "n! n! e!", "n n u")


def recording(episodes=EVERY_ENDING, features=None, action_shape=(2,), seed=0):
    rng = np.random.default_rng(seed)
    rows = [(number, row) for number, text in enumerate(episodes) for row in text.split()]
    extras = iter(len(rows) + rng.permutation(sum(row[0] == "e" for _, row in rows)))
    successor = [
        next(extras) if row[0] == "e" else {"n": i + 1, "s": i, "u": NO_SUCCESSOR}[row[0]]
        for i, (_, row) in enumerate(rows)
    ]
    frames = max(len(rows), max(successor) + 1)

    def values(shape, dtype):
        if np.dtype(dtype).kind == "f":
            return rng.normal(size=(frames, *shape)).astype(dtype)
        return rng.integers(0, 2 if dtype is bool else 256, (frames, *shape)).astype(dtype)

    size = int(np.prod(action_shape))
    return EpisodeTable(
        observations={
            key: values(*kind) for key, kind in (features or {"observation": ((3,), "f4")}).items()
        },
        actions=rng.uniform(-2, 3, (len(rows), *action_shape)).astype(np.float32),
        rewards=rng.normal(size=len(rows)),
        terminated=np.array(["!" in row for _, row in rows]),
        truncated=np.array(["?" in row for _, row in rows]),
        successor=np.array(successor),
        episode=np.array([number for number, _ in rows]),
        index=np.arange(len(rows)),
        task=np.array([number % 2 for number, _ in rows]),
        metadata=Metadata(
            action_low=[-2.0] * size,
            action_high=[3.0] * size,
            fps=12.5,
            env_id="Pendulum-v1",
            tasks=["lift", "café"],
        ),
    )


def assert_same_transitions(found, expected):
    """Compares what a learner would see, wherever the successors are stored."""
    ours, theirs = np.flatnonzero(found.usable), np.flatnonzero(expected.usable)
    assert list(found.observations) == list(expected.observations)
    for key, array in expected.observations.items():
        np.testing.assert_array_equal(found.observations[key][ours], array[theirs], strict=True)
        np.testing.assert_array_equal(
            found.observations[key][found.successor[ours]], array[expected.successor[theirs]]
        )
    for name in ("actions", "rewards", "terminated", "truncated", "task"):
        if getattr(expected, name) is None:
            assert getattr(found, name) is None
        else:
            np.testing.assert_array_equal(
                getattr(found, name)[ours], getattr(expected, name)[theirs], strict=True
            )
    np.testing.assert_array_equal(np.diff(found.episode[ours]) != 0, np.diff(expected.episode[theirs]) != 0)


def pairs(found, key="observation"):
    """(observation, next observation) of each transition, by their first value."""
    first = found.observations[key].reshape(len(found.observations[key]), -1)[:, 0]
    return [(int(first[row]), int(first[found.successor[row]])) for row in np.flatnonzero(found.usable)]


def steps(count):
    """Flat arrays in which row i has observation i, and a reward equal to its action."""
    values = np.arange(count, dtype=np.float32)
    return {
        "observations": np.stack([values, -values], 1),
        "actions": values[:, None] / 100,
        "rewards": values / 100,
    }


def flags(count, *rows):
    return np.isin(np.arange(count), rows)


def write_h5(path, arrays):
    with h5py.File(path, "w") as file:
        for name, values in arrays.items():
            file[name] = values
    return path


def edit_json(path, change):
    record = json.loads(path.read_text())
    change(record)
    path.write_text(json.dumps(record))


def edit_table(path, **columns):
    """Replace columns, each by a function of its values, or drop those given as None."""
    table = pq.read_table(path).to_pydict()
    changed = {name: change and change(table.get(name)) for name, change in columns.items()}
    pq.write_table(
        pa.table({name: values for name, values in (table | changed).items() if values is not None}), path
    )


def painted(number):
    """An image that shows `number` as eight black or white bars, which survive video coding."""
    bars = np.repeat((number >> np.arange(8)) % 2 * 255, 4).astype(np.uint8)
    return np.broadcast_to(bars[None, :, None], (16, 32, 3)).copy()


def numbers_in(pictures):
    bars = pictures.reshape(len(pictures), pictures.shape[1], 8, -1).mean(axis=(1, 3))
    return ((bars > 127) << np.arange(8)).sum(axis=1).tolist()


def png(picture):
    file = io.BytesIO()
    Image.fromarray(picture).save(file, "PNG")
    return file.getvalue()


def write_video(path, frames):
    """`frames` maps a position in the video, in frames, to the number that is painted there."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w") as container:
        stream = container.add_stream("h264", FPS, {"g": "4", "preset": "ultrafast"})
        stream.codec_context.height, stream.codec_context.width = 16, 32
        for position, number in frames.items():
            frame = av.VideoFrame.from_ndarray(painted(number))
            frame.pts, frame.time_base = position, Fraction(1, FPS)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())


def lerobot(root, version="v3.0", lengths=(5, 3, 4), camera=None, starts=None, **columns):
    """Row i has state i and image i. `columns` adds columns or, with None, drops them.

    `starts` gives each episode's position in the v3 video, in frames.
    """
    count, bounds = sum(lengths), np.cumsum([0, *lengths])
    episode = np.repeat(np.arange(len(lengths)), lengths)
    frame = np.arange(count) - bounds[episode]
    flat = steps(count)
    last = flags(count, *bounds[1:] - 1)
    values = {
        "observation.state": flat["observations"],
        "action": flat["actions"][:, 0],
        "next.reward": flat["rewards"],
        "next.done": last,
        "next.truncated": last & (episode == 1),
        "timestamp": (frame / FPS).astype(np.float32),
        "frame_index": frame,
        "episode_index": episode,
        "index": np.arange(count),
        "task_index": episode % 2,
    } | {name.replace("__", "."): column for name, column in columns.items()}
    values = {name: np.asarray(column) for name, column in values.items() if column is not None}
    features = {name: {"dtype": str(v.dtype), "shape": v.shape[1:] or [1]} for name, v in values.items()}
    table = {name: list(column) if column.ndim > 1 else column for name, column in values.items()}
    if camera:
        features[CAMERA] = {"dtype": camera, "shape": [16, 32, 3]}
    if camera == "image":
        table[CAMERA] = [{"bytes": png(painted(i)), "path": f"{i}.png"} for i in range(count)]
    table = pa.table(table)
    episodes = [{"episode_index": e, "length": length} for e, length in enumerate(lengths)]
    tasks = [{"task_index": 0, "task": "lift"}, {"task_index": 1, "task": "café"}]
    for folder in ("data/chunk-000", "meta/episodes/chunk-000" if version == "v3.0" else "meta"):
        (root / folder).mkdir(parents=True)
    if version == "v3.0":
        video_path = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"
        starts = np.array(bounds[:-1] if starts is None else starts)
        pq.write_table(table, root / "data/chunk-000/file-000.parquet", row_group_size=4)
        for record, row, start in zip(episodes, bounds, starts, strict=False):
            clip = {"chunk_index": 0, "file_index": 0, "from_timestamp": start / FPS}
            clip["to_timestamp"] = (start + record["length"]) / FPS
            record |= {"dataset_from_index": row} | {f"videos/{CAMERA}/{name}": v for name, v in clip.items()}
        pq.write_table(pa.Table.from_pylist(episodes), root / "meta/episodes/chunk-000/file-000.parquet")
        pq.write_table(pa.Table.from_pylist(tasks), root / "meta/tasks.parquet")
        if camera == "video":
            positions = (starts[episode] + frame).tolist()
            write_video(
                root / f"videos/{CAMERA}/chunk-000/file-000.mp4",
                dict(zip(positions, range(count), strict=True)),
            )
    else:
        video_path = "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4"
        for e, length in enumerate(lengths):
            pq.write_table(table.slice(bounds[e], length), root / f"data/chunk-000/episode_{e:06d}.parquet")
            if camera == "video":
                path = root / f"videos/chunk-{e // 2:03d}/{CAMERA}/episode_{e:06d}.mp4"
                write_video(path, dict(enumerate(range(bounds[e], bounds[e + 1]))))
        for name, records in (("episodes", episodes), ("tasks", tasks)):
            lines = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)
            (root / f"meta/{name}.jsonl").write_text(lines, encoding="utf-8")
    info = {
        "codebase_version": version,
        "fps": FPS,
        "chunks_size": 2,
        "splits": {"train": "0:2", "val": "2:99"},
    }
    (root / "meta/info.json").write_text(json.dumps(info | {"video_path": video_path, "features": features}))
    return root
