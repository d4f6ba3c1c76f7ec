"""Known episodes are written in random layouts. Reading gives exactly their transitions, or names a cause."""

import re
import warnings
from collections import Counter

import numpy as np
import pandas as pd
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from lightning_sac import UsageError
from lightning_sac.data import formats

SPELLINGS = (
    "%Y-%m-%d %H:%M:%S",
    "%Y-%m-%dT%H:%M:%S+02:00",
    "%Y/%m/%d %H:%M",
    "%d/%m/%Y %H:%M",
    "%d.%m.%y %H:%M:%S",
    "%m/%d/%Y %I:%M %p",
    "%d %b %Y %H:%M:%S",
)
MINUTE = pd.Timedelta(minutes=1)


def recorded(rng, streams, sessions):
    """A row a minute for each stream. `obs_0` names the row, and a real step adds 1 to it."""
    rows, start = [], pd.Timestamp("2026-01-01 23:40") + pd.Timedelta(days=int(rng.integers(28)))
    for session in range(sessions):
        for stream in range(streams):
            time = start + pd.Timedelta(days=3 * session)
            for episode in range(2):
                first, length, terminal = 100 * len(rows), rng.integers(6, 12), rng.random() < 0.5
                for step in range(length):
                    last = step == length - 1
                    rows.append(
                        {"obs_0": first + step, "obs_1": 0.25, "action": rng.uniform(-1, 1), "reward": 0.5}
                        | {"terminated": last and terminal, "truncated": last and not terminal}
                        | {"session": session, "stream": stream, "episode": episode, "step": step, "at": time}
                    )
                    time += MINUTE
    return pd.DataFrame(rows).round({"action": 4})


def transitions(rows, with_next):
    present = {*rows["obs_0"]}
    return Counter(
        (row.obs_0, row.action, None if row.terminated else row.obs_0 + 1)
        for row in rows.itertuples()
        if row.terminated or with_next or row.obs_0 + 1 in present
    )


def clock(rng, rows):
    """Columns that tell the time, in one of the ways in which people log it."""
    at, kind = rows["at"], rng.choice(["text", "text", "typed", "milliseconds", "jitter", "two columns"])
    if kind == "two columns":
        return {"date": at.dt.strftime("%d.%m.%Y"), "time": at.dt.strftime("%H:%M:%S")}
    seconds = (at - pd.Timestamp("1970-01-01")).dt.total_seconds()
    if kind == "milliseconds":
        return {"timestamp_ms": (1000 * seconds).astype(int)}
    if kind == "jitter":
        return {"time (s)": (seconds - seconds.min() + rng.uniform(-6, 6, len(at))).round(2)}
    name = rng.choice(["timestamp", "datetime", "date", "recorded"])
    return {name: at if kind == "typed" else at.dt.strftime(str(rng.choice(SPELLINGS)))}


def laid_out(rng):
    """A table, its true transitions, and the causes for which it may be refused."""
    streams, sessions = rng.choice([1, 1, 3]), rng.choice([1, 2])
    rows = recorded(rng, streams, sessions)
    timed, counted, numbered, with_next = rng.random(4) < [0.7, 0.4, 0.5, 0.15]
    order = rng.choice(["blocks", "by time", "newest first", "shuffled"][: 4 if timed or counted else 2])
    if (timed and not counted) or (counted and numbered):  # Else nothing would show the absent row.
        inner = rows.index[(rows["step"] > 1) & (rows["step"].shift(-2) > 1)]
        rows = rows.drop(rng.choice(inner, rng.integers(3)))
    truth = transitions(rows, with_next)
    if order != "blocks":
        rows = rows.sort_values("at", kind="stable")
        rows = {"newest first": rows[::-1], "shuffled": rows.sample(frac=1, random_state=rng)}.get(
            order, rows
        )

    columns = dict(rows[["obs_0", "obs_1", "action", "reward", "terminated", "truncated"]].items())
    causes = ["day and month"] if timed else []
    if timed:
        columns |= clock(rng, rows)
    if counted:
        columns[rng.choice(["step", "timestep", "frame_index"])] = rows["step"]
    if numbered:
        columns[rng.choice(["episode", "episode_id", "trial", "eps_id"])] = rows["episode"]
    if streams > 1:
        name = rng.choice(["env_id", "robot", "worker_index", "oven"][: 4 if timed or counted else 3])
        columns[name] = rows["stream"] if rng.random() < 0.5 else rows["stream"].map("arm-{}".format)
        causes += ["have the same|interleaves"] if name == "oven" else []
    if with_next:
        form = rng.choice(["next_obs_{}", "obs_{}_next", "obs_next_{}", "new_obs_{}"])
        columns |= {form.format(0): rows["obs_0"] + 1, form.format(1): rows["obs_1"]}
    if order == "shuffled" and not timed and (sessions > 1 or not numbered):
        causes.append("have the same")
    table = pd.DataFrame(columns)[rng.permutation(list(columns))]
    return table.rename(columns=[str, str.upper, str.title][rng.integers(3)]), truth, causes


def stored(rng, table, folder):
    kind = rng.choice(["csv", "csv", "parquet", "xlsx", "frame"])
    path = folder / f"log.{kind}"
    if kind == "parquet":
        table.to_parquet(path)
    elif kind == "xlsx":
        table.to_excel(path, index=False, startrow=rng.integers(3), startcol=rng.integers(2))
    elif kind == "csv":
        separator, decimal = [(",", "."), (";", ","), ("\t", ".")][rng.integers(3)]
        lines = table.to_csv(index=False, sep=separator, decimal=decimal).splitlines()
        for _ in range(rng.integers(3)):
            lines.insert(rng.integers(1, len(lines) + 1), rng.choice(["", separator * (table.shape[1] - 1)]))
        path.write_text(rng.choice(["", "Line 4\n\n"]) + "\n".join(lines), newline=rng.choice(["\n", "\r\n"]))
    return table if kind == "frame" else path


def check(seed, folder):
    """Whether the table was read."""
    rng = np.random.default_rng(seed)
    table, truth, causes = laid_out(rng)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*steps are absent")
            read = formats.read(stored(rng, table, folder))
    except UsageError as error:
        refusal = str(error)
    else:
        states = read.observations["observation"]
        found = Counter(
            (states[row, 0], read.actions[row, 0], None if read.terminated[row] else states[after, 0])
            for row, after in enumerate(read.successor)
            if read.usable[row]
        )
        assert (states.shape[1], found - truth, truth - found) == (2, Counter(), Counter())
        return True
    assert any(re.search(cause, refusal) for cause in causes), refusal
    return False


def test_every_layout_gives_the_true_transitions_or_names_the_cause(tmp_path, database):
    outcomes = []

    @settings(max_examples=60, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
    @given(st.integers(0, 2**32))
    def each(seed):
        outcomes.append(check(seed, tmp_path))

    each()
    assert np.mean(outcomes) > 0.8
