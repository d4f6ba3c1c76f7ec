"""With demonstrations, a new model's first actions stay near them."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

from lightning_sac import ReplayBuffer, ReplayDataModule, TrainingError
from lightning_sac.envs import BatchedPendulum, Collector, guide
from tests.toys import Spot, fit, last, tiny


class Valves(gym.Env):
    """The demonstrations set 50 + 10 x and the gear of the sign of x. The reward wants something else."""

    observation_space = spaces.Box(-1, 1, (1,))
    action_space = spaces.Dict(flow=spaces.Box(-100, 100, (1,)), gear=spaces.Discrete(3, start=-1))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.np_random.uniform(-1, 1, 1).astype(np.float32), {}

    def step(self, action):
        return self.reset()[0], -float(action["flow"][0]) / 100, True, False, {}


def demonstrated(states):
    return np.concatenate([50 + 10 * states, np.sign(states)], axis=1)


def recorded(states, actions):
    buffer = ReplayBuffer(len(states))
    for state, action in zip(states, actions, strict=True):
        buffer.add(state, np.float32(action), 1.0, state, True, False)
    return buffer


def valves(**options):
    states = np.linspace(-1, 1, 200, dtype=np.float32)[:, None]
    return ReplayDataModule(recorded(states, demonstrated(states)), Valves, batch_size=8, **options)


def played(data):
    table = data.replay.recording()
    return table.observations["observation"][: table.num_rows], table.actions


def train(model, data, *arguments, **options):
    return fit(model, data, *arguments, **options, limit_val_batches=0)


def test_the_policy_takes_over_bit_by_bit_also_after_a_resume_without_the_replay(tmp_path):
    def wants_the_opposite():
        model = tiny(backend="eager")
        model.explore = lambda observation, noise: np.float32([[-100, 0]])
        return model

    options = {"random_steps": 100, "handover": 40}
    run = train(wants_the_opposite(), data := valves(**options), tmp_path, 10)
    states, actions = played(data)
    assert np.abs(actions - demonstrated(states))[:100, 0].max() < 1
    assert (actions == demonstrated(states))[:100, 1].mean() > 0.95

    next(tmp_path.rglob("replay")).rename(tmp_path / "lost")
    with pytest.warns(UserWarning, match="replay"):
        train(wants_the_opposite(), data := valves(**options), tmp_path, 45, last(run))
    states, actions = played(data)
    updates = np.concatenate([np.full(100, 10), np.arange(10, 45)])
    shares, guided = np.minimum(updates / 40, 1) ** 2, demonstrated(states)[:, 0]
    np.testing.assert_allclose(actions[:, 0], (1 - shares) * guided - 100 * shares, atol=1)
    assert (actions[:100, 1] == 0).mean() < 0.2
    assert (actions[-5:, 1] == 0).all()


def test_without_a_handover_the_warm_up_is_uniform():
    train(tiny(backend="eager"), data := valves(random_steps=200, handover=0), steps=1)
    assert played(data)[1][:, 0].std() == pytest.approx(200 / 12**0.5, rel=0.15)


@pytest.mark.usefixtures("brief_guide")
def test_a_collector_may_choose_the_warm_up():
    class Scripted(Collector):
        def choose_actions(self, observation, act):
            return np.float32([[7, 1]]) if act is None else act(observation)

    train(tiny(backend="eager"), data := valves(random_steps=5, collector=Scripted), steps=1)
    assert played(data)[1][:5].tolist() == [[7, 1]] * 5


def test_a_batched_simulator_is_guided():
    rng = np.random.default_rng(0)
    angles, speeds = rng.uniform(-np.pi, np.pi, 300), rng.uniform(-8, 8, 300)
    states = np.float32([np.cos(angles), np.sin(angles), speeds]).T
    data = ReplayDataModule(
        recorded(states, -states[:, 1:2]), partial(BatchedPendulum, 8), random_steps=80, batch_size=8
    )
    train(tiny(backend="eager"), data, steps=20)
    states, actions = played(data)
    assert len(actions) > 80
    assert np.abs(actions[:, 0] + states[:, 1]).max() < 0.2


def test_the_clone_sees_cameras(monkeypatch):
    monkeypatch.setattr(guide, "UPDATES", 120)
    monkeypatch.setattr(guide, "BATCH_SIZE", 32)
    env = Spot()
    seen = [(env.reset(seed=seed)[0], [0.5 * env.side]) for seed in range(64)]
    data = ReplayDataModule(recorded(*zip(*seen, strict=True)), Spot, random_steps=50, batch_size=4)
    train(tiny(encoder={"channels": 2, "latent": 8}, backend="eager"), data, steps=1)
    assert data.replay.recording().rewards.min() > 0.4


def test_nan_is_never_played():
    model = tiny(backend="eager")
    model.explore = lambda observation, noise: np.float32([[0, np.nan]])
    with pytest.raises(TrainingError, match="gave NaN"):
        train(model, data := ReplayDataModule(env=Valves, random_steps=3, batch_size=2), steps=3)
    assert len(data.replay) == 4
