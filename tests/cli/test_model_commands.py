import contextlib
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

from lightning_sac import Policy, ReplayDataModule
from lightning_sac.cli import MODULES, main
from lightning_sac.cli.help import OTHER_COMMANDS
from tests.toys import fit, tiny


@pytest.fixture(scope="module")
def run_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    options = {"random_steps": 9, "eval_episodes": 1, "updates_per_epoch": 1, "gym": {"max_episode_steps": 5}}
    data = ReplayDataModule(env="Pendulum-v1", **options)
    fit(tiny(backend="eager"), data, folder, steps=2, logger=True, log_every_n_steps=1)
    return folder


@pytest.fixture
def checkpoint(run_folder):
    shutil.copytree(run_folder, ".", dirs_exist_ok=True)
    return "lightning_logs/version_0/checkpoints/last.ckpt"


def test_export_profile_and_plot(checkpoint, capsys):
    main(["export", "last", "policy"])
    assert Policy.load("policy")([1, 0, 2]) == Policy.load(checkpoint)([1, 0, 2])
    main(["export", "policy", "graph", "--format=pt2"])
    assert Path("graph").read_bytes().startswith(b"PK")
    main(["plot", "--x=time", "-o", "out/curves.png"])
    with Image.open("out/curves.png") as picture:
        assert picture.size == (960, 570)
    capsys.readouterr()
    main(["profile", "best", "--json", "--seconds=0.01"])
    assert json.loads(capsys.readouterr().out)["actions_per_second"] > 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("export last lightning_logs", "already exists"),
        ("export last lightning_logs --format onnx --overwrite", "is a folder"),
        ("export lightning_logs out", "has no config.json"),
        ("profile last --device gpu", "Cannot use the device gpu"),
        ("plot -o curves.doc", "must be a file of a type"),
        ("export last policy.onx", "end the path in .onnx"),
        ("profile last --batch_size x", "value: 'x'. See"),
        ("exprot", "Did you mean export"),
        ("export last out --fromat onnx", "Did you mean --format"),
        ("fit --data.env Pendelum-v1", "Pendulum"),
        ("fit --data.evn Pendulum-v1", "Did you mean --data.env"),
    ],
)
def test_mistakes_get_one_message(checkpoint, capsys, arguments, message):
    with pytest.raises(SystemExit):
        main(arguments.split())
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("command", ["fit", "test", "predict"])
def test_help_fits_a_screen_and_names_real_options(command, capsys):
    def shown(*topic):
        with contextlib.suppress(SystemExit):
            main([command, "--help", *topic])
        return capsys.readouterr().out

    short, model, everything = shown(), shown("model"), shown("all")
    assert short.count("\n") < 24
    assert set(re.findall(r"--[\w.]*\w", short)) <= set(re.findall(r"--[\w.]*\w", everything))
    assert "--model.critic.tau" in model
    assert "--data.env" not in model


@pytest.mark.parametrize("command", OTHER_COMMANDS)
def test_each_command_has_help_with_its_defaults(command, capsys):
    with pytest.raises(SystemExit, match=r"^0$"):
        main([command, "--help"])
    text = " ".join(capsys.readouterr().out.split())
    assert text.startswith(f"usage: lightning-sac {command} ")
    assert {"partition": "(default: 0.0)", "rank": "(default: 2000)"}.get(command, "default") in text


def test_nothing_heavy_is_imported_before_it_is_needed():
    light = sorted({MODULES.get(name, name) for name in OTHER_COMMANDS} - {"federate"})
    script = [f"import lightning_sac.cli.{name}" for name in light]
    script += ["import sys; print(*sys.modules)"]
    script += ["from lightning_sac import *; import lightning_sac.cli.trainer; SAC(); print(*sys.modules)"]
    output = subprocess.check_output([sys.executable, "-c", "\n".join(script)], text=True)
    without_training, with_learner = (set(line.split()) for line in output.splitlines())
    assert "lightning_sac.policy" in without_training
    assert not without_training & {"lightning", "torch_geometric", "numba", "av", "onnx"}
    assert "lightning" in with_learner
    assert not with_learner & {"torch_geometric", "numba", "av"}
