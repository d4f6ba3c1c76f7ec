"""Loading, sampling and memory of data sets, beside the peers. A part replaces its file in results/.

    python benchmarks/data.py load
    python benchmarks/data.py interop --lerobot-python PATH

torch has one thread. Files are generated in a temporary folder, and are in the page cache when read. `video`
and `interop` need the Python of an environment with lerobot[dataset].
"""

import statistics
import sys
import tempfile
import threading
import time
import timeit
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import psutil
from harness.command import Bench, main
from harness.lerobot_check import compare, example, record_with_lerobot
from harness.records import every_row

from lightning_sac import ReplayBuffer
from lightning_sac.data import formats

STATE, IMAGE, ACTIONS, EPISODE = (17,), (3, 84, 84), 6, 1000
IMAGE_BYTES = int(np.prod(IMAGE))


def write_d4rl(path: Path, rows: int, shape: tuple[int, ...], following: bool = True) -> Path:
    """Random episodes of 1,000 steps: float32 states, or uint8 images."""
    rng, dtype = np.random.default_rng(0), np.uint8 if shape == IMAGE else np.float32
    with h5py.File(path, "w") as file:
        names = ["observations", "next_observations"][: 1 + following]
        columns = [file.create_dataset(name, (rows, *shape), dtype) for name in names]
        for start in range(0, rows, EPISODE):
            seen = rng.integers(0, 256, (EPISODE + 1, *shape), np.uint8).astype(dtype, copy=False)
            for offset, column in enumerate(columns):
                column[start : start + EPISODE] = seen[offset : offset + EPISODE]
        file["actions"] = rng.uniform(-1, 1, (rows, ACTIONS)).astype(np.float32)
        file["rewards"] = rng.normal(size=rows).astype(np.float32)
        file["terminals"], file["timeouts"] = np.zeros(rows, bool), np.arange(rows) % EPISODE == EPISODE - 1
    return path


def seconds(
    function: Callable[[], Any], repeat: int = 5, clock: Callable[[], float] = time.perf_counter
) -> float:
    return round(statistics.median(timeit.repeat(function, timer=clock, number=1, repeat=repeat)), 3)


def sb3_buffer(rows: int, shape: tuple[int, ...], dtype: type) -> Any:
    from gymnasium.spaces import Box
    from stable_baselines3.common import buffers

    return buffers.ReplayBuffer(rows, Box(0, 255, shape, dtype), Box(-1, 1, (ACTIONS,)), device="cpu")


def private_bytes() -> int:
    """Resident memory without the pages of mapped files, which the system can drop at any time."""
    info = psutil.Process().memory_info()
    return info.rss - getattr(info, "shared", 0)


def watch(function: Callable[[], Any]) -> tuple[int, int]:
    """Private memory before `function`, and its peak during it, sampled every 5 ms."""
    samples, finished = [private_bytes()], threading.Event()

    def poll() -> None:
        while not finished.wait(0.005):
            samples.append(private_bytes())

    threading.Thread(target=poll, daemon=True).start()
    function()
    finished.set()
    return samples[0], max(samples)


def load(bench: Bench, rows: int = 1_000_000) -> None:
    """Seconds to load transitions from D4RL HDF5 with all checks, beside h5py alone. Medians of 5."""
    bench.run({"rows": rows}, time_loading, {"rows": rows}, all_cores=True)


def time_loading(rows: int) -> dict[str, float]:
    path = write_d4rl(Path("states.h5"), rows, STATE)

    def read_arrays() -> list[np.ndarray]:
        with h5py.File(path) as file:
            return [array[()] for array in file.values()]

    return {"seconds": seconds(partial(ReplayBuffer.load, path)), "h5py_seconds": seconds(read_arrays)}


def sample(bench: Bench, rows: int = 1_000_000) -> None:
    """Microseconds to sample a batch of 256, beside Stable-Baselines3. Medians of 25 rounds."""
    bench.run({"rows": rows}, time_sampling, {"rows": rows}, all_cores=True)


def time_sampling(rows: int) -> dict[str, int]:
    path, peer = write_d4rl(Path("states.h5"), rows, STATE), sb3_buffer(rows, STATE, np.float32)
    with h5py.File(path) as file:
        for name in ("observations", "next_observations", "actions", "rewards"):
            getattr(peer, name)[:, 0] = file[name][()]
    peer.full = True
    calls = [partial(buffer.sample, 256) for buffer in (ReplayBuffer.load(path), peer)]
    # The two take turns, so that other load on the machine slows both.
    turns = [[timeit.timeit(call, number=200) / 200 for call in calls] for _ in range(25)]
    ours, theirs = np.median(turns, axis=0)
    return {"microseconds": round(1e6 * ours), "sb3_microseconds": round(1e6 * theirs)}


def memory(bench: Bench, frames: int = 100_000) -> None:
    """Peak memory while loading frames of 3x84x84, as a multiple of their size, beside SB3's buffer."""
    with tempfile.TemporaryDirectory() as folder:
        job = {"path": write_d4rl(Path(folder, "images.h5"), frames, IMAGE), "frames": frames}
        bench.run({"frames": frames}, watch_loading, job, all_cores=True)


def watch_loading(path: str, frames: int) -> dict[str, float]:
    before, peak = watch(partial(ReplayBuffer.load, path, cache=False))
    peer, raw = sb3_buffer(frames, IMAGE, np.uint8), frames * IMAGE_BYTES
    theirs = peer.observations.nbytes + peer.next_observations.nbytes
    return {
        "gigabytes": round(raw / 1e9, 2),
        "multiple": round((peak - before) / raw, 3),
        "sb3_multiple": theirs / raw,
    }


def scaling(bench: Bench, sizes: Sequence[int] = (200_000, 2_000_000)) -> None:
    """CPU seconds to save and load each format, as the wait for a shared disk says nothing about the code."""
    for rows in sizes:
        bench.run({"rows": rows}, time_formats, {"rows": rows}, all_cores=True)


def time_formats(rows: int) -> list[dict[str, Any]]:
    buffer, results = ReplayBuffer.load(write_d4rl(Path("states.h5"), rows, STATE)), []
    for format in ("hdf5", "lerobot", "minari", "replay"):
        calls = {
            "save_seconds": partial(buffer.save, "copy", format, overwrite=True),
            "load_seconds": partial(ReplayBuffer.load, "copy"),
        }
        results.append(
            {"format": format} | {name: seconds(call, 3, time.process_time) for name, call in calls.items()}
        )
    return results


def mapped(bench: Bench, gigabytes: float = 10, updates: int = 30) -> None:
    """Peak private memory while caching frames and training on them. It needs twice their size on disk."""
    rows = EPISODE * int(np.ceil(1e9 * gigabytes / IMAGE_BYTES / EPISODE))
    with tempfile.TemporaryDirectory() as folder:
        path = write_d4rl(Path(folder, "large.h5"), rows, IMAGE, following=False)
        labels = {"gigabytes": round(rows * IMAGE_BYTES / 1e9, 1), "updates": updates}
        bench.run(labels, watch_training, {"path": path, "updates": updates}, all_cores=True)


def watch_training(path: str, updates: int) -> dict[str, float]:
    import lightning
    from harness.fitting import QUIET

    from lightning_sac import SAC, ReplayDataModule

    data = ReplayDataModule(dataset=path, read={"cache": True, "cache_dir": "cache"})
    _, peak = watch(partial(lightning.Trainer(max_steps=updates, **QUIET).fit, SAC(), datamodule=data))
    return {"peak_gigabytes": round(peak / 1e9, 2)}


def video(bench: Bench, lerobot_python: str = sys.executable) -> None:
    """Seconds to load AV1 frames of 128x128 that LeRobot recorded, beside LeRobot's ReplayBuffer."""
    with tempfile.TemporaryDirectory() as folder:
        job = {"root": Path(folder, "video")}
        record_with_lerobot(bench, lerobot_python, job["root"], episodes=10, steps=300, side=128)
        ours = bench.call(time_video, job, all_cores=True)
        timer = "harness.lerobot_peer:time_buffer"
        bench.record(ours | bench.call(timer, job, all_cores=True, threads=None, python=lerobot_python))


def time_video(root: str) -> dict[str, float]:
    return {"seconds": seconds(partial(ReplayBuffer.load, root, done="terminated"), 3)}


def interop(bench: Bench, lerobot_python: str = sys.executable) -> None:
    """Check that the real LeRobot opens what we write and returns the same values, and the other way round.

    Minari needs no environment of its own, so the same check for it is in tests/data/formats/test_minari.py.
    """
    cases = {
        "our_images": (example(30, 1, 48), False),
        "our_video": (example(30, 4, 48), True),
        "our_video_odd_size_and_rate": (example(12.5, 4, 47), True),
    }
    with tempfile.TemporaryDirectory() as folder:
        for name, (recording, as_video) in cases.items():
            formats.write(recording, root := Path(folder, name), "lerobot", video=as_video)
            bench.record(compare(bench, lerobot_python, root, recording, tolerance=8 if as_video else 0))
        root = Path(folder, "their_video")
        record_with_lerobot(bench, lerobot_python, root, episodes=2, steps=20, side=64)
        recording = formats.read(root, formats.ReadOptions(done="terminated"))
        bench.record(compare(bench, lerobot_python, root, recording, tolerance=1))


if __name__ == "__main__":
    main(
        __doc__,
        dict.fromkeys((load, sample, memory, scaling, mapped, video, interop), every_row),
        resumes=False,
    )
