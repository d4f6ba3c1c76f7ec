"""The benchmarks' clock, files and processes."""

import re
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from harness import runner
from harness.command import Bench
from harness.learners import describe
from harness.protocol import Budget, Judge, mean_return
from harness.records import append, claim, only_cpu, read, runs_by_cpu


def judged(budget, step_seconds, returns):
    """The curve of a run on a pretended clock, on which each evaluation takes 1,000 seconds."""
    now, returns = [500.0], iter(returns)

    def score(_):
        now[0] += 1000
        return next(returns)

    judge = Judge(score, budget, start=500.0, now=lambda: now[0])
    for step, seconds in enumerate(step_seconds, start=1):
        now[0] += seconds
        if not judge.goes_on(step, act=None):
            return judge.curve
    raise AssertionError("The run was not stopped.")


def test_evaluations_fall_on_fixed_marks_and_off_the_clock():
    # The steps end at 24, 28, 32, 36 and 40 seconds.
    curve = judged(Budget(40), [24, 4, 4, 4, 4, 4], [1, 2, 3])
    assert curve == [(10, 1, 1), (20, 1, 1), (30, 3, 2), (40, 5, 3)]


@pytest.mark.parametrize(
    ("returns", "end"),
    [([9] * 9, 40), ([0, 0, 9, 9, 9, 9, 9], 50), ([0] * 9, 70)],
    ids=["early", "late", "never"],
)
def test_a_run_goes_on_past_the_cap_only_until_its_target(returns, end):
    assert judged(Budget(40, target=9, longest=70), [10] * 9, returns)[-1][0] == end


def test_a_budget_of_steps_ends_between_marks():
    assert judged(Budget(10, steps=3), [6] * 9, [1, 2]) == [(10, 2, 1), (18, 3, 2)]


def test_episodes_of_unequal_length_are_each_played_once():
    def env(steps):
        return gym.wrappers.TransformReward(gym.make("Pendulum-v1", max_episode_steps=steps), lambda _: 1)

    assert mean_return(lambda batch: np.zeros((len(batch), 1)), [env(2), env(7)]) == 4.5


@pytest.mark.parametrize(("env", "discount"), [("Pendulum-v1", 0.975), ("MountainCarContinuous-v0", 0.99)])
def test_a_peer_gets_our_discount_and_warm_up(env, discount):
    settings = describe("sb3-small", env)["settings"]
    assert (settings["gamma"], settings["learning_starts"]) == (discount, 1000)


def test_a_run_has_one_owner_at_a_time(tmp_path):
    path = tmp_path / "runs.csv"
    with claim(path, 1) as first, claim(path, 1) as second, claim(path, 2) as other:
        assert (first, second, other) == (True, False, True)
    with claim(path, 1) as later:
        assert later


def test_rows_of_other_columns_or_cpus_are_refused(tmp_path):
    append(path := tmp_path / "runs.csv", {"seed": 1, "cpu": "A"})
    append(path, {"seed": 2, "cpu": "B"})
    with pytest.raises(SystemExit, match="has the columns"):
        append(path, {"cpu": "A"})
    with pytest.raises(SystemExit, match="A and B"):
        only_cpu(read(path))


def test_the_learners_on_one_task_and_seed_share_a_cpu():
    def rows(*runs):
        return [dict(zip(("learner", "env", "seed", "cpu"), run, strict=True)) for run in runs]

    assert runs_by_cpu(rows("ax1A", "ax1A", "bx1A", "ax2B", "ay1B", "by1B")) == {"A": 2, "B": 3}
    with pytest.raises(SystemExit, match="A and B"):
        runs_by_cpu(rows("ax1A", "bx1B"))


def test_a_worker_runs_the_frozen_code_and_refuses_any_other(tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "7")
    cores, variable = runner.allowed_cores()[:1], {"key": "OMP_NUM_THREADS"}
    with runner.frozen() as code:
        assert runner.call("os:getenv", variable, code, cores) == "1"
        assert runner.call("os:getenv", variable, code, cores, threads=None) is None
        (code.folder / "lightning_sac").rename(tmp_path / "moved")
        with pytest.raises(runner.RunFailed, match="would not be imported"):
            runner.call("os:getenv", variable, code, cores)


@pytest.mark.parametrize(("resumes", "values"), [(True, ["1", "2"]), (False, ["2", "2"])])
def test_a_part_resumes_or_replaces_its_file(resumes, values, tmp_path):
    path = tmp_path / "runs.csv"
    append(path, {"seed": 0, "value": 1, "revision": "", "cpu": ""})
    with Bench(path, runner.allowed_cores(), resumes) as bench:
        for seed in (0, 1):
            bench.run({"seed": seed}, "builtins:dict", {"value": 2})
        bench.run({"seed": 2}, "builtins:missing", {})
    assert ([row["value"] for row in read(path)], bench.failures) == (values, 1)


def test_the_docs_name_only_commands_that_exist():
    pages = [runner.ROOT / "README.md", runner.ROOT / "Makefile", *runner.ROOT.glob("docs/*.md")]
    commands = re.findall(
        r"(benchmarks/[a-z_]+\.(?:py|sh))(?: ([a-z]+))?", "\n".join(map(Path.read_text, pages))
    )
    assert commands
    for script, part in commands:
        text = (runner.ROOT / script).read_text()
        assert not part or re.search(rf"def {part}\(\s*bench", text), (script, part)
