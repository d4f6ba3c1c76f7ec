"""The backend `compiled`. Generating C++ is slow, so here the traced graphs run on torch's operators."""

import logging
import math
import os
import warnings
from functools import partial
from pathlib import Path

import lightning
import pytest
import torch

from examples.lagrangian import Lagrangian
from lightning_sac import SAC, LossTerm, ReplayDataModule, TrainingError
from lightning_sac.training import compat
from lightning_sac.training.backends import choice, compiler
from tests.test_examples import offline as costly_logs
from tests.toys import Spot, differing, fit, last, seeded_fit, weights
from tests.training.backends.pairs import PLAIN, assert_alike, learner, offline, traces
from tests.training.backends.test_cpu_kernels import Meddler

pytestmark = pytest.mark.filterwarnings("ignore:No gradient has reached")
SMALL = PLAIN | {"hidden": []}


def small(cls=SAC, **settings):
    """Tracing takes time for each operator and each kind of update, so this has few of both."""
    groups = {"actor": SMALL | {"delay": 1}, "critic": SMALL | {"bins": None}}
    return learner(cls, **groups | {"offline": {"cloning": 0.0}, "base": {"kind": "none"}} | settings)


class Cooling(SAC):
    """Both steps, with next to nothing to trace. For tests of what happens around the graphs."""

    def update_networks(self, batch, update):
        size = (update.reward + torch.randn_like(update.reward)).square().mean()
        update.minimize("critic", [{"bias": size * (self.agent.critic.mlp.output.bias - 1).square().sum()}])
        update.minimize("actor", [{"heat": size * self.agent.temperature()}])


class Forms(lightning.Callback):
    def __init__(self):
        self.seen = []

    def on_train_batch_end(self, trainer, model, *_):
        self.seen.append(model._run.backend.form)


@pytest.fixture(autouse=True)
def graphs(monkeypatch):
    """Those that would have gone to the code generator."""

    def generate(graph, inputs, **options):
        made.append(graph)
        return graph.forward

    made = []
    # With pytest's handler on this logger, the tracer would write out every tensor and every graph.
    monkeypatch.setattr(logging.getLogger("torch.__trace"), "handlers", [])
    monkeypatch.setattr(compat, "inductor", lambda: generate)
    return made


def forms_of_a_run_like_eager(model, data=offline, steps=4, callbacks=(), **options):
    forms = Forms()
    compiled = traces(partial(model, backend="compiled"), data, steps, [*callbacks, forms], **options)
    eager = traces(partial(model, backend="eager"), data, steps, callbacks, **options)
    for (ours, _), (theirs, _) in zip(compiled, eager, strict=True):
        assert_alike(ours, theirs)
    return forms.seen


class Noisy(LossTerm):
    def actor_losses(self, batch, update):
        return {"distance": (update.policy_action - torch.randn_like(update.action)).square().mean()}


def test_a_subclass_with_a_term_and_three_optimizers_runs_whole_as_it_does_eagerly(graphs):
    networks = {"actor": {"hidden": [5]}, "critic": {"hidden": [7], "gradient_clip": 0.1}}
    model = partial(learner, Lagrangian, cost_limit=-1, losses=[Noisy], offline={"cloning": 0.0}, **networks)
    assert forms_of_a_run_like_eager(model, costly_logs, steps=5) == ["waiting", *4 * ["whole"]]
    critics, _, critics_before_actor, _, _ = graphs
    assert critics.code == critics_before_actor.code  # So the second is found in the cache.


def test_two_ranks_train_as_they_do_eagerly():
    forms_of_a_run_like_eager(partial(small, Cooling), steps=3, devices=2, strategy="ddp_notebook")
    first, second = (torch.load(f"trace{rank}.pt")[0][-1]["weights"] for rank in range(2))
    assert not differing(first, second)


def test_with_a_camera_it_updates_and_explores_as_it_does_eagerly(graphs):
    def data():
        return ReplayDataModule(env=Spot, random_steps=6, batch_size=4)

    model = partial(small, encoder={"channels": 2, "latent": 4}, camera={"shift": 1})
    assert forms_of_a_run_like_eager(model, data, steps=4)[-1] == "whole"
    assert len(graphs) == 4  # The critics, the actor, the targets, and exploration.


class Scheduled(Cooling):
    weight, calls = 0.3, 0

    def update_networks(self, batch, update):
        self.calls += 1
        self.weight *= 0.9
        weight = self.weight + self.global_step / 10
        update.log("weight", weight)
        update.log("calls", self.calls)
        update.reward = weight * update.reward
        super().update_networks(batch, update)


def test_numbers_that_change_and_side_effects_need_only_one_more_graph(graphs):
    assert forms_of_a_run_like_eager(partial(small, Scheduled), steps=9)[-1] == "whole"
    assert len(graphs) == 2 * 3


class Logging(SAC):
    def actor_losses(self, batch, update):
        self.log("largest", update.policy_q.max())
        return super().actor_losses(batch, update)


def test_self_log_runs_between_graphs(graphs):
    assert forms_of_a_run_like_eager(partial(small, Logging))[-1] == "pieces"
    assert max(len(graph.graph.nodes) for graph in graphs) > 30


class Early(SAC):
    def update_networks(self, batch, update):
        size = self.agent.temperature().square()
        update.minimize("critic", [{"bias": self.agent.critic.mlp.output.bias.sum()}])
        update.minimize("actor", [{"size": size}])


def test_a_gradient_from_before_the_critics_step_is_kept():
    assert forms_of_a_run_like_eager(partial(small, Early))[-1] != "whole"


class Watching(SAC):
    def update_networks(self, batch, update):
        update.minimize("actor", [{"size": self.agent.temperature().square()}])
        update.log("slope", self.agent.temperature.log_value.grad)


def test_a_gradient_that_is_read_after_a_step_is_that_steps():
    assert forms_of_a_run_like_eager(partial(small, Watching), steps=3)[-1] == "pieces"


class Count(lightning.Callback):
    backward_passes = 0

    def on_after_backward(self, *_):
        self.backward_passes += 1


def test_lightnings_hooks_are_called():
    count = Count()
    assert forms_of_a_run_like_eager(partial(small, Cooling), steps=3, callbacks=[count])[-1] == "pieces"
    assert count.backward_passes == 2 * 3 * 2  # In both runs, at each update and in each phase.


def test_a_hook_that_is_added_in_mid_run_takes_effect():
    def add_hook(run, model, _):
        model.agent.temperature.register_forward_hook(lambda *call: 2 * call[2])

    forms = forms_of_a_run_like_eager(partial(small, Cooling), steps=6, callbacks=[Meddler(add_hook)])
    assert (forms[1], forms[-1]) == ("whole", "pieces")


class Hooking(SAC):
    def critic_losses(self, batch, update):
        update.prediction.register_hook(lambda gradient: -gradient)
        return super().critic_losses(batch, update)


def test_an_update_that_hooks_its_tensors_runs_eagerly(graphs):
    with pytest.warns(UserWarning, match="could not be compiled: the update registers hooks"):
        forms_of_a_run_like_eager(partial(small, Hooking))
    assert not graphs


def test_it_does_so_from_the_first_update_after_a_resume(tmp_path, graphs):
    model = partial(small, Hooking, backend="compiled")
    seeded_fit(model, offline(), steps=1, root=tmp_path)
    with pytest.warns(UserWarning, match="the update registers hooks"):
        seeded_fit(model, offline(), steps=2, ckpt_path=tmp_path / "checkpoints/last.ckpt")
    assert not graphs


def test_a_loaders_short_last_batch_is_not_the_one_that_is_compiled(monkeypatch):
    class Shortening(Cooling):
        def training_step(self, batch, batch_idx):
            rows = 3 if self.global_step == 2 else None
            batch = compat.tree_map_only(torch.Tensor, lambda tensor: tensor[:rows], batch)
            super().training_step(batch, batch_idx)

    monkeypatch.setattr(choice, "WORTH_COMPILING", 2)
    seeded_fit(partial(small, Shortening), offline(), steps=5, callbacks=[forms := Forms()])
    assert forms.seen == [*4 * ["waiting"], "whole"]


class Restless(SAC):
    def update_networks(self, batch, update):
        update.log("length", update.reward.new_ones(()) * len(f"{'x' * self.global_step}"))


def test_code_that_needs_a_graph_for_each_update_soon_runs_eagerly(graphs):
    with pytest.warns(UserWarning, match="could not be compiled"):
        assert forms_of_a_run_like_eager(partial(small, Restless), steps=9)[-1] == "eager"
    assert len(graphs) <= compiler.TRACING["recompile_limit"]


def test_without_a_compiler_it_gives_way_and_says_so_once(monkeypatch):
    def broken(*_, **__):
        raise torch._inductor.exc.InvalidCxxCompiler

    monkeypatch.setattr(compat, "inductor", lambda: broken)
    with pytest.warns(UserWarning, match=r"could not be compiled: No working C\+\+") as caught:
        assert forms_of_a_run_like_eager(partial(small, Cooling))[1:] == 3 * ["eager"]
    assert sum("compiled" in str(warning.message) for warning in caught) == 1


@pytest.mark.parametrize("target", [(compat, "inductor"), (torch, "compile")])
def test_no_failure_of_the_compiler_ends_a_run_or_warns_under_auto(target, monkeypatch, caplog):
    def broken(*_, **__):
        raise OSError("Disk quota exceeded")

    monkeypatch.setattr(*target, broken)
    monkeypatch.setattr(choice, "WORTH_COMPILING", 1)
    with caplog.at_level("INFO", "lightning_sac.fast"), warnings.catch_warnings():
        warnings.filterwarnings("error", ".*could not be compiled")
        auto = seeded_fit(partial(small, Cooling), offline(), steps=3)
    assert caplog.text.count("could not be compiled") == 1
    eager = seeded_fit(partial(small, Cooling, backend="eager"), offline(), steps=3)
    assert not differing(weights(auto), weights(eager))


def test_auto_leaves_alone_what_the_user_has_compiled():
    model = seeded_fit(partial(small, backend="eager"), offline(), steps=1)
    assert choice.gains_by_compiling(model)
    model.agent.critic.compile(backend="eager")
    assert not choice.gains_by_compiling(model)


def test_a_failure_after_the_critics_step_does_not_repeat_that_step(monkeypatch, graphs):
    def generate(graph, inputs, **options):
        graphs.append(graph)
        if len(graphs) > 1:
            raise RuntimeError("The disk is full")
        return graph.forward

    monkeypatch.setattr(compat, "inductor", lambda: generate)
    with pytest.warns(UserWarning, match="could not be compiled: The disk is full"):
        run = fit(small(Cooling, backend="compiled"), offline(), steps=3, limit_val_batches=0)
    assert {int(state["step"]) for each in run.optimizers for state in each.state.values()} == {3}


def test_a_loss_that_is_not_finite_changes_no_weight():
    class Spoil(lightning.Callback):
        def on_train_batch_start(self, trainer, model, batch, _):
            if trainer.global_step == 2:
                self.before = weights(model)
                batch.reward[0] = math.nan

    model, spoil = small(Cooling, backend="compiled"), Spoil()
    with pytest.raises(TrainingError, match="critic loss or its gradient was not finite by update 3"):
        fit(model, offline(), steps=4, callbacks=[spoil], limit_val_batches=0)
    assert not differing(spoil.before, weights(model))


def test_auto_compiles_from_a_fixed_update_also_after_a_resume(monkeypatch, tmp_path, graphs, caplog):
    monkeypatch.setattr(choice, "WORTH_COMPILING", 3)
    model, first, second = partial(small, Cooling), Forms(), Forms()
    with caplog.at_level("INFO", "lightning_sac.fast"):
        seeded_fit(model, offline(), steps=2, root=tmp_path)
    assert "Backend: eager, and compiled from update 3 (cpu_kernels declined" in caplog.text
    assert not graphs
    whole = seeded_fit(model, offline(), steps=5, root=tmp_path / "whole", callbacks=[first])
    checkpoint = tmp_path / "checkpoints/last.ckpt"
    resumed = seeded_fit(model, offline(), steps=5, ckpt_path=checkpoint, callbacks=[second])
    assert first.seen == [*3 * ["waiting"], *2 * ["whole"]]
    assert second.seen == first.seen[2:]
    assert not differing(weights(whole), weights(resumed))
    seeded_fit(model, offline(), steps=6, ckpt_path=last(whole.trainer), callbacks=[third := Forms()])
    assert third.seen == ["whole"]


def test_the_cache_is_in_the_users_folder_or_else_beside_our_others(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv(compiler.CACHE_VARIABLE, "chosen")
    compiler.keep_cache_on_disk()
    assert os.environ[compiler.CACHE_VARIABLE] == "chosen"
    monkeypatch.setenv(compiler.CACHE_VARIABLE, compiler.default_cache_dir())
    compiler.keep_cache_on_disk()
    assert Path(os.environ[compiler.CACHE_VARIABLE]).parent == tmp_path / "lightning_sac/compiled"


def test_another_kind_of_cpu_has_another_cache(monkeypatch):
    folders = set()
    for name in ("znver4", "icelake-server"):
        monkeypatch.delenv(compiler.CACHE_VARIABLE, raising=False)
        monkeypatch.setattr(compiler.binding, "get_host_cpu_name", partial(str, name))
        compiler.keep_cache_on_disk()
        folders.add(os.environ[compiler.CACHE_VARIABLE])
    assert len(folders) == 2
