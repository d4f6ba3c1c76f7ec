"""`knn_padded`, eager and exported."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_sac.errors import UsageError
from lightning_sac.knn import aggregate, knn, knn_padded
from tests.knn.reference import KINDS, brute_force, make_points


def make_clouds(kind, clouds, points, seed=0):
    """Clouds with NaN padding scattered through them; the last is empty."""
    x = make_points(kind, clouds * points, 2, seed).view(clouds, points, 2)
    mask = torch.rand(clouds, points, generator=torch.Generator().manual_seed(seed)) < 0.7
    mask[-1] = False
    return x.masked_fill(~mask[..., None], math.nan), mask


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(
    st.sampled_from(KINDS),
    st.integers(0, 20),
    st.integers(0, 8),
    st.booleans(),
    st.sampled_from([None, 0, 0.3, 1]),
    st.integers(0, 99),
)
def test_agrees_with_brute_force(kind, points, k, loop, max_radius, seed):
    x, mask = make_clouds(kind, 3, points, seed)
    index, sq_distance = knn_padded(x, k, mask, loop, max_radius=max_radius)
    cloud, slot = mask.nonzero().T
    expected, expected_distance = brute_force(x[mask], k, cloud, loop, max_radius)
    assert torch.equal(index[mask], torch.where(expected < 0, -1, slot[expected]))
    assert torch.equal(sq_distance[mask], expected_distance.float())
    assert (index[~mask] == -1).all()
    assert (sq_distance[~mask] == -1).all()


@pytest.mark.parametrize("cosine", [False, True])
def test_gradients_match_the_flat_form_and_skip_padding(cosine):
    x, mask = make_clouds("uniform", 3, 8)
    x.requires_grad_()
    padded = knn_padded(x, 3, mask, cosine=cosine)[1][mask]
    flat = knn(x[mask], 3, mask.nonzero()[:, 0], cosine=cosine)[1]
    torch.testing.assert_close(*(torch.autograd.grad(part.exp().sum(), x) for part in (padded, flat)))


def test_bad_input():
    x, mask = make_clouds("uniform", 2, 4)
    with pytest.raises(UsageError, match=r"mask must be a bool tensor of shape \[2, 4\]"):
        knn_padded(x, 2, mask.float())
    with pytest.raises(UsageError, match=r"\[B, P, D\]"):
        knn_padded(x[0], 2)
    x[0] = 0
    with pytest.raises(UsageError, match="row 0 of cloud 1"):
        knn_padded(x, 2)


class Layer(torch.nn.Module):
    def forward(self, x, mask):
        index, sq_distance = knn_padded(x, 3, mask, max_radius=math.sqrt(2))
        return index, sq_distance, aggregate(x, index, "max"), aggregate(x, index, "mean")


@pytest.fixture(scope="module")
def program():
    batch = torch.export.Dim("batch")
    return torch.export.export(Layer().eval(), make_clouds("grid", 3, 9), dynamic_shapes=[{0: batch}] * 2)


def inputs_of_other_batch_sizes():
    x, mask = make_clouds("grid", 6, 9, seed=1)  # ties, and points exactly on the radius
    return [(x, mask), (x[:1], mask[:1])]


def test_torch_export(program):
    assert "lightning_sac." not in program.graph_module.code
    for inputs in inputs_of_other_batch_sizes():
        torch.testing.assert_close(program.module()(*inputs), Layer()(*inputs))


def test_onnx(program, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    pytest.importorskip("onnxscript")
    torch.onnx.export(program, f=tmp_path / "knn.onnx", verbose=False)
    session = onnxruntime.InferenceSession(tmp_path / "knn.onnx", providers=["CPUExecutionProvider"])
    for x, mask in inputs_of_other_batch_sizes():
        outputs = session.run(None, {"x": x.numpy(), "mask": mask.numpy()})
        torch.testing.assert_close(tuple(map(torch.from_numpy, outputs)), Layer()(x, mask))
