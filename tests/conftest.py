import copy
import functools
import gc
import getpass
import logging
import multiprocessing.resource_tracker
import multiprocessing.spawn
import os
import random
import signal
import sys
import tempfile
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
# Each test has a cache of its own, but compiled code is shared between tests and between runs.
os.environ.setdefault(
    "TORCHINDUCTOR_CACHE_DIR", str(Path(tempfile.gettempdir(), f"lightning-sac-tests-{getpass.getuser()}"))
)

# A forked rank would hang if it collected an earlier test's ONNX session, whose threads it lacks.
os.register_at_fork(after_in_child=gc.freeze)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

PRELOADED = ["lightning_sac.cli.trainer", "torch._dynamo", "torch.utils.tensorboard"]
"""Or every forked rank and program would import them again."""
LONGEST = {"test_generated_code.py", "test_flower.py", "test_notebooks.py"}
"""They run first. Near the end, one of their tests would leave the other workers idle."""


def pytest_addoption(parser):
    parser.addoption("--device", help="run tests/devices on this accelerator: standin, cuda or mps")


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config):
    if config.getoption("numprocesses", None):
        return  # This process only hands out the tests.
    # By default, the collector would spend a twentieth of the time on the libraries' million objects.
    gc.set_threshold(50_000)
    for name in PRELOADED:
        import_quickly(name)
    cache_repeated_work()
    config.add_cleanup(forkserver.start())


def cache_repeated_work():
    """What a user's process does once, and a process of tests would do hundreds of times."""
    from lightning.fabric.utilities import registry

    from lightning_sac.cli import run_options

    # Each Trainer reads the metadata of every installed package, to look for callbacks.
    registry.entry_points = functools.cache(registry.entry_points)
    # Building a parser takes as long as a short run. Each command gets a copy to change.
    make_parser = functools.cache(run_options._make_parser)
    run_options._make_parser = lambda *arguments, **classes: copy.copy(make_parser(*arguments, **classes))


def pytest_ignore_collect(collection_path, config):
    return (collection_path == Path(__file__).with_name("devices") and not config.option.device) or None


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.path.name not in LONGEST)


def pytest_collection_finish(session):
    gc.freeze()
    session.config.add_cleanup(gc.unfreeze)  # Or Triton reports its objects as leaked.


@pytest.hookimpl(tryfirst=True)
def pytest_fixture_setup(fixturedef):
    if fixturedef.scope != "function":  # A shared fixture is the same, whichever test asks for it first.
        reset_globals()


def reset_globals():
    """Undoes what a command or a Trainer leaves behind in its process."""
    import numpy as np
    import torch

    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(0)
    for name in ("PL_GLOBAL_SEED", "PL_SEED_WORKERS"):
        os.environ.pop(name, None)
    if torch.are_deterministic_algorithms_enabled():  # The call would import Inductor.
        torch.use_deterministic_algorithms(False)
    torch.set_float32_matmul_precision("highest")
    signal.signal(signal.SIGINT, signal.default_int_handler)
    logger = logging.getLogger("lightning_sac")
    logger.handlers, logger.propagate = [], True
    logger.setLevel(logging.NOTSET)


@pytest.fixture(scope="session", autouse=True)
def _shared_cache(tmp_path_factory):
    """For the shared fixtures, which would write to the user's cache."""
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def _isolated(monkeypatch, tmp_path):
    """Each test has the same random numbers, its own folder and cache, and nothing of an earlier test."""
    reset_globals()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())  # A command adds its folder.
    variables, modules = dict(os.environ), set(sys.modules)
    cache = tmp_path.with_name(f"{tmp_path.name}-cache")
    cache.mkdir()
    os.environ["XDG_CACHE_HOME"] = str(cache)
    yield
    os.environ.clear()
    os.environ.update(variables)
    for name in sys.modules.keys() - modules:  # Another test may write another module of that name.
        origin = getattr(getattr(sys.modules[name], "__spec__", None), "origin", None)
        if origin and Path(origin).is_relative_to(tmp_path):
            del sys.modules[name]


@pytest.fixture
def brief_guide(monkeypatch):
    """A mixed run clones its demonstrations in 10 updates, not 400. For tests that do not judge the clone."""
    monkeypatch.setattr("lightning_sac.envs.guide.UPDATES", 10)


@pytest.fixture
def forked_python(monkeypatch):
    """The interpreters that the code under test starts, or that multiprocessing spawns, are forked."""
    multiprocessing.resource_tracker.ensure_running()  # It outlives the test and the server.
    real = sys.executable
    monkeypatch.setattr(sys, "executable", forkserver.PYTHON)
    multiprocessing.spawn.set_executable(forkserver.PYTHON)
    yield
    multiprocessing.spawn.set_executable(real)
