import io
import subprocess
import sys
from functools import partial
from pathlib import Path

import lightning
import numpy as np
import pytest
import torch
from gymnasium import spaces
from lightning.pytorch.loggers import TensorBoardLogger
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch_geometric.nn import SAGEConv

from lightning_sac import SAC, GraphEncoder, Policy, ReplayDataModule, UsageError
from lightning_sac.cli import main
from lightning_sac.extensions.points.callbacks import degree_statistics, picture
from lightning_sac.extensions.points.networks import graph
from lightning_sac.extensions.points.networks.pooled import PooledPoints
from tests.toys import Sampled, differing, fit, last, tiny, trainer, unit_box, weights

TASK = "LightningSAC/DenseCluster-v0"
CLOUD = np.random.default_rng(0).uniform(-1, 1, (7, 2)).astype(np.float32)
FIRST_WEIGHT = "parts.0.layers.0.conv.nn.0.weight"


class OwnConv(SAGEConv):
    pass


def online(space=None, **options):
    env = TASK if space is None else partial(Sampled, space)
    small = {"batch_size": 8, "random_steps": 20, "eval_episodes": 1, "gym": {"max_points": 24}}
    return ReplayDataModule(env=env, **small | options)


def train(data=None, root=None, steps=4, model=None, options=None, **arguments):
    model = model or tiny()
    callbacks = [GraphEncoder(**{"k": 3} | arguments)]
    options = {"callbacks": callbacks, "limit_val_batches": 0} | (options or {})
    return model, fit(model, data or online(), root, steps, **options)


@pytest.mark.parametrize("shared", [True, False])
def test_its_weights_are_optimised_and_the_target_follows(shared):
    start, _ = train(steps=0)
    torch.manual_seed(0)
    model, _ = train(model=tiny(critic={"tau": 1.0}, encoder={"shared": shared}))
    changed = differing(weights(start.agent.encoder), weights(model.agent.encoder))
    assert set(changed) == set(weights(model.agent.encoder))
    assert FIRST_WEIGHT in changed
    torch.testing.assert_close(weights(model.agent.target_encoder), weights(model.agent.critic_encoder))


@pytest.mark.parametrize("shared", [True, False])
def test_an_update_builds_one_graph_for_all_networks(monkeypatch, shared):
    searches, per_update = [], []
    monkeypatch.setattr(graph, "knn", lambda *a, knn=graph.knn, **k: searches.append(1) or knn(*a, **k))

    class Count(lightning.Callback):
        def on_train_batch_start(self, *_):
            searches.clear()

        def on_train_batch_end(self, *_):
            per_update.append(len(searches))

    fit(tiny(encoder={"shared": shared}), online(), steps=5, callbacks=[GraphEncoder(), Count()])
    assert per_update[1:] == [1] * 4  # The first also refreshes the reward scale.


@pytest.mark.parametrize("callback", [True, False])
def test_sequences_and_graphs_beside_a_state_and_a_camera(callback):
    space = spaces.Dict(
        camera=spaces.Box(0, 255, (16, 16, 3), np.uint8),
        graph=spaces.Graph(unit_box(3), spaces.Discrete(2)),
        sequence=spaces.Sequence(unit_box(2)),
        state=unit_box(4),
    )
    model = tiny()
    fit(model, online(space), steps=3, callbacks=[GraphEncoder("graph"), GraphEncoder("sequence")] * callback)
    kinds = [type(part) for part in model.agent.encoder.parts]
    assert kinds[:2] == [graph.GraphNetwork if callback else PooledPoints] * 2
    space.seed(0)
    seen, other = (space.sample() | {"sequence": tuple(points)} for points in (CLOUD, CLOUD[:3]))
    shuffled = {
        "sequence": tuple(CLOUD[::-1]),
        "graph": seen["graph"]._replace(nodes=seen["graph"].nodes[::-1]),
    }
    assert torch.equal(model.encode(seen), model.encode(seen | shuffled))
    for key in space:
        assert not torch.equal(model.encode(seen), model.encode(seen | {key: other[key]}))
    assert model(seen | {"sequence": ()}).isfinite().all()


@pytest.mark.parametrize("box", [unit_box(8, 2), spaces.Box(0, 255, (8, 8), np.uint8)])
def test_a_box_with_a_mask_of_the_users_naming(box):
    model, _ = train(online(spaces.Dict(lidar=box, hit=spaces.MultiBinary(8))), key="lidar", mask="hit")
    box.seed(0)
    points, hit = box.sample(), np.arange(8) < 5
    moved = np.concatenate([box.sample()[:3], points[:5][::-1]])
    expected = model.encode({"lidar": points, "hit": hit})
    assert torch.equal(model.encode({"lidar": moved, "hit": hit[::-1].copy()}), expected)
    assert not torch.equal(model.encode({"lidar": moved, "hit": hit}), expected)


def test_a_bare_box_needs_no_key():
    model, _ = train(online(unit_box(7, 2)))
    assert torch.equal(model(CLOUD), model(CLOUD[::-1].copy()))


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"dynamic": True, "max_radius": 0.5},
        {"layer": {"class_path": "torch_geometric.nn.GATv2Conv", "init_args": {"heads": 2}}},
    ],
)
def test_the_checkpoint_loads_acts_and_tests_without_the_callback(tmp_path, arguments):
    model, run = train(root=tmp_path, options={"precision": "bf16-mixed"}, **arguments)
    assert not differing(weights(model), weights(SAC.load_from_checkpoint(last(run))))
    np.testing.assert_allclose(Policy.load(last(run))({"points": CLOUD}), model({"points": CLOUD}), atol=1e-6)
    score = partial(trainer().test, datamodule=online(), verbose=False)
    assert score(SAC(), ckpt_path=last(run)) == score(model)


def test_a_layer_of_ones_own_needs_trust(tmp_path):
    model, run = train(root=tmp_path, layer=f"{__name__}.OwnConv")
    assert isinstance(model.agent.encoder.parts[0].layers[1].conv, OwnConv)
    with pytest.raises(UsageError, match=r"OwnConv.*trust"):
        Policy.load(last(run))
    assert Policy.load(last(run), trust=True)({"points": CLOUD}).shape == (2,)


@pytest.fixture
def collected(tmp_path):
    main(["collect", "logs.h5", "--env", TASK, "--steps", "50", "--gym", "{max_points: 24}"])
    return partial(ReplayDataModule, tmp_path / "logs.h5", batch_size=8)


def test_an_offline_run_resumes_exactly_with_or_without_the_callback(tmp_path, collected):
    torch.manual_seed(0)
    whole, _ = train(collected(), steps=6)
    torch.manual_seed(0)
    path = last(train(collected(), tmp_path, steps=3)[1])
    for callbacks in ([GraphEncoder(k=3)], []):
        fit(resumed := tiny(), collected(), steps=6, ckpt_path=path, callbacks=callbacks)
        assert not differing(weights(whole), weights(resumed))
    assert Policy.load(path)({"points": CLOUD}).shape == (2,)
    with pytest.raises(UsageError, match="do not allow changing encoder"):
        train(collected(), steps=6, options={"ckpt_path": path}, k=4)


class SaveWeights(lightning.Callback):
    def on_fit_end(self, trainer, pl_module):
        torch.save(weights(pl_module), f"rank{trainer.global_rank}.pt")


def test_two_ranks_and_their_parent_hold_the_same_weights(tmp_path):
    model, callbacks = tiny(), [GraphEncoder(layer=f"{__name__}.OwnConv"), SaveWeights()]
    fit(model, online(), tmp_path, 6, callbacks=callbacks, devices=2, strategy="ddp_notebook")
    for rank in (0, 1):
        assert not differing(weights(model), torch.load(f"rank{rank}.pt"))
    assert model.agent.encoder.parts[0].scale.batches == 6


def test_the_preset_fits_with_another_layer_then_tests_and_resumes_from_the_checkpoint_alone(capsys):
    small = ["--data.random_steps=32", "--data.eval_episodes=2", "--trainer.accelerator=cpu"]
    layer = "{class_path: torch_geometric.nn.GATv2Conv, init_args: {heads: 2}}"
    main(["fit", "--config=points", "--trainer.max_steps=2", f"--trainer.callbacks.layer={layer}", *small])
    main(["test", "--ckpt_path=last"])
    assert "success_rate" in capsys.readouterr().out
    main(["fit", "--ckpt_path=last", "--trainer.max_steps=4"])
    newest = max(Path().rglob("last.ckpt"), key=lambda path: path.stat().st_mtime_ns)
    network = SAC.load_from_checkpoint(newest).agent.encoder.parts[0]
    assert (network.k, network.layers[0].conv.heads, network.scale.batches) == (3, 2, 4)


def test_degrees_and_a_picture_reach_tensorboard(tmp_path):
    logger = TensorBoardLogger(tmp_path)
    train(options={"logger": logger, "log_every_n_steps": 2}, picture_every=4)
    events = EventAccumulator(logger.log_dir).Reload()
    degrees = [(event.step, event.value) for event in events.Scalars("graph/points/degree_mean")]
    assert degrees == [(1, 3), (2, 3), (4, 3)]
    images = events.Images("graph/points/picture")
    assert [image.step for image in images] == [1, 4]
    pixels = np.array(Image.open(io.BytesIO(images[0].encoded_image_string))).astype(int)
    assert (pixels[..., 2] - pixels[..., 0] > 30).sum() > 500  # The edges are blue.


def test_the_statistics_match_a_count_by_hand_and_survive_empty_clouds():
    x = torch.tensor([[0.0, 1, 3, 10], [0, 0, 0, 0]])[..., None]
    mask = torch.tensor([[True] * 4, [False] * 4])
    neighbours = graph.find_neighbours(x, mask, 2, max_radius=2.0)[..., 1:]
    degrees = {"degree_mean": 1, "degree_min": 0, "degree_max": 2, "reverse_degree_max": 2}
    assert degree_statistics(x, mask, neighbours) == degrees | {
        "points": 2,
        "isolated": 0.25,
        "edge_length": 1.5,
    }
    assert degree_statistics(x[1:], mask[1:], neighbours[1:]) == {"points": 0}
    assert picture(x[1:], mask[1:], neighbours[1:]).shape == (500, 500, 3)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"k": 0}, "k must be"),
        ({"max_radius": -1}, "max_radius must be"),
        ({"layer": {"path": "x"}}, "layer must be"),
        ({"layer": "torch_geometric.nn.Edge"}, "Cannot import"),
        ({}, "found 2 point sets"),
        ({"key": "c"}, r"key is c, but the observations are a \(5, 2\)"),
        ({"key": "state"}, r"shape \(P, D\)"),
        ({"key": "a", "mask": "state"}, r"mask \(P,\)"),
        ({"key": "a", "mask": "kinds"}, "MultiBinary"),
    ],
)
def test_mistakes_are_named_before_training(arguments, message):
    space = spaces.Dict(
        a=unit_box(5, 2), b=unit_box(5, 2), state=unit_box(3), kinds=spaces.MultiDiscrete([2] * 5)
    )
    with pytest.raises(UsageError, match=message):
        train(online(space), **arguments)


def test_a_key_takes_one_callback_and_a_trained_model_no_new_one():
    with pytest.raises(UsageError, match="Two GraphEncoder callbacks"):
        fit(tiny(), online(), callbacks=[GraphEncoder(k=2), GraphEncoder(k=3)])
    fit(pooled := tiny(), online(), steps=1)
    with pytest.raises(UsageError, match="do not allow changing encoder"):
        train(model=pooled)


def test_the_task_needs_no_import_and_the_heavy_packages_wait_until_they_are_used():
    script = f"""
import sys
from lightning_sac import GraphEncoder, ReplayDataModule
from lightning_sac.networks.agent import PolicyNetwork
from lightning_sac.settings import Settings
data = ReplayDataModule(env={TASK!r})
data.setup()
PolicyNetwork(data.spec, Settings())
print(sorted({{"torch_geometric", "numba", "matplotlib.backends.backend_agg"}} & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"
