"""Limits on costs and on changes, and smoothness."""

import shutil

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_sac import SAC, Policy, ReplayDataModule, UsageError
from lightning_sac.extensions.limits import training
from tests.export.test_c import Compiled, shaken
from tests.heated import READ, room_logs
from tests.toys import Sampled, differing, fit, last, online, seeded_fit, tiny, unit_box, weights

MOST, ACTIONS = np.array([0.3, 7.0]), gym.spaces.Box(np.float32([-1, 270]), np.float32([1, 330]))


def jumpy():
    return Sampled(unit_box(3), ACTIONS)


class Push(gym.Env):
    """Each step pays the action, and costs half of one more than it."""

    observation_space, action_space = unit_box(1), unit_box(1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.np_random.uniform(-1, 1, 1).astype(np.float32), {}

    def step(self, action):
        push = float(action[0])
        return self.reset()[0], push, False, False, {"cost": (push + 1) ** 2 / 4, "free": 0.0}


def pushing(**options):
    return online(Push, **{"gym": {"max_episode_steps": 10}, "batch_size": 64, "random_steps": 200} | options)


@pytest.mark.parametrize("options", [{}, {"base": {"policy": lambda _: np.array([1, 330])}}])
def test_no_stored_action_moves_further_in_the_warm_up_or_later(options):
    fit(tiny(max_change=MOST.tolist(), **options), data := online(jumpy, random_steps=60), steps=60)
    table = data.replay.recording()
    moves = np.abs(np.diff(table.actions.astype(float), axis=0))[table.followed[:-1]]
    assert (moves <= MOST).all()
    assert (moves.max(0) > 0.9 * MOST).all()


def test_the_critics_take_the_place_in_the_allowed_range():
    fit(model := tiny(max_change=MOST.tolist()), data := online(jumpy), steps=1)
    observation = {"observation": torch.zeros(1, 2, 3), "previous_actions": torch.tensor([[[0.9, 300.0]]])}
    output = model.agent.to_output(observation, torch.tensor([[1.0, 296.5]]))
    np.testing.assert_allclose(output, [[1, -0.5]], atol=1e-3)
    np.testing.assert_allclose(model.agent.to_actions(observation, -output), [[[0.6, 303.5]]], atol=1e-2)
    assert data.history == 2


@pytest.fixture(scope="module", params=["alone", "under a base"])
def exports(request, tmp_path_factory):
    """Each makes a new function from an observation to an action."""
    folder, loops = tmp_path_factory.mktemp("exports"), [{"reading": 0, "kp": 50, "ki": 5}] * 2
    base = {} if request.param == "alone" else {"pid": loops}
    torch.manual_seed(0)
    fit(model := tiny(max_change=MOST.tolist(), base=base), online(jumpy, history=3), steps=1)
    shaken(model)
    model.agent.actor.mlp.output.weight.data *= 30
    for name in ("policy.onnx", "policy.pt2", "policy"):
        model.to_policy().export(folder / name)
    policy, session = Policy.load(folder / "policy"), onnxruntime.InferenceSession(folder / "policy.onnx")
    program = torch.export.load(folder / "policy.pt2").module()

    def with_history(graph):
        states, actions = [], [policy.spec.blank_action] * 2

        def act(state):
            states.extend([state] * (1 if states else 3))
            actions.append(graph(np.float32([states[-3:]]), np.float32([actions[-2:]]))[0])
            return actions[-1]

        return act

    def run_onnx(*inputs):
        return session.run(None, dict(zip(policy.spec.observations, inputs, strict=True)))[0]

    players = {
        "safetensors": lambda: policy.reset() or policy,
        "sampled": lambda: policy.reset() or (lambda state: policy(state, deterministic=False)),
        "onnx": lambda: with_history(run_onnx),
        "pt2": lambda: with_history(lambda *inputs: program(*map(torch.from_numpy, inputs)).numpy()),
    }
    if shutil.which("gcc"):
        compiled = Compiled(policy, folder)
        players["c"] = lambda: compiled.reset() or compiled
    return players


readings = st.lists(st.floats(-1e6, 1e6, width=32), min_size=3, max_size=3)


@settings(max_examples=25)
@given(st.lists(readings, min_size=2, max_size=25))
def test_no_export_ever_moves_further(exports, episode):
    for name, new in exports.items():
        act = new()
        actions = np.array([[0, 270], *(act(np.float32(state)) for state in episode)], float)
        assert (np.abs(np.diff(actions, axis=0)) <= MOST).all(), name
        assert np.ptp(actions, axis=0).any(), name


@pytest.mark.parametrize("bad", [np.nan, np.inf, 3e38])
def test_a_graph_keeps_the_bound_on_a_bad_reading(exports, bad):
    for name in ("onnx", "pt2"):
        act = exports[name]()
        actions = np.array([act(np.float32([x, -x, x])) for x in (*[-1] * 9, bad, bad, -bad, 1)], float)
        assert (np.abs(np.diff(actions, axis=0)) <= MOST).all()


def test_a_policy_keeps_the_bound_across_a_reading_that_overflows():
    fit(model := tiny(max_change=1.0, normalization={"default": "none"}), online(jumpy), steps=1)
    policy = shaken(model)
    policy._network.actor.mlp.layers[0].linear.weight.fill_(1e3)
    policy.reset([0, 320])
    before = policy([0, 0, 0])
    with pytest.raises(UsageError, match="gave NaN"):
        policy([3e38, -3e38, 3e38])
    assert np.abs(policy([0, 0, 0]) - before).max() <= 1


def test_on_logs_the_first_action_moves_from_their_mean():
    table = room_logs(200)
    fit(model := tiny(max_change=2.0, base={"kind": "none"}), ReplayDataModule(table, read=READ), steps=1)
    assert model.to_policy()([21, 21, 11]) == pytest.approx(table.valve.mean(), abs=2.1)


@pytest.fixture
def quick(monkeypatch):
    monkeypatch.setattr(training, "INTEGRAL_GAIN", 1 / 300)
    monkeypatch.setattr("lightning_sac.training.online.RECENT_STEPS", 200)


def mean_cost(model):
    return float(((model(np.linspace(-1, 1, 50)[:, None]) + 1) ** 2 / 4).mean())


@pytest.mark.usefixtures("quick")
@pytest.mark.parametrize("logged", [False, True])
def test_the_policy_settles_at_the_limit_that_binds(logged):
    data = pushing()
    if logged:
        fit(tiny(), data := pushing(random_steps=2000, extras=["cost", "free"]), steps=1, limit_val_batches=0)
        data = ReplayDataModule(data.replay, batch_size=64)
    options = {"limits": {"cost": 0.3, "free": 1.0}, "discount": 0.5, "base": {"kind": "none"}}
    options |= {"offline": {"cloning": 0}, "temperature": {"entropy_per_dim": -1.5}}
    model = seeded_fit(lambda: tiny(**options), data, steps=2500, limit_val_batches=0)
    assert model._run.hooks["limits"].cost.tolist() == pytest.approx([0.3, 0], abs=0.05)
    assert mean_cost(model) == pytest.approx(0.3, abs=0.07)


def test_a_limit_that_is_not_kept_is_reported_and_the_multipliers_resume(tmp_path):
    with pytest.warns(UserWarning, match=r"The mean of cost is about 0\.\d+ as the run ends"):
        run = fit(model := tiny(limits={"cost": 0.01}), pushing(), tmp_path, steps=45, limit_val_batches=0)
    before = model._run.hooks["limits"].integral
    assert before == pytest.approx(training.FIRST + 3 * training.INTERVAL * training.INTEGRAL_GAIN)
    with pytest.warns(UserWarning, match="as the run ends"):
        fit(resumed := SAC(), pushing(extras=["cost"]), tmp_path, 50, last(run), limit_val_batches=0)
    assert resumed._run.hooks["limits"].integral == before


class Follow(Push):
    def step(self, action):
        self.state, target = self.reset()[0], getattr(self, "state", 0)
        return self.state, -float(np.square(action - target).sum()), False, False, {}


def test_smoothness_gives_up_following_a_jumpy_target():
    def reach(smoothness):
        data = online(Follow, gym={"max_episode_steps": 50}, batch_size=64, random_steps=500)
        model = seeded_fit(
            lambda: tiny(smoothness=smoothness, discount=0), data, steps=300, limit_val_batches=0
        )
        return float(model([0.7]) - model([-0.7]))

    assert reach(0) > 0.8
    assert abs(reach(30)) < 0.3


def test_settings_that_are_off_change_nothing():
    off = {"limits": {}, "max_change": None, "smoothness": 0}
    assert not differing(*(weights(seeded_fit(lambda o=o: tiny(**o), pushing())) for o in ({}, off)))


@pytest.mark.parametrize(
    ("options", "env", "message"),
    [
        ({"max_change": 0}, jumpy, "must be positive"),
        ({"max_change": [1, 2, 3]}, jumpy, "has 3 values, and an action has 2"),
        ({"max_change": 1e-5}, jumpy, "lost in the rounding"),
        ({"max_change": 1}, "CartPole-v1", "all continuous"),
        ({"smoothness": 1}, "CartPole-v1", "all continuous"),
        ({"limits": {"cost": "low"}}, Push, "a number for each"),
        ({"limits": {"heat": 1}}, Push, "heat"),
    ],
)
def test_mistakes_are_refused(options, env, message):
    with pytest.raises(UsageError, match=message):
        fit(tiny(**options), online(env), steps=1, limit_val_batches=0)
