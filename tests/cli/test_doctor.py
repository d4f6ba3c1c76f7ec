import time
from types import SimpleNamespace

import numpy as np
import pytest

from lightning_sac import cli
from lightning_sac.cli import doctor
from lightning_sac.cli.doctor import Check, checks_for, verdict
from lightning_sac.cli.run_options import _place_ranks
from lightning_sac.diagnosis import Finding

GRAPH, RIGHT = Check("update", "cuda:0", "cuda_graph"), Finding(np.array([1.0, -2.0]), "")


@pytest.mark.usefixtures("forked_python")
def test_it_reports_on_this_machine(capsys):
    cli.main(["doctor", "--only", "update", "--backends", "cpu_kernels", "--seconds", "600"])
    report = capsys.readouterr().out
    assert "torch 2." in report
    assert "| cpu | update, cpu_kernels | ok, within " in report
    assert "compiled" not in report


@pytest.mark.parametrize(
    ("outcome", "expected"),
    [
        (Finding(np.array([1.0, -2.002]), ""), "ok, within 1e-03"),
        (Finding(np.array([1.1, -2.0]), ""), "FAILED: off by 0.05"),
        (Finding(np.array([np.nan, -2.0]), ""), "FAILED: NaN"),
        (Finding(RIGHT.answer, "", expected=np.array([1.0, 2.0])), "FAILED: off by 2"),
        ("RuntimeError: no driver", "FAILED: RuntimeError: no driver"),
        (None, "not finished"),
    ],
)
def test_an_answer_is_held_to_that_of_the_cpu(outcome, expected):
    assert verdict(GRAPH, outcome, RIGHT).startswith(expected)


def test_a_failure_shows_in_the_exit_status(monkeypatch, capsys):
    monkeypatch.setattr(doctor, "run", lambda check, *_: "broken" if check.backend == "compiled" else RIGHT)
    with pytest.raises(SystemExit, match="1"):
        cli.main(["doctor"])
    assert "| cpu | update, compiled | FAILED: broken |" in capsys.readouterr().out


def test_a_check_that_hangs_is_ended():
    start = time.monotonic()
    assert doctor.run(Check("update", "cpu", "compiled"), start + 0.5, 0.1) is None
    assert doctor.run(Check("update", "cpu", "eager"), start + 99, 0.1).startswith("no answer")
    assert time.monotonic() - start < 30


def test_each_kind_of_gpu_is_checked_and_two_together():
    checks = checks_for({"cpu": "A CPU", "cuda:0": "Small", "cuda:1": "Large", "cuda:2": "Large"})
    assert [check.device for check in checks if check.backend == "cuda_graph"] == ["cuda:0", "cuda:2"]
    assert Check("two_ranks", "cuda") in checks
    assert {check.on_cpu() for check in checks} <= {*checks}


@pytest.mark.parametrize(
    ("gpus", "mac", "given", "devices", "expected"),
    [
        (1, False, "auto", 2, "cpu"),
        (0, True, "auto", "2", "cpu"),
        (0, True, "auto", 1, "auto"),
        (2, False, "auto", 2, "auto"),
        (1, False, "cuda", 2, "cuda"),
    ],
)
def test_ranks_that_outnumber_the_gpus_run_on_the_cpu(gpus, mac, given, devices, expected, monkeypatch):
    monkeypatch.setattr("torch.cuda.device_count", lambda: gpus)
    monkeypatch.setattr("torch.backends.mps.is_available", lambda: mac)
    _place_ranks(trainer := SimpleNamespace(accelerator=given, devices=devices))
    assert trainer.accelerator == expected
