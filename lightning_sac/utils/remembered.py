"""The environments and folders that this user has named on this machine. A checkpoint may name them too."""

import hashlib
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from lightning_sac.utils.files import cache_folder


def remember(*names: Any) -> None:
    for name in names:
        if isinstance(name, str | os.PathLike):
            with suppress(OSError):  # Without a note, the user is asked for it again.
                _note(name).parent.mkdir(parents=True, exist_ok=True)
                _note(name).touch()


def remembered(name: str) -> bool:
    return os.path.exists(_note(name))


def _note(name: str | os.PathLike[str]) -> Path:
    return cache_folder() / "named" / hashlib.sha256(os.fsencode(name)).hexdigest()
