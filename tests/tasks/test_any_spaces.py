"""Spaces of every kind and shape, from training to each export."""

import copy
import tempfile
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces
from hypothesis import Phase, example, given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from lightning_sac import Policy, ReplayDataModule
from lightning_sac.core.actions import members
from lightning_sac.core.observations import flatten
from tests.toys import fit, tiny

FLOATS = ["float32", "float64", "float16"]
INTEGERS = ["int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"]
SHAPES = array_shapes(min_dims=0, max_dims=3, max_side=3)
AXES = array_shapes(min_dims=1, max_dims=2, max_side=3)
ONNX_TYPES = {"float": "float32", "double": "float64"}
LENGTH, MAX_POINTS = 4, 6


@st.composite
def boxes(draw):
    dtype, shape = np.dtype(draw(st.sampled_from([*FLOATS * 3, *INTEGERS, "bool"]))), draw(SHAPES)
    if dtype.kind == "b":
        return spaces.Box(0, 1, shape, dtype)
    low = draw(arrays(int, shape, elements=st.integers(0 if dtype.kind == "u" else -60, 60)))
    high = low + draw(arrays(int, shape, elements=st.integers(0, 60)))
    unit = draw(st.sampled_from([0.1, 1 / 3, 7.7])) if dtype.kind == "f" else 1
    return spaces.Box(np.asarray(low * unit, dtype), np.asarray(high * unit, dtype), dtype=dtype)


@st.composite
def multi_discretes(draw):
    counts = draw(arrays(int, AXES, elements=st.integers(1, 4)))
    start = draw(arrays(int, counts.shape, elements=st.integers(-3, 3)))
    return spaces.MultiDiscrete(counts, draw(st.sampled_from(INTEGERS[:4])), start=start)


def nested(leaves):
    def groups(inner):
        keys = st.sampled_from(["z", "a", "observation", "action", "é x"])
        named = st.dictionaries(keys, inner, min_size=1, max_size=3)
        unsorted = named.map(lambda parts: spaces.Dict(list(parts.items())))
        return unsorted | st.lists(inner, min_size=1, max_size=3).map(spaces.Tuple)

    return leaves | groups(leaves) | groups(leaves | groups(leaves))


ACTIONS = st.one_of(
    boxes(),
    st.builds(spaces.Discrete, st.integers(1, 5), start=st.integers(-3, 3)),
    multi_discretes(),
    st.builds(spaces.MultiBinary, st.integers(1, 3) | AXES),
)
PICTURES = st.sampled_from([(16, 16, 3), (3, 16, 20), (16, 16), (2, 16, 16, 1)])
POINT = st.builds(spaces.Box, st.just(-2), st.just(2), st.tuples(st.integers(1, 3)))
OBSERVATIONS = st.one_of(
    ACTIONS,
    st.builds(spaces.Box, st.just(-np.inf), st.just(np.inf), SHAPES, st.sampled_from(FLOATS[:2])),
    st.builds(spaces.Box, st.just(0), st.just(255), PICTURES, st.just(np.uint8)),
    st.builds(spaces.Box, st.just(0), st.just(1), st.sampled_from([(16, 16, 3), (1, 16, 16)])),
    st.builds(spaces.Sequence, POINT, stack=st.booleans()),
    st.builds(spaces.Graph, POINT, st.none()),
)


def sample(space):
    """With no more points than the limit."""
    if isinstance(space, spaces.Dict):
        return {key: sample(member) for key, member in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(map(sample, space))
    count = int(space.np_random.integers(1, MAX_POINTS + 1))
    if isinstance(space, spaces.Graph):
        return space.sample(num_nodes=count)
    return space.sample(mask=(count, None)) if isinstance(space, spaces.Sequence) else space.sample()


def values(action):
    return np.concatenate([np.ravel(leaf).astype(float) for _, leaf in members(action)])


class Drawn(gym.Env):
    """Random observations. It notes each action, and refuses one that its space does not contain."""

    def __init__(self, observations, actions, played):
        self.observation_space, self.action_space = copy.deepcopy((observations, actions))
        self.played = played

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        self.t = 0
        return sample(self.observation_space), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        self.played.append(values(action))
        self.t += 1
        return sample(self.observation_space), 1.0, False, self.t == LENGTH, {}


def shaped_like(action, arrays):
    """The first row of a graph's outputs, which come in sorted order, nested as `action` is."""
    if isinstance(action, dict):
        return {key: shaped_like(action[key], arrays) for key in sorted(action)}
    if isinstance(action, tuple):
        return tuple(shaped_like(member, arrays) for member in action)
    row = np.asarray(next(arrays))[0, ...]
    return row[()] if np.isscalar(action) else row


def trains_validates_and_exports(observations, actions, folder, num_envs=1, precision="32-true"):
    torch.manual_seed(0)
    played, model = [], tiny(actor={"output_init": 3.0}, backend="eager")
    data = ReplayDataModule(
        env=partial(Drawn, observations, actions, played),
        eval_env=partial(Drawn, observations, actions, []),
        **{"random_steps": 8, "batch_size": 4, "eval_episodes": 2, "updates_per_epoch": 2},
        num_envs=num_envs,
        gym={"max_points": MAX_POINTS},
    )
    run = fit(model, data, steps=2, precision=precision, num_sanity_val_steps=0)
    assert run.callback_metrics["val/return"] == LENGTH
    stored = data.replay.recording().actions.reshape(len(played), -1).astype(float)
    np.testing.assert_allclose(np.sort(stored, 0), np.sort(played, 0), rtol=1e-3, atol=1e-6)

    policy = model.to_policy()
    for name in ("policy", "policy.onnx", "policy.pt2"):
        policy.export(folder / name)
    loaded, session = Policy.load(folder / "policy"), onnxruntime.InferenceSession(folder / "policy.onnx")
    program = torch.export.load(folder / "policy.pt2").module()
    types = {put.name: put.type[len("tensor(") : -1] for put in session.get_inputs()}
    observations.seed(0)
    for observation in (sample(observations) for _ in range(4)):
        expected, flat = policy(observation), flatten(observation, policy.spec.observations)
        inputs = {key: flat[key][None].astype(ONNX_TYPES.get(own, own)) for key, own in types.items()}
        outputs = program(*map(torch.from_numpy, inputs.values()))
        graphs = session.run(None, inputs), outputs if isinstance(outputs, tuple) else [outputs]
        for action in (expected, loaded(observation), *(shaped_like(expected, iter(own)) for own in graphs)):
            assert actions.contains(action), action
            assert values(action) == pytest.approx(values(expected), rel=2e-3, abs=2e-2)
        assert actions.contains(policy(observation, deterministic=False))


@settings(max_examples=6, phases=[Phase.explicit, Phase.generate])
@given(
    nested(OBSERVATIONS), nested(ACTIONS), st.sampled_from([1, 2]), st.sampled_from(["32-true", "64-true"])
)
@example(spaces.Box(-1, 1, (2, 2)), spaces.Box(-1, 1, (3, 2)), 1, "32-true")
def test_any_spaces_train_validate_and_export_to_the_same_actions(observations, actions, num_envs, precision):
    with tempfile.TemporaryDirectory() as folder:
        trains_validates_and_exports(observations, actions, Path(folder), num_envs, precision)
