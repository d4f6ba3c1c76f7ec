"""Reading robomimic's HDF5 files."""

import math
import re
from contextlib import ExitStack, suppress
from pathlib import Path

import h5py

from lightning_sac.data.episodes import Metadata, last_rows
from lightning_sac.data.formats import hdf5
from lightning_sac.data.formats.episodic import Episode, count_steps, join
from lightning_sac.data.formats.options import ReadOptions
from lightning_sac.data.formats.parsing import numeric_order, parse_object, reading
from lightning_sac.data.formats.source import Link, OpenDataset, links_at_ends, read_flag
from lightning_sac.errors import UsageError

STANDARD = dict.fromkeys(("actions", "rewards", "dones", "obs", "next_obs"), 0)
GYM_TYPE = 2  # in `env_args`; the other types are robosuite's and iGibson's names, which are no Gymnasium ids


def open_source(path: Path, options: ReadOptions, stack: ExitStack) -> OpenDataset:
    file = hdf5.open_file(path, stack)
    with reading(path):
        demos = {name: node for name, node in file["data"].items() if isinstance(node, h5py.Group)}
        numbers = _numbers(sorted(demos, key=numeric_order))
        found = {
            number: hdf5.find_columns(demos[name], f"{path}, {name}") for name, number in numbers.items()
        }
        splits = {
            split: [numbers[name] for name in members[()].astype(str) if name in numbers]
            for split, members in file.get("mask", {}).items()
        }
    episodes = [
        Episode(number, count_steps(columns), columns, str(path)) for number, columns in found.items()
    ]
    joined = join(episodes, STANDARD, path)
    columns = joined.at_step
    observations = hdf5.take_group(columns, "obs") or hdf5.take_group(columns, "states")
    next_observations = hdf5.take_group(columns, "next_obs")
    next_observations = {key: column for key, column in next_observations.items() if key in observations}
    link = links_at_ends(joined.episode, Link.UNKNOWN)
    if next_observations:
        link[:] = Link.STORED
    size = math.prod(columns["actions"].shape) if "actions" in columns else 0
    dones = read_flag(columns, "dones", str(path))
    return OpenDataset(
        Metadata("robomimic", str(path), [-1.0] * size, [1.0] * size, env_id=_env_id(file)),
        files=[path],
        observations=observations,
        next_observations=next_observations,
        columns=columns,
        action="actions",
        reward="rewards",
        episode=joined.episode,
        link=link,
        terminated=dones,
        truncated=dones & False,
        done=last_rows(joined.episode),
        assumed="dones",
        splits=splits,
        faults=joined.faults,
    )


def _numbers(names: list[str]) -> dict[str, int]:
    """demo_7 is episode 7. Groups that are named otherwise are counted in order."""
    numbers = {name: int(match[1]) for name in names if (match := re.fullmatch(r"demo_(\d{1,18})", name))}
    return numbers if len(set(numbers.values())) == len(names) else {name: i for i, name in enumerate(names)}


def _env_id(file: h5py.File) -> str | None:
    with suppress(UsageError):  # nothing that is read depends on it
        arguments = parse_object(file["data"].attrs.get("env_args", "{}"), "env_args")
        if arguments.get("type") == GYM_TYPE and isinstance(arguments.get("env_name"), str):
            return arguments["env_name"]
    return None
