"""A client's export holds that client alone."""

import json
import zipfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium import spaces
from safetensors.torch import load_file

import lightning_sac
from lightning_sac import DataSpec, Policy, UsageError
from lightning_sac.extensions.personal.data import with_clients
from tests.tasks.support import onnx_outputs
from tests.toys import tiny, unit_box

RNG = np.random.default_rng(0)
STATES = {"arm": RNG.uniform(-1, 1, (5, 2)).astype("f"), "wheel": RNG.uniform(-1, 1, (5, 3)).astype("f")}
KINDS = {
    "plain": {},
    "no hidden layer": {"actor": {"hidden": []}},
    "layer norm": {"actor": {"norm": "layer"}},
    "gaussian": {"base": {"kind": "gaussian", "width": 4, "blocks": 1}},
    "flow": {"base": {"kind": "flow", "width": 4, "blocks": 1}},
    "latents": {"encoder": {"encode_states": True, "latent": 4}},
}


def personal(others, **settings):
    """With random weights and statistics. The client's key lies between the two others."""
    spec = DataSpec.from_spaces(spaces.Dict(arm=unit_box(2), wheel=unit_box(3)), unit_box(2))
    model = tiny(
        spec=with_clients(replace(spec, logged_rows=777), [*others, "lyon", "rival_works"]), **settings
    )
    for name, value in model.agent.state_dict().items():
        if value.is_floating_point() and "action_scaler" not in name:
            value.uniform_(*(0.5, 1) if name.endswith(("var", "spread", "room")) else (-0.5, 0.5))
    return model.to_policy().for_client("lyon")


def contents(path):
    if path.is_dir():
        return b"".join(map(contents, path.iterdir()))
    if not zipfile.is_zipfile(path):
        return path.read_bytes()
    with zipfile.ZipFile(path) as archive:
        return "".join(archive.namelist()).encode() + b"".join(map(archive.read, archive.namelist()))


@pytest.mark.parametrize("kind", KINDS)
def test_it_acts_as_before_and_its_shape_does_not_tell_of_the_others(kind):
    found = []
    for others in ([], ["oslo", "graz", "cork"]):
        (policy := personal(others, **KINDS[kind])).export(folder := Path(str(len(others))))
        assert Policy.load(folder)(STATES) == pytest.approx(policy(STATES), abs=1e-5)
        shapes = {name: value.shape for name, value in load_file(folder / "model.safetensors").items()}
        found.append((shapes, (folder / "config.json").read_text(), (folder / "README.md").read_text()))
    assert found[0] == found[1]
    assert json.loads(found[0][1])["spec"]["logged_rows"] == 0


def test_no_format_has_their_names_or_numbers_or_a_path(tmp_path):
    policy = personal(["oslo"])
    mlp = policy._network.actor.mlp
    theirs = [*mlp.layers[0].linear.weight[..., [2, 4]].flatten(), *mlp.input_norm.running_mean[0, 0, 2:5]]
    assert onnx_outputs(policy, STATES, tmp_path)["action"] == pytest.approx(policy(STATES), abs=1e-5)
    policy.export("policy.pt2")
    policy.export("policy")
    folders = (tmp_path, Path(lightning_sac.__file__).parents[1], Path(torch.__file__).parent)
    secrets = [b"oslo", b"rival_works", *map(bytes, folders), *(value.numpy().tobytes() for value in theirs)]
    for name in ("policy", "policy.onnx", "policy.pt2"):
        stored = contents(Path(name))
        assert [secret for secret in secrets if secret in stored] == []


class Table(torch.nn.Module):
    """It has a row for each of up to 9 clients, whatever their number."""

    def __init__(self, features):
        super().__init__()
        self.rows = torch.nn.Embedding(9, 4)

    def forward(self, observation):
        return self.rows(observation["personal.client"].argmax(1))


def test_an_encoder_that_cannot_be_taken_apart_is_refused():
    with pytest.raises(UsageError, match="mixes the clients' weights"):
        personal([], encoder={"class_path": f"{__name__}.Table"}).export("policy")
    assert not list(Path().iterdir())
