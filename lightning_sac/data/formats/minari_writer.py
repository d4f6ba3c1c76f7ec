"""Writing Minari data sets, as HDF5 with raw images."""

import json
import re
import warnings
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from lightning_sac.core.spec import BARE_KEY
from lightning_sac.data.episodes import EpisodeTable, Metadata
from lightning_sac.data.formats import supplement
from lightning_sac.data.formats.hdf5_output import create_file
from lightning_sac.data.formats.locate import MINARI_ID, minari_root
from lightning_sac.data.formats.parsing import write_json
from lightning_sac.errors import require

VERSION = "0.5.0"  # Minari refuses any version newer than itself


def write(recording: EpisodeTable, root: Path, target: Path) -> None:
    """Write into `root` the data set that will be moved to `target`."""
    runs = supplement.Runs(recording, _rows_with_successors(recording))
    if recording.rewards is None:
        warnings.warn("Minari needs rewards and the data has none, so Minari will see zeros.", stacklevel=2)
    rewards = np.zeros(recording.num_rows, np.float32) if recording.rewards is None else recording.rewards
    space, paths = _observation_layout(runs)
    data = root / "data"
    data.mkdir(parents=True)
    with create_file(data / "main_data.hdf5", track_order=True) as file:
        for number, run in enumerate(runs.spans):
            rows = runs.rows[run]
            group = file.create_group(f"episode_{number}")
            group.attrs.update(id=number, total_steps=len(rows), rewards_sum=rewards[rows].sum(dtype=float))
            frames = np.append(rows, recording.successor[rows[-1]])
            for key, array in recording.observations.items():
                file.write_rows(f"{group.name}/{paths[key]}", array, frames)
            group["actions"], group["rewards"] = recording.actions[rows], rewards[rows]
            group["terminations"], group["truncations"] = runs.terminated[run], runs.truncated[run]
    supplement.write_file(data, runs, finals=False)
    record = {
        "dataset_id": _dataset_id(target),
        "minari_version": VERSION,
        "data_format": "hdf5",
        "jpeg_encoding": False,
        "total_episodes": len(runs.spans),
        "total_steps": len(runs.rows),
        "dataset_size": round((data / "main_data.hdf5").stat().st_size / 1e6, 1),
        "observation_space": json.dumps(space),
        "action_space": json.dumps(_action_space(recording.actions, recording.metadata)),
    }
    write_json(data / "metadata.json", record | _env_spec(recording.metadata.env_id))


def _rows_with_successors(recording: EpisodeTable) -> np.ndarray:
    """Minari has an observation after every action, and we invent none that would be trained on."""
    rows = np.flatnonzero(recording.usable)
    require(len(rows), "Minari needs next observations, and no row has one. Choose another format.")
    if dropped := recording.num_rows - len(rows):
        warnings.warn(
            f"{dropped:,} rows have no next observation, which Minari needs, so their actions and rewards "
            "are left out. Every transition is kept, but later rows get new numbers: make index pickles "
            "again.",
            stacklevel=2,
        )
    return rows


def _observation_layout(runs: supplement.Runs) -> tuple[dict[str, Any], dict[str, str]]:
    """The observation space, and each key's path in an episode's group."""
    names = runs.names
    boxes = {names[key]: _box(array) for key, array in runs.recording.observations.items()}
    if list(names) == [BARE_KEY]:
        return boxes[BARE_KEY], {BARE_KEY: "observations"}
    if list(names) == [str(i) for i in range(len(names))]:
        paths = {key: f"observations/_index_{key}" for key in names}
        return {"type": "Tuple", "subspaces": list(boxes.values())}, paths
    return {"type": "Dict", "subspaces": boxes}, {key: f"observations/{name}" for key, name in names.items()}


def _action_space(actions: np.ndarray, metadata: Metadata) -> dict[str, Any]:
    """A Box, unless all are choices with known bounds."""
    shape, low, high = actions.shape[1:], metadata.action_low, metadata.action_high
    if len(metadata.discrete_actions or ()) != prod(shape) or low is None or actions.dtype.kind not in "iu":
        return _box(actions, low, high)
    start = np.reshape(low, shape).astype(int)
    counts = np.reshape(high or (), shape).astype(int) - start + 1
    kind, name = ("MultiDiscrete", "nvec") if shape else ("Discrete", "n")
    return {"type": kind, "dtype": str(actions.dtype), "start": start.tolist(), name: counts.tolist()}


def _box(array: np.ndarray, low: Any = None, high: Any = None) -> dict[str, Any]:
    """Without declared bounds, a Box spans its dtype."""
    shape, kind = array.shape[1:], array.dtype.kind
    if low is not None and high is not None:
        bounds = [np.reshape(low, shape), np.reshape(high, shape)]
    elif kind in "iu":
        limits = np.iinfo(array.dtype)
        bounds = [np.full(shape, limit, array.dtype) for limit in (limits.min, limits.max)]
    else:
        bounds = [np.full(shape, limit) for limit in ((0, 1) if kind == "b" else (-np.inf, np.inf))]
    low, high = (bound.tolist() for bound in bounds)
    return {"type": "Box", "dtype": str(array.dtype), "shape": shape, "low": low, "high": high}


def _dataset_id(target: Path) -> str:
    target, root = target.resolve(), minari_root().resolve()
    name = target.relative_to(root).as_posix() if target.is_relative_to(root) else target.name
    name = re.sub(r"[^\w/-]", "_", name)
    return name if MINARI_ID.fullmatch(name) else f"{name}-v0"


def _env_spec(env_id: str | None) -> dict[str, str]:
    """Lets Minari recover the environment, if it is registered here and its spec is plain."""
    if env_id is None:
        return {}
    import gymnasium

    try:
        return {"env_spec": gymnasium.registry[env_id].to_json()}
    except (KeyError, TypeError, ValueError):
        return {}
