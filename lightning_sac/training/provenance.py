"""Which rows a model has learned from, so that none of them is ever scored as held out."""

import warnings
import zlib
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from lightning_sac.core.options import validated
from lightning_sac.data.clients.splits import Splits
from lightning_sac.data.episodes import NO_ROWS, EpisodeTable
from lightning_sac.data.fingerprint import Fingerprint, refuse_other_data
from lightning_sac.data.formats import ReadOptions
from lightning_sac.errors import UsageError, require
from lightning_sac.training.protocols import Learner
from lightning_sac.utils.private import with_private

KEY = "provenance"
"""Its name in the data module's state. In memory it is on the model, which may meet another data module."""
DAMAGED = f"The stored {KEY} is damaged."
MAX_BYTES = 2**30


@dataclass(frozen=True, eq=False)
class RowSet:
    """Row numbers as runs of consecutive ones, which is small enough for every checkpoint.

    Attributes:
        edges: Ascending: each run's first row, then the row after its last.
    """

    edges: np.ndarray

    @staticmethod
    def of(rows: np.ndarray) -> "RowSet":
        rows = np.sort(rows, kind="stable").astype(np.int64)
        gaps = np.flatnonzero(np.diff(rows) > 1)
        return RowSet(np.sort(np.concatenate([rows[:1], rows[gaps] + 1, rows[gaps + 1], rows[-1:] + 1])))

    def contains(self, rows: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.edges, rows, side="right") % 2 == 1

    def __or__(self, other: "RowSet") -> "RowSet":
        points = np.union1d(self.edges, other.edges)
        inside = self.contains(points) | other.contains(points)
        return RowSet(points[np.diff(inside, prepend=False)])

    def pack(self) -> torch.Tensor:
        packed = zlib.compress(np.diff(self.edges, prepend=0).astype("<i8").tobytes(), 1)
        return torch.frombuffer(bytearray(packed), dtype=torch.uint8)

    @staticmethod
    def unpack(packed: Any) -> "RowSet":
        """Raises if `pack` did not write it."""
        stream = zlib.decompressobj()
        try:
            steps = np.frombuffer(stream.decompress(packed.cpu().numpy().tobytes(), MAX_BYTES), "<i8")
        except (zlib.error, ValueError, AttributeError):
            raise UsageError(DAMAGED) from None
        edges = steps.cumsum()
        require(stream.eof and len(edges) % 2 == 0 and (np.diff(edges) > 0).all(), DAMAGED)
        return RowSet(edges)


@dataclass(frozen=True)
class DataIdentity:
    """A data set, with its path unless it is in memory, and its index folder."""

    fingerprint: Fingerprint
    path: str | None
    index_dir: str | None


@dataclass(frozen=True)
class Provenance:
    """A model's data, with the numbers of the rows that it was trained on and of those that were held out."""

    data: DataIdentity
    trained: RowSet
    held_out: RowSet

    @staticmethod
    def state_of(model: Learner) -> dict[str, Any]:
        """What the data module adds to its state."""
        if (record := model.provenance) is None:
            return {}
        rows = {"trained": record.trained.pack(), "held_out": record.held_out.pack()}
        return {KEY: {"data": asdict(record.data)} | rows}

    @staticmethod
    def restore(model: Learner, checkpoint: Mapping[str, Any]) -> None:
        """A checkpoint has the data module's state under the name of its class, which may be any subclass."""
        states = [value for value in checkpoint.values() if isinstance(value, dict) and "ranks" in value]
        stored = next((state[KEY] for state in states if KEY in state), None)
        model.provenance = None
        if stored is not None:
            stored = validated(dict[str, Any], stored, KEY)
            data = validated(DataIdentity | None, with_private(stored.get("data")), KEY)
            require(isinstance(data, DataIdentity), DAMAGED)
            rows = [RowSet.unpack(stored.get(name)) for name in ("trained", "held_out")]
            model.provenance = Provenance(data, *rows)


@dataclass(frozen=True)
class LoadedData:
    """What a data module has read for one stage.

    Attributes:
        source: Its name in messages.
        training: The numbers of its train and public rows.
        held_out: Those of the splits that the index folder holds out.
        fitting_indices: Whether the index folder is known to have been made for this data set.
    """

    identity: DataIdentity
    source: str
    training: RowSet
    held_out: dict[str, np.ndarray]
    fitting_indices: bool

    @staticmethod
    def of(table: EpisodeTable, options: ReadOptions, splits: Splits, folder: Path | None) -> "LoadedData":
        fingerprint, source = Fingerprint.of(table, options), table.metadata.source
        path = None if "memory" in table.metadata.format else str(Path(source).resolve())
        identity = DataIdentity(fingerprint, path, None if folder is None else str(folder))
        training = RowSet.of(table.index[np.concatenate([splits.joined("train"), splits.public])])
        fitting = folder is not None and refuse_other_data(folder, fingerprint, source)
        return LoadedData(identity, source, training, splits.held_out, fitting)

    def begin_training(self, model: Learner, resumes: bool) -> None:
        """Add these rows to those that the model has learned from. A run keeps holding out what it did."""
        trained, held_out = self.training, RowSet.of(np.concatenate([NO_ROWS, *self.held_out.values()]))
        if (earlier := self.check(model, "val", resumes)) is not None:
            starts = np.concatenate([trained.edges, earlier.held_out.edges])
            overlap = (trained.contains(starts) & earlier.held_out.contains(starts)).any()
            require(
                not (resumes and overlap),
                f"The run held out rows of {self.source} that are now training rows. Give it the indices "
                f"that it had in {earlier.data.index_dir}, or start a new run with --init_from.",
            )
            trained |= earlier.trained
            held_out = held_out | earlier.held_out if resumes else held_out
        model.provenance = Provenance(self.identity, trained, held_out)

    def check(self, model: Learner, split: str, resumes: bool = False) -> Provenance | None:
        """Raise if the model may know rows of this split. Returns its record, if that is of these rows."""
        if (earlier := model.provenance) is None:
            return None
        now, before = self.identity, earlier.data
        if (change := now.fingerprint.change_since(before.fingerprint)) is not None:
            text = f"{self.source} differs from the data set that the model was trained on: {change.text}."
            same_path = now.path is not None and now.path == before.path
            same_indices = now.index_dir and now.index_dir == before.index_dir and not self.fitting_indices
            if resumes or same_path or same_indices or change.reordered:  # Else it is other data on purpose.
                require(
                    change.keeps_numbers or not (now.index_dir or (resumes and before.index_dir)),
                    f"{text} So held-out rows cannot be told from those that it was trained on. Restore the "
                    "data set. New logs need a path and indices of their own, and a new run (--init_from).",
                )
                warnings.warn(f"{text} It is used as it is now.", stacklevel=2)
            if not change.keeps_numbers:
                return None
        rows = self.held_out.get(split, NO_ROWS)
        require(
            not (leaked := earlier.trained.contains(rows).sum()),
            f"The model was trained on {leaked:,} of the {len(rows):,} {split} rows in {now.index_dir}, so "
            f"they are not held out. Use the indices that it was trained with, or take those out of {split}.",
        )
        return earlier
