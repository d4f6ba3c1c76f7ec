"""The Triton kernel compiles for real GPUs. `test_knn_backends.py` checks its results."""

import pytest
import torch

from lightning_sac.knn import plain, search
from tests.knn.reference import brute_force, make_points

triton = pytest.importorskip("triton")
gpu = pytest.importorskip("lightning_sac.knn.gpu")


@pytest.mark.parametrize(
    ("architecture", "dtype", "k"), [(80, "fp32", 16), (90, "fp32", 500), (90, "fp64", 20)]
)
def test_compiles(architecture, dtype, k, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    constants = gpu.launch_options(k)
    options = {"enable_fp_fusion": constants.pop("enable_fp_fusion")}
    types = [f"*{dtype}", "*i64", "*i64", "*fp64", "*i32", "*fp64", *["i32"] * 4, *["constexpr"] * 3]
    signature = dict(zip(gpu.nearest_kernel.arg_names, types, strict=True))
    source = triton.compiler.ASTSource(gpu.nearest_kernel, signature, constants)
    target = triton.backends.compiler.GPUTarget("cuda", architecture, 32)
    compiled = triton.compile(source, target, options)
    assert f".target sm_{architecture}" in compiled.asm["ptx"]
    assert compiled.asm["cubin"].startswith(b"\x7fELF")
    if dtype == "fp32":
        assert "fma.rn.f64" not in compiled.asm["ptx"]


def test_the_kernel_is_taken_only_if_it_launches(monkeypatch):
    def without_a_compiler(*_):
        raise RuntimeError("Failed to find C compiler.")

    monkeypatch.setattr(gpu, "search", plain.search)
    assert search._if_it_runs(gpu.__name__, "cpu") is gpu
    monkeypatch.setattr(gpu, "search", without_a_compiler)
    with pytest.warns(UserWarning, match="since Triton failed: Failed to find C compiler"):
        assert search._if_it_runs(gpu.__name__, "cpu") is plain


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_cuda_tensors_get_the_kernel():
    assert search.backend("cuda") is gpu


def test_k_beyond_the_registers_takes_the_plain_path():
    x, k = make_points("uniform", 9, 2), gpu.LARGEST_K + 1
    assert torch.equal(gpu.search(x, k, None, False, float("inf"))[0], brute_force(x, k)[0])
