"""The versioned JSON in which our own files describe a recording."""

from pathlib import Path
from typing import Any

from lightning_sac.data.episodes import Metadata
from lightning_sac.data.formats.parsing import entry, is_number
from lightning_sac.errors import UsageError

VERSION, WITH_EXTRAS = 1, 2
"""Only a replay folder that holds extras has version 2, so earlier releases still read all others."""


def encode_metadata(metadata: Metadata) -> dict[str, Any]:
    low, high = metadata.action_low, metadata.action_high
    return {
        "version": VERSION,
        "action_low": None if low is None else [float(value) for value in low],
        "action_high": None if high is None else [float(value) for value in high],
        "fps": None if metadata.fps is None else float(metadata.fps),
        "env_id": metadata.env_id,
        "tasks": list(metadata.tasks),
    }


def decode_metadata(record: dict[str, Any], where: str | Path) -> dict[str, Any]:
    """The `Metadata` fields that `encode_metadata` stored."""
    version = entry(record, "version", int, where)
    if version not in (VERSION, WITH_EXTRAS):
        raise UsageError(
            f"{where} has format version {version}, and this release reads up to {WITH_EXTRAS}. Upgrade "
            "lightning-sac."
        )
    fields = {name: entry(record, name, list, where, None) for name in ("action_low", "action_high")}
    for name, bound in fields.items():
        if not all(isinstance(value, float) or is_number(value) for value in bound or ()):
            raise UsageError(f"{where}: `{name}` must be a list of numbers. Correct it there.")
    return fields | {
        "fps": entry(record, "fps", float, where, None),
        "env_id": entry(record, "env_id", str, where, None),
        "tasks": [str(task) for task in entry(record, "tasks", list, where, [])],
    }
