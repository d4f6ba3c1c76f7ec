"""The side of data.py that runs in LeRobot's own environment, offline."""

import os
import time

import numpy as np

os.environ.update(HF_HUB_OFFLINE="1", HF_DATASETS_OFFLINE="1", HF_HOME=os.path.abspath("hf_home"))

import lerobot
from lerobot.datasets.lerobot_dataset import LeRobotDataset

REPO_ID = "local/check"


def open_dataset(root: str) -> tuple[LeRobotDataset, str]:
    """With LeRobot's default decoder, torchcodec, if this machine has the FFmpeg that it needs."""
    try:
        import torchcodec.decoders  # noqa: F401

        backend = "torchcodec"
    except (ImportError, RuntimeError, OSError):
        backend = "pyav"
    return LeRobotDataset(REPO_ID, root=root, video_backend=backend), backend


def dump(root: str, out: str) -> None:
    """Every value as LeRobot serves it."""
    dataset, _ = open_dataset(root)
    rows = [dataset[i] for i in range(len(dataset))]
    columns = {name: np.stack([np.asarray(row[name]) for row in rows]) for name in rows[0]}
    means = {f"mean/{name}": statistics["mean"] for name, statistics in dataset.meta.stats.items()}
    np.savez(out, version=lerobot.__version__, fps=dataset.fps, **columns, **means)


def record(root: str, source: str) -> None:
    """Episodes from an .npz file, through LeRobot's writer."""
    arrays = dict(np.load(source))
    features = {
        name: {"dtype": str(array.dtype), "shape": array.shape[2:], "names": None}
        for name, array in arrays.items()
    }
    features["observation.images.top"] |= {"dtype": "video", "names": ["height", "width", "channels"]}
    dataset = LeRobotDataset.create(REPO_ID, fps=30, features=features, root=root)
    episodes, steps = arrays["action"].shape[:2]
    for episode in range(episodes):
        for step in range(steps):
            dataset.add_frame(
                {name: array[episode, step] for name, array in arrays.items()} | {"task": "move"}
            )
        dataset.save_episode()
    dataset.finalize()


def time_buffer(root: str) -> dict[str, object]:
    from lerobot.rl.buffer import ReplayBuffer

    dataset, backend = open_dataset(root)
    keys = [name for name in dataset.features if name.startswith("observation")]
    start = time.perf_counter()
    buffer = ReplayBuffer.from_lerobot_dataset(dataset, device="cpu", state_keys=keys, optimize_memory=True)
    seconds = time.perf_counter() - start
    return {
        "frames": len(buffer),
        "lerobot_seconds": round(seconds, 2),
        "lerobot": f"{lerobot.__version__} with {backend}",
    }
