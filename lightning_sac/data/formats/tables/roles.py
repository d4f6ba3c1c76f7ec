"""What the columns of a table are for: by the options, by their usual names, or as a suggestion."""

import re
from dataclasses import dataclass
from typing import Any

from lightning_sac.data.formats.names import FLAGS, NAMES, match, observation_names, role_name, usual_actions
from lightning_sac.data.formats.options import ReadOptions, UnnamedColumns, as_flags, as_list, option
from lightning_sac.data.formats.parsing import listing
from lightning_sac.data.formats.source import success_columns
from lightning_sac.data.formats.tables.cells import Cells
from lightning_sac.errors import require

EPISODE_NAMES = [
    word + ending
    for word in ("episode", "ep", "trajectory", "traj", "rollout", "trial", "run")
    for ending in ("", "_id", "_index", "_idx", "_number", " id", "id")
]
STEP_NAMES = ("step", "step_index", "step_id", "timestep", "time_step", "frame_index", "timestamp", "time")
HINTS = {
    "action": r"(a|u|act|action|cmd|command|ctrl|control|torque|throttle)([\W_\d].*)?"
    r"|steer.*|.*[\W_](cmd|action)",
    "reward": r"r|.*reward.*",
    "step": r"t|tick|frame|(step|time)[\W_].*",
    "episode": r".*(episode|session|trial).*",
}
"""Names from which options are suggested. Nothing is read by them."""


@dataclass(frozen=True)
class Roles:
    """Names of columns.

    Attributes:
        numeric: Those that hold numbers, or that should.
        observations: Those with a usual name for observations.
        after: For each column that has one, the column with its value after the step.
    """

    numeric: list[str]
    observations: list[str]
    after: dict[str, str]
    action: list[str]
    reward: list[str]
    flags: list[str]
    episode: list[str]
    step: str | None

    @staticmethod
    def of(cells: Cells, options: ReadOptions) -> "Roles":
        names = cells.table.column_names

        def find(wanted: Any) -> list[str]:
            return [name for own in as_list(wanted) for name in match(own, names)]

        def usual(role: str) -> list[str]:
            return [name for name in as_list(role_name(NAMES[role], names)) if name in names]

        groups = options.keys.values() if isinstance(options.keys, dict) else [options.keys]
        keys = [name for group in groups for name in find(group)]
        action = find(options.action) or usual_actions(names)
        reward = find(options.reward) if isinstance(options.reward, str) else usual("rewards")
        flags = [
            *find(options.terminated),
            *find(options.truncated),
            *(n for role in FLAGS for n in usual(role)),
        ]
        wanted = {*keys, *action, *reward, *flags, *find(options.extras)}
        wanted |= {
            name for key, name in observation_names(NAMES["observations"], names).items() if key.isdigit()
        }
        numeric = [name for name in names if name in wanted or cells.holds_numbers(name)]
        for role in ("episode", "step"):
            for own in as_list(getattr(options, role)):
                require(
                    find(own),
                    f"{cells.where} has no column `{own}`. Its columns are: {listing(names)}. Name the right "
                    f"one with {option(role)}.",
                )
        free = [name for name in names if name not in wanted]
        episode = find(options.episode) or [name for name in free if name == role_name(EPISODE_NAMES, free)]
        steps = find(options.step) or [name for name in free if name == role_name(STEP_NAMES, free)]
        before = observation_names(NAMES["observations"], numeric)
        spelled = {name: re.sub(r"^next[_. ]|[_. ]next$", "", name, flags=re.IGNORECASE) for name in numeric}
        after = {stem: name for name, stem in spelled.items() if stem != name and stem in numeric}
        later = observation_names(NAMES["next_observations"], numeric)
        after |= {before[key]: name for key, name in later.items() if key in before}
        after = {stem: name for stem, name in after.items() if name not in wanted}
        observations = [name for name in before.values() if name not in after.values()]
        if (keys or observations) and after.keys().isdisjoint(keys or observations):
            after = {}  # Such as `next_waypoint`, if `waypoint` is no observation.
        return Roles(numeric, observations, after, action, reward, flags, episode, next(iter(steps), None))

    def require_complete(self, where: str, options: ReadOptions) -> None:
        lacking = {
            "keys": not (options.keys or self.observations),
            "action": not (options.action or self.action),
        }
        if not any(lacking.values()):
            return
        require(
            not any(re.fullmatch(r"-?\d*[.,]\d+(e[-+]?\d+)?", name) for name in self.numeric),
            f"{where} has no header. Add a first row that names the columns.",
        )
        suggested = self._suggestion(options)
        raise UnnamedColumns(
            f"{where} has the columns of numbers: {listing(self.numeric)}. Say which to read with "
            f"{' and '.join(option(role) for role in lacking if lacking[role])}."
            + (f" By their names, these may fit: {as_flags(suggested)}" if suggested else ""),
            suggested,
        )

    def _suggestion(self, options: ReadOptions) -> dict[str, Any]:
        known = {
            "action": self.action,
            "reward": self.reward,
            "step": as_list(self.step),
            "episode": self.episode,
        }
        taken = {*self.flags, *self.after.values(), *success_columns(self.numeric), "column0", "index"}
        free = [name for name in self.numeric if name not in taken.union(*known.values())]
        hinted = {
            role: [name for name in free if re.fullmatch(pattern, name, re.IGNORECASE)]
            for role, pattern in HINTS.items()
            if not known[role]
        }
        rest = [name for name in free if not any(name in names for names in hinted.values())]
        found = {"keys": [] if options.keys or self.observations else rest} | hinted
        return {role: own if role in ("keys", "action") else own[0] for role, own in found.items() if own}
