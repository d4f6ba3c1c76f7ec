import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_sac import UsageError
from lightning_sac.core.spec import Feature
from lightning_sac.extensions.points.networks.graph import (
    EDGE_CONV,
    GraphLayer,
    GraphNetwork,
    find_neighbours,
)
from lightning_sac.extensions.points.networks.pooled import PooledPoints
from lightning_sac.networks.encoders.joint import prepared

FEATURES = {"x": Feature((9, 2), "points"), "m": Feature((9,), "mask")}
PYG = "torch_geometric.nn."
VARIANTS = {
    "default": {},
    "radius": {"max_radius": 1.0},
    "one coordinate": {"coordinates": [1]},
    "dynamic": {"dynamic": True},
    "mean": {"init_args": {"aggr": "mean"}},
    "attention": {"class_path": PYG + "GATv2Conv", "init_args": {"heads": 2}},
    "gin": {"class_path": PYG + "GINConv"},
    "positions": {"class_path": PYG + "PointNetConv"},
}


def network(name="default"):
    torch.manual_seed(0)
    return (
        PooledPoints(FEATURES) if name == "pooled" else GraphNetwork(FEATURES, 2, **VARIANTS[name])
    ).eval()


def encode(encoder, x, mask):
    return encoder(prepared(encoder, {"x": x, "m": mask}))


def clouds(counts, size=9):
    return torch.randn(len(counts), size, 2), torch.arange(size) < torch.tensor(counts)[:, None]


@pytest.mark.parametrize("name", [*VARIANTS, "pooled"])
def test_order_padding_and_the_rest_of_the_batch_do_not_matter_even_on_a_grid_full_of_ties(name):
    encoder = network(name).double()

    @settings(max_examples=10)
    @given(st.lists(st.tuples(*[st.integers(-2, 2)] * 2), max_size=9), st.permutations(range(12)))
    def check(cloud, slots):
        alone = torch.tensor(cloud or [(0, 0)]).double()[None]
        expected = encode(encoder, alone, torch.full(alone.shape[:2], bool(cloud)))
        x, mask = clouds([12, 0], size=12)
        x, rows = x.double(), slots[: len(cloud)]
        x[1] = torch.nan
        x[1, rows], mask[1, rows] = alone[0, : len(cloud)], True
        torch.testing.assert_close(encode(encoder, x, mask)[1:], expected)

    check()


@pytest.mark.parametrize("name", [*VARIANTS, "pooled"])
@pytest.mark.parametrize("counts", [[0, 0], [0, 1, 9, 0]])
def test_empty_clouds_give_zeros_and_finite_gradients(name, counts):
    encoder = network(name).train()
    output = encode(encoder, *clouds(counts))
    assert output.any(1).tolist() == [count > 0 for count in counts]
    gradients = torch.autograd.grad(output.sum(), list(encoder.parameters()), materialize_grads=True)
    assert all(value.isfinite().all() for value in (output, *gradients, *encoder.buffers()))


def test_the_fast_edge_conv_equals_torch_geometrics_in_values_and_gradients():
    x, mask = clouds([9, 0, 1, 5])
    x = x.double().requires_grad_()
    layer, neighbours = GraphLayer(EDGE_CONV, {}, 2, 16, 2).double(), find_neighbours(x, mask, 3, 1.0)
    assert layer.fast
    results = []
    for layer.fast in (True, False):
        output = layer(x, x, mask, neighbours)[mask]
        results.append([output, *torch.autograd.grad(output.square().sum(), [x, *layer.parameters()])])
    torch.testing.assert_close(*results)


def test_a_layer_gets_messages_from_a_points_neighbours_and_not_from_those_that_chose_it():
    x, mask = torch.tensor([[[1.0], [2.0], [10.0]]]), torch.ones(1, 3, dtype=torch.bool)
    layer = GraphLayer(PYG + "GINConv", {"eps": -1.0}, 1, 1, 1)
    layer.conv.nn = torch.nn.Identity()  # What is left is the sum over the loop and the neighbour.
    assert layer(x, x, mask, find_neighbours(x, mask, 1)).flatten().tolist() == [3, 3, 12]


def test_the_radius_is_in_raw_units_and_only_the_coordinates_count_and_share_a_scale():
    encoder = GraphNetwork({"x": Feature((3, 3))}, k=2, max_radius=50.0, coordinates=[0, 2])
    x = torch.tensor([[[1000.0, 0.0, 0.0], [1030.0, 900.0, 40.0], [1200.0, 0.0, 5.0]]])
    encoder(prepared(encoder, {"x": x}))
    assert encoder.prepare({"x": x})["x:neighbours"].tolist() == [[[0, 1, -1], [1, 0, -1], [2, -1, -1]]]
    variance = x[0].var(0, correction=0)
    shared = variance[[0, 2]].mean()
    torch.testing.assert_close(encoder.scale.spread.square(), torch.stack([shared, variance[1], shared]))


@pytest.mark.parametrize("name", ["default", "pooled"])
def test_training_makes_the_units_and_the_origin_irrelevant_and_inference_changes_nothing(name):
    x, mask = clouds([9, 4, 6])
    first, second = network(name).train(), network(name).train()
    expected = encode(first, x, mask)
    torch.testing.assert_close(encode(second, 500 * x + 3000, mask), expected, atol=1e-4, rtol=0)
    with torch.no_grad():
        encode(first, x + 7, mask)
    encode(first.eval(), x + 7, mask)
    assert torch.equal(encode(first, x, mask), expected)


@pytest.mark.parametrize("dynamic", [False, True])
def test_later_layers_take_their_neighbours_from_the_learned_features_if_asked(dynamic):
    encoder, seen = network("dynamic" if dynamic else "default"), []
    for layer in encoder.layers:
        layer.register_forward_pre_hook(lambda _, arguments: seen.append(arguments))
    encode(encoder, *clouds([9] * 4))
    by_position, by_features = (torch.cdist(x, x).argsort(2)[..., :3] for x, *_ in seen)
    assert not torch.equal(by_position, by_features)
    assert torch.equal(seen[0][-1], by_position)
    assert torch.equal(seen[1][-1], by_features if dynamic else by_position)


def test_autocast_keeps_offsets_that_bfloat16_would_lose():
    encoder, (x, mask) = network(), clouds([9])
    with torch.autocast("cpu", torch.bfloat16):
        mixed = encode(encoder, 1 + x / 1000, mask)
    assert torch.equal(mixed, encode(encoder, 1 + x / 1000, mask))


def test_it_exports_as_plain_torch_for_any_batch_size_and_cloud_size():
    class Whole(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder = network("radius")

        def forward(self, x, mask):
            return encode(self.encoder, x, mask)

    whole, batch = Whole(), {0: torch.export.Dim("batch")}
    program = torch.export.export(whole, clouds([2, 3]), dynamic_shapes=(batch, batch))
    assert "ops.lightning_sac" not in program.graph_module.code
    x, mask = clouds([9, 0, 5])
    torch.testing.assert_close(program.module()(x.round(), mask), whole(x.round(), mask))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"channels": []}, "positive widths"),
        ({"channels": [8], "dynamic": True}, "two widths"),
        ({"coordinates": [2]}, "from 0 to 1"),
        ({"coordinates": []}, "at least one column"),
        ({"class_path": "torch.nn.Linear"}, "not a torch_geometric MessagePassing"),
        ({"class_path": PYG + "DynamicEdgeConv"}, "set dynamic"),
        ({"class_path": PYG + "ChebConv"}, "missing 1 required"),
        ({"init_args": {"flow": "target_to_source"}}, "reversed graph"),
    ],
)
def test_mistakes_are_named(arguments, message):
    with pytest.raises(UsageError, match=message):
        GraphNetwork(FEATURES, **arguments)
