"""What holds a policy near its data, and going online from there."""

import math
import warnings

import lightning
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lightning_sac import SAC, Policy, ReplayBuffer, ReplayDataModule, UsageError, losses
from tests.toys import Counter, differing, fit, last, logs, tiny, weights


def bandit(spread, center=-0.5):
    """One step, whose reward is the action. So every critic's slope points away from the data."""
    rng, buffer = np.random.default_rng(0), ReplayBuffer(500)
    for state in rng.normal(size=(500, 2)).astype(np.float32):
        action = rng.uniform(center - spread, center + spread, 1).astype(np.float32)
        buffer.add(state, action, action.item(), state, True, False)
    return buffer


def chosen_action(dataset, steps=400, **offline):
    torch.manual_seed(0)
    model = tiny(offline=offline, actor={"lr": 1e-2, "delay": 1}, critic={"lr": 1e-2})
    fit(model, ReplayDataModule(dataset, batch_size=64, action_low=-1, action_high=1), steps=steps)
    return model(np.random.default_rng(1).normal(size=(50, 2))).mean().item(), model


def test_adaptive_cloning_stays_near_narrow_data_and_leaves_broad_data_behind():
    narrow, broad = bandit(0.1), bandit(1, center=0)
    action, model = chosen_action(narrow, cloning=5, adaptive=True)
    assert action == pytest.approx(-0.5, abs=0.2)
    assert model.last_metrics["cloning_weight"] == pytest.approx(5)
    action, model = chosen_action(broad, cloning=5, adaptive=True)
    assert action > 0.7
    assert model.last_metrics["cloning_weight"] == 0
    assert chosen_action(narrow, cloning=0)[0] > -0.2
    assert chosen_action(broad, cloning=5)[0] < 0.4


def test_cql_lowers_the_values_of_actions_that_the_data_lacks():
    states, gaps = np.random.default_rng(1).normal(size=(50, 2)), []
    for weight in (0, 5):
        _, model = chosen_action(bandit(0.1), steps=100, cloning=0, cql=weight)
        inside, outside = (model.q_values(states, np.full((50, 1), a)).mean() for a in (-0.5, 0.5))
        gaps.append(outside - inside)
    assert gaps[1] < min(gaps[0], 0) - 0.1


@pytest.mark.parametrize(
    ("offline", "env", "expected"),
    [
        ({}, None, (False, 0.5)),
        ({"adaptive": True}, None, (True, 0.07)),
        ({}, Counter, (False, 0)),
        ({"cloning": 0.4}, None, (False, 0.4)),
        ({"cloning": 0}, None, (False, 0)),
        ({"cql": 1}, None, (False, 0)),
        ({"adaptive": True}, Counter, (True, 0.07)),
    ],
)
def test_the_cloning_loss_follows_the_data_and_the_settings(offline, env, expected):
    model = tiny(offline=offline)
    fit(model, ReplayDataModule(bandit(0.1), env, random_steps=4, batch_size=4), steps=1)
    assert (model.settings.offline.adaptive, model.settings.offline.cloning) == expected
    assert (model.agent.behavior is not None) == expected[0]


@pytest.mark.parametrize(
    ("deviations", "expected"),
    [([0.58], 0), ([0.58, 0.58, 0.58], 0), ([0.1], 1), ([0.2875], 0.5), ([0.3, 0.3], 1), ([0.01, 2], 1)],
)
def test_narrowness_follows_the_share_of_actions_that_is_covered(deviations, expected):
    assert losses.narrowness(torch.tensor([deviations]).log()).item() == pytest.approx(expected, abs=1e-5)


@given(st.lists(st.floats(-3, 0.5), min_size=1, max_size=6), st.floats(0, 2))
def test_broader_data_is_never_cloned_more(log_std, more):
    narrow, broad = (losses.narrowness(torch.tensor([log_std]) + extra) for extra in (0, more))
    assert 0 <= broad <= narrow <= 1


def test_the_losses_match_hand_calculations():
    action, data, q = torch.tensor([[0.5, 0.0]]), torch.tensor([[0.0, 1.0]]), torch.tensor([-4.0])
    assert losses.cloning_loss(action, data, q, torch.tensor(0.0)) == 2.5
    assert losses.cloning_loss(action, data, q, torch.tensor(8.0)) == 5
    values = torch.tensor([[[1.0], [1.0]], [[0.0], [0.5 * math.log(3)]]])
    assert losses.conservative_loss(values, torch.tensor(0.5)).item() == pytest.approx(0.5 * math.log(2 * 4))


class Weights(lightning.Callback):
    def __init__(self):
        self.seen = []

    def on_train_batch_end(self, trainer, pl_module, *_):
        self.seen.append(float(pl_module.last_metrics["cloning_weight"]))


def test_going_online_keeps_the_restraint_then_lets_it_fade_and_never_acts_at_random(tmp_path):
    model = tiny(offline={"cloning": 50.0}, actor={"delay": 1, "std": 0.01, "lr": 1e-2})
    bounds = {"action_low": -1, "action_high": 1, "batch_size": 16}
    path = last(fit(model, ReplayDataModule(bandit(0.05), **bounds), tmp_path, steps=150))
    env, seen = Counter(length=2), Weights()
    env.observation_space = type(env.observation_space)(-9, 9, (2,))
    data = ReplayDataModule(bandit(0.05), lambda: env, random_steps=4, **bounds)
    run = fit(
        SAC(offline={"fade_steps": 10}),
        data,
        steps=158,
        ckpt_path=path,
        callbacks=[seen],
        limit_val_batches=0,
    )
    assert seen.seen == pytest.approx([500 / (10 + steps) for steps in range(5, 13)])
    assert [optimizer.param_groups[0]["lr"] for optimizer in run.optimizers] == [2e-3, 1e-2 / 4]
    assert np.ravel(env.actions[:4]) == pytest.approx([-0.5] * 4, abs=0.2)


def test_what_has_faded_stays_so_with_a_new_buffer(tmp_path):
    def data():
        return ReplayDataModule(env=Counter, random_steps=2, batch_size=4)

    model, seen = tiny(offline={"cloning": 10.0, "fade_steps": 10}, actor={"delay": 1}), Weights()
    path = last(fit(model, data(), tmp_path, steps=3, callbacks=[seen]))
    fit(SAC.load_from_checkpoint(path), data(), steps=2, callbacks=[seen])
    assert seen.seen == pytest.approx([100 / (10 + steps) for steps in range(3, 8)])


def test_going_online_with_decayed_rates_is_pointed_out(tmp_path):
    path = last(
        fit(tiny(schedule={"updates": 2}), ReplayDataModule(bandit(0.1), eval_env=Counter), tmp_path, 2)
    )
    with pytest.warns(UserWarning, match="schedule.updates null"):
        fit(SAC(), ReplayDataModule(env=Counter, random_steps=4), steps=3, ckpt_path=path)


def test_the_weight_may_change_on_resume_but_not_whether_it_adapts(tmp_path):
    path = last(fit(tiny(offline={"adaptive": True}), ReplayDataModule(logs()), tmp_path, steps=2))
    model = SAC(offline={"cloning": 0.5})
    fit(model, ReplayDataModule(logs()), steps=4, ckpt_path=path)
    assert (model.settings.offline.adaptive, model.settings.offline.cloning) == (True, 0.5)
    with pytest.raises(UsageError, match=r"offline\.adaptive from True to False"):
        fit(SAC(offline={"adaptive": False}), ReplayDataModule(logs()), steps=4, ckpt_path=path)
    assert not any("behavior" in name for name in Policy.load(path)._to_saved().weights)


@pytest.mark.parametrize("offline", [{"adaptive": True}, {"cql": 1.0}])
def test_a_resumed_run_equals_an_unbroken_one(tmp_path, offline):
    def run(steps, root=None, ckpt_path=None):
        torch.manual_seed(0)
        data = ReplayDataModule(bandit(0.1), batch_size=8, action_low=-1, action_high=1)
        return fit(tiny(offline=offline), data, root, steps, ckpt_path)

    resumed = run(9, ckpt_path=last(run(5, tmp_path)))
    assert not differing(weights(resumed.lightning_module), weights(run(9).lightning_module))


@pytest.mark.parametrize(("bias", "warns"), [(-2000, True), (-20, False), (20, True)])
def test_values_that_the_rewards_do_not_allow_give_one_warning(bias, warns):
    class Shift(lightning.Callback):
        def on_train_start(self, trainer, pl_module):
            pl_module.agent.critic.mlp.output.bias.data.fill_(bias)

    model = tiny(critic={"bins": None, "scale_rewards": False, "lr": 0})
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fit(model, ReplayDataModule(bandit(0.1)), steps=102, callbacks=[Shift()], log_every_n_steps=1)
    found = [str(warning.message) for warning in caught if "diverging" in str(warning.message)]
    assert len(found) == warns
    assert all("allow only -59.9" in message or "allow only -60" in message for message in found)
