"""Transitions as tensors, and the gather that makes batches of them."""

import copy
import warnings
import weakref
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_sac.core.batch import CHUNK, Batch, Observation
from lightning_sac.core.devices import dtype_on, to_device
from lightning_sac.core.spec import PREVIOUS_ACTIONS, DataSpec
from lightning_sac.data.episodes import EpisodeTable
from lightning_sac.data.replay.host import HostColumns
from lightning_sac.extensions.cameras.data.features import Extractor, FeatureCache
from lightning_sac.utils.cuda_graphs import Graphed, cloned


class SampleWindow(NamedTuple):
    """How far a sampled transition reaches: `n_step` steps ahead, and `frames` back for `stacked` keys.

    Keys with `extractors` come as the features that those make of each frame. With a `history`, the
    `states` reach so many steps back, and come with the actions between them, or with `blank_action`.
    A `chunk` above 1 asks for so many actions from each row on, and `rated` for `ABOVE_AVERAGE`.
    With `captured`, a storage on a GPU gathers through a CUDA graph.
    """

    n_step: int = 1
    discount: float = 1.0
    frames: int = 1
    stacked: Collection[str] = ()
    extractors: Mapping[str, Extractor] = {}
    history: int = 1
    states: Collection[str] = ()
    blank_action: np.ndarray | None = None
    chunk: int = 1
    rated: bool = False
    captured: bool = False

    @staticmethod
    def of(spec: DataSpec) -> "SampleWindow":
        """Single steps, with the observations that the spec describes."""
        memory = spec.history, spec.history_keys, spec.blank_action
        return SampleWindow(1, 1.0, spec.frame_stack, spec.stacked_keys, {}, *memory)

    @property
    def looks_back(self) -> bool:
        return bool(self.stacked) or self.history > 1


SINGLE_STEP = SampleWindow()


@dataclass(eq=False)
class Storage:
    """Rows that point at each other, so that no observation is stored twice.

    Attributes:
        observations: Each row's observation, then those that only ever are a next observation.
        successor: Where in `observations` each row's next observation is.
        continuation: The row that continues each row's n-step window, or the row itself where that ends.
        previous: The row before in the episode, or the row itself for a first one.
        extras: Further columns, by name.
        directory: Where features are kept, if not beside the observations in memory.
    """

    observations: Observation
    actions: Tensor
    rewards: Tensor
    terminated: Tensor
    truncated: Tensor
    successor: Tensor
    continuation: Tensor
    previous: Tensor
    extras: dict[str, Tensor] = field(default_factory=dict, init=False)
    directory: Path | None = field(default=None, init=False)
    _caches: dict[str, FeatureCache] = field(default_factory=dict, init=False)
    _host: HostColumns | None = field(default=None, init=False)
    _graph: tuple[SampleWindow, Graphed] | None = field(default=None, init=False)
    _blank: Tensor | None = field(default=None, init=False)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name in (*HostColumns._fields, "extras"):
            self._host = self._graph = None

    def __getstate__(self) -> dict[str, Any]:
        """Sending tensors to another process moves them to shared memory, from under their views."""
        self._host = self._graph = None
        return vars(self)

    @property
    def host(self) -> HostColumns | None:
        """The same memory as NumPy arrays, unless it is on another device."""
        if self._host is None and self.actions.is_cpu:
            frames = {key: column.numpy() for key, column in self.observations.items()}
            self._host = HostColumns(
                frames, *(getattr(self, name).numpy() for name in HostColumns._fields[1:])
            )
        return self._host

    @staticmethod
    def of(recording: EpisodeTable, device: torch.device | str = "cpu") -> "Storage":
        """Share a recording's memory where possible."""
        rows = np.arange(recording.num_rows)
        linked = recording.followed
        continues = linked & ~recording.terminated & ~recording.truncated & np.roll(recording.usable, -1)
        rewards = np.full(len(rows), np.nan, np.float32) if recording.rewards is None else recording.rewards
        columns = (
            recording.actions,
            rewards if rewards.dtype.kind == "f" else rewards.astype(np.float32),
            recording.terminated,
            recording.truncated,
            recording.successor,
            rows + continues,
            rows - np.roll(linked, 1),
        )
        observations = {key: _share(array, device) for key, array in recording.observations.items()}
        storage = Storage(observations, *(_share(column, device) for column in columns))
        storage.extras = {name: _share(array, device) for name, array in recording.extras.items()}
        return storage

    def without_history(self, rows: np.ndarray) -> "Storage":
        """The same memory, with frame stacks that begin anew at these rows."""
        other, index = copy.copy(self), self._index(rows)
        other.previous = self.previous.index_copy(0, index, index)
        return other

    def gather(
        self, rows: np.ndarray, window: SampleWindow = SINGLE_STEP, reach: np.ndarray | None = None
    ) -> Batch:
        """`reach` is the most steps that the window of each row may span."""
        host = None if window.looks_back or window.extractors or self.extras else self.host
        if host is not None and host.suits_numpy():
            batch = host.gather(rows, window.n_step, window.discount, reach)
            if window.chunk == 1:
                return batch
            return batch.with_extras({CHUNK: self._chunks(*self._indices(rows, reach), window.chunk)})
        if not window.captured or window.extractors or self.actions.is_cpu:
            return self._gather(window, *self._indices(rows, reach))
        if self._graph is None or self._graph[0] is not window:
            # A strong reference would keep the memory of the storage until the next garbage collection.
            gather = partial(Storage._gather, weakref.proxy(self), window)
            self._graph = window, Graphed(gather, self.actions.device, "Sampling")
        return cloned(self._graph[1](*self._indices(rows, reach)))

    def _gather(self, window: SampleWindow, rows: Tensor, reach: Tensor | None) -> Batch:
        batch = self._transitions(rows, window, reach)
        return (
            batch
            if window.chunk == 1
            else batch.with_extras({CHUNK: self._chunks(rows, reach, window.chunk)})
        )

    def _chunks(self, rows: Tensor, reach: Tensor | None, length: int) -> Tensor:
        ahead = [rows]
        for _ in range(1, length):
            ahead.append(self.continuation.index_select(0, ahead[-1]))
        index = torch.stack(ahead, dim=1)
        if reach is not None:
            index = index.gather(1, torch.arange(length, device=rows.device).minimum(reach[:, None] - 1))
        return self.actions[index]

    def _transitions(self, first: Tensor, window: SampleWindow, reach: Tensor | None) -> Batch:
        last, reward, steps = first, self.rewards.index_select(0, first), None
        summed = extras = {name: column.index_select(0, first) for name, column in self.extras.items()}
        if window.n_step > 1:
            steps = torch.ones_like(first)
            for step in range(1, window.n_step):
                continuation = self.continuation.index_select(0, last)
                if reach is not None:
                    continuation = continuation.where(reach > step, last)
                moved, last = continuation != last, continuation
                reward += self.rewards.index_select(0, last) * moved * window.discount**step
                steps += moved
                summed = {
                    name: total + _scaled(self.extras[name][last], moved * window.discount**step)
                    for name, total in summed.items()
                }
        return Batch(
            observation=self._frames(first, window),
            action=self.actions.index_select(0, first),
            reward=reward,
            next_observation=self._frames(self.successor.index_select(0, last), window, before=last),
            terminated=self.terminated.index_select(0, last),
            truncated=self.truncated.index_select(0, last),
            steps=steps,
            extras=extras,
            summed_extras=summed,
        )

    def observe(self, rows: np.ndarray, window: SampleWindow = SINGLE_STEP) -> tuple[Observation, Tensor]:
        """The observations and actions of any rows, whether or not they yield a transition."""
        index = self._index(rows)
        return self._frames(index, window), self.actions.index_select(0, index)

    def forget(self, slots: np.ndarray | list[int]) -> None:
        """Call it when these observations are overwritten."""
        for key, cache in self._caches.items():
            if cache.frames is self.observations[key]:  # A ring that has grown gets a new cache.
                cache.forget(np.asarray(slots))

    def _select(self, key: str, slots: Tensor, window: SampleWindow) -> Tensor:
        frames, cache = self.observations[key], self._caches.get(key)
        if key not in window.extractors:
            return frames.index_select(0, slots)
        if cache is None or cache.frames is not frames or cache.extract is not window.extractors[key]:
            cache = self._caches[key] = FeatureCache(frames, window.extractors[key], self.directory)
        return cache.select(slots)

    def _index(self, rows: np.ndarray) -> Tensor:
        return to_device(torch.from_numpy(rows), self.actions.device)

    def _indices(self, rows: np.ndarray, reach: np.ndarray | None) -> tuple[Tensor, Tensor | None]:
        return self._index(rows), None if reach is None else self._index(reach)

    def _frames(self, newest: Tensor, window: SampleWindow, before: Tensor | None = None) -> Observation:
        """The observations at `newest`. A next observation may have no row, so it brings the one `before`."""
        if not window.looks_back:
            return {key: self._select(key, newest, window) for key in self.observations}
        slots = [newest] if before is None else [before, newest]
        while len(slots) < max(window.frames, window.history):
            slots.insert(0, self.previous.index_select(0, slots[0]))
        stack, observation = torch.stack(slots, dim=1), {}
        lengths = dict.fromkeys(window.stacked, window.frames) | dict.fromkeys(window.states, window.history)
        for key in self.observations:
            own = stack[:, -lengths[key] :] if key in lengths else newest
            observation[key] = self._select(key, own.flatten(), window).unflatten(0, own.shape)
        if window.history > 1:
            earlier, later = stack[:, -window.history : -1], stack[:, 1 - window.history :]
            actions = self.actions[earlier].reshape(*earlier.shape, -1)
            if self._blank is None:
                self._blank = to_device(torch.tensor(window.blank_action), actions.device, actions.dtype)
            observation[PREVIOUS_ACTIONS] = actions.where((earlier != later)[..., None], self._blank)
        return observation


def _scaled(column: Tensor, factors: Tensor) -> Tensor:
    return (column.movedim(0, -1) * factors).movedim(-1, 0)


def selectable(shape: tuple[int, ...], dtype: np.dtype) -> np.dtype:
    """The dtype of a column whose rows have this shape. torch cannot select single unsigned numbers."""
    return np.dtype(np.float64) if not shape and dtype.kind == "u" and dtype.itemsize > 1 else dtype


def _share(array: np.ndarray, device: torch.device | str) -> Tensor:
    array = array.astype(selectable(array.shape[1:], array.dtype), copy=False)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")  # It is only read.
        tensor = torch.from_numpy(np.ascontiguousarray(array))
    return tensor.to(dtype_on(torch.device(device), tensor.dtype)).to(device)
