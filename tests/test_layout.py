"""The core knows no feature: plain SAC runs without the extensions."""

import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import grimp

import lightning_sac

PLAIN_SAC = """
import sys
import lightning
import lightning_sac
from lightning_sac import SAC, Policy, ReplayDataModule

def fit(model, data):
    trainer = lightning.Trainer(max_steps=3, accelerator="cpu", logger=False, enable_progress_bar=False)
    trainer.fit(model, data)
    assert trainer.global_step == 3
    return trainer.checkpoint_callback.last_model_path

data = ReplayDataModule(env="Pendulum-v1", random_steps=30, eval_episodes=1, gym={"max_episode_steps": 10})
path = fit(SAC(), data)
assert Policy.load(path)([1.0, 0.0, 0.0]).shape == (1,)
fit(SAC(base={"kind": "none"}, backend="eager"), ReplayDataModule(data.replay))
assert not [name for name in sys.modules if name.startswith("lightning_sac.extensions")]
print(lightning_sac.__file__)
"""


def test_plain_sac_trains_and_acts_with_every_extension_deleted(tmp_path):
    """It imports none of them, so it also does without any one."""
    package = Path(shutil.copytree(Path(lightning_sac.__file__).parent, tmp_path / "lightning_sac"))
    shutil.rmtree(package / "extensions")
    run = subprocess.run([sys.executable, "-c", PLAIN_SAC], capture_output=True, text=True, timeout=300)
    assert run.returncode == 0, run.stderr
    assert Path(run.stdout.splitlines()[-1]).parent.samefile(package)


def test_each_file_of_an_extension_imports_only_from_its_row_and_those_below():
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())
    layers = project["tool"]["importlinter"]["contracts"][0]["layers"]
    rows = {name: row for row, names in enumerate(layers) for name in names.split(" | ")}

    def row_of(module):
        names = module.split(".")
        return rows[names[3] if names[1] == "extensions" else names[1]]

    graph = grimp.build_graph("lightning_sac", exclude_type_checking_imports=True, cache_dir=None)
    files = [module for module in graph.find_descendants("lightning_sac.extensions") if module.count(".") > 2]
    imports = [(file, other) for file in files for other in graph.find_modules_directly_imported_by(file)]
    assert len(imports) > 100
    assert [(file, other) for file, other in imports if "." in other and row_of(other) < row_of(file)] == []
