import csv
import gzip
import json
import re
import shlex

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_sac import ReplayBuffer, UsageError, cli
from lightning_sac.data import formats
from lightning_sac.data.formats import ReadOptions

pytestmark = [pytest.mark.filterwarnings("error::UserWarning"), pytest.mark.usefixtures("database")]
OPTIONS = {"keys": ["x", "v"], "action": ["u"], "reward": "r", "episode": "run"}
ROWS = [
    ["run", "step", "x", "v", "u", "r", "terminated", "note"],
    [7, 0, 0.5, 1200.25, -0.5, 1.5, False, "ok"],
    [7, 1, 1.5, 2.25, 0.25, 2.5, False, "ok"],
    [7, 2, 2.5, 3.25, 0.75, 3.5, True, "ok"],
    [9, 0, 3.5, 4.25, -0.25, 4.5, False, "ok"],
    [9, 1, 4.5, 5.25, 0.5, 5.5, False, "ok"],
    [9, 2, 5.5, 6.25, 1.0, 6.5, False, "ok"],
]
STEPS = [
    ([0.5, 1200.25], [-0.5], 1.5, [1.5, 2.25], False),
    ([1.5, 2.25], [0.25], 2.5, [2.5, 3.25], False),
    ([2.5, 3.25], [0.75], 3.5, [2.5, 3.25], True),
    ([3.5, 4.25], [-0.25], 4.5, [4.5, 5.25], False),
    ([4.5, 5.25], [0.5], 5.5, [5.5, 6.25], False),
]
CSV = "".join(",".join(map(str, row)) + "\n" for row in ROWS)
HEADER, BODY = CSV.split("\n", 1)


def frame():
    return pd.DataFrame(ROWS[1:], columns=ROWS[0])


def steps(source, **options):
    buffer = ReplayBuffer.load(source, **OPTIONS | options)
    return [
        (
            t["observation"]["observation"].tolist(),
            t["action"].tolist(),
            t["reward"].item(),
            t["next_observation"]["observation"].tolist(),
            bool(t["terminated"]),
        )
        for t in buffer
    ]


def saved(text, name="log.csv", encoding="utf-8"):
    with open(name, "w", encoding=encoding, newline="") as file:
        file.write(text)
    return name


SPELLINGS = {
    "clean": CSV,
    "semicolons and decimal commas": CSV.replace(",", ";").replace(".", ","),
    "tabs": CSV.replace(",", "\t"),
    "a byte order mark": "\ufeff" + CSV.replace("\n", "\r\n"),
    "mixed line ends": CSV.replace("\n", "\r\n", 3),
    "capitals and spaces": HEADER.upper().replace(",", " , ") + "\n" + BODY.upper().replace(",", ", "),
    "empty rows": CSV.replace("ok\n", "ok\n\n,,,,,,,\n", 2) + "   \n",
    "a title": "Arm 3\n\n" + CSV,
    "a title from a spreadsheet": "Arm 3,,,,,,,\n,,,,,,,\n" + CSV,
    "comments": "# rate: 20\n# arm: 3\n" + CSV,
    "an index and a last separator": "".join(
        f"{i or ''},{line},\n" for i, line in enumerate(CSV.splitlines())
    ),
    "a line break in a note": "Arm 3\n" + CSV.replace("ok", '"o\nk"', 1),
    "a header as NumPy writes it": "# " + CSV,
    "a code fence": f"```csv\n{CSV}```\n",
    "units": f"{HEADER}\n-,-,m,m/s,N,,,\n{BODY}",
    "the header again": CSV.replace("\n9,0", f"\n{HEADER}\n9,0"),
    "totals": CSV + "Total,6,18,1221.5,1.75,24,,\n",
    "commas between thousands": CSV.replace("1200.25", '"1,200.25"'),
    "points between thousands": CSV.replace(",", ";").replace(".", ",").replace("1200", "1.200"),
    "accountants' signs": CSV.replace("-0.5", "(0.5)").replace("-0.25", "0.25-"),
    "full-width digits": CSV.replace("2.25", "\uff12\uff0e\uff12\uff15"),
    "minus signs": CSV.replace("-", "\N{MINUS SIGN}"),
    "spaces between thousands": CSV.replace("1200", "1\N{NO-BREAK SPACE}200"),
    "yes and no": CSV.replace("True", "Yes").replace("False", "no"),
    "episodes with names": CSV.replace("\n7,", "\nrun 9,").replace("\n9,", "\nrun 10,"),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_spellings_give_the_same_steps(spelling):
    assert steps(saved(SPELLINGS[spelling])) == STEPS


def test_each_kind_of_table():
    frame().to_parquet("log.parquet")
    frame().to_excel("log.xlsx", startrow=2, startcol=1, index=False)
    with gzip.open("log.csv.gz", "wt") as file:
        file.write(CSV)
    odd_names = saved(CSV, "log[1].CSV"), saved(CSV.replace(",", "\t"), "log.txt")
    for source in (
        "log.parquet",
        "log.xlsx",
        "log.csv.gz",
        *odd_names,
        frame(),
        frame().set_index("run"),
        frame().astype(str),
    ):
        assert steps(source) == STEPS


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.permutations(range(6)))
def test_rows_in_any_order(order):
    shuffled = frame().iloc[order]
    assert steps(shuffled, step="step") == STEPS
    buffer = ReplayBuffer.load(shuffled, **OPTIONS, step="step")
    for row, index in enumerate(order):  # An index pickle names the rows as they are stored.
        assert [buffer[i]["reward"] for i in buffer.positions([row])] == ([] if index == 5 else [1.5 + index])


def test_interleaved_episodes_need_no_step_and_the_newest_row_may_come_first():
    assert steps(frame().iloc[[3, 0, 1, 4, 5, 2]].drop(columns="step")) == STEPS
    assert steps(frame()[::-1]) == STEPS
    times = (
        frame().drop(columns="step").assign(at=pd.date_range("2026-01-01", periods=6, freq="1500ms"))[::-1]
    )
    times.to_csv("log.csv", index=False)
    assert steps(times, step="at") == steps("log.csv", step="at") == STEPS


def test_episodes_without_a_column_of_them():
    assert steps(frame().drop(columns="run"), episode=None) == STEPS
    two = pd.concat([frame().assign(robot="a"), frame().assign(robot="b")])
    assert steps(two, episode=["robot", "run"]) == 2 * STEPS
    assert steps(two) == 2 * STEPS
    twice = two.drop(columns="robot").sort_values(["run", "step"])
    assert steps(twice) == STEPS
    with pytest.raises(UsageError, match="rows 3 and 4 below the header have the same `step`"):
        steps(twice.assign(other=np.arange(12) % 2), step="step")


def test_no_transition_crosses_absent_steps_or_a_flag():
    with pytest.warns(UserWarning, match="absent from `step` after 1 of its rows, such as row 4 below"):
        assert steps(frame().assign(step=[0, 1, 2, 0, 5, 6])) == STEPS[:3] + STEPS[4:]
    assert steps(frame().assign(late=[0, 0, 0, 1, 0, 0]), truncated="late") == STEPS[:3] + STEPS[4:]


def test_final_observations():
    final = [
        *STEPS[:2],
        ([2.5, 3.25], [0.75], 3.5, [8, 9], True),
        *STEPS[3:],
        ([5.5, 6.25], [1], 6.5, [6, 7], False),
    ]
    after = {"next_x": [1.5, 2.5, 8, 4.5, 5.5, 6], "v_next": [2.25, 3.25, 9, 5.25, 6.25, 7]}
    assert steps(frame().assign(**after)) == final
    text = CSV.replace("True,ok\n", "False,ok\n7,3,8,9,,,True,\n") + "9,3,6,7,,,,\n"
    assert steps(saved(text)) == steps(saved("Title\n" + text)) == final


def test_usual_names_and_patterns():
    names = {"x": "obs_2", "v": "obs_10", "u": "action_0", "r": "Reward", "run": "episode_id"}
    table = frame().rename(columns=names).iloc[:, ::-1]
    assert (
        steps(table, **dict.fromkeys(OPTIONS))
        == steps(table, **dict.fromkeys(OPTIONS) | {"keys": "OBS_*"})
        == STEPS
    )
    vectors = frame().assign(state=list(frame()[["x", "v"]].to_numpy()))
    assert steps(vectors, keys=None) == STEPS
    read = formats.read(frame(), ReadOptions(**OPTIONS | {"keys": {"position": "x", "both": ["v", "x"]}}))
    assert {key: values[0].tolist() for key, values in read.observations.items()} == {
        "position": [0.5],
        "both": [1200.25, 0.5],
    }
    assert formats.read(frame(), ReadOptions(**OPTIONS | {"keys": "x"})).metadata.left_out == ["v"]


def test_a_late_fraction_is_not_rounded_and_whole_actions_stay_whole():
    text = "obs,action,timeout\n" + "1,2,0\n" * 30_000 + "1.5,3,1\n"
    table = formats.read(saved(text))
    assert (table.observations["observation"][-1], table.actions.dtype) == (1.5, np.int64)
    assert formats.read(saved(text + "1,0.5,0\n")).actions[-1] == 0.5
    with pytest.raises(UsageError, match="column `obs` in row 30002 below the header holds '#N/A'"):
        formats.read(saved(text + "#N/A,1,0\n"))


FAULTS = {
    CSV.replace("4.5,5.25", ",5.25"): "column `x` in row 5 below the header is empty",
    CSV.replace("5.25", "n/a"): "column `v` in row 5 below the header holds 'n/a'",
    CSV.replace("5.25", "inf"): "column `v` in row 5 below the header holds 'inf'",
    CSV.replace("\n9,1", "\n,1"): "column `run` in row 5 below the header is empty",
    CSV.replace("True", "maybe"): "column `terminated` in row 3 below the header holds 'maybe'",
    CSV.replace("1200", "1,200"): "row 1 below the header has 9 cells, and the header has 8",
    CSV[:-18]: "row 6 below the header has 4 cells",
    re.sub(
        r",([1-9])\d*\.25,", r',"\1,200",', CSV
    ): "column `v` in row 1 below the header holds '1,200'.*`decimal`",
    re.sub(r";([1-9])\d*,25;", r";\1.200;", CSV.replace(",", ";").replace(".", ",")): "'1.200'.*`decimal`",
    CSV.replace("note", "x"): "more than one column named x",
    CSV.replace(",u,", ",torque,"): "torque.*Say which to read with the option `action`",
    HEADER: "no rows below its header",
    "": "is empty",
}


@pytest.mark.parametrize("text", FAULTS, ids=list(FAULTS.values()))
def test_faults_are_named(text):
    with pytest.raises(UsageError, match=FAULTS[text]):
        steps(saved(text))


def test_the_remedies_work():
    assert steps(saved(CSV.replace("5.25", "n/a")), skip_episodes=[9]) == STEPS[:3]
    assert steps(saved(CSV.replace("1200.25", '"1,200.25"')), decimal=".") == STEPS
    assert (
        steps(saved(CSV.replace(",", ";").replace(".", ",").replace("1200", "1.200")), decimal=",") == STEPS
    )
    for encoding in ("latin-1", "utf-16"):
        with pytest.raises(UsageError, match=r"not utf-8 text.*`encoding`"):
            steps(saved(CSV.replace("ok", "20 °C"), encoding=encoding))
        assert steps("log.csv", encoding=encoding) == STEPS
    with pytest.raises(UsageError, match="has no header"):
        formats.read(saved(BODY))


def test_sheets():
    with pd.ExcelWriter("log.xlsx") as book:
        frame()[:3].to_excel(book, sheet_name="First", index=False)
        frame().to_excel(book, sheet_name="All", index=False)
    with pytest.raises(UsageError, match=r"logs on the sheets First, All.*`sheet`"):
        steps("log.xlsx")
    with pd.ExcelWriter("notes.xlsx") as book:
        pd.DataFrame(np.ones((50, 9))).to_excel(book, sheet_name="Calibration")
        frame().to_excel(book, sheet_name="Log", index=False)
    assert steps("notes.xlsx") == STEPS
    assert steps("log.xlsx", sheet="First") == STEPS[:3]
    with pytest.raises(UsageError, match=r"not a workbook. Leave out the option `sheet`"):
        steps(saved(CSV), sheet="All")


def test_inspect_suggests_options_that_work(capsys):
    cli.main(["inspect", saved(CSV.replace(",v,", ",speed (m/s),")), "--json"])
    suggested = json.loads(capsys.readouterr().out)["suggested"]
    assert suggested == {"keys": ["x", "speed (m/s)"], "action": ["u"], "reward": "r"}
    cli.main(["inspect", "log.csv"])
    flags = shlex.split(capsys.readouterr().out.splitlines()[-1])
    cli.main(["convert", "log.csv", "log.h5", *flags])
    assert steps("log.h5", **dict.fromkeys(OPTIONS)) == STEPS
    with pytest.raises(UsageError, match=r"may fit: --data.read.keys"):
        formats.read("log.csv")


def test_a_workbook_may_mix_whole_numbers_with_text_that_has_decimal_commas():
    cells = {"obs_0": ["1,5", 2.0, "3,25"], "action": [0.1, 0.2, 0.3], "terminated": [0, 0, 1], "episode": 0}
    pd.DataFrame(cells).to_excel("log.xlsx", index=False)
    assert formats.read("log.xlsx").observations["observation"][:3, 0].tolist() == [1.5, 2, 3.25]


def test_a_next_column_of_something_else_does_not_replace_the_next_rows():
    cells = {
        "obs_0": [1.0, 2, 3],
        "action": 0.5,
        "terminated": [0, 0, 1],
        "episode": 0,
        "waypoint": 1,
        "next_waypoint": 2,
    }
    assert formats.read(pd.DataFrame(cells)).successor.tolist() == [1, 2, 2]


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_NONNUMERIC, csv.QUOTE_ALL])
@pytest.mark.parametrize("dialect", [{}, {"quotechar": "'"}, {"doublequote": False, "escapechar": "\\"}])
@pytest.mark.parametrize("first_awkward", [0, 3, 30_000])
def test_any_way_of_quoting_gives_the_same_rows(quoting, dialect, first_awkward):
    rows = first_awkward + 4
    with open("log.csv", "w", newline="") as file:
        writer = csv.writer(file, quoting=quoting, **dialect)
        writer.writerow(["obs_0", "note", "action", "reward", "terminated"])
        for row in range(rows):
            note = 'a 2" gap, or more' if row >= first_awkward else "fine"
            writer.writerow([row, note, 0.5, row % 7, int(row % 2 or row == rows - 1)])
    table = formats.read("log.csv")
    assert table.rewards.tolist() == [row % 7 for row in range(rows)]
