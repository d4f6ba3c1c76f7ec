"""The metrics of past runs, from the folders of Lightning's TensorBoard and CSV loggers."""

import csv
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from lightning_sac.core.options import dotted
from lightning_sac.errors import UsageError, require
from lightning_sac.utils.private import with_private, without_private

EVENTS, TABLE = "events.out.tfevents.*", "metrics.csv"
ALWAYS_LOGGED = "train/critic_loss"
"""Every training run logs this, from its first update on."""
LIMITS = ("max_env_steps",)
"""Settings that may differ among the seeds of one experiment."""

Series = dict[int, float]


@dataclass
class Run:
    """`root` is the folder that the user named. `metrics` has each one's values by the number of updates."""

    root: Path
    folder: Path
    id: str
    settings: dict[str, Any]
    metrics: dict[str, Series]

    @property
    def experiment(self) -> str:
        """Equal for runs that differ only in their seeds."""
        return repr(sorted(self.settings.items()))

    def series(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        steps = sorted(self.metrics[name])
        return np.array(steps, float), np.array([self.metrics[name][step] for step in steps])

    def extend(self, later: "Run") -> None:
        """What this run logged after the checkpoint that `later` resumed from is dropped."""
        first = min(later.metrics[ALWAYS_LOGGED])
        for name in self.metrics.keys() | later.metrics.keys():
            kept = {step: value for step, value in self.metrics.get(name, {}).items() if step < first}
            self.metrics[name] = kept | later.metrics.get(name, {})


def find_runs(roots: list[Path]) -> list[Run]:
    """The training runs under some folders. One that was resumed is joined to its earlier part."""
    parts = {part.folder.resolve(): part for root in roots for part in _parts(root)}
    runs: dict[tuple[str, str], Run] = {}
    for part in sorted(parts.values(), key=lambda part: min(part.metrics[ALWAYS_LOGGED])):
        if (whole := runs.setdefault((part.id, part.experiment), part)) is not part:
            whole.extend(part)
    named = ", ".join(map(str, roots))
    require(runs, f"{named} holds no logs of training, from TensorBoardLogger or CSVLogger.")
    return list(runs.values())


def _parts(root: Path) -> list[Run]:
    require(root.is_dir(), f"There is no folder at {root}.")
    folders = sorted({path.parent for pattern in (EVENTS, TABLE) for path in root.rglob(pattern)})
    logs = [Run(root, folder, *_hparams(folder), _table(folder) | _events(folder)) for folder in folders]
    return [run for run in logs if ALWAYS_LOGGED in run.metrics]


def _events(folder: Path) -> dict[str, Series]:
    if not any(folder.glob(EVENTS)):
        return {}
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(folder), {"scalars": 0}, purge_orphaned_data=False).Reload()
    return {name: {e.step: e.value for e in events.Scalars(name)} for name in events.Tags()["scalars"]}


def _table(folder: Path) -> dict[str, Series]:
    metrics: dict[str, Series] = defaultdict(dict)
    if (path := folder / TABLE).is_file():
        try:
            for row in csv.DictReader(path.read_text(encoding="utf-8-sig").splitlines()):
                for name, value in row.items() if row.get("step") else ():
                    if value and "/" in (name or ""):
                        metrics[name][int(float(row["step"]))] = float(value)
        except (ValueError, csv.Error) as error:
            raise UsageError(f"{path} is not as CSVLogger wrote it: {error}.") from None
    return dict(metrics)


def _hparams(folder: Path) -> tuple[str, dict[str, Any]]:
    """The run's id and settings. If they are unknown, it is joined and grouped with no other."""
    with suppress(OSError, yaml.YAMLError, AttributeError):
        stored = dotted(yaml.safe_load((folder / "hparams.yaml").read_bytes()))
        stored = without_private(with_private(stored))  # A path's mark depends on the working directory.
        ours = [name for name in stored if name.startswith(("model.", "data.")) and not name.endswith(LIMITS)]
        return str(stored.get("run", folder)), {name: stored[name] for name in ours}
    return str(folder), {"folder": str(folder)}
