import itertools

import pytest
import torch

from lightning_sac.utils import Timer, count_parameters, measure_latency, profiling, size_in_mb


def test_sizes_count_shared_weights_once_and_buffers_too():
    linear = torch.nn.Linear(3, 5)
    module = torch.nn.Sequential(linear, linear, torch.nn.BatchNorm1d(5).requires_grad_(False))
    assert (count_parameters(module), count_parameters(module, trainable_only=True)) == (30, 20)
    assert size_in_mb(module) == pytest.approx((4 * 40 + 8) / 1e6)


def test_latency_on_a_clock_where_every_twentieth_call_is_slow(monkeypatch):
    now, costs = [0.0], itertools.cycle([0.001] * 19 + [0.021])
    monkeypatch.setattr(profiling, "perf_counter", lambda: now[-1])
    latency = measure_latency(lambda: now.append(now[-1] + next(costs)), "cpu", seconds=4)
    assert latency == pytest.approx((1, 21, 500), rel=0.02)


@pytest.mark.parametrize(
    ("device", "available", "elapsed"),
    [("cuda:1", True, 3), (None, True, 3), (None, False, 1), ("cpu", True, 1)],
)
def test_the_block_pays_for_its_own_queued_work_only(monkeypatch, device, available, elapsed):
    clock = {"now": 0, "queued": 50}

    def synchronize(waited_for):
        assert waited_for == (device and torch.device(device))
        clock["now"] += clock.pop("queued")

    monkeypatch.setattr(profiling, "perf_counter", lambda: clock["now"])
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: available)
    monkeypatch.setattr(torch.accelerator, "synchronize", synchronize)
    with Timer(device) as timer:
        clock.update(now=clock["now"] + 1, queued=2)
    assert timer.elapsed == elapsed


def test_an_error_passes_through():
    with pytest.raises(KeyError), Timer() as timer:
        raise KeyError
    assert timer.elapsed > 0
