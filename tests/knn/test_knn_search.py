"""Arguments, gradients and compilation of `knn` and `knn_graph`."""

import math

import numpy as np
import pytest
import torch

from lightning_sac.errors import UsageError
from lightning_sac.knn import aggregate, knn, knn_graph, plain, search
from tests.knn.reference import brute_force, make_points

BATCH = torch.tensor([0] * 9 + [1] * 2)  # the second cloud leaves padding


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"x": np.zeros((4, 2))}, "x must be .* got a ndarray"),
        ({"x": torch.zeros(2, 4, 2)}, r"\[N, D\].*\[2, 4, 2\]"),
        ({"x": torch.zeros(4, 0)}, "D >= 1"),
        ({"x": torch.zeros(4, 2, dtype=torch.complex64)}, "real tensor"),
        ({"k": -1}, "k must be"),
        ({"k": 2.0}, "k must be"),
        ({"k": True}, "k must be"),
        ({"batch": torch.zeros(3, dtype=torch.int64)}, r"batch must .* shape \[4\]"),
        ({"batch": torch.zeros(4)}, "batch must be an integer"),
        ({"batch": [0, 0, 1, 1]}, "got a list"),
        ({"batch": torch.zeros(4, dtype=torch.int64, device="meta")}, "on cpu.* on meta"),
        ({"flow": "both"}, "flow must be"),
        ({"max_radius": -1}, "max_radius must be"),
        ({"max_radius": math.nan}, "max_radius must be"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(UsageError, match=message):
        knn_graph(**{"x": torch.zeros(4, 2), "k": 2, **arguments})


def test_strided_integer_and_numpy_arguments():
    x = make_points("uniform", 6, 80).T[::2]
    batch = (torch.arange(80, dtype=torch.int32) % 3)[::2]
    index, _ = knn(x, np.int64(3), batch, max_radius=np.float32(0.75))
    assert torch.equal(index, brute_force(x, 3, batch, max_radius=0.75)[0])
    whole = torch.tensor([[0], [2], [3]]) + 2**40  # float32 cannot tell these apart
    assert knn(whole, 1)[0].tolist() == [[1], [2], [1]]


@pytest.mark.parametrize("options", [{}, {"loop": True}, {"cosine": True}, {"max_radius": 0.5}])
def test_distances_have_correct_gradients(options):
    x = make_points("uniform", 11, 2, dtype=torch.float64).requires_grad_()
    assert torch.autograd.gradcheck(lambda x: knn(x, 3, BATCH, **options)[1], x)
    assert torch.autograd.gradgradcheck(lambda x: knn(x, 3, BATCH, **options)[1], x, fast_mode=True)


def test_compiles_without_a_graph_break():
    def layer(x):
        index, sq_distance = knn(x, 3, BATCH[: len(x)], max_radius=0.6)
        return aggregate(x, index).sum() + sq_distance.sum(), knn_graph(x, 3, cosine=True)

    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for points in (11, 7):
        x = make_points("uniform", points, 2).requires_grad_()
        (loss, edges), (expected_loss, expected_edges) = compiled(x), layer(x)
        assert torch.equal(edges, expected_edges)
        torch.testing.assert_close(loss, expected_loss)
        torch.testing.assert_close(torch.autograd.grad(loss, x), torch.autograd.grad(expected_loss, x))


def test_operators_keep_their_declared_schemas():
    arguments = (make_points("uniform", 11, 2).requires_grad_(), 3, BATCH, False, None)
    checks = ("test_schema", "test_autograd_registration", "test_faketensor")
    torch.library.opcheck(torch.ops.lightning_sac.knn, arguments, test_utils=checks)
    torch.library.opcheck(torch.ops.lightning_sac.knn_graph, (*arguments, 0), test_utils=checks)


def test_devices_without_a_kernel_take_the_plain_path(monkeypatch):
    choose = search.backend.__wrapped__
    assert choose("mps") is plain
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    assert choose("cuda") is plain
