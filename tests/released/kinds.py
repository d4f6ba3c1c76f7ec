"""One tiny run of each kind of model, whose checkpoints lie in `version_2/KIND`.

`python -m tests.released.kinds FOLDER` writes them, with what each model answered before and after a resume.
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch

from lightning_sac import SAC, GraphEncoder, ReplayBuffer, ReplayDataModule
from tests.toys import fit, logs, write_indices

KINDS = ("graph", "camera", "offline", "federated")
SAVED_AT, RESUMED_TO = 3, 7
NETWORKS = {"actor": {"hidden": [4], "output_init": None}, "critic": {"hidden": [4], "bins": 5}}
SETTINGS = {
    "graph": {"encoder": {"latent": 3}},
    "camera": {"encoder": {"latent": 3, "channels": 2}, "camera": {"shift": 1}},
    "offline": {"offline": {"adaptive": True, "cloning": 2.0}, "schedule": {"updates": 9}},
    "federated": {"federation": {"every": 2, "proximal": 5.0}},
}


def observations(kind):
    rng = np.random.default_rng(0)
    if kind == "camera":
        return rng.integers(256, size=(21, 8, 8, 3), dtype=np.uint8)
    return rng.normal(size=(21, 5, 2) if kind == "graph" else (21, 3)).astype(np.float32)


def train(kind, model, root, steps, ckpt_path=None, callbacks=()):
    if kind == "federated":
        splits = write_indices(Path(root) / "splits", train={0: range(70), 1: range(70, 90)})
        data = ReplayDataModule(logs(), index_dir=splits, batch_size=8)
        return fit(model, data, root, steps, ckpt_path, devices=2, strategy="ddp_notebook")
    rng, seen, buffer = np.random.default_rng(1), observations(kind), ReplayBuffer(20)
    for row in range(20):
        buffer.add(seen[row], rng.uniform(-0.2, 0.2, 2), rng.normal(), seen[row + 1], row == 9)
    data = ReplayDataModule(buffer, batch_size=8, action_low=-1, action_high=1)
    return fit(model, data, root, steps, ckpt_path, callbacks=list(callbacks))


def answers(kind, model):
    observation = observations(kind)[0]
    return {"action": model(observation).tolist(), "q": model.q_values(observation, [0.1, -0.1]).tolist()}


def write(kind, folder):
    torch.manual_seed(0)
    layer = {"class_path": "torch_geometric.nn.GATConv", "init_args": {"heads": 2}}
    callbacks = [GraphEncoder(k=2, channels=[3], layer=layer)] if kind == "graph" else []
    folder.mkdir(parents=True)
    with tempfile.TemporaryDirectory() as first, tempfile.TemporaryDirectory() as second:
        train(kind, model := SAC(**NETWORKS, **SETTINGS[kind]), first, SAVED_AT, callbacks=callbacks)
        path = shutil.copy(Path(first, "checkpoints/last.ckpt"), folder)
        train(kind, resumed := SAC(), second, RESUMED_TO, path)
    both = {"saved": answers(kind, model), "resumed": answers(kind, resumed)}
    (folder / "answers.json").write_text(json.dumps(both) + "\n")


if __name__ == "__main__":
    for name in KINDS:
        write(name, Path(sys.argv[1], name))
