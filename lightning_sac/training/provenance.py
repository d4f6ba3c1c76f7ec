"""Which rows a model has learned from, and what is said when its data is no longer the same."""

import logging
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from lightning_sac.core.options import validated
from lightning_sac.data.clients.splits import Splits
from lightning_sac.data.datasets import path_of_dataset
from lightning_sac.data.episodes import EpisodeTable
from lightning_sac.data.fingerprint import Change, Fingerprint
from lightning_sac.data.formats import ReadOptions
from lightning_sac.data.formats.parsing import listing
from lightning_sac.data.row_set import RowSet
from lightning_sac.errors import UsageError, require

log = logging.getLogger(__name__)

KEY = "provenance"
"""Its name in the data module's state. In memory it is on the model, which may meet another data module."""


@dataclass(frozen=True)
class DataIdentity:
    """A data set and its index files.

    Attributes:
        path: Of the data set, or None for one in memory.
        index_dir: The index folder.
        index_files: A checksum of the rows in each file that was read.
        all_clients: Whether those are all files of the folder.
    """

    fingerprint: Fingerprint
    path: str | None
    index_dir: str | None
    index_files: dict[str, int]
    all_clients: bool

    def changed_files(self, earlier: "DataIdentity") -> list[str]:
        ours, theirs = self.index_files, earlier.index_files
        whole = self.all_clients and earlier.all_clients
        names = ours.keys() | theirs.keys() if whole else ours.keys() & theirs.keys()
        return sorted(name for name in names if ours.get(name) != theirs.get(name))


@dataclass(frozen=True)
class Provenance:
    """A model's data, and the numbers of the rows that it was trained on."""

    data: DataIdentity
    trained: RowSet

    @staticmethod
    def of(model: Any) -> "Provenance | None":
        return getattr(model, KEY, None)

    @staticmethod
    def state_of(model: Any) -> dict[str, Any]:
        """What the data module adds to its state."""
        if (own := Provenance.of(model)) is None:
            return {}
        packed = torch.frombuffer(bytearray(own.trained.pack()), dtype=torch.uint8)
        return {KEY: {"data": asdict(own.data), "trained": packed}}

    @staticmethod
    def restore(model: Any, checkpoint: Mapping[str, Any]) -> None:
        """A checkpoint has the data module's state under the name of its class, which may be any subclass."""
        states = [value for value in checkpoint.values() if isinstance(value, dict) and "ranks" in value]
        setattr(model, KEY, Provenance._from_state(next((s for s in states if KEY in s), {})))

    @staticmethod
    def _from_state(state: Mapping[str, Any]) -> "Provenance | None":
        if state.get(KEY) is None:
            return None
        try:
            stored = validated(dict[str, Any], state[KEY], KEY)
            data, packed = validated(DataIdentity | None, stored.get("data"), KEY), stored.get("trained")
            is_bytes = isinstance(packed, torch.Tensor) and packed.dtype == torch.uint8
            require(isinstance(data, DataIdentity) and is_bytes, f"The stored {KEY} is damaged.")
            return Provenance(data, RowSet.unpack(stored["trained"].cpu().numpy().tobytes()))
        except ValueError as error:
            cause = error if isinstance(error, UsageError) else f"The stored {KEY} is damaged."
            warnings.warn(f"The checkpoint cannot tell whether its data has changed. {cause}", stacklevel=2)
            return None


@dataclass(frozen=True)
class LoadedData:
    """What a data module has read for one stage.

    Attributes:
        source: Its name in messages.
        training: The numbers of its train and public rows.
        held_out: Those of the splits that the index folder holds out.
    """

    identity: DataIdentity
    source: str
    training: RowSet
    held_out: dict[str, np.ndarray]

    @staticmethod
    def of(
        recording: EpisodeTable, options: ReadOptions, splits: Splits, folder: Path | None, all_clients: bool
    ) -> "LoadedData":
        paths = path_of_dataset(recording), None if folder is None else str(folder)
        identity = DataIdentity(Fingerprint.of(recording, options), *paths, splits.checksums, all_clients)
        training = RowSet.of(recording.index[np.concatenate([splits.joined("train"), splits.public])])
        held_out = {split: recording.index[splits.joined(split)] for split in ("val", "test") if folder}
        return LoadedData(identity, recording.metadata.source, training, held_out)

    def begin_training(self, model: Any, resumes: bool) -> None:
        """Report what has changed, and add these rows to those that the model has learned from."""
        self.report_changes(model, ["val", "test"], resumes)
        earlier, trained = Provenance.of(model), self.training
        if earlier is not None and _keeps_numbers(self._change(earlier)):
            trained |= earlier.trained
        setattr(model, KEY, Provenance(self.identity, trained))

    def report_changes(self, model: Any, splits: Sequence[str], resumes: bool = False) -> None:
        """Warn of what changed by accident. Other data that was chosen on purpose gets a line in the log."""
        if (earlier := Provenance.of(model)) is None:
            return
        now, before, change = self.identity, earlier.data, self._change(earlier)
        files = now.changed_files(before)
        if change is not None:
            text = f"{self.source} differs from the data set that the model was trained on: {change.text}."
            same_place = now.path is not None and now.path == before.path
            same_indices = not files and now.index_files.keys() & before.index_files.keys()
            if resumes or same_place or same_indices or change.reordered:
                effect = "" if change.resized else " Rows that count as held out may have been trained on."
                warnings.warn(f"{text}{effect} If that is not intended, restore the data set.", stacklevel=2)
            else:
                log.info(text)
        if not _keeps_numbers(change):
            return
        if files and now.index_dir and before.index_dir and (resumes or now.index_dir == before.index_dir):
            warnings.warn(
                f"The indices in {now.index_dir} are not those that the model was trained with. These "
                f"differ: {listing(files, 10)}. If that is not intended, restore the index folder.",
                stacklevel=2,
            )
        for split in splits if self.held_out else ():
            rows = self.held_out[split]
            # Rows that the folder itself has in two splits were reported when it was read.
            if leaked := (earlier.trained.contains(rows) & ~self.training.contains(rows)).sum():
                warnings.warn(
                    f"The model was trained on {leaked:,} of the {len(rows):,} {split} rows in "
                    f"{now.index_dir}, so their metrics will look better than they are. Use the indices that "
                    "it was trained with.",
                    stacklevel=2,
                )

    def _change(self, earlier: Provenance) -> Change | None:
        return self.identity.fingerprint.change_since(earlier.data.fingerprint)


def _keeps_numbers(change: Change | None) -> bool:
    return change is None or change.resized
