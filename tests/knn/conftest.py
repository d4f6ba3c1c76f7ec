import importlib.util
import pickle
import subprocess
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import lightning_sac.knn as functions
from lightning_sac.knn import plain, search

ROOT = Path(__file__).parents[2]


def on_cpu(name, *args, **kwargs):
    return getattr(functions, name)(*args, **kwargs)


def on_plain_path(name, *args, **kwargs):
    with mock.patch.object(search, "backend", return_value=plain):
        return on_cpu(name, *args, **kwargs)


def on_last_gpu(name, *args, **kwargs):
    """The last GPU is not the current one whenever there are several."""
    device = torch.device("cuda", torch.cuda.device_count() - 1)
    result = on_cpu(name, *(arg.to(device) if torch.is_tensor(arg) else arg for arg in args), **kwargs)
    parts = [result] if torch.is_tensor(result) else result
    assert all(part.device == device for part in parts)
    return result.cpu() if torch.is_tensor(result) else tuple(part.cpu() for part in parts)


@pytest.fixture(scope="session")
def in_interpreter():
    if not importlib.util.find_spec("triton"):
        pytest.skip("needs Triton")
    command = [sys.executable, "-m", "tests.knn.interpreter"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, cwd=ROOT) as worker:

        def call(name, *args, **kwargs):
            worker.stdin.write(pickle.dumps((name, args, kwargs)))
            worker.stdin.flush()
            result = pickle.load(worker.stdout)
            if isinstance(result, Exception):
                raise result
            return result

        yield call


@pytest.fixture(scope="session", params=["numba", "plain", "interpreter", "cuda"])
def backend(request):
    """`knn` and `knn_graph` on each backend, taking and returning CPU tensors."""
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    if request.param == "interpreter":
        call = request.getfixturevalue("in_interpreter")
    else:
        call = {"numba": on_cpu, "plain": on_plain_path, "cuda": on_last_gpu}[request.param]
    return SimpleNamespace(name=request.param, knn=partial(call, "knn"), knn_graph=partial(call, "knn_graph"))


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
