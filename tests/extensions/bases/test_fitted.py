"""The offline default: a model of the logs, and SAC within its range."""

from functools import partial

import numpy as np
import pytest
import torch
from gymnasium import spaces
from harness.floors import Obstacle, Tank, either_way, logs_of, pi_controller
from hypothesis import given
from hypothesis import strategies as st

from lightning_sac import SAC, Policy, ReplayBuffer, ReplayDataModule, UsageError
from lightning_sac.core.batch import ABOVE_AVERAGE
from lightning_sac.extensions.bases.networks.base import Range
from tests.extensions.bases.support import BOUNDS, STATES, Push, half_of_first, learned, pushes, waves
from tests.tasks.support import onnx_outputs
from tests.toys import Batches, Sampled, Spot, differing, fit, last, logs, tiny, weights, write_indices


def exact(state, _):
    return half_of_first(state)


def test_deterministic_logs_are_cloned_although_the_critics_ask_for_more():
    model = learned(pushes(exact), steps=250)
    assert model(STATES).numpy() == pytest.approx(half_of_first(STATES), abs=0.04)


def test_random_logs_leave_all_the_bound():
    assert learned(pushes(lambda _, rng: rng.uniform(-1, 1)), steps=250)(STATES).mean() > 0.7


def test_the_bound_is_that_of_each_state():
    def act(state, rng):
        return rng.uniform(-1, 1) if state[0] > 0 else -0.5

    model = learned(pushes(act))
    assert model([-0.7, 0]).item() == pytest.approx(-0.5, abs=0.08)
    assert model([0.7, 0]).item() > 0.6


def test_a_choice_that_the_logs_never_make_is_not_made():
    rng, buffer = np.random.default_rng(0), ReplayBuffer(500)
    for state in rng.uniform(-1, 1, (500, 2)):
        choice = rng.choice([0, 0, 1])
        buffer.add(state, [choice], choice - 2.0, state, True, False)
    model = tiny(actor={"lr": 1e-2}, critic={"lr": 1e-2})
    space = {"discrete_actions": [0], "action_low": 0, "action_high": 3}
    fit(model, ReplayDataModule(buffer, batch_size=64, **space), steps=200)
    assert model.settings.base.kind == "gaussian"
    assert model(STATES).unique().tolist() == [1]
    policy = model.to_policy()
    assert set(np.ravel([policy(STATES, deterministic=False) for _ in range(10)])) <= {0, 1}


def test_logs_without_rewards_are_cloned_and_a_flow_takes_one_way_round():
    def either_side(_, rng):
        return rng.choice([-0.6, 0.6], p=[0.3, 0.7])

    with pytest.warns(UserWarning, match="no rewards, so this run only clones"):
        model = learned(pushes(either_side, rewarded=False), steps=250, base={"width": 32, "blocks": 2})
    assert model(STATES).numpy() == pytest.approx(0.6, abs=0.15)  # Their mean is 0.24.
    assert set(model.last_metrics) == {"base_loss"}


@pytest.mark.parametrize(
    ("dataset", "settings", "expected"),
    [
        (logs, {}, ("gaussian", 1)),
        (waves, {}, ("flow", 1)),
        (partial(logs_of, Obstacle(), either_way, 30, 0), {}, ("flow", 1)),
        (partial(pushes, lambda _, rng: rng.uniform(-1, 1), 2000), {}, ("gaussian", 1)),
        (partial(pushes, lambda _, rng: rng.choice([-0.6, 0.6]), 2000), {}, ("gaussian", 1)),
        (waves, {"base": {"chunk": 16}}, ("flow", 8)),
        (waves, {"base": {"kind": "gaussian"}}, ("gaussian", 1)),
    ],
)
def test_the_logs_choose_the_base_unless_the_user_chose_a_method(dataset, settings, expected):
    resolved = learned(dataset(), steps=1, **settings).settings
    base = resolved.base
    assert (base.kind, base.played) == expected
    assert resolved.updates_per_step == {8: 0.2}.get(base.played, 1)


def test_a_choice_that_may_surprise_is_announced(caplog):
    with caplog.at_level("INFO", "lightning_sac"):
        fit(tiny(actor={"squash": False}), ReplayDataModule(logs()), steps=1)
    assert "model.base.kind=none, " in caplog.text


def test_the_logs_of_a_controller_with_memory_need_a_history_and_are_then_followed_closely():
    dataset = logs_of(Tank(), pi_controller, 6, 0)
    with pytest.raises(UsageError, match="history=4"):
        fit(tiny(), ReplayDataModule(dataset), steps=1)
    fit(tiny(base={"kind": "gaussian"}), ReplayDataModule(dataset), steps=1)
    fit(model := tiny(), ReplayDataModule(dataset, history=4), steps=1)
    assert (model.settings.base.kind, model.settings.base.deviations) == ("gaussian", 0.1)


@pytest.mark.parametrize(("integral_time", "remembers"), [(5, True), (60, True), (1e9, False)])
def test_only_a_controller_with_an_integral_counts_as_one_with_memory(integral_time, remembers):
    data = ReplayDataModule(logs_of(Tank(), partial(pi_controller, integral_time=integral_time), 6, 1))
    data.setup("fit")
    assert data.spec.remembers == remembers


def test_settings_of_a_base_that_is_not_there_are_named():
    with pytest.warns(UserWarning, match=r"do not apply to this task: base\.chunk, base\.scale"):
        learned(logs(), steps=1, base={"kind": "none", "chunk": 2, "scale": 0.1})


@given(st.integers(0, 10**6), st.integers(1, 4))
def test_a_correction_is_found_again_from_its_actions(seed, steps):
    rng = np.random.default_rng(seed)
    middle, radius = (torch.tensor(rng.uniform(*ends, (3, steps, 2))) for ends in ((-0.5, 0.5), (1e-4, 0.5)))
    within, correction = Range(middle, radius, radius), torch.tensor(rng.uniform(-1, 1, (3, 2)))
    actions = within.to_actions(correction)
    torch.testing.assert_close(within.to_correction(actions), correction)
    actions[:, 1:] = 9  # The episode ended after one step.
    torch.testing.assert_close(within.to_correction(actions, torch.ones(3)), correction)


@pytest.mark.parametrize(
    ("bound", "logged_bound", "env_steps", "weight"),
    [
        (0.2, 0.2, None, 1),
        (0.65, 0.65, None, 0.25),
        (1.0, 1.0, None, 0),
        (0.2, 0, 15e3, 0.2),
        (0.2, 0.1, 1e5, 0.25),
    ],
)
def test_the_weight_of_cloning_follows_the_bound(bound, logged_bound, env_steps, weight):
    bound = torch.full((1, 1, 2), bound)
    assert Range(bound, bound, bound, logged_bound).cloning_weight(env_steps).item() == pytest.approx(weight)


def test_a_better_episode_is_cloned_even_where_the_bound_is_wide():
    bound = torch.tensor([0.2, 0.2, 0.2, 1.0, 1.0]).reshape(5, 1, 1)
    better = torch.tensor([True, True, True, True, False])
    assert Range(bound, bound, bound).cloning_weight(None, 1.0 * better).tolist() == [1, 1, 1, 0.75, 0]
    assert Range(bound, bound, bound).cloning_weight(None, 4.0 * better).tolist() == [1, 1, 1, 3, 0]
    assert Range(bound, bound, bound).cloning_weight(None, 1.0 * ~better).tolist() == [1, 1, 1, 0, 0]


def test_a_long_good_episode_counts_for_the_many_short_poor_ones():
    buffer, seen = ReplayBuffer(12), Batches()
    for row in range(12):
        buffer.add([row, 0.0], [row / 20], 1, [row + 1, 0.0], row in (5, 7, 9, 11), False)
    fit(tiny(), ReplayDataModule(buffer, batch_size=64), steps=2, callbacks=[seen])
    rows = seen.column(lambda batch: batch.observation["observation"][:, 0])
    assert seen.column(lambda batch: batch.extras[ABOVE_AVERAGE]).equal(3.0 * (rows < 6))


def test_only_training_rows_decide_which_episodes_are_the_better_ones(tmp_path):
    buffer, seen = ReplayBuffer(8), Batches()
    for row, reward in enumerate([0, 1, 1, 1, 0, 5, 50, 50]):
        buffer.add([row, 0.0], [row / 10], reward, [row + 1, 0.0], row % 2 == 1, False)
    splits = write_indices(tmp_path / "splits", train={0: range(6)}, val={0: range(6, 8)})
    fit(tiny(), ReplayDataModule(buffer, index_dir=splits, batch_size=64), steps=2, callbacks=[seen])
    rows = seen.column(lambda batch: batch.observation["observation"][:, 0])
    assert rows[seen.column(lambda batch: batch.extras[ABOVE_AVERAGE]) == 1].unique().tolist() == [4, 5]


@pytest.mark.parametrize("rewarded", [True, False])
@pytest.mark.filterwarnings("ignore:.*has no rewards", "error:These settings do not apply")
def test_going_online_starts_with_the_offline_actions_and_then_leaves_the_logs(tmp_path, rewarded):
    dataset, env = pushes(exact, rewarded=rewarded), Push()
    offline = learned(dataset, steps=200, root=tmp_path, base={"width": 32})
    data = ReplayDataModule(dataset, lambda: env, random_steps=40, batch_size=64)
    model = SAC(base={"ramp_steps": 200, "scale": 0.2}, offline={"cloning": 0.01})
    fit(model, data, steps=450, ckpt_path=last(offline.trainer), limit_val_batches=0)
    states, actions = map(np.stack, zip(*env.played[:40], strict=True))
    assert actions == pytest.approx(offline(states).numpy(), abs=0.07)
    assert 0.1 < (model(STATES) - offline(STATES)).mean() <= 0.21
    base = {name: value for name, value in weights(offline).items() if name.startswith("agent.base.model")}
    assert not differing(base, {name: weights(model)[name] for name in base})


@pytest.mark.filterwarnings("ignore:.*has no rewards")
@pytest.mark.parametrize(
    ("settings", "env", "rewarded", "message"),
    [
        ({"base": {"kind": "gaussian"}}, Push, True, "learns only offline"),
        ({}, Push, False, "can only be cloned. Fit on the logs without env first"),
        ({"offline": {"cloning": 1}}, None, False, "this model has no fitted base"),
    ],
)
def test_what_cannot_be_learned_is_refused(settings, env, rewarded, message):
    with pytest.raises(UsageError, match=message):
        fit(tiny(**settings), ReplayDataModule(pushes(exact, 20, rewarded), env, random_steps=4))


def test_a_setting_for_a_base_that_is_not_there_is_pointed_out():
    with pytest.warns(UserWarning, match=r"do not apply.*base\.deviations"):
        learned(logs(), steps=1, base={"deviations": 1.0}, offline={"cloning": 1})


def test_a_camera_is_cloned_and_exported(tmp_path):
    env, buffer = Spot(), ReplayBuffer(100)
    for seed in range(100):
        image = env.reset(seed=seed)[0]
        buffer.add(image, np.float32([-0.5 * env.side]), -0.5, image, True, False)
    model = tiny(encoder={"channels": 4, "latent": 8}, camera={"shift": 1})
    fit(model, ReplayDataModule(buffer, batch_size=16, **BOUNDS), steps=150)
    table = buffer.recording()
    images = table.observations["observation"][:20]
    assert model(images).numpy() == pytest.approx(table.actions[:20], abs=0.15)
    exported = onnx_outputs(model.to_policy(), {"observation": images}, tmp_path)["action"]
    assert exported == pytest.approx(model(images).numpy(), abs=1e-4)


@pytest.mark.parametrize("kind", ["gaussian", "flow"])
@pytest.mark.parametrize("ranks", ["alone", "ddp", "federated"])
def test_a_fleet_resumes_exactly(tmp_path, kind, ranks):
    splits = write_indices(tmp_path / "splits", train={0: range(70), 1: range(70, 100)}, val={0: [105, 106]})
    data = partial(ReplayDataModule, logs(), index_dir=splits, batch_size=8, updates_per_epoch=4)
    options = {} if ranks == "alone" else {"devices": 2, "strategy": "ddp_notebook"}
    federation = {"every": 2} if ranks == "federated" else {}
    model = partial(tiny, base={"kind": kind, "width": 8, "chunk": 2}, federation=federation)
    torch.manual_seed(0)
    fit(whole := model(), data(), steps=10, **options)
    torch.manual_seed(0)
    fit(model(), data(), tmp_path, steps=5, **options)
    fit(resumed := SAC(), data(), tmp_path, 10, tmp_path / "checkpoints/last.ckpt", **options)
    assert not differing(weights(whole), weights(resumed))


@pytest.mark.parametrize("federation", [{}, {"every": 2}], ids=["ddp", "federated"])
def test_the_base_learns_from_the_clients_of_all_ranks(tmp_path, federation):
    dataset = pushes(lambda state, _: 0.5 * np.sign(state[0]), 200)
    side = dataset.recording().actions[:, 0] > 0
    splits = write_indices(tmp_path / "splits", train={k: np.flatnonzero(side == k).tolist() for k in (0, 1)})
    model, data = tiny(federation=federation), ReplayDataModule(dataset, index_dir=splits, **BOUNDS)
    fit(model, data, steps=80, devices=2, strategy="ddp_notebook")
    assert model([[-0.7, 0], [0.7, 0]]).flatten().tolist() == pytest.approx([-0.5, 0.5], abs=0.2)


def test_hybrid_actions_get_a_base_and_stay_in_their_space(tmp_path):
    space = spaces.Dict(force=spaces.Box(0, 5, (2,)), tool=spaces.Discrete(3, start=1))

    class Hybrid(Sampled):
        def step(self, action):
            assert space.contains(action)
            return super().step(action["force"])

    env = partial(Hybrid, spaces.Box(-1, 1, (2,)), space)
    fit(tiny(), collected := ReplayDataModule(env=env, random_steps=60, batch_size=8), steps=1)
    run = fit(tiny(), ReplayDataModule(collected.replay, eval_env=env, batch_size=8), tmp_path, 6)
    assert run.lightning_module.settings.base.kind == "gaussian"
    fit(SAC(), ReplayDataModule(collected.replay, env, random_steps=4), tmp_path, 12, last(run))
    assert space.contains(Policy.load(last(run))(STATES[0]))
