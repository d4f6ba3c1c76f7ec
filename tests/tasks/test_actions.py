import itertools
from dataclasses import replace
from functools import partial

import gymnasium as gym
import h5py
import minari
import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from minari.data_collector import EpisodeBuffer
from torch.utils.data import DataLoader

from lightning_sac import SAC, DataSpec, Policy, ReplayBuffer, ReplayDataModule, UsageError
from lightning_sac.core.actions import pack, unpack
from lightning_sac.networks import ChoiceHead, GaussianHead
from lightning_sac.networks.normalizers import ChoiceScaler
from tests.tasks.support import ACTION_SPACES, WORKBENCH, Strict, onnx_outputs
from tests.toys import Counter, fit, last, logged, online, tiny, trainer, unit_box

LEAVES = st.one_of(
    st.builds(spaces.Discrete, st.integers(1, 5), start=st.integers(-3, 3)),
    st.builds(spaces.MultiDiscrete, st.lists(st.integers(1, 4), min_size=1, max_size=3)),
    st.builds(spaces.MultiBinary, st.integers(1, 3)),
    st.builds(spaces.Box, st.just(-2), st.just(3), st.sampled_from([(1,), (3,), (2, 2)])),
)
NESTED = st.recursive(
    LEAVES,
    lambda inner: (
        st.lists(inner, min_size=1, max_size=3).map(spaces.Tuple)
        | st.dictionaries(st.sampled_from("cab"), inner, min_size=1).map(lambda d: spaces.Dict(**d))
    ),
    max_leaves=5,
)


@given(NESTED)
def test_an_action_survives_the_way_into_the_learner_and_back(inner):
    space = spaces.Tuple([inner, spaces.Discrete(2)], seed=0)
    spec, action = DataSpec.from_spaces(unit_box(1), space), space.sample()
    scaler, flat = ChoiceScaler(spec), pack(action, spec.action_parts)
    unit = scaler.to_unit(torch.tensor(flat))
    assert unit.shape == (1, spec.action_size)
    assert unit[:, spec.continuous_size :].sum() == len(spec.choices)
    back = unpack(spec.clip(scaler.to_environment(unit).numpy())[0], spec.action_parts)
    assert space.contains(back)
    assert spaces.flatten(space, back) == pytest.approx(spaces.flatten(space, action), abs=1e-6)


@pytest.mark.parametrize("kind", ACTION_SPACES)
def test_the_environment_and_the_policy_get_what_the_space_contains(kind, tmp_path):
    run = fit(model := tiny(), data := online(partial(Strict, kind), num_envs=1 + (kind == "dict")), tmp_path)
    run.test(model, datamodule=data, verbose=False)
    policy = Policy.load(last(run))
    fit(SAC(), resumed := online(partial(Strict, kind)), tmp_path, 12, last(run))
    assert len(resumed.replay) > len(data.replay)
    for deterministic in (True, False):
        assert ACTION_SPACES[kind].contains(policy([1, 2], deterministic))
    assert gym.vector.utils.batch_space(ACTION_SPACES[kind], 3).contains(policy(np.ones((3, 2))))
    assert model.q_values([1, 2], policy([1, 2])) == pytest.approx(
        model.q_values([1, 2], model([1, 2])), abs=1e-5
    )


def test_a_vector_environment_of_the_users_gets_nested_batches():
    fit(tiny(), data := online(lambda: gym.vector.SyncVectorEnv([partial(Strict, "nested")] * 2)))
    assert len(data.replay) >= 21


def test_choices_are_drawn_with_their_probabilities():
    probabilities = torch.tensor([0.1, 0.6, 0.3, 0.8, 0.2])
    action, log_prob = ChoiceHead([3, 2]).sample(
        probabilities.log().expand(40_000, -1), torch.randn(40_000, 5)
    )
    assert action.mean(0) == pytest.approx(probabilities, abs=0.01)
    assert not log_prob.any()


def test_the_gradient_is_that_of_the_mean_over_all_combinations_at_the_cost_of_their_sum():
    counts, table, rows = [3, 2, 4], torch.randn(3, 2, 4), []
    logits, head, size = torch.randn(9, requires_grad=True), ChoiceHead(counts), 60_000
    exact = torch.einsum("abc,a,b,c", table, *(own.softmax(0) for own in logits.split(counts)))

    def value(action):
        rows.append(len(action))
        return torch.einsum("abc,na,nb,nc->n", table, *action.split(counts, 1))

    output, noise = logits.expand(size, -1), torch.randn(size, 9)
    estimate = head.expectation(value, output, head.sample(output, noise)[0], noise).mean()
    assert estimate.item() == pytest.approx(exact.item(), abs=0.01)
    assert torch.autograd.grad(estimate, logits)[0] == pytest.approx(
        torch.autograd.grad(exact, logits)[0], abs=0.005
    )
    assert sum(rows) == 9 * size


def test_one_element_beside_a_continuous_value_has_an_exact_mean_and_many_choices_a_bounded_cost():
    head, output, noise = ChoiceHead([2], GaussianHead(1)), torch.tensor([[0.5, 0, 1, -1]]), torch.zeros(1, 3)
    value = head.expectation(lambda a: a[:, 0] * a[:, 1], output, head.sample(output, noise)[0], noise)
    assert value.item() == pytest.approx(np.tanh(0.5) / (1 + np.exp(-2)))
    head, output, rows = ChoiceHead([500]), torch.randn(2, 500), []
    head.expectation(lambda a: rows.append(len(a)) or a[:, 0], output, head.mode(output), torch.zeros(2, 500))
    assert rows == [32]


class Pick(gym.Env):
    """Choose the cued tool, and match the force to it. Both must be right. The best return is 1."""

    observation_space = spaces.Discrete(2)
    action_space = spaces.Dict(tool=spaces.Discrete(3), force=unit_box(1))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue = int(self.np_random.integers(2))
        return self.cue, {}

    def step(self, action):
        reward = (action["tool"] == 2 * self.cue) * (1 - abs(action["force"][0] - (self.cue - 0.5)) / 2)
        return self.cue, float(reward), True, False, {}


def test_it_learns_a_choice_and_a_force_together():
    model = SAC(actor={"hidden": [16]}, critic={"hidden": [32, 32], "lr": 0.01})
    data = ReplayDataModule(env=Pick, random_steps=200, batch_size=32)
    assert fit(model, data, steps=300).test(model, datamodule=data, verbose=False)[0]["test/return"] > 0.85


@pytest.mark.parametrize(("share", "rises"), [(0.0, False), (0.99, True)])
def test_the_choices_have_a_temperature_of_their_own(share, rises):
    model = tiny(temperature={"choice_entropy": share}, actor={"output_init": 3.0})
    fit(model, online(partial(Strict, "dict")), log_every_n_steps=1)
    assert (logged(model, "choice_temperature") > 0.01) == rises
    assert logged(model, "choice_temperature") != logged(model, "temperature")


def test_a_forbidden_choice_is_never_made_nor_backed_up(tmp_path):
    class Watching(SAC):
        def actor_losses(self, batch, update):
            pairs = (update.next_action, batch.next_observation), (update.policy_action, batch.observation)
            for action, observation in (*pairs, (update.policy_mode, batch.observation)):
                assert (action[:, 1:] * observation["action_mask"]).sum(1).eq(1).all()
            return super().actor_losses(batch, update)

    model = Watching(actor={"hidden": [8], "output_init": 3.0}, critic={"hidden": [8]}, offline={"cql": 1.0})
    data = online(WORKBENCH, gym={"kwargs": {"shared": True}}, random_steps=40, batch_size=16, num_envs=2)
    fit(model, data, steps=30).test(model, datamodule=data, verbose=False)  # The environment would raise.
    masks = np.int8([m for m in itertools.product((0, 1), repeat=6) if any(m)])
    states = {"hardness": np.ones((63, 1), np.float32), "height": np.ones((63, 1), np.float32)}
    observation, policy = {"fastener": np.zeros(63, np.int64), **states}, model.to_policy()
    exported = onnx_outputs(policy, observation | {"action_mask": np.float32(masks)}, tmp_path)
    live = policy(observation | {"action_mask": masks})
    assert exported["action.tool"].tolist() == live["tool"].tolist()
    assert exported["action.force"] == pytest.approx(live["force"], abs=1e-5)
    for tools in (live["tool"], policy(observation | {"action_mask": masks}, deterministic=False)["tool"]):
        assert masks[np.arange(63), tools].all()


def masked_policy(action_space, mask_space):
    spec = DataSpec.from_spaces(spaces.Dict(action_mask=mask_space), action_space)
    return tiny(spec=spec, actor={"output_init": 3.0}).to_policy()


def test_masks_may_follow_the_parts_of_an_action_and_an_empty_one_gives_the_first_choice():
    pair = spaces.Tuple([spaces.MultiBinary(2), spaces.MultiBinary(3)])
    policy = masked_policy(spaces.MultiDiscrete([2, 3], start=[4, 0]), pair)
    assert policy({"action_mask": ([0, 1], [0, 0, 1])}).tolist() == [5, 2]
    assert policy({"action_mask": ([0, 0], [0, 1, 0])}, deterministic=False).tolist() == [4, 1]
    action = spaces.Dict(a=spaces.Discrete(2), b=unit_box(1), c=spaces.Discrete(3))
    policy = masked_policy(action, spaces.Dict(c=spaces.MultiBinary(3)))
    drawn = policy({"action_mask": {"c": np.tile([0, 1, 0], (200, 1))}}, deterministic=False)
    assert (set(drawn["a"]), set(drawn["c"])) == ({0, 1}, {1})


@pytest.mark.parametrize(
    ("action", "mask", "message"),
    [
        (spaces.Discrete(3), spaces.MultiBinary(4), "4 values.*3 choices"),
        (spaces.Dict(a=spaces.Discrete(2)), spaces.Dict(b=spaces.MultiBinary(2)), "no discrete action"),
        (spaces.Discrete(10**7), spaces.MultiBinary(2), "limit is 10,000"),
        (spaces.Discrete(2, start=2**30), spaces.MultiBinary(2), "whole numbers of at most"),
    ],
)
def test_actions_and_masks_that_cannot_work_are_refused(action, mask, message):
    with pytest.raises(UsageError, match=message):
        masked_policy(action, mask)


def test_onnx_gives_whole_numbers(tmp_path):
    policy = tiny(
        spec=DataSpec.from_spaces(unit_box(2), ACTION_SPACES["discrete"]), actor={"output_init": 3.0}
    )
    states = np.random.default_rng(0).normal(size=(20, 2)).astype(np.float32)
    (actions,) = onnx_outputs(policy.to_policy(), {"observation": states}, tmp_path).values()
    assert (actions.dtype, actions.tolist()) == (np.int64, policy(states).tolist())


def test_a_dimension_of_a_box_can_be_made_discrete():
    env = Counter(action_space=spaces.Box(np.float32([-1, 0]), np.float32([1, 2])))
    model = tiny(actor={"warm_up_hold": 1})
    fit(model, online(lambda: env, discrete_actions=[1]), steps=20, limit_val_batches=0)
    forces, grips = np.array(env.actions).T
    assert (set(grips), len(set(forces))) == ({0, 1, 2}, 31)


def test_one_bound_is_for_the_continuous_values():
    space = spaces.Tuple([spaces.Box(-np.inf, np.inf, (1,)), spaces.Discrete(5)])
    (data := online(partial(Counter, action_space=space), action_low=-2, action_high=2)).setup()
    assert (data.spec.action_low, data.spec.action_high) == ([-2, 0], [2, 4])


@pytest.mark.parametrize("kind", ["discrete", "nested"])
@pytest.mark.parametrize("format", ["replay", "hdf5", "minari", "lerobot"])
def test_every_format_keeps_what_the_actions_are(kind, format, tmp_path):
    fit(tiny(), source := online(partial(Strict, kind), random_steps=19), steps=1)
    source.replay.save(tmp_path / "logs", format)
    fit(model := tiny(), data := ReplayDataModule(tmp_path / "logs", batch_size=4), steps=3)
    assert (data.spec.discrete_actions, data.spec.choices) == (
        source.spec.discrete_actions,
        source.spec.choices,
    )
    assert ACTION_SPACES[kind].contains(model.to_policy()([1, 2]))
    fit(model, online(partial(Strict, kind), dataset=tmp_path / "logs"), steps=3)


@pytest.mark.filterwarnings("ignore::UserWarning:minari")
@pytest.mark.parametrize(
    ("kind", "storage"), [*((kind, "hdf5") for kind in ACTION_SPACES), ("dict", "arrow")]
)
def test_minaris_own_recordings_are_read(kind, storage, tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    env, ends = Strict(kind), np.arange(5) == 4
    batched = gym.vector.utils.batch_space(env.action_space, 5)
    actions, states = batched.sample(), np.ones((6, 2), np.float32)
    taken = list(gym.vector.utils.iterate(batched, actions))
    episode = EpisodeBuffer(0, None, None, states, actions, [1.0] * 5, ends.tolist(), [False] * 5)
    named = {"observation_space": env.observation_space, "action_space": env.action_space}
    minari.create_dataset_from_buffers("strict-v0", [episode], data_format=storage, **named)
    (data := ReplayDataModule(tmp_path / "strict-v0")).setup()
    spec, stored = (
        DataSpec.from_spaces(Strict.observation_space, env.action_space),
        ReplayBuffer.load("strict-v0"),
    )
    for name in ("action_low", "action_high", "action_shape", "discrete_actions", "action_parts"):
        assert getattr(data.spec, name) == getattr(spec, name)
    expected = [pack(action, spec.action_parts) if spec.action_parts else action for action in taken]
    assert stored.recording().actions.ravel() == pytest.approx(np.ravel(expected))


def expert_logs(actions=lambda cue: 2 * cue, reward=0.5):
    buffer = ReplayBuffer(40)
    for cue in [0, 1] * 20:
        buffer.add([float(cue)], actions(cue), reward, [float(cue)], True)
    return buffer


@pytest.mark.parametrize(("offline", "weight"), [({}, 0.5), ({"adaptive": True}, 0.07)])
def test_logged_choices_are_cloned_where_the_values_say_nothing(offline, weight):
    data = ReplayDataModule(expert_logs(lambda cue: {"tool": 2 * cue, "force": [cue - 0.5]}), batch_size=16)
    fit(model := tiny(actor={"lr": 0.02, "delay": 1}, offline=offline), data, steps=120)
    assert model.to_policy()([[0.0], [1.0]])["tool"].tolist() == [0, 2]
    assert logged(model, "cloning_weight") == pytest.approx(weight)


def test_the_user_says_whether_a_few_integers_are_choices():
    def spec(buffer, **options):
        (data := ReplayDataModule(buffer, **options)).setup()
        return data.spec

    chosen = spec(expert_logs(), discrete_actions=[0])
    assert (chosen.choices, chosen.action_shape) == ([3], ())
    assert spec(expert_logs(), discrete_actions=[0], action_high=4).choices == [5]
    for options in ({"discrete_actions": []}, {"action_low": -3}):
        assert not spec(expert_logs(), **options).choices
    assert not spec(expert_logs(lambda cue: 4095 * cue)).choices
    with pytest.raises(UsageError, match=r"row 1, action dimension 0 is 0\.5.*whole number"):
        spec(expert_logs(lambda cue: cue / 2), discrete_actions=[0], action_high=1)


def test_a_model_that_took_integers_as_continuous_resumes_so(tmp_path):
    run = fit(tiny(), ReplayDataModule(expert_logs(), batch_size=4, discrete_actions=[]), tmp_path, steps=2)
    fit(model := SAC(), ReplayDataModule(expert_logs(), batch_size=4), tmp_path, steps=4, ckpt_path=last(run))
    assert not model.agent.spec.choices


@pytest.mark.parametrize(("flag", "choices"), [(True, [3]), (False, [])])
def test_d3rlpy_says_whether_its_actions_are_discrete(flag, choices, tmp_path):
    with h5py.File(tmp_path / "logs.h5", "w") as file:
        file["observations"], file["rewards"] = np.ones((9, 2)), np.ones(9)
        file["actions"], file["discrete_action"] = np.arange(9) % 3, flag
        file["terminals"] = file["episode_terminals"] = np.isin(np.arange(9), [2, 8])
    fit(model := tiny(), ReplayDataModule(tmp_path / "logs.h5", batch_size=4), steps=2)
    assert model.agent.spec.choices == choices


def test_a_logged_choice_that_its_mask_forbids_is_refused():
    buffer, seen = ReplayBuffer(2), {"action_mask": [1, 0]}
    for choice in (0, 1):
        buffer.add(seen, choice, 1.0, seen, True)
    with pytest.raises(UsageError, match=r"row 1.*action_mask forbids"):
        ReplayDataModule(buffer).setup()


def test_another_number_of_choices_is_refused():
    fit(model := tiny(), online(partial(Counter, action_space=spaces.Discrete(3))), steps=1)
    with pytest.raises(UsageError, match=r"discrete actions \{0: \[0, 2\]\}"):
        fit(model, online(partial(Counter, action_space=spaces.Discrete(4))))


def test_a_loader_of_the_users_may_hold_nested_actions():
    space, state = ACTION_SPACES["nested"], np.float32([0, 1])
    model = tiny(spec=DataSpec.from_spaces(unit_box(2), space))
    before = model.agent.actor.mlp.output.weight.clone()
    items = [(state * i, space.sample(), 1.0, state, False) for i in range(8)]
    trainer(steps=2).fit(model, DataLoader(items, batch_size=4))
    assert not torch.equal(before, model.agent.actor.mlp.output.weight)


def test_predictions_hold_one_column_for_each_value_of_an_action():
    fit(
        model := tiny(), data := ReplayDataModule(expert_logs(), batch_size=40, discrete_actions=[0]), steps=2
    )
    (columns,) = trainer().predict(model, datamodule=data)
    assert columns["action"].shape == columns["data_action"].shape == (40, 1)
    wrong = (columns["action"] != columns["data_action"]).float().mean()
    assert trainer().test(model, datamodule=data, verbose=False)[0]["test/action_error"] == pytest.approx(
        wrong
    )


def test_a_persons_nested_action_is_the_one_that_is_stored():
    class Helped(gym.Wrapper):
        def step(self, action):
            return *self.env.step(action)[:4], {
                "is_intervention": True,
                "teleop_action": {"tool": 3, "force": [1, 2]},
            }

    fit(tiny(), data := online(lambda: Helped(Strict("dict"))), steps=2)
    assert (data.replay.recording().actions == [1, 2, 3]).all()


@pytest.mark.parametrize(
    ("space", "mode", "expected"),
    [
        (spaces.Discrete(3), "online", ("mean", 1)),
        (spaces.Discrete(3), "offline", ("min", None)),
        (spaces.Tuple([spaces.Discrete(3), spaces.Box(-1, 1)]), "online", ("mean", "adaptive")),
    ],
)
def test_only_choices_that_are_learned_online_never_take_the_minimum(space, mode, expected):
    def chosen(model):
        return model.settings.actor.q_reduction, model.settings.critic.target_subset

    spec = replace(DataSpec.from_spaces(spaces.Box(-1, 1), space), mode=mode)
    assert chosen(SAC(spec=spec)) == expected
    own = SAC(spec=spec, actor={"q_reduction": "min"}, critic={"target_subset": None})
    assert chosen(own) == ("min", None)
    loaded = SAC(actor={"q_reduction": "auto"}, critic={"target_subset": "auto"})
    loaded.load_state_dict(own.state_dict())
    assert chosen(loaded) == ("min", None)


def test_the_actor_follows_the_minimum_once_a_model_from_spaces_meets_logs():
    fit(tiny(), source := online(partial(Strict, "discrete")), steps=1)
    fit(model := tiny(spec=source.spec), ReplayDataModule(source.replay, batch_size=4), steps=1)
    assert model.agent.actor.settings.q_reduction == model.settings.actor.q_reduction == "min"


def test_a_mask_is_never_dropped(tmp_path):
    run = fit(tiny(), free := online(WORKBENCH), tmp_path, steps=1)
    shared = {"gym": {"kwargs": {"shared": True}}}
    with pytest.raises(UsageError, match="has action_mask and the data set does not"):
        ReplayDataModule(free.replay, eval_env=WORKBENCH, **shared).setup()
    with pytest.raises(UsageError, match="trained without action_mask"):
        trainer().test(SAC(), datamodule=online(WORKBENCH, **shared), ckpt_path=last(run))


@pytest.mark.parametrize("format", ["replay", "hdf5", "minari"])
def test_a_mask_tells_how_many_choices_the_integers_of_any_saved_log_have(tmp_path, format):
    buffer, seen = ReplayBuffer(4), {"x": np.zeros(2, np.float32), "action_mask": np.ones(6, np.int8)}
    for action in (1, 2, 4, 2):
        buffer.add(seen, action, 1.0, seen, True)
    buffer.save(tmp_path / "logs-v0", format=format)
    (data := ReplayDataModule(tmp_path / "logs-v0")).setup()
    assert (data.spec.action_low, data.spec.choices) == ([0], [6])


@pytest.mark.parametrize(
    ("space", "settings", "name"),
    [
        (spaces.Discrete(2), {"actor": {"std": 0.1}}, "actor.std"),
        (unit_box(1), {"temperature": {"choice_entropy": 0.1}}, "temperature.choice_entropy"),
        (unit_box(1), {"encoder": {"prediction": 2.0}}, "encoder.prediction"),
    ],
)
def test_a_setting_that_the_task_has_no_use_for_is_named(space, settings, name):
    with pytest.warns(UserWarning, match=f"do not apply to this task: {name}"):
        SAC(spec=DataSpec.from_spaces(unit_box(1), space), **settings)


@pytest.mark.parametrize("elements", [9, 12, 30])
def test_many_elements_are_dealt_out_among_the_rows_and_keep_their_gradient(elements):
    counts, size, rows = [2 + element % 3 for element in range(elements)], 18_000, []
    head, weights = ChoiceHead(counts), torch.randn(sum(counts))
    logits = torch.randn(sum(counts), requires_grad=True)
    exact = torch.cat([own.softmax(0) for own in logits.split(counts)]) @ weights
    output, noise = logits.expand(size, -1), torch.randn(size, sum(counts))
    action = head.sample(output, noise)[0]
    estimate = head.expectation(lambda a: rows.append(len(a)) or a @ weights, output, action, noise).mean()
    assert estimate.item() == pytest.approx(exact.item(), abs=0.3)
    ours, theirs = (torch.autograd.grad(value, logits)[0] for value in (estimate, exact))
    assert ours == pytest.approx(theirs, abs=1e-3)
    assert sum(rows) <= 8 * 4 * size
