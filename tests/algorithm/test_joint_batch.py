"""What the critics are given when batch statistics make them see (s, a) and (s', a') together."""

import pytest
import torch
from torch import nn

from lightning_sac import DataSpec
from lightning_sac.algorithm.update import Draws, Update
from lightning_sac.core.batch import Batch
from tests.toys import tiny, unit_box

STATE, NEXT_STATE = torch.tensor([[1.0], [2.0]]), torch.tensor([[3.0], [5.0]])


class Gain(nn.Module):
    """Twice the observation, at first."""

    def __init__(self, features):
        super().__init__()
        self.gain = nn.Parameter(torch.tensor(2.0))

    def forward(self, observation):
        return self.gain * observation["observation"]


def features_given(target, norm="batch"):
    """The agent, and the features that its critics and its target critics get in one update."""
    spec = DataSpec.from_spaces(unit_box(1), unit_box(1))
    agent = tiny(spec=spec, encoder={"class_path": Gain, "target": target}, critic={"norm": norm}).agent
    if target:
        agent.target_encoder.gain.fill_(7)
    given = []
    for critic in (agent.target_critic, agent.critic):
        critic.register_forward_pre_hook(lambda _, inputs: given.append(inputs[0].flatten()))
    ends = torch.zeros(2, dtype=torch.bool)
    batch = Batch({"observation": STATE}, STATE * 0, torch.zeros(2), {"observation": NEXT_STATE}, ends, ends)
    Update(agent, batch, 0.9, Draws(torch.zeros(2, 2, 1))).evaluate_critics()
    return agent, given[1], given[0]


@pytest.mark.parametrize(
    ("target", "norm", "live", "targets"),
    [
        (True, "batch", [2, 4, 6, 10], [7, 14, 21, 35]),
        (False, "batch", [2, 4, 6, 10], [2, 4, 6, 10]),
        (True, "layer", [2, 4], [21, 35]),
        (False, "layer", [2, 4], [6, 10]),
    ],
)
def test_each_critic_gets_all_its_features_from_its_own_encoder(target, norm, live, targets):
    assert [features.tolist() for features in features_given(target, norm)[1:]] == [live, targets]


@pytest.mark.parametrize(
    ("target", "expected"),
    [
        # Straight through: each row of s' hands its gradient to its own row of s.
        (False, (1 + 100) * 1 + (10 + 1000) * 2),
        (True, 1 * 1 + 10 * 2 + 100 * 3 + 1000 * 5),
    ],
)
def test_the_gradient_of_the_next_features_reaches_the_encoder(target, expected):
    agent, features, _ = features_given(target)
    features.backward(torch.tensor([1.0, 10, 100, 1000]))
    assert agent.encoder.gain.grad == expected
