"""The kernels' own matrix products against torch's, in float64."""

import os
import subprocess

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_sac import SAC, ReplayDataModule
from lightning_sac.training.backends.cpu_kernels.helper import Helper
from lightning_sac.training.backends.cpu_kernels.products import AVAILABLE, BFLOAT16, Products
from tests.forkserver import PYTHON
from tests.toys import Counter, differing, seeded_fit, weights
from tests.training.backends.pairs import learner, offline
from tests.training.backends.test_cpu_kernels import Meddler

pytestmark = pytest.mark.skipif(not AVAILABLE, reason="The CPU has no AVX2.")
needs_bfloat16 = pytest.mark.skipif(not BFLOAT16, reason="The CPU has no fast bfloat16.")
sides = st.integers(1, 70)


def among_nan(members, rows, columns, transposed=False):
    """A matrix in the middle of a larger one, so that a read or a write beside it shows."""
    if transposed:
        whole, part = among_nan(members, columns, rows)
        return whole, part.mT
    whole = torch.full((members, rows + 2, columns + 5), torch.nan)
    return whole, whole[:, 1:-1, 2:-3].normal_()


def check_product(members, rows, depth, columns, a_transposed, b_transposed, bfloat16):
    torch.manual_seed(0)
    (_, a), (_, b) = (
        among_nan(members, rows, depth, a_transposed),
        among_nan(members, depth, columns, b_transposed),
    )
    whole, out = among_nan(members, rows, columns)
    Products(Helper()).plan(a, b, out, bfloat16)()
    if bfloat16 and BFLOAT16:
        a, b = a.bfloat16(), b.bfloat16()
    torch.testing.assert_close(out.double(), a.double() @ b.double(), rtol=0, atol=2e-5)
    assert whole.isfinite().sum() == out.numel()


@settings(max_examples=120)
@given(st.integers(1, 3), sides, sides, sides, st.booleans(), st.booleans(), st.booleans())
def test_any_shape_and_order_in_memory(members, rows, depth, columns, a_transposed, b_transposed, bfloat16):
    check_product(members, rows, depth, columns, a_transposed, b_transposed, bfloat16)


def test_the_code_for_avx2(tmp_path):
    script = (
        "import itertools\n"
        "from tests.training.backends.test_products import check_product\n"
        "from lightning_sac.training.backends.cpu_kernels.products import BFLOAT16, LANES\n"
        "for case in itertools.product([2], *[[1, 16, 37]] * 3, *[[False, True]] * 3): check_product(*case)\n"
        "print(LANES, BFLOAT16)"
    )
    cpu = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma", "NUMBA_CACHE_DIR": str(tmp_path)}
    printed = subprocess.check_output([PYTHON, "-c", script], env=os.environ | cpu, text=True)
    assert printed.split() == ["8", "False"]


@pytest.mark.parametrize("bfloat16", [False, True])
@pytest.mark.parametrize("bits", [0x7FC00000, 0x7FFFFFFF, 0x7F800001, 0x7F800000])
def test_what_is_not_finite_stays_so_and_spoils_no_later_product(bits, bfloat16):
    products, (a, b, out) = Products(Helper()), torch.ones(3, 1, 5, 5)
    large, small = products.plan(a, b, out, bfloat16), products.plan(a[..., :3], b[:, :3], out, bfloat16)
    b.view(torch.int32)[0, 4, 2] = bits
    large()
    assert out[0].isfinite().all(0).tolist() == [True, True, False, True, True]
    small()
    assert (out == 3).all()


def test_with_several_threads_they_are_torchs(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    assert Products(Helper()).plan(*torch.ones(3, 1, 2, 2)).func is torch.bmm


@pytest.mark.parametrize("spaced", range(3))
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16])
def test_any_other_layout_or_dtype_is_right_too(spaced, dtype):
    tensors = list(torch.randint(5, (3, 1, 4, 4)).to(dtype))
    tensors[spaced] = torch.randint(5, (1, 8, 8)).to(dtype)[:, ::2, ::2]
    a, b, out = tensors
    Products(Helper()).plan(a, b, out, bfloat16=True)()
    assert torch.equal(out, a @ b)


def test_shapes_that_do_not_fit_are_refused():
    with pytest.raises(RuntimeError, match="Expected size"):
        Products(Helper()).plan(torch.ones(1, 2, 900), torch.ones(1, 3, 2), torch.ones(1, 2, 2))()


def test_exploration_follows_weights_that_move_to_shared_memory():
    def move(trainer, model, *_):
        observation, noise = {"observation": np.ones((1, 4), np.float32)}, np.zeros((1, 2), np.float32)
        model.explore(observation, noise)
        model.share_memory()
        model.agent.actor.mlp.output.weight.data += 0.1
        actions.extend([model.explore(observation, noise), model.agent.act(observation)])

    actions = []
    seeded_fit(learner, offline(), steps=3, callbacks=[Meddler(move)])
    np.testing.assert_allclose(*actions, atol=1e-4)


def moved(**options):
    """The critics' first gradient, as Adam's first moment holds it, and the weights after one update."""
    model = seeded_fit(lambda: SAC(**options), offline(), steps=1)
    states = model.trainer.optimizers[0].state.values()
    return torch.cat([state["exp_avg"].flatten() for state in states]), weights(model)


@needs_bfloat16
def test_with_logs_bfloat16_is_taken_only_where_torch_is_told_to_allow_it(caplog):
    eager, _ = moved(backend="eager")
    with caplog.at_level("INFO", "lightning_sac.fast"):
        exact, _ = moved()
        torch.set_float32_matmul_precision("medium")
        try:
            (rounded, first), (_, again) = moved(), moved()
        finally:
            torch.set_float32_matmul_precision("highest")
    assert caplog.messages.count("Backend: cpu_kernels.") == 1
    assert caplog.messages.count("Backend: cpu_kernels, with bfloat16 products.") == 2
    assert (exact - eager).norm() < 1e-4 * eager.norm() < (rounded - eager).norm() < 0.02 * eager.norm()
    assert not differing(first, again)


@needs_bfloat16
@pytest.mark.parametrize(("backend", "note"), [("auto", ", with bfloat16 products"), ("cpu_kernels", "")])
def test_online_bfloat16_is_taken_unless_the_backend_is_named(caplog, backend, note):
    with caplog.at_level("INFO", "lightning_sac.fast"):
        seeded_fit(lambda: SAC(backend=backend), ReplayDataModule(env=Counter, random_steps=8), steps=1)
    assert f"Backend: cpu_kernels{note}." in caplog.messages
