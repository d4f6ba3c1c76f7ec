"""Check that the real LeRobot opens what we write and returns the same values, and the other way round.

    python benchmarks/data_interop.py --lerobot-python PATH

PATH is the Python of an environment with lerobot[dataset]. Minari needs no environment of its own, so the
same check for it is in tests/data/formats/test_minari.py.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np

from lightning_sac.data import formats
from lightning_sac.data.episodes import EpisodeTable, Metadata

CAMERA = "observation.images.top"
TASKS = ["lift the cube", "rangé à côté"]


def run_peer(python: str, command: str, root: Path, file: Path) -> None:
    script = Path(__file__).with_name("data_lerobot_peer.py")
    environment = os.environ | {"HF_HOME": str(root.with_name("hf_home"))}
    result = subprocess.run(
        [python, script, command, root, file], env=environment, capture_output=True, text=True
    )
    if result.returncode:
        sys.exit(f"LeRobot failed to {command} {root.name}:\n{result.stderr[-3000:]}")


def moving_pictures(count: int, height: int, width: int) -> np.ndarray:
    """Smooth colours that drift fast enough for neighbouring frames to differ by 25 grey levels."""
    y, x, channel = np.ogrid[:height, :width, :3]
    return np.stack(
        [(127 + 120 * np.sin(x / 9 + y / 13 + 2 * channel + t / 3)).astype(np.uint8) for t in range(count)]
    )


def record_with_lerobot(python: str, root: Path, episodes: int, steps: int, side: int) -> None:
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
    run_peer(python, "record", root, source)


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
    actions, rewards = (
        rng.normal(size=(30, action_size)).astype(np.float32),
        rng.normal(size=30).astype(np.float32),
    )
    successor = np.where(rows % 10 == 9, 30 + rows // 10, rows + 1)
    recording = EpisodeTable(
        observations, actions, rewards, rows == 9, rows == 19, successor, rows // 10, rows
    )
    return replace(recording, task=rows // 10 % 2, metadata=Metadata(fps=fps, tasks=TASKS))


def compare(python: str, root: Path, recording: EpisodeTable, tolerance: float) -> None:
    """`tolerance` is the mean difference that a frame may have, in grey levels."""
    run_peer(python, "dump", root, root.with_suffix(".npz"))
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
    print(
        f"{root.name}: LeRobot {theirs['version']} gives the same {rows} rows; frames differ by {error:.2f} "
        "of 255"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--lerobot-python", required=True)
    python = parser.parse_args().lerobot_python
    cases = {
        "our_images": (example(30, 1, 48), False),
        "our_video": (example(30, 4, 48), True),
        "our_video_odd_size_and_rate": (example(12.5, 4, 47), True),
    }
    with tempfile.TemporaryDirectory() as folder:
        for name, (recording, video) in cases.items():
            formats.write(recording, Path(folder, name), "lerobot", video=video)
            compare(python, Path(folder, name), recording, tolerance=8 if video else 0)
        record_with_lerobot(python, root := Path(folder, "their_video"), episodes=2, steps=20, side=64)
        compare(python, root, formats.read(root, formats.ReadOptions(done="terminated")), tolerance=1)


if __name__ == "__main__":
    main()
