"""What every backend must return."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_sac.errors import UsageError
from tests.knn.reference import KINDS, brute_force, edge_list, make_points

DIAGONAL = [[0.1, 0.1], [0.2, 0.2], [0.3, 0.3], [0.4, 0.4]]


def assert_exact(backend, x, k, batch=None, loop=False, max_radius=None):
    index, sq_distance = backend.knn(x, k, batch, loop, max_radius=max_radius)
    expected, expected_distance = brute_force(x, k, batch, loop, max_radius)
    assert index.dtype == torch.int64
    assert torch.equal(index, expected)
    torch.testing.assert_close(sq_distance, expected_distance.to(x.dtype), rtol=1e-14, atol=0)
    return expected


def test_worked_examples(backend):
    x, batch = torch.tensor([*DIAGONAL, [100, 100], *DIAGONAL]), torch.tensor([0] * 5 + [1] * 4)
    assert backend.knn_graph(x, 2, batch, max_radius=0.2).tolist() == [
        [0, 1, 1, 2, 2, 3, 5, 6, 6, 7, 7, 8],
        [1, 0, 2, 1, 3, 2, 6, 5, 7, 6, 8, 7],
    ]
    assert backend.knn_graph(x, 3, batch, loop=True, max_radius=0.2).tolist() == [
        [0, 0, 1, 1, 1, 2, 2, 2, 3, 3, 4, 5, 5, 6, 6, 6, 7, 7, 7, 8, 8],
        [0, 1, 1, 0, 2, 2, 1, 3, 3, 2, 4, 5, 6, 6, 5, 7, 7, 6, 8, 8, 7],
    ]


def test_agrees_with_brute_force(backend):
    examples, points, largest_k = (8, 80, 5) if backend.name == "interpreter" else (60, 400, 40)

    @settings(max_examples=examples, derandomize=True, deadline=None, database=None)
    @given(
        kind=st.sampled_from(KINDS),
        size=st.integers(1, points),
        dims=st.sampled_from([1, 2, 3, 5, 11]),
        k=st.integers(1, largest_k),
        clouds=st.sampled_from([1, 2, 7]),
        loop=st.booleans(),
        max_radius=st.sampled_from([None, None, 0, 0.3, 1]),
        dtype=st.sampled_from([torch.float32, torch.float64]),
        seed=st.integers(0, 99),
    )
    def check(kind, size, dims, k, clouds, loop, max_radius, dtype, seed):
        x = make_points(kind, size, dims, seed, dtype)
        batch = torch.randint(clouds, (size,), generator=torch.Generator().manual_seed(seed))
        expected = assert_exact(backend, x, k, batch, loop, max_radius)
        assert backend.knn_graph(x, k, batch, loop, max_radius=max_radius).tolist() == edge_list(expected)

    check()


@pytest.mark.parametrize("kind", ["far", "tiny", "huge"])
def test_extreme_coordinates(backend, kind):
    assert_exact(backend, make_points(kind, 12 if backend.name == "interpreter" else 300, 3), 3)


@pytest.mark.parametrize("kind", ["uniform", "grid"])
def test_interleaved_clouds_wider_than_a_tile(backend, kind):
    assert_exact(backend, make_points(kind, 100, 3), 4, torch.arange(100) % 4 // 3, loop=True)


@pytest.mark.parametrize("k", [100, 101, 500])
def test_large_k(backend, k):
    # The interpreter is too slow to fill such lists, so there the cloud is smaller than k.
    assert_exact(backend, make_points("uniform", 6 if backend.name == "interpreter" else 600, 3), k)


def test_float32_rounding_does_not_choose_the_neighbour(backend):
    # Row 1 is the nearer to row 0 in float32, fused or not; the last row is truly nearer.
    a, b = [0.0, 0.0, 0.0, 0.0], [1.0, 2**-12, 2**-12, 2**-12]
    c = [1.0, 1.5 * 2**-12, 0.0, 0.0]
    filler = [[9.0 + 1e-2 * i**2, 0, 0, 0] for i in range(64)]  # puts the last row in a later tile
    index, _ = backend.knn(torch.tensor([a, b, *filler, c]), 1)
    assert index[0].item() == 66


def test_duplicates_tie_by_index_and_are_not_their_own_neighbours(backend):
    index, _ = backend.knn(torch.ones(10, 2), 3)
    assert index.tolist() == [[1, 2, 3], [0, 2, 3], [0, 1, 3]] + [[0, 1, 2]] * 7
    assert backend.knn(torch.ones(4, 2), 2, None, True)[0].tolist() == [[0, 1], [1, 0], [2, 0], [3, 0]]


@pytest.mark.parametrize(
    ("batch", "neighbours"),
    [([0, 1, 0, 1], [2, 3, 0, 1]), ([0, 0, 2, 2], [1, 0, 3, 2]), ([2**40, -1, -1, 2**40], [3, 2, 1, 0])],
)
def test_cloud_ids_may_be_unsorted_or_skipped(backend, batch, neighbours):
    edges = backend.knn_graph(torch.arange(4.0)[:, None], 3, torch.tensor(batch))
    assert edges.tolist() == [[0, 1, 2, 3], neighbours]


@pytest.mark.parametrize(("points", "k"), [(0, 3), (1, 3), (5, 0)])
def test_no_edges(backend, points, k):
    x = torch.zeros(points, 2)
    edges = backend.knn_graph(x, k)
    assert (edges.shape, edges.dtype) == ((2, 0), torch.int64)
    assert [part.tolist() for part in backend.knn(x, k)] == [[[-1] * k] * points] * 2


def test_clouds_smaller_than_k(backend):
    batch = torch.tensor([0, 1, 1, 1, 2, 2])
    edges = backend.knn_graph(make_points("uniform", 6, 2), 10**9, batch)
    assert edges[0].bincount().tolist() == [0, 2, 2, 2, 1, 1]


@pytest.mark.parametrize("gap", [1e6, 1e200])
def test_distant_points_keep_their_neighbours(backend, gap):
    x = torch.tensor([[0], [gap], [3 * gap]], dtype=torch.float64)
    assert backend.knn_graph(x, 2).tolist() == [[0, 0, 1, 1, 2, 2], [1, 2, 0, 2, 0, 1]]


def test_radius_is_inclusive(backend):
    x = torch.tensor([[0.0, 0, 0], [1, 1, 1]])
    assert backend.knn_graph(x, 1, max_radius=math.sqrt(3)).shape == (2, 2)
    assert backend.knn_graph(x, 1, max_radius=math.nextafter(math.sqrt(3), 0)).shape == (2, 0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_is_measured_in_float32(backend, dtype):
    x = (make_points("uniform", 12, 3) * 5000).to(dtype)  # squares overflow float16
    with torch.autocast("cpu", dtype):
        index, sq_distance = backend.knn(x, 3)
    expected, expected_distance = brute_force(x, 3)
    assert torch.equal(index, expected)
    torch.testing.assert_close(sq_distance, expected_distance.float())


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("cosine", [False, True])
def test_non_finite_coordinates_name_their_row(backend, value, cosine):
    x = make_points("uniform", 9, 2)
    x[6, 1] = value
    with pytest.raises(UsageError, match=r"row 6\b"):
        backend.knn_graph(x, 2, cosine=cosine)


def test_flow(backend):
    x = torch.tensor([[0.0], [1], [10]])
    assert backend.knn_graph(x, 1, flow="source_to_target").tolist() == [[1, 0, 1], [0, 1, 2]]
    assert backend.knn_graph(x, 1).tolist() == [[0, 1, 2], [1, 0, 1]]


def test_cosine(backend):
    x = (make_points("uniform", 20, 4) - 0.5) * torch.logspace(-3, 3, 20)[:, None]
    x[5] = 0  # at right angles to everything
    unit = torch.nn.functional.normalize(x.double())
    expected = (2 - 2 * unit @ unit.T).fill_diagonal_(math.inf).topk(4, largest=False)
    index, sq_distance = backend.knn(x, 4, cosine=True)
    torch.testing.assert_close(sq_distance, expected.values.float())
    directed = torch.arange(20) != 5
    assert torch.equal(index[directed], expected.indices[directed])
