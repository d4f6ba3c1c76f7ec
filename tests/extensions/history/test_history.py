from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv

from lightning_sac import SAC, Policy, ReplayDataModule, UsageError
from tests.tasks.support import Strict, onnx_outputs
from tests.toys import Batches, Counter, TwoCameras, fit, last, logs, online, tiny, trainer, unit_box


class Echo(Counter):
    """Observes (episode, t, the action that led here), so a history can be checked against itself."""

    observation_space = spaces.Box(-1, np.inf, (3,), np.float32)

    def reset(self, **options):
        return np.append(super().reset(**options)[0], np.float32(0)), {}

    def step(self, action):
        state, *rest = super().step(action)
        return np.append(state, action), *rest


class Helped(Echo):
    def step(self, action):
        *result, info = super().step(taken := np.float32([self.t / 10]))
        return *result, info | {"is_intervention": True, "teleop_action": taken}


def check(observation):
    states, actions = (np.asarray(observation[key]) for key in ("observation", "previous_actions"))
    assert states.shape[1:] == (4, 3)
    assert (states[..., 0] == states[:, -1:, 0]).all()
    assert (states[..., 1] == np.maximum(states[:, -1:, 1] + np.arange(-3, 1), 0)).all()
    assert (actions == states[:, 1:, 2:]).all()


class Checking(SAC):
    def explore(self, observation, noise):
        check(observation)
        return super().explore(observation, noise)


def late_resets():
    return SyncVectorEnv([partial(Echo, 3), partial(Echo, 7)], autoreset_mode=AutoresetMode.NEXT_STEP)


@pytest.mark.parametrize(("env", "count"), [(Echo, 1), (Echo, 3), (late_resets, 1), (Helped, 2)])
def test_acting_and_training_see_the_last_states_and_actions_of_the_same_episode(env, count):
    model, data = (
        Checking(actor={"hidden": [4]}, critic={"hidden": [4]}),
        online(env, history=4, num_envs=count),
    )
    fit(model, data, steps=25, callbacks=[batches := Batches()])
    for batch in batches.seen:
        check(batch.observation)
        check(batch.next_observation)
    held = data.replay.recording()
    assert {key: array.shape[1:] for key, array in held.observations.items()} == {"observation": (3,)}


def test_logs_get_a_history_too():
    fit(tiny(), data := online(Echo), steps=9)
    offline = ReplayDataModule(data.replay, history=4, batch_size=32)
    fit(model := tiny(), offline, steps=2, callbacks=[batches := Batches()])
    check(batches.seen[0].observation)
    check(batches.seen[0].next_observation)
    assert len(trainer().predict(model, datamodule=offline)[0]["action"]) == 20


def test_the_policy_and_its_export_keep_the_history_that_evaluation_does(tmp_path):
    model, env = tiny(actor={"output_init": 1.0}), Echo(6)
    run = fit(model, data := online(lambda: env, history=4), tmp_path, limit_val_batches=0)
    env.episode, env.actions = -1, []
    trainer().test(model, datamodule=data, verbose=False)
    policy, own = Policy.load(last(run)), Echo(6)
    for _ in range(2):
        policy.reset()
        own.episode, own.actions = -1, []
        states = [own.reset()[0]]
        for _ in range(6):
            states.append(own.step(policy(states[-1]))[0])
        assert np.ravel(own.actions) == pytest.approx(np.ravel(env.actions), abs=1e-5)
    stacked = {
        "observation": np.stack(states[2:6])[None],
        "previous_actions": np.stack(own.actions[2:5])[None],
    }
    assert onnx_outputs(policy, stacked, tmp_path)["action"][0] == pytest.approx(own.actions[5], abs=1e-5)


@pytest.mark.parametrize(("kind", "width"), [("discrete", 6 + 2 * 3), ("dict", 6 + 2 * 3)])
def test_past_choices_are_part_of_it(kind, width):
    fit(model := tiny(), online(partial(Strict, kind), history=3), steps=2)
    assert model.agent.width == width
    policy = model.to_policy()
    assert all(Strict(kind).action_space.contains(policy([0, t])) for t in range(3))


def test_cameras_keep_their_own_stack():
    data = online(TwoCameras, history=3, frame_stack=2)
    fit(tiny(encoder={"channels": 2}), data, steps=1, callbacks=[batches := Batches()])
    shapes = {key: value.shape[1:3] for key, value in batches.seen[0].next_observation.items()}
    assert (shapes["agent_pos"], shapes["pixels.front"], shapes["previous_actions"]) == (
        (3, 2),
        (2, 24),
        (2, 1),
    )


def test_another_history_and_a_taken_key_are_refused():
    fit(model := tiny(), ReplayDataModule(logs(), history=2, batch_size=4), steps=1)
    with pytest.raises(UsageError, match="Its history was 2"):
        fit(model, ReplayDataModule(logs()))
    space = spaces.Dict(previous_actions=unit_box(1))
    with pytest.raises(UsageError, match="has one already"):
        online(lambda: gym.wrappers.TransformObservation(Counter(), dict, space), history=2).setup()
