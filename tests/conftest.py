import gc
import multiprocessing.resource_tracker
import multiprocessing.spawn
import os
import sys
from pathlib import Path

import pytest
from hypothesis import settings

from lightning_sac.core.lazy import import_quickly
from tests import forkserver

# One thread a process: the tests run side by side, and some start processes of their own.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")])
)

# A forked rank would hang if it collected an earlier test's ONNX session, whose threads it lacks.
os.register_at_fork(after_in_child=gc.freeze)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _isolated(monkeypatch, tmp_path, tmp_path_factory):
    """Each test has the same random numbers, its own folder and no variables left by Lightning."""
    import torch

    torch.manual_seed(0)
    monkeypatch.chdir(tmp_path)
    before = dict(os.environ)
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))
    yield
    os.environ.clear()
    os.environ.update(before)


@pytest.fixture
def forked_python(monkeypatch):
    """The interpreters that the code under test starts, or that multiprocessing spawns, are forked."""
    multiprocessing.resource_tracker.ensure_running()  # It outlives the test and the server.
    real = sys.executable
    monkeypatch.setattr(sys, "executable", forkserver.PYTHON)
    multiprocessing.spawn.set_executable(forkserver.PYTHON)
    yield
    multiprocessing.spawn.set_executable(real)


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config):
    if config.getoption("numprocesses", None):
        return  # This process only hands out the tests.
    import_quickly("lightning")
    config.add_cleanup(forkserver.start())


def pytest_addoption(parser):
    parser.addoption("--device", help="run tests/devices on this accelerator: standin, cuda or mps")


def pytest_ignore_collect(collection_path, config):
    return (collection_path == Path(__file__).with_name("devices") and not config.option.device) or None
