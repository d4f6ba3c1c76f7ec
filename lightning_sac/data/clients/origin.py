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


def warn_of_other_data(folder: Path, fingerprint: Fingerprint, source: str) -> None:
    """If the folder was made for other rows than those of `source`, which has this `fingerprint`."""
    path = folder / FINGERPRINT_FILE
    if not path.exists():
        return
    try:
        change = fingerprint.change_since(_read(path))
    except UsageError as error:
        warnings.warn(f"{path} cannot tell whether the indices are for this data set. {error}", stacklevel=2)
        return
    if change is not None:
        warnings.warn(
            f"{source} differs from the data set that the indices in {folder} were made for: {change.text}. "
            "Restore the data set, or run `lightning-sac partition` again. To use the indices as they are, "
            f"delete {FINGERPRINT_FILE} there.",
            stacklevel=2,
        )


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
