"""The success classifier, and the endings of gym-hil's gamepad wrapper."""

from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

from lightning_sac import ReplayBuffer, UsageError, cli
from lightning_sac.envs import SuccessClassifier, SuccessReward
from tests.toys import Counter, fit, online, tiny, trainer, unit_box

STORED = Path(__file__).with_name("version_1") / "success.safetensors"


class Lamp(gym.Env):
    """It lights up after three pushes, and gives no reward for that."""

    observation_space = gym.spaces.Dict(camera=gym.spaces.Box(0, 255, (16, 16, 3), np.uint8), arm=unit_box(1))
    action_space = unit_box(1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.pushes = self.t = 0
        return self.observe(), {}

    def step(self, action):
        self.pushes, self.t = self.pushes + (action[0] > 0), self.t + 1
        return self.observe(), -1.0, False, self.t == 8, {}

    def observe(self):
        camera = self.np_random.integers(0, 100, (16, 16, 3), np.uint8)
        camera[5:10, 5:10] += np.uint8(150 * (self.pushes >= 3))
        return {"camera": camera, "arm": self.np_random.uniform(-1, 1, 1).astype(np.float32)}


def labelled():
    env, buffer, rng = Lamp(), ReplayBuffer(160), np.random.default_rng(0)
    for episode in range(20):
        observation, _ = env.reset(seed=episode)
        for _ in range(8):
            following, reward, *ends, _ = env.step(action := rng.uniform(-1, 1, 1))
            buffer.add(observation, action, reward, observation := following, *ends, {"lit": env.pushes >= 3})
    return buffer


def test_a_classifier_from_the_command_rewards_what_it_sees(capsys):
    labelled().save("frames")
    cli.main(["classifier", "frames", "lit.safetensors", "--label=lit", "--keys=camera", "--updates=120"])
    assert "precision 100%, recall 100%" in capsys.readouterr().out
    for frames, expected in ((1, [0, 0, 0, 1]), (2, [0, 0, 0, 0, 1])):
        (env := SuccessReward(Lamp(), "lit.safetensors", frames=frames)).reset(seed=99)
        steps = [env.step([push]) for push in (1, -1, 1, 1, -1)[: len(expected)]]
        assert [step[1] for step in steps] == [step[2] for step in steps] == expected
    wrapper = {
        "class_path": "lightning_sac.envs.SuccessReward",
        "init_args": {"classifier": "lit.safetensors"},
    }
    data = online(Lamp, random_steps=60, gym={"wrappers": [wrapper]})
    fit(tiny(encoder={"channels": 2, "latent": 4}), data, steps=1, limit_val_batches=0)
    table = data.replay.recording()
    assert 0 < table.terminated.sum() == table.rewards.sum()


@pytest.mark.parametrize("cameras", [False, True])
def test_a_narrow_range_of_a_state_is_trusted_only_without_cameras(cameras):
    def observe(arm):
        return {"arm": np.float32([arm])} | ({"camera": np.zeros((16, 16, 3), np.uint8)} if cameras else {})

    buffer = ReplayBuffer(200)
    for arm in [-1, -0.3, 0, 0, 0.3, 1] * 7:
        buffer.add(observe(arm), [0.0], float(arm == 0), observe(arm), True, False)
    classifier = SuccessClassifier.fit(buffer, updates=200 if cameras else 1000)
    assert (classifier.probability(observe(0)) > 0.9) == (not cameras)


def test_labels_that_cannot_teach_and_other_files_are_refused():
    with pytest.raises(UsageError, match="one kind is missing"):
        SuccessClassifier.fit(labelled())
    with pytest.raises(UsageError, match="has no dark"):
        SuccessClassifier.fit(labelled(), "dark")
    Path("cut").write_bytes(STORED.read_bytes()[:-9])
    with pytest.raises(UsageError, match="cut is no success classifier"):
        SuccessClassifier.load("cut")


def test_a_classifier_of_version_1_opens():
    assert (SuccessClassifier.load(STORED).probability([[-1.0], [1.0]]) > 0.5).tolist() == [False, True]


@pytest.mark.parametrize(
    ("timed_out", "info", "terminal", "success"),
    [
        (False, {"next.success": True}, True, 1),
        (True, {"next.success": True}, True, 1),
        (False, {"succeed": True}, True, 1),
        (False, {}, True, 0),
        (True, {}, False, 0),
        (False, {"rerecord_episode": True}, False, 0),
    ],
)
def test_the_endings_of_gym_hil(timed_out, info, terminal, success):
    class Teleoperated(Counter):
        def step(self, action):
            observation, reward, _, ends, _ = super().step(action)
            usual = {"succeed": False, "rerecord_episode": False}
            return (
                observation,
                reward,
                ends,
                ends and timed_out,
                usual | ({"next.success": False} | info if ends else {}),
            )

    fit(model := tiny(backend="eager"), data := online(Teleoperated), steps=1, limit_val_batches=0)
    table = data.replay.recording()
    assert (table.terminated[4], table.truncated[4]) == (terminal, not terminal)
    assert trainer().test(model, data, verbose=False)[0]["test/success_rate"] == success
