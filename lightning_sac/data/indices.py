"""The index folder: which rows of a data set belong to which client."""

import os
import re
from collections.abc import Sequence
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from lightning_sac.data.clients.layout import DIGITS, MAX_PADDING, PUBLIC_FILE, SPLITS, IndexFiles
from lightning_sac.data.clients.unpickle import Refused, read_numbers
from lightning_sac.errors import UsageError

if TYPE_CHECKING:
    from torch import Tensor
    from torch.utils.data import DataLoader

MAX_FILE_BYTES = 2**30

Folder = str | os.PathLike[str]


def load_client_indices(
    base_dir: Folder, dataset_type: str, client_id: int | str, *, num_rows: int | None = None
) -> np.ndarray:
    """One client's rows, as int64 in the stored order (a set is sorted).

    Args:
        base_dir: The index folder.
        dataset_type: "train", "val" or "test".
        client_id: A number or a name. 7 also finds `client_007_indices.pkl`.
        num_rows: Rows in the data set. If given, a larger index is an error.
    """
    folder = split_folder(_index_folder(base_dir), dataset_type)
    spellings = [str(client_id)]
    if DIGITS.fullmatch(spellings[0]):
        spellings += [str(int(client_id)).zfill(width) for width in range(1, MAX_PADDING + 1)]
    for spelling in dict.fromkeys(spellings):
        if os.path.lexists(path := folder / client_file(spelling)):
            return read_indices(path, num_rows)
    found = IndexFiles.find(folder.parent)
    files = {str(client): path for client, path in found.clients[dataset_type].items()}
    if spelled := [files[spelling] for spelling in spellings if spelling in files]:
        return read_indices(spelled[0], num_rows)
    found.check_strays()
    clients = list(files)
    listed = ", ".join(clients[:20]) + (f", ... ({len(clients)} in all)" if clients[20:] else "")
    raise UsageError(
        f"Client {client_id} has no {dataset_type} indices: {folder / client_file(client_id)} is missing. "
        f"Clients with {dataset_type} indices: {listed or 'none'}."
    )


def load_public_indices(base_dir: Folder, *, num_rows: int | None = None) -> np.ndarray:
    """The rows that all clients share, as `load_client_indices` gives a client's."""
    folder = _index_folder(base_dir)
    return read_indices(IndexFiles.find(folder).public or folder / PUBLIC_FILE, num_rows)


def has_public_indices(base_dir: Folder) -> bool:
    """Whether there is a public pool: the file exists and names at least one row."""
    path = IndexFiles.find(_index_folder(base_dir)).public
    return path is not None and len(read_indices(path)) > 0


def find_clients(base_dir: Folder, dataset_type: str = "train") -> list[int | str]:
    """The clients that have a file for a split: numbers in order, then names (`arm-2` before `arm-10`)."""
    split_folder(Path(base_dir), dataset_type)  # It refuses other names.
    return list(_index_files(base_dir).clients[dataset_type])


def create_dataloader_from_indices(
    dataset: Any, indices: "Sequence[int] | np.ndarray | Tensor", batch_size: int, shuffle: bool
) -> "DataLoader[Any]":
    """A DataLoader over the rows `indices` of a map-style data set.

    For a `ReplayBuffer` they are rows of the stored data set, and those without a transition are left out.
    """
    from torch import Tensor
    from torch.utils.data import DataLoader, IterableDataset, Subset

    from lightning_sac.data.replay.buffer import ReplayBuffer

    if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__getitem__"):
        raise UsageError(f"Indices need a map-style data set, and {type(dataset).__name__} is not one.")
    if isinstance(batch_size, bool) or not isinstance(batch_size, Integral) or batch_size < 1:
        raise UsageError(f"batch_size must be a whole number of 1 or more, not {batch_size!r}.")
    if isinstance(indices, Tensor):
        indices = indices.numpy(force=True)
    values = np.asarray(sorted(indices) if isinstance(indices, set | frozenset) else indices)
    if values.ndim != 1 or values.dtype.kind not in "iuf":
        raise UsageError("indices must be a flat sequence of row numbers. For a mask, use numpy.flatnonzero.")
    # A ReplayBuffer's length counts transitions, which may be fewer than its rows.
    size = getattr(dataset, "num_rows", len(dataset) if hasattr(dataset, "__len__") else None)
    rows = _checked(values, size, "indices")
    if isinstance(dataset, ReplayBuffer):
        rows = dataset.positions(rows)
    # torch refuses to shuffle nothing, but a client may be empty.
    subset = Subset(dataset, _PythonInts(rows))
    return DataLoader(subset, batch_size=int(batch_size), shuffle=bool(shuffle and len(rows)))


class _PythonInts(Sequence[int]):
    """An array that gives Python ints. Some data sets refuse NumPy's, and a list grows in forked workers."""

    def __init__(self, values: np.ndarray) -> None:
        self.values = values

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, position: Any) -> Any:
        return self.values[position].tolist()


def read_indices(path: Path, num_rows: int | None = None) -> np.ndarray:
    """The checked row numbers in one index pickle."""
    try:
        if not path.is_file():
            raise Refused("is not a file." if path.exists() else "is missing.")
        size = path.stat().st_size
        if not size:
            raise Refused("is empty (0 bytes). Write it again; for no rows, pickle an empty list.")
        if size > MAX_FILE_BYTES:
            raise Refused(f"is larger than {MAX_FILE_BYTES:,} bytes, the limit for an index file.")
        values = read_numbers(path.read_bytes())
    except Refused as reason:
        raise UsageError(f"{path} {reason}") from None
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None
    return _checked(values, num_rows, str(path))


def split_folder(base_dir: Path, dataset_type: str) -> Path:
    if dataset_type not in SPLITS:
        raise UsageError(f"dataset_type must be 'train', 'val' or 'test', not {dataset_type!r}.")
    return base_dir / f"{dataset_type}_indices"


def client_file(client_id: int | str) -> str:
    if re.search(r"[/\\\0]", str(client_id)):
        raise UsageError(f"A client id is a number or a name, not a path: {client_id!r}.")
    return f"client_{client_id}_indices.pkl"


def _index_folder(base_dir: Folder) -> Path:
    folder = Path(base_dir).expanduser()
    if not folder.is_dir():
        raise UsageError(
            f"There is no index folder at {folder}. Give the folder that holds train_indices/, "
            "or make one with `lightning-sac partition`."
        )
    return folder


def _index_files(base_dir: Folder) -> IndexFiles:
    files = IndexFiles.find(_index_folder(base_dir))
    files.check_strays()
    return files


def _checked(values: np.ndarray, num_rows: int | None, source: str) -> np.ndarray:
    """`values` as a new int64 array, or an error that names the first one that is no row."""

    def refuse(bad: Any, problem: str) -> None:
        if np.any(bad):
            position = int(np.argmax(bad))
            value = values[position]
            huge = isinstance(value, int) and value.bit_length() > 128
            shown = f"a number of {value.bit_length()} bits" if huge else str(value)
            raise UsageError(f"{source} holds {shown} at position {position}, which {problem}.")

    if values.dtype.kind in "fO":
        with np.errstate(invalid="ignore"):
            refuse(values % 1 != 0, "is not a whole number")
        rounded = (
            [isinstance(value, float | np.floating) and value > _exact_up_to(type(value)) for value in values]
            if values.dtype == object
            else values > _exact_up_to(values.dtype)
        )
        refuse(rounded, "is too large for its floating-point type to be exact. Save integers")
        values = np.array([int(value) for value in values], object) if values.dtype == object else values
    refuse(values < 0, "is negative. Rows are counted from 0")
    if values.dtype.kind in "uO":
        refuse(values > np.iinfo(np.int64).max, "is too large to be a row number")
    rows = values.astype(np.int64)
    if num_rows is not None:
        remedy = "Check that the indices were made for this data set"
        refuse(rows >= num_rows, f"is out of range: the data set has {num_rows} rows. {remedy}")
    return rows


def _exact_up_to(dtype: Any) -> int:
    return 2 ** (np.finfo(dtype).nmant + 1) - 1
