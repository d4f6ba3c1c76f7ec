"""Bad readings, and numbers that float32 lacks, in `Policy` and in the graphs."""

from dataclasses import replace

import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces

from lightning_sac import DataSpec, UsageError
from lightning_sac.data.describe import _with_history
from tests.tasks.support import onnx_outputs
from tests.toys import tiny, unit_box

GOOD = np.random.default_rng(0).uniform(-1, 1, (6, 2)).astype(np.float32)
BAD = [[0, np.nan], [np.inf, 0], [0, 1e300], [0, None], None, [0, "broken"], [0, [1, 2]], []]


def model_of(spec, **settings):
    return tiny(spec=spec, actor={"output_init": 1.0, "hidden": [8]}, **settings)


@pytest.mark.parametrize("bad", BAD, ids=str)
def test_a_bad_reading_is_refused_and_the_episode_goes_on_as_without_it(bad):
    model = model_of(_with_history(DataSpec.from_spaces(unit_box(2), unit_box(2)), 3))
    policy, untouched = model.to_policy(), model.to_policy()
    for reading in GOOD:
        with pytest.raises(UsageError, match="observation"):
            policy(bad)
        assert policy(reading).tolist() == untouched(reading).tolist()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_reading_that_overflows_the_networks_leaves_the_history():
    spec = _with_history(DataSpec.from_spaces(unit_box(2), unit_box(2)), 3)
    model = model_of(spec, normalization={"default": "none"})
    with torch.no_grad():
        model.agent.actor.mlp.layers[0].linear.weight.mul_(100)
    policy = model.to_policy()
    with pytest.raises(UsageError, match="far too large"):
        policy([3e38, -3e38])
    assert policy(GOOD[0]).tolist() == model.to_policy()(GOOD[0]).tolist()


def test_the_padding_of_a_point_set_is_no_reading():
    policy = model_of(DataSpec.from_spaces(spaces.Sequence(unit_box(2)), unit_box(1), 3)).to_policy()
    padded = {"observation": [GOOD[0], [np.nan] * 2, [np.inf] * 2], "observation.mask": [True, False, False]}
    assert policy(padded) == pytest.approx(policy(GOOD[:1]))
    with pytest.raises(UsageError, match="NaN"):
        policy(padded | {"observation.mask": [True, True, False]})


def test_a_graph_gives_an_allowed_action_for_any_input(tmp_path):
    ends = np.random.default_rng(0).uniform(0.1, 3, (2, 20))
    parts = {"choice": spaces.Discrete(4), "force": spaces.Box(-ends[0], ends[1], dtype=float)}
    actions = spaces.Dict(parts | {"gear": spaces.Box(3, 9, (1,), np.int16)})
    spec = DataSpec.from_spaces(spaces.Dict(x=unit_box(2), action_mask=spaces.MultiBinary(4)), actions)
    policy = model_of(spec, normalization={"default": "none"}).to_policy()
    extremes = [0, np.nan, np.inf, -np.inf, 3e38, -3e38, 1e15, -1e15]
    x = np.float32([[first, second] for first in extremes for second in extremes])
    mask = np.float32([np.nan, 0, 1, 1])[None].repeat(len(x), 0)
    policy.export(tmp_path / "policy.pt2")
    program = torch.export.load(tmp_path / "policy.pt2").module()
    onnx = onnx_outputs(policy, {"x": x, "action_mask": mask}, tmp_path).values()
    for choice, force, gear in (onnx, map(np.asarray, program(torch.tensor(mask), torch.tensor(x)))):
        assert all(
            actions.contains({"choice": c, "force": f, "gear": g})
            for c, f, g in zip(choice, force, gear, strict=True)
        )
        assert set(choice) <= {2, 3}
        assert force[1] == pytest.approx(force[0])  # Without normalisation, the mean is 0.


def test_a_float64_graph_resolves_what_its_policy_does():
    space = spaces.Box(1.7e9 - 1, 1.7e9 + 1, (2,), float)
    spec = DataSpec.from_spaces(space, unit_box(2))
    model = model_of(replace(spec, action_dtype="float64")).double()
    model.agent.normalizer.parts[0].center.fill_(1.7e9 + 0.5)
    (policy := model.to_policy()).export("policy.onnx")
    states = 1.7e9 + GOOD.astype(float)
    (actions,) = onnxruntime.InferenceSession("policy.onnx").run(None, {"observation": states})
    assert actions == pytest.approx(policy(states), abs=1e-5)
    assert np.ptp(actions, axis=0).min() > 0.01
