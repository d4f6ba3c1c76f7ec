"""What a release has stored must open in every later one. Never regenerate these files: add a version."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import yaml
from lightning.pytorch.cli import LightningCLI

from lightning_sac import SAC, GraphEncoder, Policy, ReplayDataModule
from lightning_sac.algorithm import ConservativeQ
from lightning_sac.cli import main
from lightning_sac.data import PrioritizedSampler
from lightning_sac.export.checkpoint import Header, read_checkpoint, upgrade_checkpoint
from lightning_sac.export.upgrade import VERSION
from lightning_sac.training.provenance import RowSet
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


def test_its_side_files_get_their_names_as_it_is_read(stored):
    path, _ = stored
    (rank,) = read_checkpoint(path)["ReplayDataModule"]["ranks"]
    names = [segment["name"] for segment in rank["online"]["segments"]]
    assert names == sorted(folder.name for folder in (path.parent / "replay").iterdir())


def test_a_run_of_version_3_has_held_out_no_rows():
    checkpoint = read_checkpoint(Path(__file__).parent / "version_3" / "bases" / "gaussian.ckpt")
    assert RowSet.unpack(checkpoint["ReplayDataModule"]["provenance"]["held_out"]).edges.tolist() == []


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


def copied(name, tmp_path):
    return shutil.copytree(Path(__file__).parent / name, tmp_path / "stored") / "last.ckpt"


def test_a_graph_encoder_that_is_given_again_is_the_stored_one(tmp_path):
    path = copied("version_2/graph", tmp_path)
    layer = {"class_path": "torch_geometric.nn.GATConv", "init_args": {"heads": 2}}
    kinds.train("graph", model := SAC(), tmp_path, 4, path, [GraphEncoder(k=2, channels=[3], layer=layer)])
    (part,) = model.settings.encoder.parts
    assert part["class_path"] == "lightning_sac.networks.encoders.GraphNetwork"


@pytest.mark.parametrize("given_again", [False, True])
def test_parts_that_have_moved_resume_under_their_public_paths(tmp_path, given_again):
    path = copied("version_3/parts", tmp_path)
    model = SAC(losses=[ConservativeQ(0.1)]) if given_again else SAC()
    data = ReplayDataModule.load_from_checkpoint(
        path, **{"sampler": PrioritizedSampler()} if given_again else {}
    )
    assert fit(model, data, tmp_path, steps=3, ckpt_path=path).global_step == 3
    assert [term["class_path"] for term in model.settings.losses] == ["lightning_sac.algorithm.ConservativeQ"]
    assert data.hparams["sampler"]["class_path"] == "lightning_sac.data.PrioritizedSampler"


@pytest.mark.parametrize(
    ("name", "updates"),
    [
        ("parts/last.ckpt", "auto"),
        ("command/last.ckpt", None),  # It has another rate.
        ("optimizers/last.ckpt", None),  # Its class overrides `configure_optimizers`.
        ("bases/gaussian.ckpt", None),  # It is offline.
    ],
)
def test_the_auto_schedule_of_version_3_stays_only_where_it_lowered_the_rates(name, updates):
    checkpoint = read_checkpoint(Path(__file__).parent / "version_3" / name)
    assert Header.of(checkpoint["state_dict"]).settings["schedule"]["updates"] == updates


@pytest.mark.parametrize(("factor", "updates"), [(1.0, None), (0.75, "auto")])
def test_in_a_long_run_of_version_3_the_rates_show_what_auto_meant(factor, updates):
    checkpoint = torch.load(Path(__file__).parent / "version_3/parts/last.ckpt") | {"global_step": 20_000}
    checkpoint["optimizer_states"][0]["param_groups"][0]["schedule"] = (0.002, factor)
    assert upgrade_checkpoint(checkpoint).settings["schedule"]["updates"] == updates


def test_a_run_of_version_3_resumes_with_its_config(tmp_path):
    path = copied("version_3/command", tmp_path)
    config = yaml.safe_load((path.parent / "config.yaml").read_text())
    config["data"]["sampler"] = {"class_path": "lightning_sac.data.replay.prioritized.PrioritizedSampler"}
    Path("config.yaml").write_text(yaml.safe_dump(config))
    main(["fit", "--config=config.yaml", f"--ckpt_path={path}", "--trainer.max_steps=3"])
    resumed = read_checkpoint("cli/lightning_logs/version_0/checkpoints/last.ckpt")
    settings = Header.of(resumed["state_dict"]).settings
    assert (resumed["global_step"], settings["backend"], settings["schedule"]["updates"]) == (
        3,
        "eager",
        None,
    )


def test_a_lightning_cli_of_the_users_resumes_an_upgraded_file(tmp_path, monkeypatch):
    stored = copied("version_3/command", tmp_path)
    torch.save(read_checkpoint(stored), path := stored.with_name("upgraded.ckpt"))
    options = ["--data.env=Pendulum-v1", "--trainer.max_steps=3", "--trainer.logger=false"]
    monkeypatch.setattr("sys.argv", ["train.py", "fit", f"--ckpt_path={path}", *options])
    command = LightningCLI(SAC, ReplayDataModule, save_config_callback=None)
    settings = command.model.settings
    assert (command.trainer.global_step, settings.backend, settings.schedule.updates) == (3, "eager", None)
    assert len(command.datamodule.replay) == 13
