"""A recording in figures, as plain values."""

from pathlib import Path
from typing import Any

import numpy as np

from lightning_sac.data import indices
from lightning_sac.data.episodes import Client, EpisodeTable, last_rows
from lightning_sac.data.formats.parsing import listing


def summarize(recording: EpisodeTable) -> dict[str, Any]:
    metadata, usable = recording.metadata, recording.usable
    last = last_rows(recording.episode)
    terminated = recording.terminated & last
    truncated = recording.truncated & last & ~terminated
    unfinished = last & ~terminated & ~truncated
    causes = {
        "truncated, with no final observation": truncated,
        "unfinished, with no final observation": unfinished,
        "no next observation in mid-episode": ~truncated & ~unfinished,
    }
    returns = recording.episode_returns() if recording.num_rows else None
    return {
        "source": metadata.source,
        "format": metadata.format,
        "version": metadata.version,
        "episodes": int(last.sum()),
        "frames": recording.num_rows,
        "transitions": int(usable.sum()),
        "dropped": {cause: count for cause, rows in causes.items() if (count := int((rows & ~usable).sum()))},
        "episode_ends": {
            "terminated": int(terminated.sum()),
            "truncated": int(truncated.sum()),
            "unfinished": int(unfinished.sum()),
        },
        **_statistics("return", returns),
        **_statistics("length", np.diff(recording.episode_bounds()) if recording.num_rows else None),
        "observations": {key: _feature(array) for key, array in recording.observations.items()},
        "observation_bytes": sum(array.nbytes for array in recording.observations.values()),
        "action": _feature(recording.actions) | {"low": metadata.action_low, "high": metadata.action_high},
        "discrete_actions": metadata.discrete_actions,
        "fps": metadata.fps,
        "env_id": metadata.env_id,
        "tasks": metadata.tasks,
        "columns": metadata.columns,
        "joined": metadata.joined,
        "left_out": metadata.left_out,
    }


def overview(summary: dict[str, Any]) -> dict[str, Any]:
    """A summary as labelled lines of text. Those that do not apply are empty."""
    ends = ", ".join(f"{count:,} {end}" for end, count in summary["episode_ends"].items() if count)
    action = summary["action"]
    bounds = "no declared bounds"
    if action["low"] and action["high"]:
        bounds = f"within {min(action['low']):g} to {max(action['high']):g}"
    dropped = "\n".join(f"{count:,} {cause}" for cause, count in summary["dropped"].items())
    return {
        "Data set": summary["source"],
        "Format": f"{summary['format']} {summary['version'] or ''}",
        "Episodes": f"{summary['episodes']:,} ({ends or 'none'})",
        "Frames": f"{summary['frames']:,}",
        "Transitions": f"{summary['transitions']:,}",
        "Dropped rows": dropped or "none",
        "Return": _spread(summary, "return") or "no rewards",
        "Length": _spread(summary, "length"),
        "Observations": "\n".join(f"{key}: {_type(value)}" for key, value in summary["observations"].items()),
        "Size": f"{summary['observation_bytes'] / 1e6:,.1f} MB of observations",
        "Action": f"{_type(action)}, {bounds}",
        "Discrete actions": summary["discrete_actions"] and listing(summary["discrete_actions"]),
        "Rate": summary["fps"] and f"{summary['fps']:g} steps a second",
        "Environment": summary["env_id"],
        "Tasks": summary["tasks"] and listing(map(repr, summary["tasks"]), 5),
        "Columns": listing(summary["columns"]),
        "Joined": "\n".join(f"{key}: {', '.join(names)}" for key, names in summary["joined"].items()),
        "Left out": ", ".join(summary["left_out"]),
    }


def summarize_clients(recording: EpisodeTable, index_dir: str | Path | None) -> list[dict[str, Any]]:
    """One entry for each file of an index folder or, without one, for each client of a fleet."""
    usable, rewards = recording.usable, recording.rewards

    def entry(client: Client, split: str, positions: np.ndarray) -> dict[str, Any]:
        rows = positions[(positions >= 0) & usable[positions]]  # Those that were not read count as dropped.
        return {
            "client": client,
            "split": split,
            "rows": len(positions),
            "transitions": len(rows),
            "episodes": len(np.unique(recording.episode[rows])),
            "mean_reward": float(rewards[rows].mean()) if rewards is not None and len(rows) else None,
        }

    if index_dir is None:
        return [entry(client, "train", rows) for client, rows in recording.client_rows().items()]
    files, size = indices.IndexFiles(index_dir), recording.stored_rows
    files.check_strays()
    paths = {(c, split): path for split, clients in files.clients.items() for c, path in clients.items()}
    if files.public and indices.has_public_indices(index_dir):
        paths["public", "public"] = files.public
    return [entry(*key, recording.positions(indices.read_indices(path, size))) for key, path in paths.items()]


def _type(feature: dict[str, Any]) -> str:
    return f"{feature['dtype']} {feature['shape']}"


def _spread(summary: dict[str, Any], name: str) -> str | None:
    if summary[f"mean_{name}"] is None:
        return None
    return ", ".join(f"{part} {summary[f'{part}_{name}']:.2f}" for part in ("mean", "std", "min", "max"))


def _feature(array: np.ndarray) -> dict[str, Any]:
    return {"shape": list(array.shape[1:]), "dtype": str(array.dtype)}


def _statistics(name: str, values: np.ndarray | None) -> dict[str, float | None]:
    return {
        f"{statistic}_{name}": None if values is None else float(getattr(values, statistic)())
        for statistic in ("mean", "std", "min", "max")
    }
