"""A client id, a key or a run name is shown as it is, wherever it appears."""

import html
import re
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from lightning_sac import ReplayDataModule, plots
from lightning_sac.cli import main
from lightning_sac.cli.trainer import print_results
from lightning_sac.data.formats.observations import _with_progress
from lightning_sac.utils.display import markdown_code, markdown_text
from tests.plots.test_curves import log_run
from tests.toys import fit, logs, tiny, write_indices

NAMES = ["[bold]a", ":fire:", "$x_$", "_first", "a|b", "<i>c", "`d`", "1e3", "&amp;"]


@pytest.fixture
def index_dir(tmp_path, monkeypatch):
    monkeypatch.setenv("COLUMNS", "120")
    train = {name: range(10 * n, 10 * n + 5) for n, name in enumerate(NAMES)}
    test = {name: range(10 * n + 5, 10 * n + 10) for n, name in enumerate(NAMES)}
    return write_indices(tmp_path / "splits", train=train, test=test)


def first_column(table):
    return [cell.strip() for cell in re.findall("^│(.*?)│", table, re.MULTILINE)]


def shown_cells(markdown):
    page = MarkdownIt().enable(["table", "strikethrough"]).render(markdown)
    cells = re.findall("<td.*?>(.*?)</td>", page, re.DOTALL)
    return [
        html.unescape(re.sub("</?code>", "", cell)) for cell in cells if not re.search("<(?!/?code>)", cell)
    ]


def test_in_the_tables_of_the_trainer_and_the_commands(index_dir, capsys):
    model, data = tiny(backend="eager"), ReplayDataModule(logs(), index_dir=index_dir, batch_size=8)
    run = fit(model, data, steps=1)
    (results,) = run.test(model, datamodule=data)
    assert first_column(capsys.readouterr().out) == sorted(results)
    assert {f"test/client_{name}/rows" for name in NAMES} <= results.keys()
    run.test(model, datamodule=data, verbose=False)
    assert not first_column(capsys.readouterr().out)

    print_results(results | {"own": 1.0, "test/arm/left": 2.0})
    assert set(first_column(capsys.readouterr().out)) >= {*NAMES, "own", "test/arm/left"}
    logs().save("logs")
    main(["inspect", "logs", f"--index_dir={index_dir}"])
    assert set(first_column(capsys.readouterr().out)) == set(NAMES)


def test_a_long_name_is_folded_and_not_cut(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "30")
    print_results({"x" * 50 + "end": 1.0})
    assert "".join(first_column(capsys.readouterr().out)) == "x" * 50 + "end"


def test_in_a_progress_line(capsys):
    list(_with_progress(iter([np.zeros(1)]), "[/b]:fire:", 1))
    assert "Decoding [/b]:fire:" in capsys.readouterr().err


def test_in_plots(index_dir):
    for number, name in enumerate(NAMES):
        log_run(name, {10: number}, lr=number)
    fleet, curves = plots.clients(logs(), index_dir), plots.learning_curves(*NAMES)
    for figure, texts in [
        (fleet, fleet.axes[1].get_xticklabels()),
        (curves, curves.axes[0].get_legend().texts),
    ]:
        figure.canvas.draw()
        assert {text.get_text() for text in texts} == set(NAMES)
        assert not any(text.get_parse_math() for text in texts)


def test_in_the_model_card():
    rows = [({n: [x] for n in NAMES}, [x], x, {n: [x] for n in NAMES}, True) for x in (-1.0, 0.5, 1.0)]
    fit(model := tiny(backend="eager"), ReplayDataModule(rows, batch_size=2), steps=1)
    model.metadata["env"] = "robots:_Arm_<b>"
    model.save_pretrained("model")
    card = Path("model/README.md").read_text(encoding="utf-8")
    assert set(shown_cells(card)[::3]) == set(NAMES)
    assert "<h1>Soft Actor-Critic for robots:_Arm_&lt;b&gt;</h1>" in MarkdownIt().render(card)


@given(st.text("ab1é_*~`|\\<>[]()&#;!$:.-\n", min_size=1))
def test_any_text_survives_markdown(text):
    assert shown_cells(f"|a|b|\n|-|-|\n|{markdown_text(text)}|{markdown_code(text)}|") == [text, text]
