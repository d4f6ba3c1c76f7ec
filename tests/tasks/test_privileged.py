from functools import partial

import numpy as np
import pytest
import torch
from gymnasium import spaces

from lightning_sac import SAC, DataSpec, GraphEncoder, Policy, ReplayDataModule, UsageError
from tests.tasks.support import onnx_outputs
from tests.toys import Sampled, TwoCameras, fit, last, online, tiny, unit_box

SPACE = spaces.Dict(
    joints=unit_box(2), object=spaces.Dict(pose=spaces.Box(10, 20, (3,)), mass=spaces.Discrete(2))
)
MIXED_PART = {"keys": ["joints", "object.pose"], "class_path": "lightning_sac.networks.Concatenate"}
JOINTS = np.float32([[0.1, 0.2], [-0.5, 0.3]])


def full(pose):
    return {"joints": JOINTS, "object": {"pose": np.full((2, 3), pose), "mass": [0, 1]}}


def test_the_critics_see_them_and_no_policy_asks_for_them(tmp_path):
    model = tiny(privileged=["object"], actor={"output_init": 1.0}, critic={"output_init": 1.0})
    run = fit(model, data := online(partial(Sampled, SPACE)), tmp_path)
    run.test(model, datamodule=data, verbose=False)
    assert (model.q_values(full(11), JOINTS) != model.q_values(full(19), JOINTS)).all()
    with pytest.raises(UsageError, match=r"no object\.mass"):
        model.q_values({"joints": JOINTS}, JOINTS)
    assert 12 < model.agent.privileged.parts[1].center.mean() < 18
    model.save_pretrained(tmp_path / "folder")
    expected = model({"joints": JOINTS}).numpy()
    for policy in (model.to_policy(), Policy.load(last(run)), Policy.load(tmp_path / "folder")):
        assert list(policy.spec.observations) == ["joints"]
        for observation in (JOINTS, full(11), full(19)):
            assert policy(observation) == pytest.approx(expected, abs=1e-5)
    assert onnx_outputs(policy, {"joints": JOINTS}, tmp_path)["action"] == pytest.approx(expected, abs=1e-5)
    assert SAC.load_from_checkpoint(last(run)).settings.privileged == ["object"]


def test_the_actor_trains_its_own_camera_encoder_also_from_logs():
    fit(tiny(encoder={"channels": 2}), source := online(TwoCameras), steps=1)
    model = tiny(
        privileged=["agent_pos"], encoder={"channels": 2}, normalization={"per_key": {"agent_pos": "none"}}
    )
    fit(model, ReplayDataModule(source.replay, batch_size=4), steps=1)
    assert all(weight.grad is not None for weight in model.agent.encoder.parameters())
    assert (len(model.agent.encoder.parts), len(model.agent.critic_encoder.parts)) == (2, 3)


class Lamp(Sampled):
    """The camera shows how bright it is, and so does the key `level`."""

    def __init__(self):
        super().__init__(spaces.Dict(camera=spaces.Box(0, 255, (8, 8, 3), np.uint8), level=unit_box(1)))

    def observe(self):
        level = self.np_random.uniform(-1, 1, 1)
        return {"camera": np.full((8, 8, 3), 127 * (1 + level), np.uint8), "level": level}

    def reset(self, **options):
        super().reset(**options)
        return self.observe(), {}

    def step(self, action):
        return self.observe(), 0.0, False, True, {}


def test_the_actors_encoder_learns_to_predict_them():
    torch.manual_seed(0)
    fit(
        model := tiny(privileged=["level"], encoder={"channels": 2}),
        online(Lamp, random_steps=100),
        steps=150,
    )
    assert model.last_metrics["privileged_loss"] < 0.4  # A guess of the mean has 1.
    spec = model.agent.spec
    assert tiny(spec=spec, privileged=["level"], encoder={"prediction": 0}).agent.predictor is None
    assert tiny(spec=DataSpec.from_spaces(SPACE, unit_box(1)), privileged=["object"]).agent.predictor is None


def test_a_point_cloud_may_be_privileged():
    space = spaces.Dict(joints=unit_box(2), cloud=spaces.Sequence(unit_box(2), stack=True))
    data = online(partial(Sampled, space), gym={"max_points": 64})
    fit(model := tiny(privileged=["cloud"]), data, steps=2, callbacks=[GraphEncoder(k=2, channels=[3])])
    assert model.to_policy()(JOINTS).shape == (2, 2)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"privileged": ["joint"]}, "Did you mean joints"),
        ({"privileged": "joints"}, "a list of observation keys"),
        ({"privileged": ["joints", "object", "action_mask"]}, "needs action_mask"),
        ({"privileged": ["object"], "encoder": {"shared": True}}, "shared encoder"),
        ({"privileged": ["object"], "encoder": {"parts": [MIXED_PART]}}, "mixes privileged keys"),
    ],
)
def test_what_cannot_work_is_refused(settings, message):
    spec = DataSpec.from_spaces(spaces.Dict(**SPACE, action_mask=spaces.MultiBinary(2)), spaces.Discrete(2))
    with pytest.raises(UsageError, match=message):
        tiny(spec=spec, **settings)


def test_the_policy_must_see_something():
    with pytest.raises(UsageError, match="would see nothing"):
        tiny(spec=DataSpec.from_spaces(SPACE, unit_box(1)), privileged=["joints", "object"])
