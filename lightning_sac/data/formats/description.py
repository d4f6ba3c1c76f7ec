"""The versioned JSON in which our own files describe a recording."""

from pathlib import Path
from typing import Any

from lightning_sac.core.actions import ActionPart
from lightning_sac.core.options import to_plain, validated
from lightning_sac.data.episodes import Metadata
from lightning_sac.data.formats.parsing import entry, is_number
from lightning_sac.errors import UsageError

VERSION, EXTENDED = 1, 2
"""Only data with extras, choices or action parts has version 2, so earlier releases still read all other."""


def encode_metadata(metadata: Metadata) -> dict[str, Any]:
    low, high = metadata.action_low, metadata.action_high
    record: dict[str, Any] = {
        "version": VERSION,
        "action_low": None if low is None else [float(value) for value in low],
        "action_high": None if high is None else [float(value) for value in high],
        "fps": None if metadata.fps is None else float(metadata.fps),
        "env_id": metadata.env_id,
        "tasks": list(metadata.tasks),
        "discrete_actions": metadata.discrete_actions,
    }
    if metadata.names:
        record["names"] = metadata.names
    if metadata.discrete_actions or metadata.action_parts:
        record |= {"version": EXTENDED, "action_parts": to_plain(metadata.action_parts)}
    return record


def decode_metadata(record: dict[str, Any], where: str | Path) -> dict[str, Any]:
    """The `Metadata` fields that `encode_metadata` stored."""
    version = entry(record, "version", int, where)
    if version not in (VERSION, EXTENDED):
        raise UsageError(
            f"{where} has format version {version}, and this release reads up to {EXTENDED}. Upgrade "
            "lightning-sac."
        )
    fields = {name: entry(record, name, list, where, None) for name in ("action_low", "action_high")}
    for name, bound in fields.items():
        if not all(isinstance(value, float) or is_number(value) for value in bound or ()):
            raise UsageError(f"{where}: `{name}` must be a list of numbers. Correct it there.")
    kinds = {
        "discrete_actions": list[int] | None,
        "action_parts": list[ActionPart],
        "names": dict[str, list[str]],
    }
    for name, kind in kinds.items():
        if name in record:
            fields[name] = validated(kind, record[name], f"`{name}` in {where}")
    return fields | {
        "fps": entry(record, "fps", float, where, None),
        "env_id": entry(record, "env_id", str, where, None),
        "tasks": [str(task) for task in entry(record, "tasks", list, where, [])],
    }
