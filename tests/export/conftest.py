from functools import cache, partial

import numpy as np
import pytest
import torch
from gymnasium import spaces

from lightning_sac import GraphEncoder, ReplayDataModule
from tests.toys import OwnEncoder, Sampled, fit, tiny

ACTIONS = spaces.Box(np.float32([0, -3]), np.float32([5, 1]))
STATE, CAMERA = spaces.Box(-4, 9, (3,), np.float64), spaces.Box(0, 255, (16, 16, 3), np.uint8)
CLOUD = spaces.Sequence(spaces.Box(-1, 1, (2,)), stack=True)
KINDS = {
    "state": (STATE, {}, list),
    "camera": (
        spaces.Dict({"arm": spaces.Dict(joints=STATE), "view": CAMERA, "gear": spaces.Discrete(3)}),
        {},
        list,
    ),
    "graph": (spaces.Dict(points=CLOUD), {}, lambda: [GraphEncoder(k=3, channels=[8, 8], dynamic=True)]),
    "gcn": (spaces.Dict(points=CLOUD), {}, lambda: [GraphEncoder(k=3, layer="torch_geometric.nn.GCNConv")]),
    "pooled": (spaces.Dict(points=CLOUD), {}, list),
    "own": (STATE, {"encoder": {"class_path": f"{OwnEncoder.__module__}.OwnEncoder"}}, list),
}


@pytest.fixture(scope="session")
def trained():
    """A model of some kind whose actions vary with its observations, and its data module. Change neither."""

    @cache
    def train(kind):
        torch.manual_seed(0)
        space, settings, callbacks = KINDS[kind]
        hidden = [8, 8] if kind == "state" else [8]  # Each layer takes long to trace.
        model = tiny(actor={"output_init": 0.5, "hidden": hidden}, backend="eager", **settings)
        env = partial(Sampled, space, ACTIONS)
        data = ReplayDataModule(env=env, random_steps=20, batch_size=8, gym={"max_points": 40})
        fit(model, data, steps=4, callbacks=callbacks(), limit_val_batches=0)
        return model, data

    return train
