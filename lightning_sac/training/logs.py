"""A data module's data set during one stage: read, split among clients and ranks, and described."""

import logging
import warnings
from dataclasses import replace
from functools import partial, reduce
from operator import or_
from typing import Any

import numpy as np
import torch

from lightning_sac.core.distributed import DistributedContext
from lightning_sac.core.spec import CLIENT_KEY, DataSpec, state_keys
from lightning_sac.data import formats
from lightning_sac.data.action_spec import GivenActions, check_actions, choices_or_amounts
from lightning_sac.data.clients import fleet
from lightning_sac.data.clients.owners import on_all_ranks, read_own
from lightning_sac.data.clients.pooling import pool_specs
from lightning_sac.data.clients.splits import Splits, by_data_set, describe_counts, load_splits
from lightning_sac.data.datasets import read_dataset
from lightning_sac.data.describe import conform
from lightning_sac.data.episodes import EpisodeTable
from lightning_sac.data.formats.parsing import numeric_order
from lightning_sac.data.indices import find_clients
from lightning_sac.data.naming import in_order_of
from lightning_sac.data.offline import OfflineData, Others
from lightning_sac.data.precision import check_float32
from lightning_sac.data.returns import RewardSizes
from lightning_sac.errors import require
from lightning_sac.extensions.bases.data import has_forks, has_memory, is_smooth
from lightning_sac.extensions.personal.data import NOBODY, with_client_numbers, with_clients
from lightning_sac.training.provenance import LoadedData

log = logging.getLogger("lightning_sac.datamodule")


class Logs:
    """Of a fleet under several ranks, it holds this rank's data sets. Else it holds all rows.

    Attributes:
        rows: The training rows, public ones too.
        loaded: What a model remembers of them. None for `predict`.
        question: What the user must say about the actions, unless a checkpoint that is yet to load does.
    """

    def __init__(self, data: Any, stage: str, model: DataSpec | None = None) -> None:
        """`data` is the `ReplayDataModule`, and `model` is the spec of the model, if that is trained."""
        self.data, self.stage, self.ranks = data, stage, data.ranks
        self.sharing, self.holders = data.ranks, DistributedContext()
        found = fleet.resolve(data.dataset, data.read)
        self._personal = _personal_clients(data, found)
        if isinstance(found, fleet.Fleet) and data.clients is not None and data.index_dir is None:
            found = found.only(data.clients)
        require(
            data.index_dir is not None or data.clients is None or isinstance(found, fleet.Fleet),
            "clients are read from an index folder: give index_dir too.",
        )
        read = partial(
            read_dataset, extras=data.extras, image_size=data.image_size, rewarded=stage != "predict"
        )
        if isinstance(found, fleet.Fleet) and self.ranks.count > 1 and stage != "predict":
            self.recording, self.sharing = read_own(
                found, self.ranks, lambda own: read(own.source, own.options)[0]
            )
            options, self.holders = data.read, self.ranks
        else:
            self.recording, options = read(found, data.read)
        given = GivenActions._make([*data.action_bounds, data.discrete_actions])
        has_space = stage != "predict" and (data.collects_steps or data.eval_env is not None)
        self.question = None if has_space else choices_or_amounts(self.recording, given)
        if model is not None:
            self.recording = in_order_of(self.recording, model.names)
        if model is not None and self.question:
            metadata = replace(self.recording.metadata, discrete_actions=model.discrete_actions)
            self.recording, self.question = replace(self.recording, metadata=metadata), None
        require(data.trainer is not None or not self.question, self.question or "")
        if self.ranks.rank == 0:
            fleet.announce_columns(self.recording, options)
        self.splits = on_all_ranks(self.holders, self._split)
        self.rows = np.unique(np.concatenate([self.splits.joined("train"), self.splits.public]))
        self.loaded = None if stage == "predict" else self._remembered(options)

    def described(self, spec: DataSpec) -> DataSpec:
        """With what the logs of all ranks say, given the spec of this rank's."""
        looked_at = self.stage == "fit" and spec.mode == "offline"
        logs = self.recording, self.rows, state_keys(spec.unstacked())
        smooth, forks = (looked_at and shows(*logs) for shows in (is_smooth, has_forks))
        spec = replace(spec, smooth=smooth, forks=forks, remembers=smooth and has_memory(*logs))
        spec = replace(spec, logged_rows=len(self.rows), rewarded=self.recording.rewards is not None)
        if self.holders.count > 1:
            spec = pool_specs({f"rank {rank}": own for rank, own in self._once_each(spec).items()})
        return with_clients(spec, self._personal) if self.data.personal else spec

    def conformed(self, spec: DataSpec) -> EpisodeTable:
        """The rows with the spec's keys and shapes."""
        recording = conform(self.recording, spec)
        if not spec.clients:
            return recording
        recording = on_all_ranks(
            self.holders, partial(with_client_numbers, recording, self.splits, spec.clients)
        )
        unowned = (recording.observations[CLIENT_KEY][: recording.num_rows] == NOBODY).sum()
        if unowned and self.stage == "predict":
            warnings.warn(
                f"{unowned:,} rows belong to no chosen client, so no client's policy predicts them.",
                stacklevel=2,
            )
        return recording

    def to_sample(self, spec: DataSpec, device: torch.device) -> OfflineData:
        data, recording = self.data, self.conformed(spec)
        on_all_ranks(self.holders, lambda: self._check(recording, spec))
        counts = self.splits.counts()
        others = Others(self.ranks, [*self._once_each(counts).values()]) if self.holders.count > 1 else None
        frames = max(data.frame_stack, data.history)
        offline = OfflineData(
            recording, self.splits, data.sampling, self.sharing, device, data.buffer.on_device, frames, others
        )
        if self.ranks.rank == 0:
            skipped = 0 if others else self.splits.skipped
            log.info(f"{recording.metadata.source}: {describe_counts(offline.counts, skipped)}")
        return offline

    def _split(self) -> Splits:
        data, split = self.data, {"validate": "val", "test": "test"}.get(self.stage, "train")
        if data.trainer is None or data.trainer.precision != "64-true":
            check_float32(self.recording)
        if data.index_dir is not None and (self.stage != "predict" or data.personal):
            stacks = max(data.frame_stack, data.history) > 1 and self.stage == "fit"
            return load_splits(self.recording, data.index_dir, data.clients, split, stacks)
        if split != "train":
            log.info("Without index_dir or eval_env, the metrics are for all rows, trained on or not.")
        splits = by_data_set(self.recording)
        return replace(splits, rows=splits.rows | {split: splits.rows["train"]})

    def _remembered(self, options: formats.ReadOptions) -> LoadedData:
        describe = partial(LoadedData.of, self.recording, options, self.splits, self.data.index_dir)
        loaded = on_all_ranks(self.holders, describe)
        return replace(loaded, training=reduce(or_, self.holders.gather(loaded.training)))

    def _check(self, recording: Any, spec: DataSpec) -> None:
        if recording.rewards is not None:
            formats.require_rewards(recording)
            if self.stage == "fit":
                rows = self.rows
                sizes = RewardSizes().add_all(recording.rewards[rows], lambda row: recording.place(rows[row]))
                sizes.refuse_gap()
        elif self.stage == "fit" and self.data.trainer is not None and self.ranks.rank == 0:
            formats.announce_no_rewards(recording, online=self.data.collects_steps)
        if self.stage == "fit":
            where = f" on rank {self.ranks.rank}. Use fewer ranks" if self.holders.count > 1 else ""
            require(
                len(self.rows), f"No training row of {recording.metadata.source} yields a transition{where}."
            )
            require(
                max(spec.history, spec.frame_stack) == 1 or not recording.shuffled,
                f"The rows of {recording.metadata.source} are shuffled or interleaved, so history and "
                "frame_stack cannot find the steps before them. Store each row's `episode` and `step`.",
            )
            check_actions(recording, self.rows, spec)

    def _once_each(self, value: Any) -> dict[int, Any]:
        """Each rank's value, but only that of the first among ranks that share their data sets."""
        gathered = self.ranks.gather((self.sharing.rank, value))
        return {rank: own for rank, (place, own) in enumerate(gathered) if place == 0}


def _personal_clients(data: Any, found: Any) -> list[str]:
    """All of them, so that choosing some with `clients` does not renumber them."""
    if not isinstance(data.personal, bool):
        return list(map(str, data.personal))
    if not data.personal:
        return []
    if data.index_dir is not None:
        return list(map(str, find_clients(data.index_dir)))
    require(isinstance(found, fleet.Fleet), "personal needs clients. Give a data set for each, or index_dir.")
    return sorted(map(str, found.members), key=numeric_order)
