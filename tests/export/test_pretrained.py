import json
import re
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import pytest
import torch
from huggingface_hub import HfApi, ModelCard

from lightning_sac import SAC, Policy, ReplayDataModule, UsageError
from lightning_sac.export.upgrade import VERSION
from tests.toys import differing, fit, last, tiny, trainer, weights


@pytest.fixture(autouse=True)
def hub(monkeypatch, tmp_path):
    """A folder stands in for the Hub."""
    root = tmp_path / "hub"

    def download(repo_id, revision=None, **_):
        if not (folder := root / repo_id / (revision or "main")).is_dir():
            raise OSError("404")
        return folder

    def upload(self, *, repo_id, folder_path, revision, **_):
        return shutil.copytree(folder_path, root / repo_id / (revision or "main"))

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    monkeypatch.setattr(HfApi, "upload_folder", upload)
    monkeypatch.setattr(HfApi, "create_repo", lambda self, repo_id, **_: SimpleNamespace(repo_id=repo_id))
    return root


def pendulum():
    return ReplayDataModule(
        env="Pendulum-v1", random_steps=20, eval_episodes=2, updates_per_epoch=2, gym={"max_episode_steps": 5}
    )


@pytest.mark.parametrize("kind", ["state", "camera", "graph"])
def test_a_folder_gives_the_same_actions(trained, kind):
    model, data = trained(kind)
    model.to_policy().export("policy")
    model.save_pretrained("model")
    observation = data.replay.sample(7).observation
    for folder in ("policy", "model", "policy/model.safetensors"):
        assert Policy.load(folder)(observation) == pytest.approx(model(observation).numpy(), abs=1e-5)
    assert not differing(weights(SAC.from_pretrained("model")), weights(model))
    with pytest.raises(UsageError, match="without its critics"):
        SAC.from_pretrained("policy")


def test_a_loaded_model_trains_on_with_changed_settings(trained):
    model, data = trained.__wrapped__("state")
    model.save_pretrained("model")
    loaded = SAC.from_pretrained("model", critic={"lr": 0.0})
    fit(loaded, data, steps=2)
    assert torch.equal(loaded.agent.critic.mlp.output.weight, model.agent.critic.mlp.output.weight)
    assert not torch.equal(loaded.agent.actor.mlp.output.weight, model.agent.actor.mlp.output.weight)


def test_a_folder_names_no_class_without_trust(trained):
    trained("own")[0].save_pretrained("model")
    for kind in (Policy, SAC):
        with pytest.raises(UsageError, match="trust"):
            kind.from_pretrained("model")
        assert isinstance(kind.from_pretrained("model", trust=True), kind)


def test_a_folder_runs_without_lightning(trained):
    policy = trained("state")[0].to_policy()
    policy.export("policy")
    script = """
import sys; sys.modules |= dict.fromkeys(["lightning", "gymnasium", "numba", "torch_geometric", "av", "onnx"])
from lightning_sac import Policy
print(Policy.load("policy").select_action([1, 2, 3]).tolist())"""
    assert json.loads(subprocess.check_output([sys.executable, "-c", script])) == policy([1, 2, 3]).tolist()


@pytest.mark.parametrize("convert", [SAC.to_policy, lambda model: model])
def test_pushing_and_pulling(hub, convert):
    model, data = tiny(), pendulum()
    (scores,) = fit(model, data, steps=2).test(model, datamodule=data, verbose=False)
    ours = convert(model)
    ours.push_to_hub("lab/swing", branch="v2", model_card_kwargs={"license": "mit"})

    card = ModelCard.load(hub / "lab/swing/v2/README.md")
    assert (card.data.library_name, card.data.license) == ("lightning_sac", "mit")
    for fact in ("Pendulum-v1", "| vector | (3,) |", "[-2.0] to [2.0]", "hidden: [8, 8]"):
        assert fact in card.text
    assert f"| `test/return` | {scores['test/return']:.5g} |" in card.text
    for pulled in (type(ours).from_pretrained("lab/swing", revision="v2"), Policy.load("hf://lab/swing@v2")):
        assert pulled([1.0, 0, 3]).tolist() == pytest.approx(model([1.0, 0, 3]).tolist(), abs=1e-6)
    with pytest.raises(UsageError, match="could not be downloaded"):
        Policy.load("lab/other")


@pytest.mark.parametrize(("steps", "scored"), [(4, True), (5, False)])
def test_a_card_has_only_the_scores_of_its_weights(tmp_path, steps, scored):
    run = fit(tiny(), pendulum(), tmp_path, steps)
    assert ("val/return" in Policy.load(last(run)).generate_model_card().text) == scored


def test_saving_again_renews_the_card_unless_the_user_took_it_over():
    model, card = tiny(), Path("model/README.md")
    fit(model, pendulum(), steps=1)
    model.save_pretrained("model")
    trainer().test(model, datamodule=pendulum(), verbose=False)
    model.save_pretrained("model")
    assert "test/return" in card.read_text()
    card.write_text("Mine")
    model.save_pretrained("model")
    with pytest.raises(UsageError, match="no networks yet"):
        SAC().save_pretrained("model")
    assert card.read_text() == "Mine"
    assert Policy.load("model").spec == model.agent.spec


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("config.json", lambda text: text[:50], "config.json is damaged"),
        ("config.json", lambda text: b'{"model_type": "bert"}', "another library"),
        ("config.json", lambda text: text.replace(b'"version": %d' % VERSION, b'"version": 99'), "Upgrade"),
        ("config.json", lambda text: text.replace(b'"blocks": 0', b'"blocks": 1'), "lacks some"),
        ("model.safetensors", lambda text: text[:-9], "cut short"),
    ],
)
def test_a_damaged_folder_is_named(trained, name, change, message):
    trained("state")[0].save_pretrained("model")
    path = Path("model", name)
    path.write_bytes(change(path.read_bytes()))
    with pytest.raises(UsageError, match=message):
        Policy.load("model")


def test_a_config_that_another_tool_rewrote_gives_the_same_actions(trained):
    policy, path = trained("state")[0].to_policy(), Path("policy/config.json")
    policy.export("policy")
    path.write_text(re.sub(r"\.0\b", "", path.read_text()), encoding="utf-8-sig", newline="\r\n")
    assert Policy.load("policy")([1, 2, 3]).tolist() == policy([1, 2, 3]).tolist()


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_saving_replaces_nothing_that_is_not_ours(trained, name):
    Path(name).write_text("{}")
    with pytest.raises(UsageError, match="not from lightning_sac"):
        trained("state")[0].save_pretrained(".")
    assert [path.read_text() for path in Path().iterdir()] == ["{}"]


@pytest.mark.parametrize("name", ["last.ckpt", "runs/last.ckpt", "here/policy"])
def test_a_mistyped_path_is_not_looked_for_on_the_hub(name):
    Path("here").mkdir()
    with pytest.raises(UsageError, match="no checkpoint file or model folder"):
        Policy.load(name)


@pytest.mark.parametrize("version", range(1, VERSION + 1))
def test_stored_versions_open(version):
    """Never regenerate these folders: add a version. They hold the model of the checkpoint of version 1."""
    answers = json.loads((Path(__file__).parents[1] / "released" / "version_1" / "answers.json").read_text())
    folder = Path(__file__).parent / f"version_{version}"
    assert Policy.load(folder)(answers["observation"]) == pytest.approx(answers["action"], abs=1e-6)
    values = SAC.from_pretrained(folder).q_values(answers["observation"], answers["action"])
    assert values.tolist() == pytest.approx(answers["q"], abs=1e-4)
