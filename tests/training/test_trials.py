"""Trials on a budget, and the commands that judge a stored model."""

import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lightning_sac import ReplayDataModule, UsageError, rank
from lightning_sac.cli import _spelled, main
from lightning_sac.training.trials import run_trials
from lightning_sac.utils.intervals import mean_interval, student_t
from tests.heated import READ, room_logs
from tests.toys import fit, last, online, tiny


def noisy(means, rng, noise=1.0):
    """The seed decides most of a return, as a start does."""
    return [lambda seed, mean=mean: mean + 100 * np.sin(seed) + rng.normal(0, noise) for mean in means]


@pytest.mark.parametrize(("freedom", "tabled"), [(1, 6.314), (2, 2.920), (9, 1.833), (1000, 1.646)])
def test_the_quantiles_are_the_tabled_ones(freedom, tabled):
    assert student_t(0.95, freedom) == pytest.approx(tabled, abs=2e-3)
    assert mean_interval([1, 2, 3]) == pytest.approx((2, 2 - 2.92 / 3**0.5, 2 + 2.92 / 3**0.5), abs=1e-3)


@given(st.integers(1, 20), st.integers(0, 80), st.booleans())
def test_it_keeps_the_budget_and_without_noise_finds_the_best(count, spare, has_controller):
    means, budget = np.random.default_rng(count).permutation(count).tolist(), count + spare + 14
    players = noisy(means + [-1] * has_controller, np.random.default_rng(0), 0)
    trials = run_trials([*means, "pid"], players, budget, has_controller)
    assert budget - 2 < sum(trial.episodes for trial in trials) <= budget
    assert [trial.model for trial in trials] == sorted(means, reverse=True) + ["pid"] * has_controller
    assert [trial.lead for trial in trials] == pytest.approx(range(len(players)))


@pytest.mark.parametrize("has_controller", [False, True])
def test_equal_policies_are_seldom_told_apart_and_a_clear_lead_is(has_controller):
    rng = np.random.default_rng(0)

    def share(lead):
        means = [lead] + [0] * (3 + has_controller)
        found = (run_trials(range(5), noisy(means, rng), 30, has_controller) for _ in range(150))
        return np.mean(
            [any(t.clear for t in trials if t.model == 4 or not has_controller) for trials in found]
        )

    assert share(0) < 0.09
    assert share(8) > 0.85


def test_the_present_controller_comes_first_if_it_does_better_and_a_small_budget_is_refused():
    players = noisy([0, 1, 9], np.random.default_rng(0), 0.1)
    trials = run_trials("abc", players, 12, True)
    assert [trial.model for trial in trials] == ["c", "b", "a"]
    assert trials[0].clear
    with pytest.raises(UsageError, match="at least 8 episodes, not 7"):
        run_trials("abc", players, 7, True)


def test_the_commands_try_models_in_the_environment_of_their_run(tmp_path, capsys):
    data = online("Pendulum-v1", gym={"max_episode_steps": 3})
    paths = [last(fit(tiny(max_change=x), data, tmp_path / str(x), steps=1)) for x in (None, 0.5)]
    Path("present.py").write_text("class Idle:\n    def __call__(self, x): return [0.0]\n")
    command = ["rank", *paths, "--env=Pendulum-v1", "--episodes=10", "--controller=present:Idle"]
    capsys.readouterr()
    main([*command, "--json"])
    trials = {trial["model"]: trial for trial in json.loads(capsys.readouterr().out)}
    assert sorted(trial["episodes"] for trial in trials.values()) == [2, 3, 5]
    assert trials.keys() == {*paths, "present:Idle"}
    assert all(-50 < trial["value"] < 0 for trial in trials.values())
    main(command)
    assert capsys.readouterr().out.endswith("present:Idle.\n")
    main(["rank", paths[0], "--env=Pendulum-v1", "--episodes=6", f"--controller={paths[0]}"])
    assert capsys.readouterr().out.endswith(f"{paths[0]} is within noise of {paths[0]}.\n")
    main(["collect", "logs.h5", "--env=Pendulum-v1", "--steps=100"])
    main(["report", paths[1], "--dataset=logs.h5", "--env=Pendulum-v1", "--episodes=3"])
    page = Path("report.html").read_text(encoding="utf-8")
    assert "In the environment" in page
    assert "too short for a model of the plant" in page


def test_logs_are_read_with_the_checkpoints_options_and_each_ones_history(tmp_path):
    room_logs(300).to_csv("room.csv", index=False)
    read = READ | {"reward": "tests.heated:reward"}
    runs = [
        fit(
            tiny(base={"kind": "none"}),
            ReplayDataModule("room.csv", read=read, history=h),
            tmp_path / str(h),
            1,
        )
        for h in (1, 4, 2)
    ]
    paths = [*map(last, runs)]
    with pytest.raises(UsageError, match="importing that runs its code"):
        rank(paths, "room.csv", updates=2)
    assert {found.model for found in rank(paths, "room.csv", updates=2, trust=True)} == {*paths}
    assert len(rank(paths, "room.csv", updates=2, read={"reward": READ["reward"]})) == 3


def test_a_stored_cost_function_is_imported_only_with_trust(tmp_path):
    room_logs(100).assign(reward=1.5).to_csv("room.csv", index=False)
    read = READ | {"reward": None, "costs": {"hot": "tests.heated:too_hot"}}
    path = last(fit(tiny(base={"kind": "none"}), ReplayDataModule("room.csv", read=read), tmp_path, 1))
    with pytest.raises(UsageError, match=r"read\.costs\.hot is tests\.heated:too_hot"):
        ReplayDataModule.load_from_checkpoint(path)


@pytest.mark.parametrize("words", ["--trust", "--trust true", "--trust=true", "--trust True"])
def test_a_switch_is_spelled_alike_in_all_commands(words):
    assert _spelled([*words.split(), "last"], bare=True) == ["--trust", "last"]
    assert _spelled([*words.split(), "--x"], bare=False)[0].lower() == "--trust=true"
    assert _spelled(["--trust", "false", "last"], bare=True) == ["last"]
