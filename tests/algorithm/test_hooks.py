"""What a researcher changes in the algorithm takes effect, or the run says why not."""

import copy
import warnings
from functools import partial

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

from lightning_sac import SAC, DataSpec, LossTerm, Policy, ReplayDataModule, UsageError
from lightning_sac.algorithm import BehaviorCloning
from lightning_sac.networks import ActionHead, Actor
from tests.toys import differing, fit, last, logged, logs, seeded_fit, tiny, tiny_settings, unit_box, weights

STATES = np.random.default_rng(0).normal([60, 6, 0], [30, 3, 1], (50, 3))
QUICK = {"actor": {"delay": 1, "lr": 0.02, "norm": "none"}, "critic": {"lr": 0.02}, "offline": {"cloning": 0}}
SPEC = DataSpec.from_spaces(spaces.Box(-200, 200, (3,)), unit_box(2))


def quick(cls=SAC, steps=60, options=None, **settings):
    return seeded_fit(partial(cls, **tiny_settings(**QUICK | settings)), steps=steps, **options or {})


def towards(action, value=0.5):
    return 100 * (action - value).square().mean()


class Pulled(SAC):
    def actor_losses(self, batch, update):
        update.log("size", update.policy_mode.abs())
        return super().actor_losses(batch, update) | {"pull": towards(update.policy_mode)}


class Pull(LossTerm):
    def __init__(self, value=0.5):
        super().__init__()
        self.value = value

    def actor_losses(self, batch, update):
        return {"pull": towards(update.policy_mode, self.value)}


def test_without_an_added_loss_the_actions_are_elsewhere():
    assert abs(quick(backend="eager")(STATES).mean() - 0.5) > 0.2


@pytest.mark.parametrize(
    "settings",
    [
        {"cls": Pulled},
        {"losses": [Pull()]},
        {"losses": [Pull]},
        {"losses": [{"class_path": f"{__name__}.Pull"}]},
    ],
    ids=["subclass", "object", "class", "path"],
)
def test_an_added_actor_loss_is_minimised_and_logged(settings):
    model = quick(**settings)
    assert model(STATES).mean() == pytest.approx(0.5, abs=0.1)
    assert logged(model, "pull") < 1


@pytest.mark.parametrize(
    ("name", "hook"),
    [("_backup", "td_target"), ("_critic_loss", "critic_losses"), ("_actor_losses", "actor_losses")],
)
def test_a_private_hook_that_is_never_called_is_refused(name, hook):
    with pytest.raises(UsageError, match=rf"does not call {name}. Override {hook}"):
        quick(type("Gone", (SAC,), {name: lambda *_: None}))


@pytest.mark.parametrize("bins", [None, 51])
def test_the_critics_learn_an_own_target(bins):
    class Constant(SAC):
        def td_target(self, batch, update):
            return torch.full_like(update.reward, 1.25)

    model = quick(Constant, critic={"bins": bins, "lr": 0.03, "scale_rewards": False}, discount=0, steps=150)
    assert logged(model, "q") == pytest.approx(1.25, abs=0.05)


def test_an_own_update_of_the_targets_is_the_only_one():
    class Still(SAC):
        def update_targets(self):
            pass

    early, late = (weights(quick(Still, steps=steps).agent.target_critic) for steps in (1, 9))
    assert not differing(early, late)


class WithHead(SAC):
    def __init__(self, level=1.0, width=4, **kwargs):
        super().__init__(**kwargs)
        self.save_hyperparameters()

    def build_agent(self, spec):
        agent = super().build_agent(spec)
        self.head = nn.Sequential(
            nn.Linear(agent.width, self.hparams.width), nn.BatchNorm1d(self.hparams.width)
        )
        return agent

    def critic_losses(self, batch, update):
        error = self.head(update.features).mean() - self.hparams.level
        return super().critic_losses(batch, update) | {"head_loss": error.square()}


@pytest.mark.filterwarnings("error::UserWarning:lightning_sac")
def test_a_subclass_trains_its_head_and_gets_it_back_with_its_arguments(tmp_path):
    model = quick(WithHead, steps=150, options={"root": tmp_path}, level=-0.7, width=3)
    assert model.head[1].bias.mean().item() == pytest.approx(-0.7, abs=0.02)
    model.save_pretrained("folder")
    path = last(model.trainer)
    for loaded in (
        WithHead.load_from_checkpoint(path),
        WithHead.from_pretrained("folder"),
        copy.deepcopy(model),
    ):
        assert (loaded.hparams.level, loaded.hparams.width, loaded.settings) == (-0.7, 3, model.settings)
        assert not differing(weights(model), weights(loaded))
    assert WithHead.load_from_checkpoint(path, level=2.0).hparams.level == 2
    assert Policy.load(path)(STATES) == pytest.approx(model(STATES).numpy(), abs=1e-5)
    with (
        pytest.warns(UserWarning, match=r"trained by .*WithHead"),
        pytest.raises(UsageError, match=r"head\.0\.weight"),
    ):
        SAC.load_from_checkpoint(path)
    with pytest.warns(UserWarning, match="level was -0.7 in training"):
        fit(WithHead(width=3), ReplayDataModule(logs()), steps=151, ckpt_path=path)


def test_arguments_survive_without_save_hyperparameters_and_objects_are_asked_for(tmp_path):
    class Bare(SAC):
        def __init__(self, size, shape=None, discount=0.5, **kwargs):
            super().__init__(discount=discount, **kwargs)
            self.size, self.shape = size, shape

    path = last(quick(Bare, 1, {"root": tmp_path}, size=7, shape=abs, discount=0.8).trainer)
    with pytest.raises(UsageError, match="shape was a Python object"):
        Bare.load_from_checkpoint(path)
    loaded = Bare.load_from_checkpoint(path, shape=abs)
    assert (loaded.size, loaded.settings.discount) == (7, 0.8)


def test_with_a_spec_the_networks_exist_at_once_and_are_the_ones_that_train():
    class Sized(SAC):
        def __init__(self, **kwargs):
            super().__init__(**kwargs)
            self.width = self.agent.width

    assert Sized(spec=SPEC).width == 3
    model = WithHead(width=5, spec=SPEC)
    head, actor, before = model.head, model.agent.actor, weights(model)
    assert (head[0].out_features, model(STATES).shape) == (5, (50, 2))
    fit(model, ReplayDataModule(logs()), steps=2)
    assert (model.head, model.agent.actor, model.settings.base.kind) == (head, actor, "gaussian")
    assert not torch.equal(before["head.1.bias"], head[1].bias)


class Level(LossTerm):
    def __init__(self, level):
        super().__init__()
        self.level, self.value = level, nn.Parameter(torch.zeros(()))

    def actor_losses(self, batch, update):
        return {"level_loss": (self.value - self.level).square()}


def test_a_terms_parameters_train_in_its_phase_and_come_back_only_with_trust(tmp_path):
    model = quick(losses=[Level(9.0)], actor={"delay": 4, "lr": 0.01}, steps=8, options={"root": tmp_path})
    assert model.loss_terms[0].value.item() == pytest.approx(2 * 0.01, rel=1e-3)
    path = last(model.trainer)
    with pytest.raises(UsageError, match=r"Level.*trust"):
        SAC.load_from_checkpoint(path)
    for loaded in (
        SAC.load_from_checkpoint(path, trust=True),
        SAC.load_from_checkpoint(path, losses=[Level(9.0)]),
    ):
        assert (loaded.loss_terms[0].level, loaded.loss_terms[0].value) == (9, model.loss_terms[0].value)
    assert Policy.load(path)(STATES).shape == (50, 2)


def test_an_optimizer_of_all_parameters_gives_each_its_own_state_back(tmp_path):
    class One(WithHead):
        def configure_optimizers(self):
            return torch.optim.Adam([p for p in self.parameters() if p.requires_grad])

    def run(steps, **options):
        return quick(One, steps, options, losses=[Level(9.0)])

    path = last(run(3, root=tmp_path).trainer)
    assert not differing(weights(run(6, ckpt_path=path)), weights(run(6)))


def test_cloning_as_a_term_equals_cloning_as_a_setting():
    by_term, by_setting = (
        quick(steps=8, losses=[BehaviorCloning(0.4)]),
        quick(steps=8, offline={"cloning": 0.4}, backend="eager"),
    )
    assert not differing(weights(by_term), weights(by_setting))


def test_what_no_gradient_reaches_is_named():
    class Idle(SAC):
        def __init__(self, **kwargs):
            super().__init__(**kwargs)
            self.unused, self.misplaced = nn.Linear(1, 1), nn.Parameter(torch.ones(()))

        def actor_losses(self, batch, update):
            return super().actor_losses(batch, update) | {"stray": self.misplaced.square()}

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        quick(Idle, steps=3)
    said = " ".join(str(warning.message) for warning in caught)
    assert "The loss stray changes nothing" in said
    assert "No gradient has reached misplaced, unused.weight, unused.bias." in said


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (lambda update: update.q.mean(), "must return a dict of named scalars, not a Tensor"),
        (lambda update: {"rows": update.q[0]}, "rows must be a tensor without axes"),
        (lambda update: {"critic_loss": update.q.mean()}, "critic_loss is taken"),
    ],
)
def test_a_malformed_loss_is_named(result, message):
    class Wrong(LossTerm):
        def critic_losses(self, batch, update):
            return result(update)

    with pytest.raises(UsageError, match=message):
        quick(losses=[Wrong])


class Trunk(nn.Sequential):
    def __init__(self, inputs, outputs, width=6):
        super().__init__(
            nn.Linear(inputs, width), nn.BatchNorm1d(width), nn.Tanh(), nn.Linear(width, outputs)
        )


class Narrow(ActionHead):
    def __init__(self, actions, reach=1.0):
        super().__init__()
        self.size, self.reach = actions, reach

    def mode(self, output):
        return self.reach * output.tanh()

    def sample(self, output, noise):
        return self.mode(output) + 0.01 * noise, -noise.square().sum(1)


def test_own_trunks_and_heads_train_and_ship(tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    actor = {"class_path": Trunk, "head": {"class_path": Narrow, "init_args": {"reach": 0.1}}}
    critic = {"class_path": Trunk, "init_args": {"width": 5}, "num_critics": 3}
    early, model = (
        seeded_fit(partial(SAC, actor=actor, critic=critic), steps=n, root=tmp_path) for n in (1, 9)
    )
    trunks = [name for name, _ in model.named_parameters() if ".mlp." in name and name.endswith("3.weight")]
    assert len(trunks) == 7
    assert set(trunks) <= set(differing(weights(early), weights(model)))
    assert not torch.equal(*(member[0].weight for member in model.agent.critic.mlp[:2]))
    assert model(STATES).abs().max() <= 0.11
    with pytest.raises(UsageError, match=r"Trunk.*trust"):
        Policy.load(last(model.trainer))
    Policy.load(last(model.trainer), trust=True).export("policy.onnx")
    (actions,) = onnxruntime.InferenceSession("policy.onnx").run(None, {"observation": np.float32(STATES)})
    assert actions == pytest.approx(model(STATES).numpy(), abs=1e-5)


def test_settings_that_an_own_trunk_does_not_use_are_named():
    with pytest.warns(UserWarning, match=r"do not apply to a class of your own: critic.hidden\."):
        tiny(critic={"class_path": Trunk}, spec=SPEC)
    with pytest.raises(UsageError, match=r"must return \(2, 4\), not \(2, 3\)"):
        SAC(actor={"class_path": nn.Identity}, spec=SPEC)


def test_an_actor_from_build_agent_ships_through_to_policy_and_is_never_rebuilt_as_ours(tmp_path):
    class Mirrored(Actor):
        def output(self, features):
            return -super().output(features)

    class Replaced(SAC):
        def build_agent(self, spec):
            agent = super().build_agent(spec)
            agent.actor = Mirrored(agent.width, spec.action_size, self.settings.actor)
            return agent

    model = quick(Replaced, steps=5, options={"root": tmp_path})
    assert model.to_policy()(STATES) == pytest.approx(model(STATES).numpy(), abs=1e-5)
    with pytest.raises(UsageError, match="changed in build_agent"):
        Policy.load(last(model.trainer))


class Smooth(LossTerm):
    def __init__(self, weight):
        super().__init__()
        self.weight = weight

    def actor_losses(self, batch, update):
        gap = (update.mode_at(update.observation) - update.mode_at(update.next_observation)).square().mean()
        update.log("gap", gap)
        update.log("weight", self.weight)
        return {"smooth_loss": self.weight * gap}


@pytest.mark.parametrize("encoder", [{}, {"encode_states": True}, {"encode_states": True, "shared": False}])
def test_mode_at_trains_the_actor_and_changes_nothing_at_a_weight_of_zero(encoder):
    plain, idle, smooth = (
        seeded_fit(
            lambda terms=terms: tiny(losses=terms, encoder=encoder, backend="eager", base={"kind": "none"}),
            steps=12,
        )
        for terms in ([], [Smooth(0)], [Smooth(1e4)])
    )
    assert not differing(weights(plain), weights(idle))
    assert logged(smooth, "gap") < logged(idle, "gap")
    assert logged(smooth, "weight") == 1e4
