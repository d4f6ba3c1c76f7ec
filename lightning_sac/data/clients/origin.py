"""The file in which an index folder remembers the data set that it was made for."""

import json
import warnings
from dataclasses import asdict
from pathlib import Path

from lightning_sac.core.options import validated
from lightning_sac.data.fingerprint import Fingerprint
from lightning_sac.data.formats.parsing import read_json
from lightning_sac.errors import UsageError, require

FINGERPRINT_FILE = "fingerprint.json"
VERSION = 2
"""Of the index folder. One without this file is version 1."""


def write_fingerprint(folder: Path, fingerprint: Fingerprint) -> None:
    text = json.dumps({"version": VERSION, "dataset": asdict(fingerprint)})
    (folder / FINGERPRINT_FILE).write_text(text + "\n", encoding="utf-8")


def refuse_other_data(folder: Path, fingerprint: Fingerprint, source: str) -> bool:
    """Raise if the folder was made for other rows than those of `source`. Returns whether it can tell."""
    path = folder / FINGERPRINT_FILE
    if not path.exists():
        return False
    remedy = f"Run `lightning-sac partition` again, or delete {path} to use the indices as they are."
    try:
        change = fingerprint.change_since(_read(path))
    except UsageError as error:
        raise UsageError(f"{path} cannot tell which data set the indices are for. {error} {remedy}") from None
    if change is not None:
        text = f"{source} differs from the data set that the indices in {folder} were made for: {change.text}"
        require(change.keeps_numbers, f"{text}. {remedy}")
        warnings.warn(f"{text}. They still name the same rows, and no new one.", stacklevel=2)
    return True


def _read(path: Path) -> Fingerprint:
    stored = read_json(path)
    require(
        stored.get("version") == VERSION,
        f"It has format version {stored.get('version')!r:.20}, and this release reads {VERSION}. Upgrade "
        "lightning-sac.",
    )
    fingerprint = validated(Fingerprint | None, stored.get("dataset"), "fingerprint")
    require(isinstance(fingerprint, Fingerprint), "The stored fingerprint is damaged.")
    return fingerprint
