import os
import signal
from functools import partial

import gymnasium as gym
import lightning
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from lightning_sac import ReplayDataModule, TrainingError, UsageError
from lightning_sac.core.observations import out_of_range
from lightning_sac.envs.settings import GymSettings
from lightning_sac.envs.vector import Environments
from lightning_sac.training.compat import tree_map_only
from tests.toys import Batches, Counter, Delayed, Sampled, fit, tiny, trainer, unit_box


def collect(env, steps=20, **options):
    data = ReplayDataModule(env=env, random_steps=steps - 1, batch_size=4, **options)
    fit(tiny(backend="eager"), data, steps=1, limit_val_batches=0)
    return data


def transitions(data):
    return sorted(
        (
            *step["observation"]["observation"].tolist(),
            *step["next_observation"]["observation"].tolist(),
            step["reward"].item(),
            step["terminated"].item(),
            step["truncated"].item(),
        )
        for step in data.replay
    )


@pytest.mark.parametrize("mode", AutoresetMode)
def test_every_autoreset_mode_gives_the_same_transitions(mode):
    def make():
        return SyncVectorEnv(
            [partial(Counter, 3, terminates=True), partial(Counter, 5)], copy=False, autoreset_mode=mode
        )

    found = transitions(data := collect(make, steps=40))
    assert len(found) == data.take_progress()[0] in (40, 41)
    expected = [
        (episode, t, episode, t + 1, t + 1, t == 2 and length == 3, t == 4)
        for length in (3, 5)
        for episode in range(3)
        for t in range(length)
    ]
    assert [step for step in found if step[0] < 3] == sorted(expected)


def test_an_environment_that_reuses_its_array_is_stored_right():
    steps = transitions(collect(Delayed, steps=9))
    assert sorted((step[1], step[4]) for step in steps) == sorted([(0, 0.5), (0.5, 1), (1, 1.5)] * 3)


@pytest.mark.usefixtures("forked_python")
def test_environments_in_processes_of_their_own():
    class Interrupt(lightning.Callback):
        def on_train_batch_start(self, trainer, *_):
            for worker in trainer.datamodule._training.envs.env.processes:
                os.kill(worker.pid, signal.SIGINT)  # As a terminal does on Ctrl-C. They must outlive it.

    options = {"asynchronous": True, "kwargs": {"length": 2}}
    data = ReplayDataModule(env="tests.toys:Counter", num_envs=2, random_steps=4, gym=options)
    fit(tiny(backend="eager"), data, steps=5, callbacks=[Interrupt()])
    assert [step[:4] for step in transitions(data)][:4] == [(0, 0, 0, 1)] * 2 + [(0, 1, 0, 2)] * 2


@pytest.mark.parametrize(("num_envs", "ratio"), [(1, 0.5), (8, 0.5), (8, 3), (3, 1 / 3)])
def test_updates_per_transition_do_not_depend_on_the_number_of_environments(num_envs, ratio):
    data = ReplayDataModule(env=Counter, num_envs=num_envs, random_steps=24, max_env_steps=48, batch_size=4)
    run = fit(tiny(updates_per_step=ratio), data, steps=1000)
    assert (run.global_step, len(data.replay)) == (round(24 * ratio), 48)


@pytest.mark.parametrize(("dimensions", "expected"), [(1, 1000), (2, 2000), (6, 5000)])
def test_the_default_warm_up_grows_with_the_action(dimensions, expected):
    data = ReplayDataModule(env=partial(Counter, action_space=unit_box(dimensions)))
    fit(tiny(backend="eager"), data, steps=1, limit_val_batches=0)
    assert len(data.replay) == expected + 1


def test_a_run_that_would_end_during_the_warm_up_is_refused():
    with pytest.raises(UsageError, match="within its 1000 steps of random actions"):
        fit(tiny(), ReplayDataModule(env=Counter, max_env_steps=1000))


def test_a_transition_can_be_sampled_as_soon_as_it_is_added():
    seen = Batches()
    fit(
        tiny(n_step=1),
        ReplayDataModule(env=partial(Counter, 99), random_steps=0, batch_size=64),
        steps=4,
        callbacks=[seen],
    )
    assert [batch.reward.max() for batch in seen.seen] == [1, 2, 3, 4]


def test_nan_is_reported_before_it_is_stored():
    data = ReplayDataModule(env=partial(Counter, nan_at=7))
    with pytest.raises(TrainingError, match=r"Environment 0 .* NaN or infinity in observation at step 7"):
        fit(tiny(), data)
    assert len(data.replay) == 6


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (lambda: Counter(action_space=spaces.Text(3)), "Text.*not supported"),
        ("Pendulm-v1", "Did you mean: `Pendulum`"),
        ("no_such_module:Env-v0", "Cannot import the module"),
        (partial(Sampled, spaces.Dict(task=spaces.Text(5))), "task has the space Text"),
        (
            partial(Sampled, unit_box(2), spaces.Box(np.float32([0, -np.inf]), np.float32(1))),
            "dimension 1 .*action_low",
        ),
        (
            partial(Sampled, unit_box(2), spaces.Box(0, np.finfo(np.float32).max, (1,))),
            "dimension 0 .*action_high",
        ),
        (Counter(), "an id or a callable"),
        (lambda env=Counter(): env, "same object"),  # noqa: B008
        (lambda: 3, "must make a Gymnasium environment"),
    ],
)
def test_what_cannot_work_is_named_at_setup(env, message):
    with pytest.raises(UsageError, match=message):
        ReplayDataModule(env=env).setup("fit")


def test_given_bounds_make_an_unbounded_action_space_usable():
    data = collect(
        partial(Counter, action_space=spaces.Box(-np.inf, np.inf, (2,))), action_low=[0, 5], action_high=6
    )
    actions = data.replay.recording().actions
    assert (actions >= [0, 5]).all()
    assert actions.max() <= 6


def test_scores_do_not_depend_on_how_many_episodes_play_at_once():
    fit(model := tiny(), ReplayDataModule(env="Pendulum-v1", random_steps=5), steps=1)
    settings = [{"eval_copies": copies, "max_episode_steps": 7} for copies in (1, 2, 5)]
    sources = [ReplayDataModule(eval_env="Pendulum-v1", eval_episodes=5, gym=options) for options in settings]
    sources.append(
        ReplayDataModule(
            eval_env=partial(gym.make_vec, "Pendulum-v1", 3, max_episode_steps=7), eval_episodes=5
        )
    )
    results = [trainer().test(model, datamodule=data, verbose=False)[0] for data in sources]
    assert results == [pytest.approx(results[0], rel=1e-5)] * 4
    assert results[0].keys() == {"test/return", "test/episode_length"}


def test_the_success_rate_is_what_episodes_report_as_they_end():
    data = ReplayDataModule(eval_env=EveryOther, eval_episodes=4)
    assert trainer().test(tiny(), datamodule=data, verbose=False)[0]["test/success_rate"] == 0.5


class EveryOther(Counter):
    def reset(self, *, seed=None, options=None):
        self.episode = (seed or 0) - 1
        return super().reset(seed=seed)


class Eventful(gym.Env):
    """Ends, succeeds, is overridden and reports a cost, all at random."""

    observation_space = spaces.Dict(position=unit_box(2), gear=spaces.Discrete(3))
    action_space = unit_box(1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observe(), {}

    def step(self, action):
        terminated, truncated, succeeds, overridden = self.np_random.random(4) < 0.2
        info = {"cost": self.np_random.random()} | ({"is_success": True} if succeeds else {})
        if overridden:
            info |= {"is_intervention": True, "teleop_action": -action}
        return self.observe(), action[0], terminated, truncated, info

    def observe(self):
        return {"position": self.np_random.uniform(-1, 1, 2), "gear": self.np_random.integers(3)}


def dtypes(step):
    return tree_map_only(np.ndarray, lambda array: array.dtype, step)


@pytest.mark.parametrize("extras", [(), ("cost",)])
def test_a_single_environment_steps_as_through_gymnasiums_vector(extras):
    alone, vector = (Environments(Eventful, 1, GymSettings(), True, extras) for _ in range(2))
    assert alone._only is not None
    vector._only = None
    np.testing.assert_equal(alone.reset(3), vector.reset(3))
    for action in np.random.default_rng(0).uniform(-1, 1, (100, 1, 1)).astype(np.float32):
        step, expected = alone.step(action), vector.step(action)
        np.testing.assert_equal(step, expected)
        assert dtypes(step) == dtypes(expected)


@given(st.sampled_from(["f2", "f4", "f8"]), st.data())
def test_the_range_check_finds_exactly_the_values_that_do_not_fit(dtype, data):
    values = data.draw(arrays("f8", st.sampled_from([(1,), (2, 3), (2, 200)])))
    limit = min(float(np.finfo(dtype).max), float(np.finfo("f4").max))
    bad = [env for env, row in enumerate(values) if not all(abs(x) <= limit for x in np.ravel(row).tolist())]
    found = out_of_range(values, np.dtype(dtype))
    assert (found and found[0]) == (bad[0] if bad else None)
