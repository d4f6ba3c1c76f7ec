"""Spaces of every kind and shape, from training to each export."""

import copy
import tempfile
from functools import partial

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces
from hypothesis import Phase, example, given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from torch.utils._pytree import tree_leaves

from lightning_sac import Policy, ReplayDataModule
from lightning_sac.core.actions import members
from lightning_sac.core.observations import flatten
from lightning_sac.export.graphs import _Positional
from tests.toys import fit, tiny

FLOATS = ["float32", "float64", "float16"]
INTEGERS = ["int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"]
SHAPES = array_shapes(min_dims=0, max_dims=3, max_side=3)
AXES = array_shapes(min_dims=1, max_dims=2, max_side=3)
PRECISIONS = ["32-true", "64-true"]
CHOICES = {
    "one": spaces.Discrete(3, start=-1),
    "many": spaces.MultiDiscrete([[2], [3]], np.int16),
    "flags": spaces.MultiBinary(2),
}
SENSORS = {
    "cloud": spaces.Sequence(spaces.Box(-1, 1, (2,))),
    "mode": spaces.Discrete(3, start=1),
    "state": spaces.Box(-1, 1, (), float),
}
RARE_DTYPES = [spaces.Box(0, 1, (1, 2), dtype) for dtype in ("float16", "uint16", "bool")]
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


def trained(observations, actions, num_envs, precision):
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
    return model.to_policy()


def assert_the_same_actions(policy, graphs, observations, actions, precision):
    """`graphs` take the tensors that the docs name, and give one array or several."""
    with tempfile.TemporaryDirectory() as folder:
        policy.export(folder, overwrite=True)
        loaded, features = Policy.load(folder), policy.spec.observations
    dtypes = {"vector": f"float{precision[:2]}", "discrete": "int64", "mask": "bool", "points": "float32"}
    observations.seed(0)
    for observation in (sample(observations) for _ in range(4)):
        expected, flat = policy(observation), flatten(observation, features)
        inputs = [
            torch.tensor(flat[k][None].astype(dtypes.get(f.kind, flat[k].dtype))) for k, f in features.items()
        ]
        exported = [shaped_like(expected, iter(tree_leaves(graph(*inputs)))) for graph in graphs]
        for action in (expected, loaded(observation), *exported):
            assert actions.contains(action), action
            assert values(action) == pytest.approx(values(expected), rel=2e-3, abs=2e-3)
        assert actions.contains(policy(observation, deterministic=False))


def written_graphs(policy):
    policy.export("policy.onnx", overwrite=True)
    policy.export("policy.pt2", overwrite=True)
    session = onnxruntime.InferenceSession("policy.onnx")

    def onnx(*inputs):
        return session.run(
            None, {put.name: x.numpy() for put, x in zip(session.get_inputs(), inputs, strict=True)}
        )

    return onnx, torch.export.load("policy.pt2").module()


def of_any_spaces(count):
    drawn = given(nested(OBSERVATIONS), nested(ACTIONS), st.sampled_from([1, 2]), st.sampled_from(PRECISIONS))
    return lambda test: settings(max_examples=count, phases=[Phase.explicit, Phase.generate])(drawn(test))


@of_any_spaces(40)
@example(spaces.Box(-1, 1, (2, 2)), spaces.Box(-1, 1, (3, 2)), 1, "32-true")
@example(spaces.Box(0, 9, (), np.uint16), spaces.Box(24, 59, (), np.uint64), 2, "32-true")
def test_any_spaces_train_validate_and_give_the_same_actions(observations, actions, num_envs, precision):
    """Tracing takes seconds, so this calls the module that the graphs are traced from."""
    policy = trained(observations, actions, num_envs, precision)
    assert_the_same_actions(policy, [_Positional(policy._network)], observations, actions, precision)


@of_any_spaces(1)
@example(spaces.Dict(SENSORS), spaces.Tuple([spaces.Dict(CHOICES), *RARE_DTYPES]), 2, "64-true")
def test_onnx_and_pt2_give_them_too(observations, actions, num_envs, precision):
    policy = trained(observations, actions, num_envs, precision)
    assert_the_same_actions(policy, written_graphs(policy), observations, actions, precision)
