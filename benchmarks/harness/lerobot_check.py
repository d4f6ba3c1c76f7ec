"""Data sets for the real LeRobot to open, and the comparison of what it returns."""

import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from harness.command import Bench
from lightning_sac.data.episodes import EpisodeTable, Metadata

CAMERA = "observation.images.top"
TASKS = ["lift the cube", "rangé à côté"]


def moving_pictures(count: int, height: int, width: int) -> np.ndarray:
    """Smooth colours that drift fast enough for neighbouring frames to differ by 25 grey levels."""
    y, x, channel = np.ogrid[:height, :width, :3]
    return np.stack(
        [(127 + 120 * np.sin(x / 9 + y / 13 + 2 * channel + t / 3)).astype(np.uint8) for t in range(count)]
    )


def record_with_lerobot(bench: Bench, python: str, root: Path, episodes: int, steps: int, side: int) -> None:
    """A video data set from LeRobot's own writer, with its default codec."""
    rng = np.random.default_rng(0)
    arrays = {
        "observation.state": rng.normal(size=(episodes, steps, 14)).astype(np.float32),
        CAMERA: moving_pictures(episodes * steps, side, side).reshape(episodes, steps, side, side, 3),
        "action": rng.normal(size=(episodes, steps, 6)).astype(np.float32),
        "next.reward": rng.normal(size=(episodes, steps, 1)).astype(np.float32),
        "next.done": np.broadcast_to(np.arange(steps)[:, None] == steps - 1, (episodes, steps, 1)),
    }
    np.savez(source := root.with_suffix(".npz"), **arrays)
    bench.call("harness.lerobot_peer:record", {"root": root, "source": source}, all_cores=True, python=python)


def example(fps: float, action_size: int, height: int) -> EpisodeTable:
    """Three episodes of ten steps: terminated, truncated and unfinished."""
    rng, rows = np.random.default_rng(0), np.arange(30)
    observations = {
        "observation.state": rng.normal(size=(33, 5)).astype(np.float32),
        "observation.points": rng.normal(size=(33, 6, 3)).astype(np.float32),
        "observation.stack": rng.integers(0, 256, (33, 2, 8, 8), np.uint8),
        "observation.contact": rng.random((33, 2)) < 0.5,
        "observation.stage": rng.integers(0, 9, (33, 1)),
        CAMERA: moving_pictures(33, height, 64),
    }
    actions = rng.normal(size=(30, action_size)).astype(np.float32)
    rewards = rng.normal(size=30).astype(np.float32)
    successor = np.where(rows % 10 == 9, 30 + rows // 10, rows + 1)
    recording = EpisodeTable(
        observations, actions, rewards, rows == 9, rows == 19, successor, rows // 10, rows
    )
    return replace(recording, task=rows // 10 % 2, metadata=Metadata(fps=fps, tasks=TASKS))


def compare(
    bench: Bench, python: str, root: Path, recording: EpisodeTable, tolerance: float
) -> dict[str, Any]:
    """`tolerance` is the mean difference that a frame may have, in grey levels."""
    bench.call("harness.lerobot_peer:dump", {"root": root, "out": root.with_suffix(".npz")}, python=python)
    theirs, rows = np.load(root.with_suffix(".npz")), recording.num_rows
    done = recording.terminated | recording.truncated | ~recording.followed
    expected = {key: array[:rows] for key, array in recording.observations.items()}
    expected |= {"action": recording.actions, "next.reward": recording.rewards, "next.done": done}
    expected |= {"episode_index": recording.episode, "index": recording.index}
    pictures = expected.pop(CAMERA)
    for name, values in expected.items():
        np.testing.assert_array_equal(theirs[name].reshape(values.shape), values, err_msg=name)
        mean = values.reshape(-1, theirs[f"mean/{name}"].size).mean(axis=0, dtype=np.float64)
        np.testing.assert_allclose(theirs[f"mean/{name}"], mean, atol=1e-4, err_msg=f"the mean of {name}")
    np.testing.assert_array_equal(theirs["task"], np.array(recording.metadata.tasks)[recording.task])
    np.testing.assert_equal(theirs["fps"], recording.metadata.fps)
    error = np.abs(np.round(theirs[CAMERA].transpose(0, 2, 3, 1) * 255) - pictures).mean(axis=(1, 2, 3)).max()
    if error > tolerance:
        sys.exit(f"{root.name}: frames differ by {error:.2f} grey levels")
    return {"case": root.name, "lerobot": str(theirs["version"]), "rows": rows, "grey_levels": f"{error:.2f}"}
