import pickle
from contextlib import nullcontext
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

from lightning_sac import SAC, DataSpec, ReplayBuffer, ReplayDataModule, UsageError
from lightning_sac.data.replay.samplers import ClientSampler, RowPool
from lightning_sac.data.settings import GoalSettings
from lightning_sac.defaults import Task, resolve_data
from lightning_sac.extensions.goals.data import GoalTask, Hindsight
from tests.tasks.support import Line, onnx_outputs
from tests.toys import Batches, Sampled, fit, last, online, tiny, unit_box, write_indices


@pytest.fixture(autouse=True)
def _first_episode():
    Line.episodes = 0


def drawn(data, steps=12, **settings):
    """Flat columns of all batches."""
    fit(
        tiny(discount=0.5, **settings),
        data,
        steps=steps,
        callbacks=[batches := Batches()],
        limit_val_batches=0,
    )
    picks = {
        "t": lambda b: b.observation["observation"],
        "x": lambda b: b.observation["achieved_goal"],
        "next_x": lambda b: b.next_observation["achieved_goal"],
        "goal": lambda b: b.observation["desired_goal"],
        "next_goal": lambda b: b.next_observation["desired_goal"],
        "reward": lambda b: b.reward,
        "terminated": lambda b: b.terminated,
        "steps": lambda b: torch.ones_like(b.reward) if b.steps is None else b.steps,
    }
    return {name: batches.column(pick).numpy().ravel() for name, pick in picks.items()}


def lines(env=Line, goals=None, **options):
    """Without noise, so that a new goal shows the step that it comes from."""
    return online(env, goals={"noise": 0} | (goals or {}), **{"random_steps": 60, "batch_size": 64} | options)


def demonstrations(episodes=6):
    env, buffer = Line(), ReplayBuffer(6 * episodes)
    for _ in range(episodes):
        (seen, _), ended = env.reset(), False
        while not ended:
            following, reward, _, ended, _ = env.step(None)
            buffer.add(seen, [0.0], reward, following, False, ended)
            seen = following
    return buffer


@pytest.mark.parametrize(
    "options", [{}, {"num_envs": 3, "buffer": {"capacity": 40}}, {"extras": ["is_success"]}]
)
def test_a_new_goal_comes_later_in_the_same_episode_and_every_step_is_rewarded_anew(options):
    rows = drawn(lines(**options))
    new, ahead = rows["goal"] != -50, rows["goal"] - rows["x"]
    assert new.mean() == pytest.approx(0.8, abs=0.06)
    assert (rows["goal"] == rows["next_goal"]).all()
    assert set(ahead[new]) == {1, 2, 3, 4, 5, 6}
    assert (rows["t"] + ahead <= 6)[new].all()
    expected = sum(-(0.5**k) * (k < rows["steps"]) * (ahead != k + 1) for k in range(3))
    assert rows["reward"] == pytest.approx(expected)
    assert (rows["next_x"] - rows["x"] == rows["steps"]).all()


def test_the_buffer_keeps_the_real_goals_and_relabelling_can_be_turned_off():
    drawn(data := lines())
    assert (data.replay.recording().observations["desired_goal"] == -50).all()
    assert (drawn(lines(goals={"relabel": 0}))["goal"] == -50).all()
    rows = drawn(lines(goals={"relabel": 1, "horizon": 2}))
    assert set(rows["goal"] - rows["x"]) == {1, 2}


def test_most_noisy_goals_are_still_met_and_each_gets_its_own_reward():
    rows = drawn(lines(goals={"relabel": 1, "horizon": 1, "noise": 1}), n_step=1)
    met = np.abs(rows["goal"] - rows["next_x"]) < 0.5
    assert met.mean() == pytest.approx(0.6, abs=0.1)
    assert (rows["reward"] == met - 1).all()


@pytest.mark.parametrize(
    ("reward", "dtype", "expected"),
    [
        (
            lambda a, b: -1.0 * (abs(a - b).max(1) > 0.05),
            float,
            0.05 / 0.84,
        ),  # 60% lie within 0.84 deviations.
        (lambda a, b: -1.0 * (abs(a - b).max(1) > 40), float, 40 / 0.84),
        (lambda a, b: -1.0 * (abs(a - b).max(1) > 2), int, 0),
        (lambda a, b: -1.0 * (a != b).any(1), float, 0),
        (lambda a, b: -abs(a - b).sum(1), float, 0),
        (lambda a, b: np.array([{1.0: 0}[goal] for goal in b.ravel()]), float, 0),
    ],
    ids=["narrow", "wide", "whole numbers", "exact", "dense", "listed goals"],
)
def test_the_noise_follows_the_rewards_tolerance(reward, dtype, expected):
    task = GoalTask("achieved_goal", "desired_goal", np.ones((1, 1), dtype), reward, None)
    hindsight = Hindsight(task, GoalSettings(), 0.9, np.random.default_rng(0))
    assert hindsight.tolerance == pytest.approx(expected, rel=0.25)


class Ending(Line):
    """Its functions take one goal at a time, as those of the mazes do."""

    def compute_reward(self, achieved, desired, info):
        return float(np.linalg.norm(achieved - desired) <= 0.5)

    def compute_terminated(self, achieved, desired, info):
        return bool(np.linalg.norm(achieved - desired) <= 0.5)


def test_a_window_ends_where_the_new_goal_terminates_the_episode():
    rows = drawn(lines(Ending, goals={"relabel": 1}))
    ahead = rows["goal"] - rows["x"]
    assert (rows["terminated"] == (ahead <= 3)).all()
    assert (rows["steps"] == np.minimum(ahead, 3)).all()
    assert rows["reward"] == pytest.approx((ahead <= 3) * 0.5 ** (ahead - 1))


class Arriving(Line):
    """Without `compute_terminated`. Even episodes end at their goal, and odd ones fall on their last step."""

    def __init__(self, dense=False, success_ends=True):
        super().__init__()
        self.dense, self.success_ends = dense, success_ends

    def observe(self):
        goal = -50 if self.x // 100 % 2 else self.x - self.t + 5
        return super().observe() | {"desired_goal": np.float32([goal])}

    def step(self, action):
        seen, reward, _, last, info = super().step(action)
        return seen, reward, (self.success_ends and reward == 0) or last, False, info

    def compute_reward(self, achieved, desired, info):
        distance = np.linalg.norm(achieved - desired, axis=-1)
        return -distance if self.dense else -1.0 * (distance > 0.5)


def arrivals(env):
    buffer = ReplayBuffer(40)
    for _ in range(6):
        (seen, _), ended = env.reset(), False
        while not ended:
            following, reward, ended, *_ = env.step(None)
            buffer.add(seen, [0.0], reward, following, ended)
            seen = following
    return buffer


@pytest.mark.parametrize(("dense", "logged"), [(False, False), (True, True)])
def test_where_success_ends_an_episode_a_window_ends_at_its_new_goal_or_at_a_fall(dense, logged):
    env = partial(Arriving, dense)
    logs = ReplayDataModule(arrivals(env()), eval_env=env, goals={"noise": 0}, batch_size=128)
    rows = drawn(logs if logged else lines(env), 4, n_step=3, base={"kind": "none"})
    met, falls = rows["next_x"] == rows["goal"], rows["t"] + rows["steps"] == 6
    assert (rows["terminated"] == (met | falls)).all()
    assert (rows["next_x"] <= rows["goal"])[rows["goal"] != -50].all()
    assert met.mean() > 0.3


def test_where_success_ends_nothing_a_new_goal_does_not_either():
    rows = drawn(lines(partial(Arriving, success_ends=False)), 4)
    assert (rows["terminated"] == (rows["t"] + rows["steps"] == 6)).all()


def test_the_reward_scale_allows_for_a_goal_that_the_run_has_never_reached():
    class Paying(Line):
        def compute_reward(self, achieved, desired, info):
            return 100 * (1 + super().compute_reward(achieved, desired, info))

    fit(model := tiny(discount=0.9), lines(Paying), steps=1)
    assert model.agent.reward_scale.value * 5 == pytest.approx(1000)


class Weighted(ClientSampler):
    def sample(self, pool, count, rng):
        return super().sample(pool, count, rng), np.ones(count)


@pytest.mark.parametrize(
    ("share", "moving", "sampler"), [(0, 0.2, None), (0.5, 0.6, None), (0.5, 0.6, Weighted)]
)
def test_rows_in_which_the_goal_moves_are_favoured(share, moving, sampler):
    options = {"goals": {"moving_share": share}, "sampling": {"recency": 0}, "random_steps": 300}
    rows = drawn(lines(partial(Line, moves_every=5), sampler=sampler, **options))
    assert (rows["next_x"] != rows["x"]).mean() == pytest.approx(moving, abs=0.07)


@pytest.mark.usefixtures("brief_guide")
def test_demonstrations_are_relabelled_within_their_clients_rows(tmp_path):
    train = [row for row in range(36) if row % 6 < 4]
    splits = write_indices(tmp_path / "splits", train={0: train[:12], 1: train[12:]})
    goals = {"relabel": 1, "noise": 0}
    rows = drawn(ReplayDataModule(demonstrations(), eval_env=Line, index_dir=splits, goals=goals), 3)
    assert set(rows["t"] + rows["goal"] - rows["x"]) == {1, 2, 3, 4}
    rows = drawn(lines(dataset=demonstrations(), goals={"relabel": 1}), 3)
    assert {*(rows["x"] // 100)} >= {7, 8, 9, 13}
    assert (rows["goal"] > rows["x"]).all()


def test_rewards_that_compute_reward_does_not_give_stop_the_relabelling():
    def scaled():
        return gym.wrappers.TransformReward(Line(), lambda reward: 3 * reward)

    with pytest.raises(UsageError, match=r"cannot be relabelled.*one is -3 where it gives -1"):
        drawn(lines(scaled))
    assert (drawn(lines(scaled, goals={"relabel": 0}), 1)["goal"] == -50).all()


def test_goals_that_are_dicts_are_refused_unless_there_is_no_reward_to_compute():
    class Nested(Sampled):
        def __init__(self):
            pose = spaces.Dict(position=unit_box(2))
            super().__init__(spaces.Dict(achieved_goal=pose, desired_goal=pose))

    assert fit(tiny(), online(Nested), steps=1, limit_val_batches=0).global_step == 1
    Nested.compute_reward = lambda *_: 0.0
    with pytest.raises(UsageError, match=r"cannot be relabelled.*Flatten"):
        fit(tiny(), online(Nested), steps=1, limit_val_batches=0)


def test_settings_without_a_goal_task_are_refused():
    class NeedsInfo(Line):
        def compute_reward(self, achieved, desired, info):
            return info["contact"]

    with pytest.raises(UsageError, match="goals needs an env"):
        fit(tiny(), online(goals={"horizon": 5}))
    with pytest.raises(UsageError, match="KeyError: 'contact'"):
        fit(tiny(), lines(NeedsInfo, goals={"relabel": 0.5}))


def test_a_relabelling_run_stores_its_share_and_can_be_pickled():
    run = fit(tiny(backend="eager"), data := lines(history=2), steps=1, limit_val_batches=0)
    assert data.resolved["goals.relabel"] == 0.8
    assert pickle.loads(pickle.dumps(run)).global_step == 1


def test_a_run_that_did_not_relabel_resumes_so(tmp_path):
    run = fit(tiny(), lines(goals={"relabel": 0}), tmp_path, steps=2)
    fit(SAC(), lines(goals={"noise": 1}), tmp_path, 4, last(run), callbacks=[batches := Batches()])
    assert (batches.column(lambda batch: batch.observation["desired_goal"]) == -50).all()


def test_success_is_reported_at_the_end_and_at_any_step():
    (scores,) = fit(model := tiny(), data := lines(), steps=1).test(model, datamodule=data, verbose=False)
    assert (scores["test/success_rate"], scores["test/success_once"]) == (0, 1)


def test_every_way_to_act_computes_the_offset_of_the_goal(tmp_path):
    fit(model := tiny(actor={"output_init": 1.0}), lines(), steps=3)
    rng, policy = np.random.default_rng(0), model.to_policy()
    observation = {key: rng.normal(size=(5, 1)).astype(np.float32) for key in Line.observation_space}
    assert model.encode(observation).shape == (5, 4)
    assert policy(observation) == pytest.approx(model(observation).numpy(), abs=1e-5)
    assert policy(observation) == pytest.approx(
        onnx_outputs(policy, observation, tmp_path)["action"], abs=1e-5
    )


class Point(gym.Env):
    """A sparse goal that random steps hardly ever reach."""

    observation_space = spaces.Dict(achieved_goal=unit_box(4), desired_goal=unit_box(4))
    action_space = unit_box(4)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position, self.goal = self.np_random.uniform(-1, 1, (2, 4))
        return {"achieved_goal": self.position, "desired_goal": self.goal}, {}

    def step(self, action):
        self.position = (self.position + 0.25 * action).clip(-1, 1)
        reward, seen = self.compute_reward(self.position, self.goal, {}), {"achieved_goal": self.position}
        return seen | {"desired_goal": self.goal}, reward, False, False, {"is_success": reward == 0}

    def compute_reward(self, achieved, desired, info):
        return -1.0 * (np.linalg.norm(achieved - desired, axis=-1) > 0.2)


def test_it_learns_a_sparse_goal():
    model = SAC(actor={"hidden": [32]}, critic={"hidden": [32, 32]})
    data = ReplayDataModule(env=Point, gym={"max_episode_steps": 12}, random_steps=600, batch_size=64)
    (scores,) = fit(model, data, steps=1200).test(model, datamodule=data, verbose=False)
    assert scores["test/success_once"] >= 0.7


def test_a_task_with_goals_has_defaults_of_its_own_which_yield_to_the_users():
    goals, plain = (
        DataSpec.from_spaces(space, unit_box(2)) for space in (Point.observation_space, unit_box(4))
    )

    def chosen(spec, **settings):
        settings = SAC(spec=spec, **settings).settings
        return settings.actor.noise_hold, settings.critic.entropy_backup

    assert (chosen(goals), chosen(plain)) == ((8, False), (8, True))
    assert chosen(goals, actor={"noise_hold": 1}, critic={"entropy_backup": True}) == (1, True)

    def warm_up(spec, budget):
        return resolve_data({}, Task(spec, budget=budget), None)["random_steps"]

    assert [warm_up(goals, budget) for budget in (None, 50_000, 6000, 2500)] == [10_000, 10_000, 3000, 2000]
    assert warm_up(plain, None) == 2000


def test_without_relabelling_goals_are_keys_like_any_other():
    fit(model := tiny(), lines(goals={"relabel": 0}), steps=1)
    assert (model.agent.width, model.settings.critic.entropy_backup) == (3, True)
    own = {"class_path": "lightning_sac.networks.Concatenate"}
    assert tiny(spec=DataSpec.from_spaces(Line.observation_space, unit_box(1)), encoder=own).agent.width == 3


def test_whole_numbers_get_no_noise():
    class Grid(Line):
        observation_space = spaces.Dict(
            dict.fromkeys(Line.observation_space, spaces.Box(-99, 9999, (1,), int))
        )

        def observe(self):
            return {key: np.asarray(value, int) for key, value in super().observe().items()}

    rows = drawn(lines(Grid, goals={"relabel": 1, "horizon": 1, "noise": 1}), 3)
    assert (rows["goal"] == rows["x"] + 1).all()


def test_a_compute_terminated_that_fails_is_named():
    class NeedsInfo(Line):
        def compute_terminated(self, achieved, desired, info):
            return info["fallen"]

    with pytest.raises(UsageError, match=r"cannot be relabelled. compute_terminated.*fallen"):
        fit(tiny(), lines(NeedsInfo), steps=1)


@pytest.mark.parametrize(("stored", "agrees"), [(1, True), (0, True), (10, False), (0.1, False)])
def test_one_success_with_another_reward_shows_a_wrapper_unless_rounding_explains_it(stored, agrees):
    task = GoalTask("a", "d", np.ones((1, 1)), lambda a, b: 1.0 * (a == b).all(1), None)
    hindsight = Hindsight(task, GoalSettings(relabel=1), 0.9, np.random.default_rng(0))
    outcomes, rewards = np.arange(100.0)[:, None], np.append(stored, np.zeros(99))
    with nullcontext() if agrees else pytest.raises(UsageError, match=f"one is {stored} where it gives 1"):
        hindsight._check_rewards(RowPool("online", range(100), 100, None), rewards, outcomes, 0 * outcomes)


def test_moving_share_is_refused_beside_another_sampler():
    with pytest.raises(UsageError, match="ClientSampler and its subclasses alone"):
        lines(goals={"moving_share": 0.3}, sampler="lightning_sac.data.PrioritizedSampler")
