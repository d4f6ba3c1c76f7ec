"""Which run a folder of checkpoints belongs to, and which run is the newest. File times play no part."""

import json
import os
import re
import time
import uuid
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from lightning_sac.core.options import validated
from lightning_sac.errors import UsageError, require
from lightning_sac.utils import remote
from lightning_sac.utils.files import atomic_write

LAST, BEST = "last.ckpt", "best.ckpt"
RECORD, RECORD_VERSION = "run.json", 1
"""The file beside the checkpoints that says when their run was started or resumed."""
LOGS, POINTERS = "lightning_logs", ".lightning_sac_runs"


def record_run(folder: str, root: str) -> None:
    """Mark a run's start. If `last` would not look in `folder`, a pointer under the root leads there."""
    _write_record(remote.join(folder, RECORD), {"started": time.time_ns()})
    root = remote.absolute(root)
    if not _is_default_place(folder, root):
        name = f"{uuid.uuid5(uuid.NAMESPACE_URL, folder).hex}.json"
        with suppress(OSError):  # The root may be read-only. Then `last` needs the logger's options.
            _write_record(remote.join(remote.join(root, POINTERS), name), {"folder": folder})


def newest_run(root: remote.AnyPath | None, place: str | None = None) -> str | None:
    """The folder of the run that started last, among those with a `last.ckpt`.

    Args:
        root: The Trainer's `default_root_dir`.
        place: Where this command's own logger or callback keeps checkpoints. Runs that were sent to
            another place are then left out.
    """
    base = remote.absolute(root or ".")
    if place is not None:
        place = remote.absolute(place)
        found = _runs_under(place)
        # A run may be resumed with another logger than the default one that it began with.
        return newest_of(found if found or _is_default_place(place, base) else _runs_in_default_places(base))
    return newest_of([*(_runs_under(base) if root else _runs_in_default_places(base)), *_pointed_to(base)])


def newest_of(folders: Sequence[str]) -> str | None:
    """Folders without a record are older than any with one, and go by their version numbers."""
    starts = {folder: _read_record(remote.join(folder, RECORD), "started", int) for folder in folders}
    if recorded := [(start, folder) for folder, start in starts.items() if start is not None]:
        return max(recorded)[1]
    series = {re.sub(r"version_\d+|-v\d+$", "", folder) for folder in starts}
    require(
        len(series) <= 1,
        f"Cannot tell which of these runs is the newest: {', '.join(sorted(starts))}. Name a checkpoint.",
    )
    return max(starts, key=lambda folder: [*map(int, re.findall(r"\d+", folder))], default=None)


def numbered_runs(folder: str) -> list[str]:
    """Those of `folder`, `folder-v1` and so on that hold a `last.ckpt`."""
    parent, name = os.path.split(folder)
    names = [other for other in remote.names_in(parent) if re.fullmatch(rf"{re.escape(name)}(-v\d+)?", other)]
    return [path for n in names if remote.exists(remote.join(path := remote.join(parent, n), LAST))]


def _is_default_place(folder: str, root: str) -> bool:
    without_logger = re.sub(r"-v\d+$", "", folder) == remote.join(root, "checkpoints")
    return without_logger or folder.startswith(remote.join(remote.join(root, LOGS), ""))


def _runs_in_default_places(root: str) -> list[str]:
    return [*_runs_under(remote.join(root, LOGS)), *numbered_runs(remote.join(root, "checkpoints"))]


def _runs_under(top: str) -> list[str]:
    system, found = remote.filesystem(top), numbered_runs(top)
    for folder, inner, files in system.walk(top) if system.isdir(top) else ():
        if LAST in files:
            found.append(system.unstrip_protocol(folder) if remote.is_url(top) else os.path.normpath(folder))
            inner[:] = [name for name in inner if name != "replay"]
    return found


def _pointed_to(root: str) -> list[str]:
    pointers = remote.join(root, POINTERS)
    names = [name for name in remote.names_in(pointers) if name.endswith(".json")]
    folders = [_read_record(remote.join(pointers, name), "folder", str) for name in names]
    # A stored file does not get to choose a server.
    reachable = [folder for folder in folders if remote.server_of(folder) in ("", remote.server_of(root))]
    return [folder for folder in reachable if remote.exists(remote.join(folder, LAST))]


def _write_record(path: str, values: dict[str, object]) -> None:
    with atomic_write(path, overwrite=True) as partial:
        partial.write_text(json.dumps({"version": RECORD_VERSION} | values), encoding="utf-8")


def _read_record(path: str, key: str, kind: type) -> Any:
    if not remote.exists(path):
        return None
    try:
        return validated(kind, json.loads(remote.read_bytes(path))[key], key)
    except (ValueError, KeyError, TypeError) as error:
        raise UsageError(f"{path} is damaged ({error}). Delete it, or name a checkpoint file.") from None
