import json
import subprocess
import sys
from functools import cache
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch

from lightning_sac import ReplayDataModule, UsageError
from tests.toys import Counter, Spot, fit, tiny

DTYPES = {"float": np.float32, "uint8": np.uint8, "int64": np.int64, "bool": bool}


def onnx_actions(session, observation):
    kinds = {put.name: DTYPES[put.type[len("tensor(") : -1]] for put in session.get_inputs()}
    return session.run(None, {key: np.asarray(observation[key], kinds[key]) for key in kinds})[0]


def seen(data, size):
    return data.replay.sample(size).observation


@pytest.fixture(scope="module")
def exported(trained, tmp_path_factory):
    """The ONNX file of a kind of model, in a folder of its own."""

    @cache
    def export(kind):
        trained(kind)[0].to_policy().export(path := tmp_path_factory.mktemp(kind) / "policy.onnx")
        return path

    return export


@pytest.mark.parametrize("kind", ["state", "camera", "graph", "gcn", "pooled", "own"])
def test_onnx_gives_the_live_actions_at_any_batch_size(trained, exported, kind):
    (model, data), path = trained(kind), exported(kind)
    session = onnxruntime.InferenceSession(path)
    for size in (1, 7):
        observation = seen(data, size)
        live = model(observation).numpy()
        assert onnx_actions(session, observation) == pytest.approx(live, abs=1e-4)
    assert live.std(0).min() > 1e-3
    assert [*Path().iterdir(), *path.parent.iterdir()] == [path]
    assert session.get_outputs()[0].shape == ["batch", 2]
    assert json.loads(session.get_modelmeta().custom_metadata_map["lightning_sac"])["version"] == 4
    assert b"agent.py" not in path.read_bytes()


def test_onnx_breaks_ties_among_points_as_the_live_policy_does(trained, exported):
    model, _ = trained("graph")
    rng = np.random.default_rng(0)
    mask = rng.random((7, 40)) < 0.5
    mask[0] = False
    grid = {"points": rng.integers(-2, 3, (7, 40, 2)).astype(np.float32) / 2, "points.mask": mask}
    grid["points"][~mask] = np.nan
    session = onnxruntime.InferenceSession(exported("graph"))
    assert onnx_actions(session, grid) == pytest.approx(model(grid).numpy(), abs=1e-4)


@pytest.mark.parametrize("kind", ["state", "camera", "graph"])
def test_pt2_gives_the_live_actions_with_torch_alone(trained, kind):
    model, data = trained(kind)
    model.to_policy().export("policy.pt2")
    program = torch.export.load("policy.pt2")
    assert not [node for node in program.graph.nodes if "lightning_sac" in str(node.target)]
    for size in (1, 7):
        observation = seen(data, size)
        action = program.module()(*(observation[key] for key in sorted(observation)))
        assert action.numpy() == pytest.approx(model(observation).numpy(), abs=1e-4)


def test_a_graph_takes_stacked_frames():
    model = tiny(actor={"output_init": 0.5, "hidden": [8]}, backend="eager")
    data = ReplayDataModule(env=Spot, frame_stack=3, random_steps=9)
    fit(model, data, steps=2)
    policy = model.to_policy()
    policy.export("policy.onnx")
    frames = np.random.default_rng(0).integers(256, size=(3, 16, 16, 3), dtype=np.uint8)
    *_, action = map(policy, frames)
    session = onnxruntime.InferenceSession("policy.onnx")
    assert session.run(None, {"observation": frames[None]})[0][0] == pytest.approx(action, abs=1e-4)


def test_onnx_drives_pendulum_to_the_same_return_without_torch():
    from lightning_sac.plots import rollout_video

    model = tiny(actor={"output_init": 0.5, "hidden": [8]})
    fit(model, ReplayDataModule(env="Pendulum-v1", random_steps=50), steps=5, limit_val_batches=0)
    model.to_policy().export("policy.onnx")
    script = """
import sys; sys.modules["torch"] = None
import gymnasium, onnxruntime
session, env = onnxruntime.InferenceSession("policy.onnx"), gymnasium.make("Pendulum-v1")
(observation, _), total = env.reset(seed=0), 0
for _ in range(30):
    observation, reward, *_ = env.step(session.run(None, {"observation": observation[None]})[0][0])
    total += reward
print(total)"""
    total = float(subprocess.check_output([sys.executable, "-c", script]))
    assert total == pytest.approx(rollout_video(model, "Pendulum-v1", max_steps=30).episode_return, abs=1e-2)


class Branching(torch.nn.Module):
    def __init__(self, features):
        super().__init__()

    def forward(self, observation):
        x = observation["observation"]
        return x if x.sum() > 0 else -x


def test_an_encoder_that_cannot_be_traced_is_refused_and_leaves_the_old_file(monkeypatch):
    monkeypatch.setattr("tests.toys.Branching", Branching, raising=False)
    model = tiny(encoder={"class_path": "tests.toys.Branching"})
    fit(model, ReplayDataModule(env=Counter, random_steps=9), steps=1)
    Path("policy.onnx").write_text("old")
    with pytest.raises(UsageError, match="already exists"):
        model.to_policy().export("policy.onnx")
    with pytest.raises(UsageError, match="cannot be exported"):
        model.to_policy().export("policy.onnx", overwrite=True)
    assert [path.read_text() for path in Path().iterdir()] == ["old"]
