"""Actors in threads of this process, and a learner's side of the link with no Trainer behind it."""

import os
import signal
import stat
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from pathlib import Path

import numpy as np
import pytest
import torch

from lightning_sac import ReplayDataModule, TrainingError, UsageError, rank
from lightning_sac.core.spec import DataSpec
from lightning_sac.data.settings import RealtimeSettings
from lightning_sac.envs.settings import GymSettings
from lightning_sac.errors import EnvironmentFailure
from lightning_sac.extensions.realtime.envs import closing
from lightning_sac.extensions.realtime.envs.link import Address
from lightning_sac.extensions.realtime.envs.tokens import token_for
from lightning_sac.extensions.realtime.policy.actor import act
from lightning_sac.extensions.realtime.training.robots import Robots
from lightning_sac.utils.files import cache_folder
from tests.envs.test_guide import Valves, demonstrated, played, recorded
from tests.extensions.realtime.robots import free_port, wait_for
from tests.toys import At, fit, tiny

SPEC = DataSpec.from_spaces(Valves.observation_space, Valves.action_space)


class Arm(Valves):
    """Its `fault` is called on each step."""

    def __init__(self, reward=0.0, fault=lambda: None):
        self.reward, self.fault, self.flows, self.closed = reward, fault, [], 0

    def step(self, action):
        self.flows.append(float(action["flow"][0]))
        self.fault()
        return self.reset()[0] * (np.nan if np.isnan(self.reward) else 1), self.reward, True, False, {}

    def close(self):
        self.closed += 1


def run(robot, port, folder="spool", patience=60):
    act(lambda: robot, lambda: Address("127.0.0.1", port), 200, "arm", Path(folder), GymSettings(), patience)


@contextmanager
def acting(robot, *arguments, ends=None, **options):
    """It waits for the actor's end. `ends` is a `pytest.raises` for that."""
    with ThreadPoolExecutor(1) as pool:
        ending = pool.submit(run, robot, *arguments, **options)
        yield
    with ends or nullcontext():
        ending.result()


def serving(port, mode, model=None):
    robots = Robots(RealtimeSettings(listen=port), Path(), None, GymSettings(), [])
    robots.serve(model or tiny(spec=SPEC), SPEC)
    robots.server.mode = mode
    return robots


def train(port, *arguments, dataset=None, **options):
    data = ReplayDataModule(dataset, realtime={"listen": port}, random_steps=20, batch_size=4)
    return data, fit(tiny(backend="eager"), data, *arguments, **options, limit_val_batches=0)


@pytest.mark.parametrize("mode", ["random", "policy"])
def test_without_its_learner_an_actor_does_nothing_at_random_and_then_closes_the_robot(mode):
    model = tiny(spec=SPEC, actor={"output_init": 0.0, "warm_up_hold": 1})
    ends = pytest.raises(TrainingError, match="not answered")
    patience = np.array(600.0)  # An array, so that it can run out when the test is ready.
    with acting(arm := Arm(), port := free_port(), patience=patience, ends=ends):
        robots = serving(port, mode, model)
        wait_for(lambda: len(arm.flows) > 20)
        robots.server.shutdown()
        time.sleep(1.2)
        noticed = len(arm.flows)
        time.sleep(0.2)
        wait_for(lambda: mode == "random" or len(arm.flows) > noticed + 5)
        patience[...] = 1
    assert np.std(arm.flows[:20]) > 5
    assert set(arm.flows[noticed:]) == (set() if mode == "random" else {0})
    assert arm.closed == 1


def test_rank_has_an_actor_play_each_model_in_turn():
    class Paid(Arm):
        def step(self, action):
            self.reward = float(action["flow"][0])
            return super().step(action)

    policies = [tiny(spec=SPEC, actor={"output_init": 0.0}).to_policy() for _ in range(3)]
    for policy, bias in zip(policies, (0.1, 0.5, -0.2), strict=True):
        policy._network.actor.mlp.output.bias.fill_(bias)
    with acting(arm := Paid(), port := free_port()):
        trials = rank(policies, realtime={"listen": port}, episodes=5)
    assert [trial.model for trial in trials] == [policies[1], policies[0], policies[2]]
    assert [trial.value for trial in trials] == pytest.approx(100 * np.tanh([0.5, 0.1, -0.2]), abs=1e-3)
    assert (len(arm.flows), arm.closed) == (5, 1)


def test_actors_with_one_name_keep_near_the_demonstrations_and_are_closed_if_the_learner_raises():
    def fail():
        wait_for(lambda: min(len(arm.flows) for arm in arms) > 20)
        raise KeyError

    states, arms, port = np.linspace(-1, 1, 200, dtype=np.float32)[:, None], [Arm(), Arm()], free_port()
    data = ReplayDataModule(
        recorded(states, demonstrated(states)), realtime={"listen": port}, random_steps=20, batch_size=4
    )
    with acting(arms[0], port, "a"), acting(arms[1], port, "b"), pytest.raises(KeyError):
        fit(tiny(backend="eager"), data, steps=99, callbacks=[At(60, fail)], limit_val_batches=0)
    states, actions = played(data)
    assert np.abs(actions - demonstrated(states))[:, 0].max() < 2
    assert [arm.closed for arm in arms] == [1, 1]


def test_leftover_steps_go_to_their_run_alone(tmp_path):
    def more_steps():
        before = len(first.flows)
        wait_for(lambda: len(first.flows) > before + 20)
        raise KeyError

    with acting(first := Arm(-1.0), port := free_port()), pytest.raises(KeyError):
        train(port, tmp_path / "first", callbacks=[At(3, more_steps)])
    with acting(Arm(1.0), port):
        assert set(train(port)[0].replay.recording().rewards) == {1}
    with acting(Arm(-2.0), port):
        data, _ = train(port, None, 100, next(tmp_path.rglob("last.ckpt")))
    rewards = data.replay.recording().rewards.tolist()
    assert (set(rewards), rewards.count(-1)) == ({-1, -2}, len(first.flows))


@pytest.mark.parametrize("in_main_thread", [True, False])
def test_a_robot_whose_step_hangs_is_closed(in_main_thread, monkeypatch):
    def learn():
        robots = serving(port, "policy")
        wait_for(lambda: arm.flows)
        robots.close()

    monkeypatch.setattr(closing, "STUCK_SECONDS", 0.1)
    arm, port, handler = Arm(fault=lambda: wait_for(lambda: arm.closed)), free_port(), signal.getsignal(15)
    (learner := threading.Thread(target=learn)).start()
    with pytest.raises(SystemExit) if in_main_thread else acting(arm, port):
        if in_main_thread:
            run(arm, port)
    learner.join()
    assert (arm.closed, len(arm.flows), signal.getsignal(15)) == (1, 1, handler)


@pytest.mark.parametrize(
    ("reward", "weight", "error", "steps"),
    [(np.nan, 0, EnvironmentFailure, 1), (0, np.nan, UsageError, 0), (0, np.inf, TrainingError, 0)],
)
def test_a_bad_reading_or_bad_weights_move_nothing(reward, weight, error, steps):
    model = tiny(spec=SPEC)
    with torch.no_grad():
        next(model.agent.actor.parameters()).fill_(weight)
    with pytest.raises(error, match=r"(?i)nan"), acting(arm := Arm(reward), port := free_port()):
        robots = serving(port, "policy", model)
    robots.server.shutdown()
    assert (len(arm.flows), arm.closed) == (steps, 1)


def test_the_loopback_address_has_a_token_that_only_its_user_can_read():
    os.environ.pop("LIGHTNING_SAC_TOKEN", None)
    token, path = token_for("127.0.0.1", tls=False), cache_folder() / "token"
    assert (len(token), token_for("localhost", tls=False)) == (32, token)
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    path.chmod(0o644)
    with pytest.raises(UsageError, match="Other users can read"):
        token_for("127.0.0.1", tls=False)


@pytest.mark.parametrize(("token", "tls"), [("", True), ("sixteen characters", False)])
def test_another_address_needs_both_a_token_and_tls(token, tls):
    os.environ["LIGHTNING_SAC_TOKEN"] = token
    with pytest.raises(UsageError, match="needs a token and TLS"):
        token_for("0.0.0.0", tls)
