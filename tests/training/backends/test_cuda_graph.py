"""The captured update. Without a GPU, a traced FX graph stands in for the CUDA graph.

Like a CUDA graph, it replays the recorded operators on the recorded memory and none of the Python around
them. Tracing fails if the update reads a value on the host, so this also shows that it has no graph break.
"""

from functools import partial

import lightning
import pytest
import torch
import yaml
from torch.fx.experimental.proxy_tensor import make_fx

from lightning_sac import SAC, ReplayDataModule, TrainingError
from lightning_sac.core.configs import PRESETS
from lightning_sac.training import backends
from lightning_sac.training.backends import coverage, cuda_graph
from tests.toys import Spot, differing, fit, weights
from tests.training.backends.pairs import assert_alike, learner, offline, traces
from tests.training.backends.test_cpu_kernels import Meddler, new_memory

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
SCHEDULED = {"schedule": {"updates": 14}}


def fx_graph(work):
    figures = {}

    def recorded():
        figures.update(work())
        return dict(figures)

    graph, traced_just_now = make_fx(recorded)(), [True]

    @torch.no_grad()
    def replay():
        if not traced_just_now:
            for name, value in graph().items():
                figures[name].copy_(value)
        traced_just_now.clear()  # Tracing did the work once, which a real capture does not.

    return replay, figures


@pytest.fixture
def stand_in(monkeypatch):
    """A CPU run takes the backend `cuda_graph` on the same terms as a CUDA run. Gives the graphs it made."""
    made, for_graph = [], coverage._for_graph
    monkeypatch.setitem(backends.FASTEST, "cpu", "cuda_graph")
    monkeypatch.setattr(
        coverage, "_for_graph", lambda step: for_graph(step) | {"the device is not CUDA": False}
    )
    monkeypatch.setattr(cuda_graph, "cuda_graph", lambda work: made.append(fx_graph(work)) or made[-1])
    return made


def preset(name):
    settings = yaml.safe_load((PRESETS / f"{name}.yaml").read_text())["model"]
    return settings | {part: settings.get(part, {}) | {"hidden": [8, 8]} for part in ("actor", "critic")}


def cameras():
    return ReplayDataModule(env=Spot, random_steps=8, batch_size=4)


CASES = {
    "default": (SCHEDULED | {"n_step": 2, "critic": {"gradient_clip": 0.1}}, offline),
    "camera": ({"encoder": {"channels": 2, "latent": 4}, "camera": {"shift": 1}}, cameras),
    "cql": ({"offline": {"cql": 1.0, "cloning": 0.5}}, offline),
    **{name: (preset(name), offline) for name in ("redq", "droq", "flashsac")},
}


@pytest.mark.filterwarnings("error:The update runs eagerly")
@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
def test_replayed_updates_equal_eager_ones(case, device, request):
    if device == "cpu":
        request.getfixturevalue("stand_in")
    settings, data = CASES[case]
    model = partial(learner, **settings)
    ((replayed, paths),) = traces(model, data, steps=14, accelerator=device)
    ((eager, _),) = traces(partial(learner, **settings, fast=False), data, steps=14, accelerator=device)
    assert paths == {True}
    assert_alike(replayed, eager)


def test_new_memory_is_captured_anew(stand_in):
    meddler = Meddler(new_memory, at=12)
    ((replayed, _),) = traces(learner, offline, steps=24, callbacks=[meddler])
    ((eager, _),) = traces(partial(learner, fast=False), offline, steps=24, callbacks=[meddler])
    assert_alike(replayed, eager)
    assert len(stand_in) == 4


def test_the_guard_works_inside_the_graph(stand_in):
    model, meddler = learner(), Meddler(lambda _, __, batch: batch.reward.fill_(torch.nan), at=12)
    with pytest.raises(TrainingError, match="The critic loss"):
        fit(model, offline(), steps=14, callbacks=[meddler])
    assert len(stand_in) == 2
    assert not differing(meddler.before["weights"], weights(model))


def test_a_failed_capture_falls_back(stand_in, monkeypatch):
    def fail(work):
        raise RuntimeError("operation not permitted when stream is capturing")

    model = learner()
    monkeypatch.setattr(cuda_graph, "cuda_graph", fail)
    with pytest.warns(UserWarning, match="runs eagerly") as caught:
        assert fit(model, offline(), steps=14).global_step == 14
    assert sum("runs eagerly" in str(warning.message) for warning in caught) == 1


def test_a_hook_that_wants_the_gradients_gets_the_eager_update(stand_in, caplog):
    class Reader(lightning.Callback):
        def on_before_optimizer_step(self, trainer, pl_module, optimizer):
            pass

    with caplog.at_level("INFO", "lightning_sac.fast"):
        fit(learner(), offline(), steps=14, callbacks=[Reader()])
    assert "cuda_graph declined: there is a hook on_before_optimizer_step" in caplog.text
    assert not stand_in


def test_a_subclass_is_captured_only_if_its_user_asks_for_it(stand_in):
    class Smooth(SAC):
        def actor_losses(self, batch, update):
            return super().actor_losses(batch, update) | {"size": update.policy_action.square().mean()}

    ((eager, _),) = traces(partial(learner, Smooth), offline, steps=14)
    assert not stand_in
    ((replayed, _),) = traces(partial(learner, Smooth, backend="cuda_graph"), offline, steps=14)
    assert len(stand_in) == 2
    assert_alike(replayed, eager)
