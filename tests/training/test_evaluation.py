import numpy as np
import pytest
from torch import nn

from lightning_sac.networks import GaussianHead
from lightning_sac.networks.numpy_policy import NumpyPolicy
from lightning_sac.training.evaluation import scoring_policy
from tests.toys import Spot, fit, online, tiny


@pytest.mark.parametrize("precision", ["32-true", "64-true"])
def test_the_scoring_policy_acts_as_the_agent(precision):
    model = tiny(backend="eager")
    fit(model, online(), steps=20, precision=precision, limit_val_batches=0)
    observation = {"observation": np.random.default_rng(0).uniform(0, 5, (10, 2)).astype(np.float32)}
    policy = scoring_policy(model.agent, 10)
    for _ in range(2):
        np.testing.assert_allclose(policy(observation), model.agent.act(observation), atol=1e-5)
    assert isinstance(policy.act, NumpyPolicy)


def test_it_follows_an_edit_to_the_policys_code(monkeypatch):
    model, observation = tiny(backend="eager"), {"observation": np.ones((1, 2), np.float32)}
    fit(model, online(), steps=1, limit_val_batches=0)
    mode = GaussianHead.mode
    monkeypatch.setattr(GaussianHead, "mode", lambda head, output: mode(head, output) + 0.1)
    policy = scoring_policy(model.agent, 1)
    for _ in range(2):
        np.testing.assert_array_equal(policy(observation), model.agent.act(observation))


@pytest.mark.parametrize("change", ["hook", "patch", "layer", "camera", "many rows"])
def test_any_other_agent_acts_itself(change):
    model = tiny(backend="eager")
    fit(model, online(Spot) if change == "camera" else online(), steps=1, limit_val_batches=0)
    if change == "hook":
        model.agent.actor.register_forward_hook(lambda module, inputs, action: -action)
    if change == "patch":
        model.agent.act = lambda observation: 0
    if change == "layer":
        model.agent.actor.mlp.output = nn.Sequential(model.agent.actor.mlp.output, nn.Tanh())
    assert scoring_policy(model.agent, 10_000 if change == "many rows" else 10) == model.agent.act
