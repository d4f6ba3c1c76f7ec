"""Small environments, data sets and shortcuts that the tests share."""

import os
import pickle
from pathlib import Path

import gymnasium as gym
import lightning
import numpy as np
import torch
from gymnasium import spaces
from torch.utils._pytree import tree_leaves

from lightning_sac import SAC, ReplayBuffer, ReplayDataModule
from lightning_sac.export.checkpoint import read_checkpoint

PUBLIC_DATA = Path(os.environ.get("LIGHTNING_SAC_TEST_DATA") or Path(__file__).parents[2] / "shared" / "data")
"""Data sets that others published. They are not in the repository, and their tests skip without them."""
IDLE = "agent.behavior.mlp.input_norm.bias"
"""A batch norm follows this bias, so it does nothing. Its gradient is rounding alone, which Adam blows up."""


def unit_box(*shape, dtype=np.float32):
    return spaces.Box(-1, 1, shape, dtype)


class Counter(gym.Env):
    """Observes (episode, t) and rewards t, so any transition shows where it came from."""

    observation_space = spaces.Box(0, np.inf, (2,), np.float32)

    def __init__(self, length=5, terminates=False, action_space=None, fail_at=None, nan_at=None):
        self.length, self.terminates, self.fail_at, self.nan_at = length, terminates, fail_at, nan_at
        self.action_space = action_space or unit_box(1)
        self.episode, self.actions = -1, []

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.episode, self.t = self.episode + 1, 0
        return np.array([self.episode, 0], np.float32), {}

    def step(self, action):
        self.actions.append(action)
        self.t += 1
        if len(self.actions) == self.fail_at:
            raise ConnectionError("the robot is gone")
        observation = np.array(
            [self.episode, np.nan if len(self.actions) == self.nan_at else self.t], np.float32
        )
        done = self.t == self.length
        info = {"is_success": self.episode % 2 == 0} if done else {}
        return observation, float(self.t), done and self.terminates, done and not self.terminates, info


class Delayed(gym.Env):
    """The first action should match a cue, and only the third step pays for it. The best return is 1."""

    observation_space, action_space = spaces.Box(-2, 2, (3,), np.float32), unit_box(1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = np.array([self.np_random.choice([-0.6, 0.6]), 0, 0], np.float32)
        return self.state, {}

    def step(self, action):
        if self.state[1] == 0:
            self.state[2] = abs(action[0] - self.state[0])
        self.state[1] += 0.5  # In place, as some environments do.
        done = self.state[1] > 1
        return self.state, float(1 - self.state[2]) * done, bool(done), False, {}


class Spot(gym.Env):
    """Push towards the bright half of a picture. The best return is 1, and a blind policy gets 0."""

    observation_space, action_space = spaces.Box(0, 255, (16, 16, 3), np.uint8), unit_box(1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.side = self.np_random.choice([-1, 1])
        self.image = self.np_random.integers(0, 60, (16, 16, 3), np.uint8)
        self.image[:, slice(8) if self.side < 0 else slice(8, None)] += 150
        return self.image, {}

    def step(self, action):
        return self.image, float(self.side * action[0]), True, False, {}


class Drawn(Counter):
    """Renders a picture whose brightness is 40 times the step."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012

    def __init__(self, render_mode=None):
        super().__init__()
        self.render_mode = render_mode

    def render(self):
        return np.full((32, 32, 3), 40 * self.t, np.uint8)


class TwoCameras(Counter):
    """The observation of gym-hil's Panda, whose options it ignores. Each camera sees one bright pixel."""

    camera = spaces.Box(0, 255, (24, 32, 3), np.uint8)
    observation_space = spaces.Dict(pixels=spaces.Dict(front=camera, wrist=camera), agent_pos=unit_box(2))

    def __init__(self, **options):
        super().__init__()

    def reset(self, **options):
        super().reset(**options)
        return self.observe(), {}

    def step(self, action):
        _, *rest = super().step(action)
        return self.observe(), *rest

    def observe(self):
        image = np.zeros(self.camera.shape, np.uint8)
        image[5, 7] = 255
        return {"pixels": {"front": image, "wrist": image}, "agent_pos": np.float32([self.t / 5, 1])}


class Sampled(gym.Env):
    """Random observations from any space."""

    def __init__(self, observation_space, action_space=None):
        self.observation_space, self.action_space = observation_space, action_space or unit_box(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        self.t = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        self.t += 1
        return (
            self.observation_space.sample(),
            np.float64(np.sum(tree_leaves(action)[0])),
            False,
            self.t == 4,
            {},
        )


class OwnEncoder(torch.nn.Module):
    def __init__(self, features, width=5):
        super().__init__()
        self.keys = list(features)
        inputs = sum(feature.size for feature in features.values())
        self.layers = torch.nn.Sequential(torch.nn.Linear(inputs, width), torch.nn.BatchNorm1d(width))

    def forward(self, observation):
        return self.layers(torch.cat([observation[key].flatten(1) for key in self.keys], 1))


def tiny_settings(**settings):
    return settings | {name: {"hidden": [8, 8]} | settings.get(name, {}) for name in ("actor", "critic")}


def tiny(**settings):
    return SAC(**tiny_settings(**settings))


def trainer(root=None, steps=10, **options):
    quiet = {
        "logger": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "accelerator": "cpu",
    }
    return lightning.Trainer(
        max_steps=steps, default_root_dir=root, enable_checkpointing=root is not None, **quiet | options
    )


def fit(model, data, root=None, steps=10, ckpt_path=None, **options):
    run = trainer(root, steps, **options)
    run.fit(model, datamodule=data, ckpt_path=ckpt_path)
    return run


def last(run):
    return run.checkpoint_callback.last_model_path


def weights(source):
    """Copies on the CPU of a model's or a checkpoint's tensors, without the description of the model."""
    state = source.state_dict() if isinstance(source, torch.nn.Module) else torch.load(source)["state_dict"]
    return {name: value.to("cpu", copy=True) for name, value in state.items() if name != "_extra_state"}


def differing(first, second):
    assert first.keys() == second.keys()
    return [name for name in first if not torch.equal(first[name], second[name])]


def logs(episodes=12, length=10, seed=0):
    """Observations are (row, episode, noise), and the reward is the row's number over 100."""
    rng, buffer = np.random.default_rng(seed), ReplayBuffer(episodes * length)
    for episode in range(episodes):
        rows = np.arange(length + 1) + episode * length
        states = np.stack([rows, np.full(length + 1, episode), rng.normal(size=length + 1)], 1).astype(
            np.float32
        )
        for t in range(length):
            action = rng.uniform(-1, 1, 2).astype(np.float32)
            buffer.add(states[t], action, rows[t] / 100, states[t + 1], False, t == length - 1)
    return buffer


def write_indices(folder, public=None, **splits):
    """`train={client: rows}` and so on."""
    files = {
        folder / f"{split}_indices" / f"client_{client}_indices.pkl": rows
        for split, clients in splits.items()
        for client, rows in clients.items()
    }
    for path, rows in (files | ({} if public is None else {folder / "public_indices.pkl": public})).items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(pickle.dumps(list(rows)))
    return folder


class Batches(lightning.Callback):
    def __init__(self):
        self.seen = []

    def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
        self.seen.append(batch)

    def column(self, pick):
        return torch.cat([pick(batch) for batch in self.seen])


def seeded_fit(model, data=None, **options):
    """Returns the trained model. `model` is a callable, so that its first weights follow the seed too."""
    torch.manual_seed(0)
    learner = model()
    fit(learner, data or ReplayDataModule(logs(), batch_size=16), **options)
    return learner


def logged(model, name):
    return float(model.trainer.callback_metrics[f"train/{name}"])


def online(env=Counter, **options):
    return ReplayDataModule(env=env, **{"random_steps": 11, "batch_size": 4, "eval_episodes": 1} | options)


def step_of(path):
    return read_checkpoint(path)["global_step"]


class At(lightning.Callback):
    """Acts just before the update that follows `step` others."""

    def __init__(self, step, action):
        self.step, self.action = step, action

    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == self.step:
            self.action()
