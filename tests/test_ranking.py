"""`rank` against values that are known."""

import json

import numpy as np
import pytest

from lightning_sac import SAC, ReplayBuffer, UsageError, cli, rank
from tests.extensions.bases.support import SPEC, half_of_first, learned, pushes
from tests.toys import last, logs


def constant(action):
    return SAC(base={"policy": lambda _: [action], "scale": 0.0}, spec=SPEC).to_policy()


def endless(low, high):
    """The reward is the action, and only time ends an episode."""
    rng, buffer = np.random.default_rng(0), ReplayBuffer(1000)
    for row in range(1000):
        action = rng.uniform(low, high, 1).astype(np.float32)
        state = rng.uniform(-1, 1, 2).astype(np.float32) if row % 20 == 0 else state  # noqa: F821
        buffer.add(state, action, action.item(), state, False, row % 20 == 19)
    return buffer


def test_it_finds_the_values_of_constant_policies():
    policies = [constant(action) for action in (0.0, 0.6, -0.5)]
    found = rank(policies, endless(-1, 1), discount=0.5, updates=200)
    assert [policies.index(estimate.model) for estimate in found] == [1, 0, 2]
    assert [estimate.value for estimate in found] == pytest.approx([1.2, 0, -1], abs=0.1)
    assert all(e.low < e.value < e.high and e.covered == 1 for e in found)


def test_a_policy_that_leaves_the_logs_is_not_believed():
    inside, outside = constant(0.0), constant(0.9)
    found = rank([outside, inside], endless(-0.05, 0.05), updates=150)
    assert [(estimate.model, estimate.covered) for estimate in found][1:] == [(outside, 0)]


def test_the_command_prints_a_table_or_json(tmp_path, capsys):
    (dataset := pushes(lambda _, rng: rng.uniform(-1, 1))).save("logs.h5")
    paths = [last(learned(dataset, steps, tmp_path / str(steps)).trainer) for steps in (1, 200)]
    command = ["rank", *paths, "--dataset=logs.h5"]
    capsys.readouterr()
    cli.main([*command, "--updates=100", "--json"])
    assert [row["model"] for row in json.loads(capsys.readouterr().out)] == paths[::-1]
    cli.main([*command, "--updates=1"])
    assert "90% interval" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("dataset", "message"),
    [
        (lambda: pushes(lambda state, _: half_of_first(state), rewarded=False), "rank needs rewards"),
        (lambda: pushes(lambda state, _: half_of_first(state), rows=9), "50 rows or more"),
        (logs, r"trained on observation \(2,\)"),
    ],
)
@pytest.mark.filterwarnings("error::UserWarning")
def test_logs_that_cannot_rank_are_refused(dataset, message):
    with pytest.raises(UsageError, match=message):
        rank([constant(0.0)], dataset())
