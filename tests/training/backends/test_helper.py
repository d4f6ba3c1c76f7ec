"""The second thread changes no result, and goes when it is in the way."""

import time

import pytest
import torch
from lightning import Callback

from lightning_sac import SAC, ReplayDataModule
from lightning_sac.networks import MLP
from lightning_sac.training.backends.cpu_kernels import helper
from lightning_sac.training.backends.cpu_kernels.products import AVAILABLE, Products
from tests.toys import differing, seeded_fit, weights

pytestmark = pytest.mark.skipif(not AVAILABLE, reason="The CPU has no AVX2.")


class SpareCore(Callback):
    helped = 0

    def on_train_batch_end(self, trainer, model, *_):
        model.has_spare_core = True
        self.helped += model._run.backend.kernels.helper._board[helper.SERVING]


def stops(helping):
    end = time.monotonic() + 10
    while helping._board[helper.SERVING] and time.monotonic() < end:
        time.sleep(0.01)
    return not helping._board[helper.SERVING]


def started(helping):
    helping._next_look, helping._idle = 0, (time.monotonic() - 1, 0)
    helping.start_if_idle()
    return bool(helping._board[helper.SERVING])


@pytest.mark.parametrize("critics", [1, 2, 3])
def test_a_seed_gives_the_same_weights_with_the_helper(critics, monkeypatch):
    def fit(*callbacks):
        sizes = {"actor": {"hidden": [70, 131]}, "critic": {"hidden": [130, 67], "num_critics": critics}}
        data = ReplayDataModule(env="Pendulum-v1", random_steps=50, batch_size=77)
        return weights(seeded_fit(lambda: SAC(**sizes), data, steps=60, callbacks=list(callbacks)))

    monkeypatch.setattr(helper, "idle_seconds", time.monotonic)
    monkeypatch.setattr(helper, "FIRST_PAUSE", 0)
    assert not differing(fit(), fit(spare := SpareCore()))
    assert spare.helped


def test_it_starts_only_on_an_idle_core_and_ends_without_work(monkeypatch):
    helping = helper.Helper()
    monkeypatch.setattr(helper, "idle_seconds", lambda: 0.3)
    assert not started(helping)
    monkeypatch.setattr(helper, "idle_seconds", lambda: 1.0)
    assert started(helping)
    assert stops(helping)


def test_it_ends_amid_work_once_the_process_gets_less_than_two_cores(monkeypatch):
    helping, (a, b, out) = helper.Helper(), torch.ones(3, 2, 128, 128)
    product, end = Products(helping).plan(a, b, out), time.monotonic() + 10
    monkeypatch.setattr(helper, "idle_seconds", lambda: 1.0)
    monkeypatch.setattr(helper, "LEAST_WORK", 0)
    monkeypatch.setattr(time, "process_time", lambda: 1.5 * time.monotonic())
    assert started(helping)
    while helping._board[helper.SERVING] and time.monotonic() < end:
        product()
    assert time.monotonic() < end
    assert (out == 128).all()


def test_the_first_weights_do_not_depend_on_the_number_of_threads():
    def first_weights(threads):
        torch.set_num_threads(threads)
        torch.manual_seed(0)
        network = MLP(128, 1)
        assert torch.get_num_threads() == threads
        return network.layers[0].linear.weight

    assert first_weights(2).equal(first_weights(1))
