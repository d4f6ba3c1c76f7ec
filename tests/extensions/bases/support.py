"""Small logs whose right policy is known."""

import gymnasium as gym
import numpy as np
import torch

from lightning_sac import DataSpec, ReplayBuffer, ReplayDataModule
from tests.toys import fit, tiny, unit_box

BOUNDS = {"action_low": -1, "action_high": 1}
STATES = np.random.default_rng(1).uniform(-1, 1, (50, 2)).astype(np.float32)


class Push(gym.Env):
    """One step, whose reward is the action. So the critics always ask for more."""

    observation_space, action_space = unit_box(2), unit_box(1)

    def __init__(self):
        self.played = []

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = self.np_random.uniform(-1, 1, 2).astype(np.float32)
        return self.state, {}

    def step(self, action):
        self.played.append((self.state, action))
        return self.state, float(action[0]), True, False, {}


SPEC = DataSpec.from_spaces(Push.observation_space, Push.action_space)


def half_of_first(observation):
    return observation[..., :1] / 2


def pushes(act, rows=500, rewarded=True):
    """Logs of `Push`. `act` gets a state and a random generator."""
    rng, buffer = np.random.default_rng(0), ReplayBuffer(rows)
    for state in rng.uniform(-1, 1, (rows, 2)).astype(np.float32):
        action = np.float32(act(state, rng)).reshape(1)
        buffer.add(state, action, action.item(), state, True, False)
    return buffer if rewarded else without_rewards(buffer)


def without_rewards(buffer):
    table = buffer.recording()
    arrays = {"observations": table.observations["observation"][: table.num_rows], "actions": table.actions}
    np.savez("unrewarded.npz", **arrays, terminals=table.terminated, timeouts=table.truncated)
    return "unrewarded.npz"


def waves(episodes=30, length=40):
    """Actions follow a slow wave whose phase the state does not show, as a person's plan does."""
    rng, buffer = np.random.default_rng(0), ReplayBuffer(episodes * length)
    for phase in rng.uniform(0, 2 * np.pi, episodes):
        states = rng.uniform(-1, 1, (length + 1, 2)).astype(np.float32)
        for t in range(length):
            action = np.float32([0.8 * np.sin(phase + t / 10)])
            buffer.add(states[t], action, action.item(), states[t + 1], False, t == length - 1)
    return buffer


def learned(dataset, steps=400, root=None, **settings):
    torch.manual_seed(0)
    model = tiny(actor={"lr": 1e-2, "delay": 1}, critic={"lr": 1e-2}, **settings)
    fit(model, ReplayDataModule(dataset, batch_size=64, **BOUNDS), root, steps)
    return model
