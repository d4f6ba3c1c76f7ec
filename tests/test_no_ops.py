"""A hook or a part that changes nothing gives the same weights as none, so a comparison can be trusted."""

from functools import cache

import lightning
import pytest
import torch

from lightning_sac import SAC, BatchTransform, LossTerm, ReplayDataModule, UsageError
from lightning_sac.algorithm import Update
from lightning_sac.algorithm.update import ACTOR_RESULTS, CRITIC_RESULTS, TARGET_INPUTS
from lightning_sac.data import ClientSampler
from lightning_sac.envs import Collector
from lightning_sac.networks import CategoricalHead, GaussianHead
from lightning_sac.networks.encoders import Concatenate
from lightning_sac.training import rates
from tests.tasks.support import Line
from tests.toys import differing, fit, logs, online, tiny_settings, weights

HOOKS = (
    *("update_networks", "td_target", "critic_losses", "actor_losses", "update_targets", "build_agent"),
    *("actor_parameters", "configure_optimizers", "explore", "training_step", "setup", "backward"),
    *("on_before_optimizer_step", "optimizer_step", "on_train_batch_start"),
)


def passing_on(cls, *names):
    """A subclass whose methods only call those of `cls`."""

    def method(name):
        return lambda self, *args, **kwargs: getattr(cls, name)(self, *args, **kwargs)

    return type(f"Same{cls.__name__}", (cls,), {name: method(name) for name in names})


class Identity(BatchTransform):
    def __call__(self, batch, generator):
        torch.rand(3, generator=generator)
        return batch


class Zero(LossTerm):
    def critic_losses(self, batch, update):
        return {"nothing_loss": 0 * update.q.mean()}

    def actor_losses(self, batch, update):
        return {"nought_loss": 0 * update.policy_action.mean()}


CHANGES = {
    **{hook: {"cls": passing_on(SAC, hook)} for hook in HOOKS},
    "empty term": {"model": {"losses": [LossTerm]}},
    "zero term": {"model": {"losses": [Zero()]}},
    "action head": {"model": {"actor": {"head": passing_on(GaussianHead, "sample", "mode")}}},
    "critic head": {"model": {"critic": {"head": passing_on(CategoricalHead, "target", "loss")}}},
    "encoder": {"model": {"encoder": {"class_path": passing_on(Concatenate, "forward")}}},
    "optimizer": {
        "model": {"actor": {"optimizer": torch.optim.Adam}, "critic": {"optimizer": torch.optim.Adam}}
    },
    "sampler": {"data": {"sampler": passing_on(ClientSampler, "sample", "update")}},
    "transform": {"data": {"transforms": [Identity()]}},
    "collector": {"data": {"collector": passing_on(Collector, "choose_actions")}},
    "data module": {"data_cls": passing_on(ReplayDataModule, "setup", "train_dataloader")},
    "callback": {"callbacks": [passing_on(lightning.Callback, "on_after_backward")()]},
}
TASKS = {
    "online": {"env": online().env, "random_steps": 11},
    "offline": {"dataset": logs()},
    "goals": {"env": Line, "random_steps": 13},
}
CASES = [
    *(("online", name) for name in CHANGES),
    *(("offline", name) for name in CHANGES if name != "collector"),
    *(("goals", name) for name in ("sampler", "transform", "collector", "zero term")),
]


def trained(task, cls=SAC, model=(), data=(), data_cls=ReplayDataModule, callbacks=(), steps=5):
    torch.manual_seed(0)
    Line.episodes = 0
    learner = cls(**tiny_settings(**{"backend": "eager", **dict(model)}))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(rates, "HOLD", 2)  # So the decay shows within a few updates.
        data = data_cls(batch_size=8, **TASKS[task], **dict(data))
        fit(learner, data, steps=steps, callbacks=list(callbacks), limit_val_batches=0)
    return learner


@cache
def plain(task):
    return weights(trained(task))


@pytest.mark.parametrize(("task", "change"), CASES)
def test_what_changes_nothing_gives_the_same_weights(task, change):
    assert not differing(weights(trained(task, **CHANGES[change])), plain(task))


@pytest.mark.parametrize("task", ["online", "offline"])
def test_the_comparison_sees_a_small_change(task):
    assert differing(weights(trained(task, model={"critic": {"tau": 0.0201}})), plain(task))


@pytest.mark.parametrize("rate", [2e-3, 2.001e-3])
def test_every_rate_decays_alike(rate):
    model = trained("online", model={"critic": {"lr": rate}})
    assert model.trainer.optimizers[0].param_groups[0]["lr"] == pytest.approx(rate * 2 / 4)


def test_under_a_base_the_batch_keeps_its_actions_and_the_run_says_what_the_update_holds(caplog):
    class Watcher(LossTerm):
        def critic_losses(self, batch, update):
            self.seen = batch.observation["observation"][:, 0].long(), batch.action, update.action
            return {}

    with caplog.at_level("INFO", "lightning_sac"):
        model = trained("offline", model={"losses": [Watcher()]})
    rows, action, correction = model.loss_terms[0].seen
    assert action.equal(torch.as_tensor(logs().recording().actions)[rows])
    assert not torch.allclose(correction, model.agent.action_scaler.to_unit(action), atol=1e-3)
    assert "are corrections" in caplog.text
    assert caplog.text.count("model.base.kind=gaussian") == 1


FIELDS = [name for name in Update.__annotations__ if not name.startswith("_")]


def test_a_loss_cannot_replace_any_field_of_the_update():
    class Writer(LossTerm):
        def actor_losses(self, batch, update):
            for name in FIELDS:
                with pytest.raises(UsageError, match=rf"update\.{name} has been used"):
                    setattr(update, name, getattr(update, name))
            update.note = self.tried = len(FIELDS)
            return {}

    assert trained("online", model={"losses": [Writer]}, steps=1).loss_terms[0].tried > 20


@pytest.mark.parametrize("name", TARGET_INPUTS)
def test_a_loss_cannot_change_the_targets_inputs_in_place(name):
    class Writer(LossTerm):
        def critic_losses(self, batch, update):
            getattr(update, name).mul_(2)
            return {}

    with pytest.raises(UsageError, match=rf"update\.{name} has been used.*td_target"):
        trained("online", model={"losses": [Writer]})


@pytest.mark.parametrize("name", [*CRITIC_RESULTS, "target", *ACTOR_RESULTS])
def test_a_loss_cannot_change_a_result_in_place(name):
    class Writer(LossTerm):
        def actor_losses(self, batch, update):
            if isinstance(result := getattr(update, name), dict):
                result["observation"] = 2 * result["observation"]
            else:
                result.detach().mul_(2)
            return {}

    with pytest.raises(UsageError, match=r"update\.\w+ has been used"):
        trained("online", model={"losses": [Writer]}, steps=1)


def test_td_target_cannot_change_the_next_action_nor_set_what_is_yet_to_be_computed():
    class Smoothed(SAC):
        def td_target(self, batch, update):
            update.next_action.add_(0.1)
            return super().td_target(batch, update)

    class Early(SAC):
        def update_networks(self, batch, update):
            update.next_log_prob = torch.zeros_like(update.reward)

    for cls, name in ((Smoothed, "next_action"), (Early, "next_log_prob")):
        with pytest.raises(UsageError, match=rf"update\.{name} "):
            trained("online", cls, steps=1)


@pytest.mark.parametrize("name", TARGET_INPUTS)
def test_td_target_can_replace_its_inputs(name):
    class Halved(SAC):
        def td_target(self, batch, update):
            setattr(update, name, getattr(update, name) / 2)
            return super().td_target(batch, update)

    assert differing(weights(trained("online", Halved)), plain("online"))
