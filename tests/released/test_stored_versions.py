"""What a release has stored must open in every later one. Never regenerate these files: add a version."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from lightning_sac import SAC, Policy, ReplayDataModule
from lightning_sac.export.checkpoint import VERSION
from tests.released import kinds
from tests.tasks.test_together import TASK, Everything
from tests.toys import fit, logs


@pytest.fixture(params=range(1, VERSION + 1))
def stored(request, tmp_path):
    """Four online updates on Pendulum-v1 after 20 random steps, and what that model then answered."""
    folder = shutil.copytree(Path(__file__).parent / f"version_{request.param}", tmp_path / "stored")
    return folder / "last.ckpt", json.loads((folder / "answers.json").read_text())


def test_it_gives_the_same_actions_and_values(stored):
    path, answers = stored
    observation, action = answers["observation"], answers["action"]
    assert Policy.load(path)(observation) == pytest.approx(action, abs=1e-6)
    values = SAC.load_from_checkpoint(path).q_values(observation, action)
    assert values.tolist() == pytest.approx(answers["q"], abs=1e-4)


@pytest.mark.filterwarnings("error::UserWarning:lightning_sac")
def test_it_resumes_with_its_replay(stored, tmp_path):
    path, answers = stored
    data = ReplayDataModule.load_from_checkpoint(path)
    assert fit(SAC(), data, tmp_path, steps=6, ckpt_path=path).global_step == 6
    assert len(data.replay) == 26
    assert data.replay.recording().rewards[:24].tolist() == answers["rewards"]


def test_a_model_of_version_1_keeps_its_target_encoder_and_gets_no_cloning():
    settings = SAC.load_from_checkpoint(Path(__file__).parent / "version_1" / "last.ckpt").settings
    assert (settings.encoder.target, settings.offline.adaptive, settings.offline.cloning) == (True, False, 0)


@pytest.mark.parametrize("kind", kinds.KINDS)
def test_each_kind_of_model_opens_and_resumes_as_it_did_in_its_release(kind, tmp_path):
    folder = shutil.copytree(Path(__file__).parent / "version_2" / kind, tmp_path / "stored")
    path, expected = folder / "last.ckpt", json.loads((folder / "answers.json").read_text())
    kinds.train(kind, resumed := SAC(), tmp_path, kinds.RESUMED_TO, path)
    for model, answers in (
        (SAC.load_from_checkpoint(path), expected["saved"]),
        (resumed, expected["resumed"]),
    ):
        for name, values in kinds.answers(kind, model).items():
            # Convolutions round differently in other builds of torch, and Adam's first steps magnify that.
            assert values == pytest.approx(answers[name], rel=1e-3, abs=3e-4)
    action = Policy.load(path)(kinds.observations(kind)[0])
    assert action == pytest.approx(expected["saved"]["action"], abs=1e-5)


def test_it_keeps_its_discount_and_its_schedule(stored, tmp_path):
    path, _ = stored
    saved = torch.load(path, weights_only=True)["hyper_parameters"]
    fit(model := SAC(), ReplayDataModule.load_from_checkpoint(path), tmp_path, steps=5, ckpt_path=path)
    assert (model.settings.discount, model.settings.schedule.updates) == (0.99, saved["schedule"]["updates"])


def test_a_model_with_choices_goals_a_history_and_privileged_keys_acts_and_resumes(tmp_path):
    folder = shutil.copytree(Path(__file__).parent / "version_3" / "choices", tmp_path / "stored")
    path, answers = folder / "last.ckpt", json.loads((folder / "answers.json").read_text())
    policy = Policy.load(path)
    for step in answers["steps"]:
        action = policy(step["observation"])
        assert (action["gear"], *action["push"]) == pytest.approx((step["gear"], *step["push"]), abs=1e-5)
    data = ReplayDataModule(env=Everything, random_steps=10, **TASK)
    assert fit(SAC(), data, tmp_path, steps=5, ckpt_path=path).global_step == 5
    assert data.replay.recording().actions[:13].tolist() == answers["actions"]


@pytest.mark.parametrize("kind", ["gaussian", "flow", "saved"])
def test_a_model_with_a_base_acts_and_resumes(kind, tmp_path):
    folder = shutil.copytree(Path(__file__).parent / "version_3" / "bases", tmp_path / "stored")
    path, answers = folder / f"{kind}.ckpt", json.loads((folder / "answers.json").read_text())
    policy = Policy.load(path)
    actions = [float(value) for _ in range(3) for value in policy(answers["observation"])]
    assert actions == pytest.approx(answers[kind], abs=1e-5)
    assert SAC.load_from_checkpoint(path).settings.base.noise == (None if kind == "saved" else 0)
    assert fit(SAC(), ReplayDataModule(logs()), tmp_path, steps=32, ckpt_path=path).global_step == 32
