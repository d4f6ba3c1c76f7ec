"""Finding the files of an index folder, however they are spelled, and naming those that are left out."""

import os
import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from lightning_sac.errors import UsageError, require

SPLITS = ("train", "val", "test")
PUBLIC_FILE = "public_indices.pkl"
MAX_PADDING = 12
DIGITS = re.compile(r"([0-9]+)")

_SPLIT_NAMES = {"train": "train|training", "val": "val|valid|validation", "test": "test|testing"}
_CLIENT_FILE = re.compile(r"client_(.+)_indices\.(?:pkl|pickle)", re.IGNORECASE)
_PUBLIC_FILE = re.compile(r"public_indices\.(?:pkl|pickle)", re.IGNORECASE)
_LIKE_INDICES = re.compile(
    r"indic[ei]|indexes|idx|\.pkl|\.pickle|^(client|public).*\.(npy|pt|json|txt|csv)$", re.IGNORECASE
)
_MISPLACED = re.compile(r"(train|val|test|public|client|[^/]*indic).*\.(pkl|pickle|npy|pt|json|txt|csv)")
"""The path of a stray that may hold rows which a split would lack. Backups and other folders do not."""
# The folder may be one that holds much else, so the search for strays is bounded.
_MAX_DEPTH, _MAX_FOLDERS, _MAX_NAMED = 3, 1000, 10


@dataclass(frozen=True)
class IndexFiles:
    """What an index folder holds.

    Attributes:
        clients: For each split, each client's file: numbers in order, then names.
        public: The file of the public pool.
    """

    folder: Path
    clients: dict[str, dict[int | str, Path]]
    public: Path | None

    @staticmethod
    def find(folder: Path) -> "IndexFiles":
        """Where two spellings compete, the documented one is taken, and the other is a stray."""
        entries = _list(folder)
        clients = {}
        for split, names in _SPLIT_NAMES.items():
            spelled = [p for p in entries if re.fullmatch(f"({names})_indices", p.name, re.IGNORECASE)]
            spelled.sort(key=lambda path: path.name != f"{split}_indices")
            clients[split] = _by_client([file for path in spelled if path.is_dir() for file in _list(path)])
        public = [path for path in entries if _PUBLIC_FILE.fullmatch(path.name)]
        public.sort(key=lambda path: path.name != PUBLIC_FILE)
        return IndexFiles(folder, clients, public[0] if public else None)

    def check_strays(self) -> None:
        """Name the files that look like indices and are not read. Misplaced ones are refused."""
        read = {self.public, *(path for files in self.clients.values() for path in files.values())}
        strays = [
            path.relative_to(self.folder).as_posix()
            for files in islice(_walk(self.folder), _MAX_FOLDERS)
            for path in files
            if _LIKE_INDICES.search(path.name) and path not in read
        ]
        if strays:
            more = f" and {len(strays) - _MAX_NAMED:,} more" if len(strays) > _MAX_NAMED else ""
            text = (
                f"These files in {self.folder} are not read: {', '.join(strays[:_MAX_NAMED])}{more}. A "
                "client has one client_ID_indices.pkl in each of train_indices, val_indices and "
                f"test_indices, and {PUBLIC_FILE} lies beside those folders. Rename or remove the others."
            )
            require(not any(_MISPLACED.fullmatch(name.lower()) for name in strays), text)
            warnings.warn(text, stacklevel=3)


def _by_client(paths: list[Path]) -> dict[int | str, Path]:
    files: dict[str, Path] = {}
    for path in sorted(paths, key=lambda path: not re.fullmatch(r"client_.+_indices\.pkl", path.name)):
        if match := _CLIENT_FILE.fullmatch(path.name):
            files.setdefault(match[1], path)
    clients: dict[int | str, Path] = {}
    for name in sorted(files, key=_natural_order):
        # Beside client 7, a file for "007" is another client and keeps its spelling.
        is_number = DIGITS.fullmatch(name) and len(name) <= MAX_PADDING and int(name) not in clients
        clients[int(name) if is_number else name] = files[name]
    return clients


def _natural_order(name: str) -> tuple[object, ...]:
    parts = [int(part) if place % 2 else part for place, part in enumerate(DIGITS.split(name))]
    return not DIGITS.fullmatch(name), parts, len(name), name


def _list(folder: Path) -> list[Path]:
    try:
        return [folder / name for name in sorted(os.listdir(folder))]
    except OSError as error:
        raise UsageError(f"Cannot list {folder}: {error.strerror}.") from None


def _walk(root: Path) -> Iterator[list[Path]]:
    """The files of each folder, apart from hidden ones."""
    for name, folders, files in os.walk(root, followlinks=True):
        folder = Path(name)
        deeper = len(folder.relative_to(root).parts) < _MAX_DEPTH
        folders[:] = sorted(name for name in folders if deeper and not name.startswith("."))
        yield [folder / name for name in sorted(files) if not name.startswith(".")]
