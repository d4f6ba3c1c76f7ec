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
            with suppress(OSError):  # Without a note, the user is asked for it again.
                _note(kind, name).parent.mkdir(parents=True, exist_ok=True)
                _note(kind, name).touch()


def remembered(kind: Kind, name: str) -> bool:
    return os.path.exists(_note(kind, name))


def _note(kind: Kind, name: str | os.PathLike[str]) -> Path:
    return cache_folder() / "named" / f"{kind}-{hashlib.sha256(os.fsencode(name)).hexdigest()}"
