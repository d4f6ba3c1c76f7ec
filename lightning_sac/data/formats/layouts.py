"""Layouts that store each episode apart: in a group, under a numbered name, or in a file of its own.

Each function here lists a layout's episodes as named columns. `open_episodes` does the rest, by those names.
"""

import math
import re
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from lightning_sac.data.formats import hdf5, images, npz
from lightning_sac.data.formats.columns import Column, reopened
from lightning_sac.data.formats.episodic import Episodes, numbered, open_episodes
from lightning_sac.data.formats.locate import EPISODE_FOLDER, HDF5_SUFFIXES, episode_files
from lightning_sac.data.formats.options import ReadOptions
from lightning_sac.data.formats.parsing import listing, parse_object, read_json, reading
from lightning_sac.data.formats.source import OpenDataset
from lightning_sac.errors import UsageError

GYM_TYPE = 2  # in `env_args`; the other types are robosuite's and iGibson's names, which are no Gymnasium ids


def robomimic(path: Path, options: ReadOptions, stack: ExitStack) -> OpenDataset:
    """Groups under `data`. Actions lie between -1 and 1, and `mask` names the splits."""
    file = hdf5.open_file(path, stack)
    episodes, numbers = _groups(file["data"], path)
    source = open_episodes(path, "robomimic", episodes, options)
    with reading(path):
        splits = {
            split: [numbers[name] for name in members[()].astype(str) if name in numbers]
            for split, members in file.get("mask", {}).items()
        }
    size = math.prod(source.columns["actions"].shape) if "actions" in source.columns else 0
    bounds: dict[str, Any] = {"action_low": [-1.0] * size, "action_high": [1.0] * size} if size else {}
    return replace(source, splits=splits).described(env_id=_gym_name(file), **bounds)


def isaac_lab(path: Path, options: ReadOptions, stack: ExitStack) -> OpenDataset:
    """As robomimic, with free actions. `states` follow each step, and `initial_state` comes first."""
    file = hdf5.open_file(path, stack)
    episodes, _ = _groups(file["data"], path)
    for columns in episodes.values():
        for key, first in hdf5.take_group(columns, "initial_state").items():
            if (later := columns.get(f"states.{key}")) is not None and later.shape == first.shape:
                columns[f"states.{key}"] = Column.concatenate([first, later])
    return open_episodes(path, "isaac_lab", episodes, options).described(env_id=_gym_name(file))


def maniskill(path: Path, options: ReadOptions, stack: ExitStack) -> OpenDataset:
    """Groups traj_K. If observations were not recorded, `env_states` stands for them."""
    episodes, _ = _groups(hdf5.open_file(path, stack), path)
    source = open_episodes(path, "maniskill", episodes, options, observations=("obs", "env_states"))
    with suppress(UsageError, AttributeError):  # nothing that is read depends on it
        if isinstance(name := read_json(path.with_suffix(".json")).get("env_info", {}).get("env_id"), str):
            return source.described(env_id=name)
    return source


def d3rlpy(path: Path, options: ReadOptions, stack: ExitStack) -> OpenDataset:
    """Arrays NAME_K, or NAME_K_I for a tuple's members."""
    episodes: Episodes = {}
    for name, column in hdf5.find_columns(hdf5.open_file(path, stack), path, scalars=True).items():
        if parts := re.fullmatch(r"(\D+)_(\d{1,18})(?:_(\d+))?", name):
            member = "" if parts[3] is None else f".{parts[3]}"
            episodes.setdefault(int(parts[2]), {})[parts[1] + member] = column
    return open_episodes(path, "d3rlpy", dict(sorted(episodes.items())), options)


def files(path: Path, options: ReadOptions, stack: ExitStack) -> OpenDataset:
    """One NPZ or HDF5 file for each episode, as ALOHA, ExORL and hand-written scripts record them."""
    found = episode_files(path) if path.is_dir() else {path.name: path}
    numbers = numbered(found) if path.is_dir() else {path.name: 0}
    beside = [own for own in path.glob("[!.]*") if own.name not in found] if path.is_dir() else []
    if others := [
        own.name
        for own in beside
        if own.suffix.lower() in (".npz", *HDF5_SUFFIXES) or EPISODE_FOLDER.fullmatch(own.name)
    ]:
        warnings.warn(
            f"{path} is read as a folder of episodes, without {listing(sorted(others), 10)}.", stacklevel=2
        )
    episodes = {number: reopened(_file_columns, found[name]) for name, number in numbers.items()}
    source = open_episodes(path, "episodes", episodes, options)
    if source.action == ["action"] and "base_action" in source.columns:  # Mobile ALOHA
        source.action = ["action", "base_action"]
    return replace(source, files=list(found.values()))


def _file_columns(path: Path, stack: ExitStack) -> dict[str, Column]:
    if path.suffix.lower() == ".npz" or not h5py.is_hdf5(path):
        return npz.find_columns(path, stack, scalars=True)
    file = hdf5.open_file(path, stack)
    columns = hdf5.find_columns(file, path, scalars=True) | _success(file)
    if file.attrs.get("compress"):  # ALOHA
        columns.pop("compress_len", None)
        cameras = (name for name in columns if ".images." in name and len(columns[name].shape) == 1)
        columns |= {name: _jpeg_frames(columns[name], f"{path}, `{name}`") for name in cameras}
    return columns


def _jpeg_frames(padded: Column, where: str) -> Column:
    """ALOHA hands its frames to OpenCV's encoder as they are, so their channels come back reversed."""

    def frames(rows: np.ndarray) -> Iterator[np.ndarray]:
        return (
            images.decode(row.tobytes(), where)[..., ::-1] for block in padded.blocks(rows) for row in block
        )

    if not padded.length:
        return padded
    shape = next(frames(np.zeros(1, np.int64))).shape
    return Column(padded.length, shape, images.UINT8, lambda rows: images.stacked(frames(rows), shape, where))


def _groups(parent: h5py.Group, path: Path) -> tuple[Episodes, dict[str, int]]:
    """The episodes, and the number of each group's."""
    with reading(path):
        groups = {name: node for name, node in parent.items() if isinstance(node, h5py.Group)}
        numbers = numbered(groups)
        return {
            number: _success(groups[name]) | hdf5.find_columns(groups[name], f"{path}, {name}", scalars=True)
            for name, number in numbers.items()
        }, numbers


def _success(group: h5py.Group) -> dict[str, Column]:
    flag = np.ravel(group.attrs.get("success", ()))
    return {"success": Column.of(flag)} if flag.size == 1 and flag.dtype.kind in "biuf" else {}


def _gym_name(file: h5py.File) -> str | None:
    with suppress(UsageError):  # nothing that is read depends on it
        arguments = parse_object(file["data"].attrs.get("env_args", "{}"), "env_args")
        if arguments.get("type") == GYM_TYPE and isinstance(arguments.get("env_name"), str):
            return arguments["env_name"]
    return None
