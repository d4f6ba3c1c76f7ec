"""Choices, a mask, goals, a history and privileged keys in one task, through each way to train."""

import logging
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

from lightning_sac import SAC, Policy, ReplayBuffer, ReplayDataModule, UsageError, cli
from lightning_sac.core.class_paths import path_of, resolve_class
from lightning_sac.training import compat
from tests.toys import At, Counter, differing, fit, last, tiny, unit_box, weights, write_indices


class Everything(gym.Env):
    observation_space = spaces.Dict(
        {key: unit_box(1) for key in ("achieved_goal", "desired_goal", "speed", "friction")}
        | {"action_mask": spaces.MultiBinary(3)}
    )
    action_space = spaces.Dict(gear=spaces.Discrete(3), push=unit_box(1))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x, self.goal, self.friction = self.np_random.uniform(-1, 1, (3, 1))
        return self.observe(np.zeros(1)), {}

    def step(self, action):
        assert self.mask[action["gear"]]
        speed = 0.1 * action["gear"] * action["push"]
        self.x = self.x + speed
        return self.observe(speed), self.compute_reward(self.x, self.goal, {}), False, False, {}

    def observe(self, speed):
        self.mask = self.np_random.permutation([0, 1, 1])
        goals = {"achieved_goal": self.x, "desired_goal": self.goal}
        return goals | {"speed": speed, "friction": self.friction, "action_mask": self.mask}

    def compute_reward(self, achieved, desired, info):
        return -1.0 * (np.abs(achieved - desired).sum(-1) > 0.05)


TASK = {"history": 3, "batch_size": 8, "eval_episodes": 1, "gym": {"max_episode_steps": 5}}
model = partial(tiny, privileged=["friction"])


@pytest.fixture
def fleet(tmp_path):
    fit(model(), data := ReplayDataModule(env=Everything, random_steps=59, **TASK), steps=1)
    data.replay.save(tmp_path / "logs")
    splits = write_indices(
        tmp_path / "splits", train={0: range(30), 1: range(30, 50)}, val={0: range(50, 60)}
    )
    return partial(ReplayDataModule, tmp_path / "logs", eval_env=Everything, index_dir=splits, **TASK)


@pytest.mark.parametrize("options", [{}, {"devices": 2, "strategy": "ddp_notebook"}], ids=["alone", "ddp"])
def test_a_fleet_resumes_exactly(fleet, tmp_path, options):
    torch.manual_seed(0)
    fit(whole := model(), fleet(updates_per_epoch=4), steps=10, **options)
    torch.manual_seed(0)
    fit(model(), fleet(updates_per_epoch=4), tmp_path, steps=5, **options)
    fit(
        resumed := SAC(),
        fleet(updates_per_epoch=4),
        tmp_path,
        10,
        tmp_path / "checkpoints/last.ckpt",
        **options,
    )
    assert not differing(weights(whole), weights(resumed))


def test_an_online_run_resumes_with_its_replay(tmp_path):
    data = partial(ReplayDataModule, env=Everything, random_steps=20, num_envs=2, **TASK)
    run = fit(model(), first := data(), tmp_path, steps=4, precision="bf16-mixed")
    fit(SAC(), second := data(), tmp_path, 8, last(run), precision="bf16-mixed")
    kept = {tuple(action) for action in second.replay.recording().actions}
    assert kept > {tuple(action) for action in first.replay.recording().actions}


def test_the_compiled_update_is_whole_and_equals_the_eager_one(fleet, monkeypatch):
    # Generating the code takes a minute or more, so test_generated_code.py does that for a small model.
    monkeypatch.setattr(compat, "inductor", lambda: lambda graph, inputs, **options: graph.forward)
    monkeypatch.setattr(logging.getLogger("torch.__trace"), "handlers", [])

    def trained(backend):
        torch.manual_seed(0)
        learner, used = model(backend=backend), []
        watch = At(5, lambda: used.append(learner._run.backend))
        fit(learner, fleet(), steps=6, callbacks=[watch], precision="64-true")
        return weights(learner), used[0]

    (eager, _), (compiled, backend) = trained("eager"), trained("compiled")
    assert backend.form == "whole"
    torch.testing.assert_close(compiled, eager, atol=1e-5, rtol=1e-5)


def short(length=3):
    return Counter(length)


class Doubled(gym.RewardWrapper):
    def reward(self, reward):
        return 2 * reward


QUICK = "--data.random_steps=4 --data.batch_size=4 --trainer.max_steps=2 --trainer.enable_progress_bar=false"


def test_the_command_takes_a_factory_and_wrappers_and_stores_them(capsys):
    limit = "{class_path: gymnasium.wrappers.TimeLimit, init_args: {max_episode_steps: 2}}"
    task = ["--data.env=tests.tasks.test_together:short", "--data.gym.kwargs={length: 9}", "--data.history=2"]
    cli.main(
        ["fit", *QUICK.split(), *task, f"--data.gym.wrappers=[{limit}, tests.tasks.test_together.Doubled]"]
    )
    cli.main(["collect", "logs", "--ckpt_path=last", "--episodes=1", "--trust"])
    assert ReplayBuffer.load("logs").recording().rewards.tolist() == [2, 4]
    cli.main(
        [
            "test",
            "--ckpt_path=last",
            task[0],
            f"--data.gym.wrappers=[{limit}, tests.tasks.test_together.Doubled]",
        ]
    )
    for command in (["test", "--data.env=Pendulum-v1"], ["collect", "more", "--env=Pendulum-v1"]):
        with pytest.raises(SystemExit) as refusal:
            cli.main([*command, "--ckpt_path=last"])
        assert (
            "test_together.Doubled, and importing it runs its code"
            in f"{refusal.value}{capsys.readouterr().err}"
        )


def test_gymnasiums_plain_wrappers_need_no_trust(tmp_path):
    wrapper = {"class_path": gym.wrappers.FrameStackObservation, "init_args": {"stack_size": 2}}
    data = ReplayDataModule(env="CartPole-v1", gym={"wrappers": [wrapper]}, random_steps=4, batch_size=4)
    run = fit(tiny(), data, tmp_path, steps=1)
    (stored := ReplayDataModule.load_from_checkpoint(last(run))).setup()
    assert stored.spec.observations["observation"].shape == (2, 4)
    assert Policy.load(last(run))(np.zeros((2, 4))) in (0, 1)


@pytest.mark.parametrize(
    ("wrapper", "message"),
    [
        ("gymnasium.wrappers.TimeLimit", "max_episode_steps"),
        ("gymnasium.wrappers.ClipAction", "ClipAction.*Discrete"),
        ("builtins.dict", "not a subclass of Env"),
    ],
)
def test_a_wrapper_that_does_not_fit_is_named(wrapper, message):
    with pytest.raises(UsageError, match=message):
        ReplayDataModule(env="CartPole-v1", gym={"wrappers": [wrapper]}).setup()


def test_a_vector_wrapper_is_not_taken_for_its_namesake():
    for path in ("gymnasium.wrappers.vector.ClipReward", path_of(gym.wrappers.vector.ClipReward)):
        assert resolve_class(path) is gym.wrappers.vector.ClipReward
