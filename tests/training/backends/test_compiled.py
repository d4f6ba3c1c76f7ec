"""The backend `compiled`. Generating C++ is slow, so here the traced graphs run on torch's operators."""

from functools import partial

import lightning
import pytest
import torch

from lightning_sac import SAC, LossTerm
from lightning_sac.training import compat
from tests.training.backends.pairs import assert_alike, learner, offline, traces


class Small(LossTerm):
    def actor_losses(self, batch, update):
        return {"size": update.policy_action.square().mean()}


class Late(SAC):
    def td_target(self, batch, update):
        return super().td_target(batch, update) if update.trains_actor else update.reward


class Count(lightning.Callback):
    backward_passes = 0

    def on_after_backward(self, *_):
        self.backward_passes += 1


@pytest.fixture(autouse=True)
def _fresh_cache():
    torch.compiler.reset()


def test_a_subclass_with_a_term_and_a_hook_runs_compiled_as_it_does_eagerly(monkeypatch):
    def compiler(graph, inputs, **options):
        graphs.append(len(graph.graph.nodes))
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    graphs, count, model = [], Count(), partial(learner, Late, losses=[Small])
    monkeypatch.setattr(compat, "inductor", lambda: compiler)
    ((compiled, _),) = traces(partial(model, backend="compiled"), offline, callbacks=[count])
    ((eager, _),) = traces(partial(model, backend="eager"), offline)
    assert_alike(compiled, eager)
    assert count.backward_passes == 6 + 3
    assert sum(nodes > 50 for nodes in graphs) >= 3  # The critics' phase in two forms, and the actor's.


def test_without_a_compiler_it_gives_way_and_says_so(monkeypatch):
    def broken(*_, **__):
        raise RuntimeError("No working C++ compiler found")

    monkeypatch.setattr(compat, "inductor", lambda: broken)
    with pytest.warns(UserWarning, match=r"could not be compiled: No working C\+\+"):
        ((compiled, _),) = traces(partial(learner, backend="compiled"), offline, steps=1)
    assert_alike(compiled, traces(partial(learner, backend="eager"), offline, steps=1)[0][0])
