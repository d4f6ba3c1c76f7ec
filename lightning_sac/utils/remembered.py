"""The environments and folders that this user has named on this machine. A checkpoint may name them too."""

import hashlib
import os
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from lightning_sac.utils.files import cache_folder

Kind = Literal["environment", "folder"]
"""Each has its own notes. A checkpoint may name any Gymnasium id, and that must not vouch for a folder."""


def remember(kind: Kind, *names: Any) -> None:
    for name in names:
        if isinstance(name, str | os.PathLike):
            write_note(_note_of(kind, name), "named")


def remembered(kind: Kind, name: str) -> bool:
    return read_note(_note_of(kind, name)) is not None


def write_note(name: str, text: str) -> None:
    if not read_note(name):
        with suppress(OSError):  # Without a note, the user is asked for it again.
            _notes().mkdir(parents=True, exist_ok=True)
            (_notes() / name).write_bytes(os.fsencode(text))


def read_note(name: str) -> str | None:
    with suppress(OSError):
        return os.fsdecode((_notes() / name).read_bytes())
    return None


def _notes() -> Path:
    return cache_folder() / "named"


def _note_of(kind: Kind, name: str | os.PathLike[str]) -> str:
    return f"{kind}-{hashlib.sha256(os.fsencode(name)).hexdigest()}"
