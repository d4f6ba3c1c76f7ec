"""These tests run on the accelerator that `--device` names."""

import os
import warnings
from contextlib import contextmanager
from functools import partial

import pytest
import torch
from lightning.pytorch.accelerators import CPUAccelerator
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy

from tests.devices import standin

SPAWNED = "LIGHTNING_SAC_TEST_STANDIN"
if SPAWNED in os.environ:  # A spawned rank imports this module before it meets the device.
    standin.register()


class StandInAccelerator(CPUAccelerator):
    def setup_device(self, device):
        assert device.type == standin.NAME

    @staticmethod
    def get_parallel_devices(devices):
        return [torch.device(standin.NAME, 0)] * devices


class StandInDDP(DDPStrategy):
    """Lightning would ask CUDA for a stream, and bind the process group to the device."""

    def setup_distributed(self):
        self.set_world_ranks()
        os.environ["MASTER_ADDR"] = "127.0.0.1"
        torch.distributed.init_process_group("gloo", rank=self.global_rank, world_size=self.world_size)
        super().setup_distributed()

    def determine_ddp_device_ids(self):
        return None


@pytest.fixture(scope="session", autouse=True)
def device(request):
    if (name := request.config.option.device) == standin.NAME:
        standin.register()
    return torch.device(name, 0)


@pytest.fixture(autouse=True)
def _fresh_counts():
    standin.state = standin.State()
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture
def on(device):
    """Makes the Trainer's options for the device."""
    if device.type != standin.NAME:
        return lambda: {"accelerator": device.type, "devices": 1}
    return lambda: {"accelerator": StandInAccelerator(), "strategy": SingleDeviceStrategy(device)}


@pytest.fixture
def on_two(device, forked_python):
    if device.type == standin.NAME:
        os.environ[SPAWNED] = "1"
        ranks = {"start_method": "spawn", "process_group_backend": "gloo"}
        return lambda: {"accelerator": StandInAccelerator(), "devices": 2, "strategy": StandInDDP(**ranks)}
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    return lambda: {"accelerator": "cuda", "devices": 2, "strategy": "ddp_spawn"}


@pytest.fixture
def counts(device):
    if device.type != standin.NAME:
        pytest.skip("only the stand-in counts")
    return standin.state


@pytest.fixture
def like_mps(device):
    """The stand-in refuses what Apple's GPUs do."""
    from lightning_sac.core.devices import has_float64

    standin.state.like_mps = True
    has_float64.cache_clear()
    yield
    has_float64.cache_clear()


@pytest.fixture
def with_graphs(device):
    if not hasattr(torch.get_device_module(device), "CUDAGraph"):
        pytest.skip("needs CUDA graphs")


@pytest.fixture
def graphs_made(monkeypatch):
    """The name of each graph that is captured."""
    from lightning_sac.utils.cuda_graphs import Graphed

    made, record = [], Graphed._record

    def noting(self, *arguments):
        recording = record(self, *arguments)
        made.extend([self.name] if recording else [])
        return recording

    monkeypatch.setattr(Graphed, "_record", noting)
    return made


@pytest.fixture
def waits(device):
    """A context that lists where the host waited for the device within it."""
    if device.type == "mps":
        pytest.skip("MPS does not report its waits")
    return partial(listing_waits, device)


@contextmanager
def listing_waits(device):
    found, before = [], len(standin.state.waits)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        set_mode = torch.cuda.set_sync_debug_mode if device.type == "cuda" else lambda mode: None
        set_mode("warn")
        try:
            yield found
        finally:
            set_mode("default")
    found += [f"{w.filename}:{w.lineno}" for w in caught if "called a synchronizing" in str(w.message)]
    found += standin.state.waits[before:]
