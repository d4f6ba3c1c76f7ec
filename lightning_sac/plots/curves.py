"""Learning curves."""

import os
from collections import defaultdict
from pathlib import Path
from typing import Any, Literal

import numpy as np

from lightning_sac.core.options import suggestion
from lightning_sac.errors import require
from lightning_sac.plots.figure import AS_IT_IS, Plot, panels
from lightning_sac.plots.runs import Run, find_runs

AXES = {"updates": "updates", "env_steps": "environment steps", "time": "seconds of training"}
METRICS = ("val/return", "train/return", "train/q")
COUNTED_BY = {"env_steps": "train/env_steps", "time": "train/updates_per_second"}
MOST_SETTINGS_IN_A_LABEL = 3


def learning_curves(
    *folders: str | os.PathLike[str],
    metric: str | None = None,
    x: Literal["updates", "env_steps", "time"] | None = None,
) -> Plot:
    """One line for each experiment: the mean of its seeds, in a band from the lowest to the highest.

    Args:
        folders: Runs, or folders of them. Runs with equal model and data settings are seeds of one
            experiment. By default, `lightning_logs`.
        metric: By default `val/return`, else `train/return`, else `train/q`.
        x: By default `env_steps`, or `updates` if a run is offline. `time` leaves out validation.
    """
    roots = [Path(folder).expanduser() for folder in folders or ["lightning_logs"]]
    found = find_runs(roots)
    logged = {name for run in found for name in run.metrics}
    metric = metric or next((name for name in METRICS if name in logged), METRICS[0])
    require(metric in logged, f"No run has logged {metric}.{suggestion(metric, logged)}")
    drawn = [run for run in found if run.metrics.get(metric)]
    x = x or ("env_steps" if all(COUNTED_BY["env_steps"] in run.metrics for run in drawn) else "updates")
    require(x in AXES, f"x is one of {', '.join(AXES)}, not {x}.")

    figure, (axes,) = panels(1, 6.4, 3.8)
    for label, runs in _experiments(drawn).items():
        grid, values = _aligned([_curve(run, metric, x) for run in runs])
        label = f"{label} ({len(runs)} runs)" if len(runs) > 1 else label
        marker = "o" if len(grid) < 15 else None
        (line,) = axes.plot(grid, np.nanmean(values, 0), label=label, marker=marker, markersize=3)
        if len(runs) > 1:
            low, high = np.nanmin(values, 0), np.nanmax(values, 0)
            axes.fill_between(grid, low, high, color=line.get_color(), alpha=0.2, linewidth=0)
    axes.set_xlabel(AXES[x])
    axes.set_ylabel(metric, **AS_IT_IS)
    # The names are set afterwards, since a legend leaves out those that begin with an underscore.
    legend = axes.legend(axes.lines, ["run"] * len(axes.lines), frameon=False)
    for text, line in zip(legend.get_texts(), axes.lines, strict=True):
        text.set(text=line.get_label(), **AS_IT_IS)
    return figure


def _experiments(runs: list[Run]) -> dict[str, list[Run]]:
    """Named by the settings in which they differ, or by their folders if those tell them apart."""
    groups: dict[str, list[Run]] = defaultdict(list)
    for run in runs:
        groups[run.experiment].append(run)
    firsts = [members[0] for members in groups.values()]
    names = sorted({name for run in firsts for name in run.settings})
    differing = [name for name in names if len({repr(run.settings.get(name)) for run in firsts}) > 1]
    roots = [[run.root.resolve() for run in members] for members in groups.values()]
    labels = [Path(os.path.commonpath(paths)).name for paths in roots]
    if len(set(labels)) < len(labels):
        labels = [", ".join(_setting(name, run.settings.get(name)) for name in differing) for run in firsts]
        if len(differing) > MOST_SETTINGS_IN_A_LABEL:
            labels = [str(run.folder) for run in firsts]
    return dict(zip(labels, groups.values(), strict=True))


def _setting(name: str, value: Any) -> str:
    return f"{name.removeprefix('model.').removeprefix('data.')}={value}"


def _curve(run: Run, metric: str, x: str) -> tuple[np.ndarray, np.ndarray]:
    updates, values = run.series(metric)
    if x == "updates":
        return updates, values
    require(run.metrics.get(COUNTED_BY[x]), f"{run.folder} has logged no {COUNTED_BY[x]}. Use x=updates.")
    at, counts = run.series(COUNTED_BY[x])
    if x == "time":
        at, counts = np.append(0, at), np.append(0, np.cumsum(np.diff(at, prepend=0) / counts))
    return np.interp(updates, at, counts), values


def _aligned(curves: list[tuple[np.ndarray, np.ndarray]]) -> tuple[np.ndarray, np.ndarray]:
    """All curves at each x where any has a point, with NaN beyond a curve's ends."""
    grid = np.unique(np.concatenate([x for x, _ in curves]))
    return grid, np.array([np.interp(grid, x, y, left=np.nan, right=np.nan) for x, y in curves])
