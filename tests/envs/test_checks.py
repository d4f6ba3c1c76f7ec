"""Environments that are slightly wrong, in each way that they can be stepped."""

from contextlib import nullcontext
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from lightning_sac import DataSpec, ReplayDataModule
from lightning_sac.cli import main
from lightning_sac.envs import rollout
from lightning_sac.envs.settings import GymSettings
from lightning_sac.envs.vector import Environments
from lightning_sac.errors import EnvironmentFailure, UsageError
from tests.toys import Counter, Sampled, fit, tiny, trainer, unit_box

SPACE = spaces.Dict(
    arm=unit_box(3),
    camera=spaces.Box(0, 255, (8, 8), np.uint8),
    depth=spaces.Box(0, 1, (16, 16, 1), np.float32),
    gear=spaces.Discrete(3),
)
GOOD = {
    "arm": np.float32([0.25, 0.5, 1]),
    "camera": np.full((8, 8), 9, np.uint8),
    "depth": np.zeros((16, 16, 1), np.float32),
    "gear": 2,
    "reward": 0.5,
    "terminated": True,
    "truncated": False,
    "cost": np.array([1.5, 2]),
    "is_success": True,
    "is_intervention": True,
    "teleop_action": np.array([0.25, 0]),
}
ABSENT = object()


class Odd(gym.Env):
    """Its episodes last three steps, and the third returns `GOOD` with some `changes`."""

    observation_space, action_space = SPACE, unit_box(2)

    def __init__(self, **changes):
        self.changes = changes

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return {key: GOOD[key] for key in SPACE}, {}

    def step(self, action):
        self.t += 1
        values = GOOD | (self.changes if self.t == 3 else {"terminated": False})
        values = {key: value for key, value in values.items() if value is not ABSENT}
        observation = {key: values.pop(key) for key in (*SPACE, "spare") if key in values}
        return observation, *map(values.pop, ("reward", "terminated", "truncated")), values


class Batched(VectorEnv):
    """A simulator that batches two copies of `Odd` by itself, into lists."""

    def __init__(self, mode, **changes):
        self.one, self.num_envs, self.metadata = Odd(**changes), 2, {"autoreset_mode": mode}
        self.single_observation_space, self.single_action_space = SPACE, unit_box(2)
        self.observation_space, self.action_space = batch_space(SPACE, 2), unit_box(2, 2)

    def reset(self, *, seed=None, options=None):
        return twice(self.one.reset()[0]), {}

    def step(self, actions):
        observation, *rest = self.one.step(actions[0])
        *outcome, info = map(twice, rest)
        if self.one.t == 3 and self.metadata["autoreset_mode"] is AutoresetMode.SAME_STEP:
            return self.reset()[0], *outcome, {"final_obs": [observation] * 2, "final_info": info}
        return twice(observation), *outcome, info


def twice(value):
    return {key: [v, v] for key, v in value.items()} if isinstance(value, dict) else [value, value]


SOURCES = {"single": Odd} | {mode.name: partial(Batched, mode) for mode in AutoresetMode}


def third_step(source, extras=("cost",), **settings):
    envs = Environments(source, 2, GymSettings(**settings), training=True, extras=extras)
    envs.reset(0)
    return [envs.step(np.zeros((2, 2))) for _ in range(3)][-1]


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"arm": [0.25, 0.5, 1], "reward": np.array([0.5]), "terminated": 1, "gear": np.array([2.0])},
        {"arm": np.array([[0.25, 0.5, 1]]), "reward": [[0.5]], "truncated": np.zeros(1), "is_success": [1]},
        {"arm": torch.tensor([0.25, 0.5, 1]), "reward": torch.tensor(0.5), "terminated": torch.tensor(True)},
        {"camera": np.full((8, 8, 1), 9.0), "cost": [[1.5], [2]], "unused": np.zeros(7), "gear": np.uint8(2)},
    ],
)
def test_what_can_mean_one_thing_is_taken(source, changes):
    step = third_step(partial(SOURCES[source], **changes))
    for key, space in SPACE.items():
        expected = np.array([GOOD[key]] * 2, space.dtype)
        np.testing.assert_array_equal(step.next_observation[key], expected, strict=True)
    outcome = (
        step.reward,
        step.terminated,
        step.truncated,
        step.success,
        step.extras["cost"],
        step.overrides[1],
    )
    expected = [0.5, 0.5], [True, True], [False, False], [1, 1], [[1.5, 2]] * 2, [0.25, 0]
    assert tuple(array.tolist() for array in outcome) == expected


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("arm", 0.5, r"arm .* the shape .*; expected \((2, )?3,?\)"),
        ("arm", np.zeros(1), "arm .* the shape"),
        ("arm", np.zeros(4), "arm .* the shape"),
        ("arm", [0, [1, 2], 3], "arm .* expected real numbers"),
        ("arm", np.zeros(3, complex), "arm .* expected real numbers"),
        ("arm", [0, 1e39, 0], r"1e\+39, which is beyond the range of float32, in arm"),
        ("arm", [0, np.nan, 0], "NaN or infinity in arm"),
        ("arm", ABSENT, r"has the keys \['camera', 'depth', 'gear'\]; expected arm \(3,\)"),
        ("camera", np.full((8, 8), 0.5), "camera .* float64 0.5; expected values that uint8 can hold"),
        ("camera", np.full((8, 8), 256), "camera .* 256; expected values that uint8 can hold"),
        ("camera", np.zeros(8, np.uint8), "camera .* the shape"),
        ("depth", np.full((16, 16, 1), 200, np.uint8), "depth .* holds 200; expected 0 to 1"),
        ("depth", np.full((16, 16, 1), 1e39), "depth .* expected values that float32 can hold"),
        ("gear", 3, "gear .* holds 3; expected 0 to 2"),
        ("gear", 1.5, "gear .* 1.5"),
        ("reward", [1.0, 2.0], "reward has the shape"),
        ("reward", None, "reward is .*None"),
        ("reward", "1.0", "reward is .*'1.0'"),
        ("reward", -1e39, "beyond the range of float32, in the reward"),
        ("terminated", 0.5, "terminated .* 0.5; expected True or False"),
        ("terminated", "False", "terminated is .*'False'"),
        ("truncated", [False, True], "truncated has the shape"),
        ("truncated", None, "truncated is .*None"),
        ("cost", 1.0, r"info\['cost'\] has the shape \(\); expected \(2,\)"),
        ("cost", ABSENT, r"info\['cost'\] is missing"),
        ("cost", [np.inf, 0], r"NaN or infinity in info\['cost'\]"),
        ("is_success", "no", r"info\['is_success'\] is 'no'"),
        ("is_success", [True, False], r"info\['is_success'\] has the shape"),
        ("is_success", 7, r"info\['is_success'\] is 7"),
        ("is_intervention", "no", r"info\['is_intervention'\] is 'no'"),
        ("teleop_action", 0.25, r"info\['teleop_action'\] must hold .* \(2,\)"),
    ],
)
def test_anything_else_is_named_with_its_step(source, key, value, message):
    with pytest.raises(EnvironmentFailure, match=message) as caught:
        third_step(partial(SOURCES[source], **{key: value}))
    assert "step 3" in str(caught.value)


@pytest.mark.parametrize(
    ("method", "result", "message"),
    [
        ("reset", np.zeros(2), r"step 0 .* reset\(\) returned .*; expected \(observation, info\)"),
        ("reset", (np.zeros(1), {}), r"step 0 .* from reset\(\) has the shape \(1,\); expected \(2,\)"),
        ("reset", ({"x": np.zeros(2)}, {}), r"has the keys \['x'\]; expected observation \(2,\)"),
        ("step", (np.zeros(2), 0.0, False, {}), r"step 1 .* returned 4 values"),
        ("step", (np.zeros(2), 0.0, False, False, None), "info from step.* expected a dict"),
    ],
)
@pytest.mark.parametrize("repeat", [1, 2])
def test_a_result_of_another_form_is_named(method, result, message, repeat):
    broken = type("Broken", (Counter,), {method: lambda *_, **__: result})
    with pytest.raises(EnvironmentFailure, match=message):
        third_step(broken, extras=(), action_repeat=repeat)


def test_points_of_another_width_are_named():
    class Flat(Sampled):
        def step(self, action):
            return np.zeros(6), *super().step(action)[1:]

    with pytest.raises(EnvironmentFailure, match=r"step 1 .* the shape \(6,\); expected \(6, 2\)"):
        third_step(partial(Flat, spaces.Sequence(unit_box(2), stack=True)), extras=())


def test_a_vector_environment_must_give_a_value_for_each_member():
    class Shared(Batched):
        def step(self, actions):
            *outcome, info = super().step(actions)
            return *outcome, info | {"cost": 1.0}

    with pytest.raises(EnvironmentFailure, match=r"info\['cost'\] has 1 entries; expected one for each of 2"):
        third_step(partial(Shared, AutoresetMode.NEXT_STEP))


def test_one_members_info_does_not_set_the_type_of_anothers():
    members = iter([Odd(cost=np.array([1, 2]), is_success=False), Odd(is_success=0.5)])
    step = third_step(lambda: next(members))
    assert (step.extras["cost"].tolist(), step.success.tolist()) == ([[1, 2], [1.5, 2]], [0, 0.5])


class Short(Counter):
    def step(self, action):
        observation, *rest = super().step(action)
        return observation[:1] if self.t == self.length else observation, *rest


@pytest.mark.parametrize(
    "use",
    [
        lambda: fit(tiny(), ReplayDataModule(env=Short), limit_val_batches=0),
        lambda: trainer().test(tiny(), datamodule=ReplayDataModule(eval_env=Short)),
    ],
    ids=["fit", "test"],
)
def test_training_and_evaluation_check_alike(use):
    with pytest.raises(EnvironmentFailure, match=r"step 5 .* final observation has the shape \(1,\)"):
        use()


def test_collect_checks_too(capsys):
    with pytest.raises(SystemExit) as caught:
        main(["collect", "logs", f"--env={__name__}:Short", "--episodes=1"])
    assert "final observation has the shape (1,)" in f"{capsys.readouterr().err}{caught.value}"


def play(source, **settings):
    envs = Environments(source, 1, GymSettings(**settings), training=False)
    spec = DataSpec.from_spaces(Counter.observation_space, unit_box(1))
    return rollout.play(envs, spec, lambda _: np.zeros((1, 1)), range(1)).lengths.item()


@pytest.mark.filterwarnings("error")
def test_only_an_episode_without_a_time_limit_is_warned_of_and_then_refused(monkeypatch):
    monkeypatch.setattr(rollout, "LONGEST_EPISODE", 2100)
    endless = partial(Counter, length=-1)
    with pytest.warns(UserWarning, match="2,000 steps.*gym.max_episode_steps"), pytest.raises(UsageError):
        play(endless)
    assert play(endless, max_episode_steps=2200) == 2200


class Offset(gym.Env):
    action_space = unit_box(1)

    def __init__(self, offset, scale, dtype):
        self.observation_space = spaces.Box(-np.inf, np.inf, (2,), dtype)
        self.states = iter(np.random.default_rng(0).uniform(-1, 1, (600, 2)) * scale + offset)

    def reset(self, *, seed=None, options=None):
        return next(self.states), {}

    def step(self, action):
        return next(self.states), 0.0, False, False, {}


@pytest.mark.parametrize(
    ("offset", "scale", "dtype", "precision", "refused"),
    [
        ([0, 1e6], 1, np.float32, "32-true", True),
        ([0, -1e12], 1, np.float64, "32-true", True),
        ([1, 1], 1e-7, np.float64, "32-true", True),
        ([0, 1e6], 1, np.float32, "64-true", True),
        ([0, 1e6], 1, np.float64, "64-true", False),
        ([1e3, 1e6], [1, 0], np.float32, "32-true", False),
        ([0, 0.4], [1, 1e-9], np.float64, "32-true", False),
        ([0, 0], 1e-9, np.float32, "32-true", False),
    ],
)
def test_values_that_the_learner_cannot_resolve_are_refused(offset, scale, dtype, precision, refused):
    data = ReplayDataModule(env=partial(Offset, offset, scale, dtype), random_steps=520, batch_size=4)
    with pytest.raises(UsageError, match="the precision of float32") if refused else nullcontext():
        run = fit(tiny(backend="eager"), data, steps=1, limit_val_batches=0, precision=precision)
        assert run.global_step == 1


def test_a_key_that_the_space_lacks_is_refused():
    with pytest.raises(EnvironmentFailure, match="has spare, and the observation space does not"):
        third_step(partial(next(iter(SOURCES.values())), spare=1.0))
