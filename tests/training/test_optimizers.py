"""Optimizers, schedulers and their hooks work as in any LightningModule."""

from functools import partial

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import LearningRateMonitor
from lightning.pytorch.loggers import CSVLogger
from torch import nn
from torch.optim import SGD, lr_scheduler

from lightning_sac import SAC, ReplayDataModule, TrainingError, UsageError
from lightning_sac.training import rates
from tests.toys import differing, fit, last, logs, online, seeded_fit, tiny, tiny_settings, weights

OUTPUT = "agent.critic.mlp.output.weight"
BACKENDS = pytest.mark.parametrize("backend", ["auto", "eager"])


def run(cls=SAC, steps=6, options=None, **settings):
    return seeded_fit(partial(cls, **tiny_settings(**settings)), steps=steps, **options or {})


class Watch(lightning.Callback):
    """The critics' learning rate and output weights as each update ends."""

    def __init__(self):
        self.rates, self.weights = [], []

    def on_train_batch_end(self, trainer, pl_module, *_):
        self.rates.append(trainer.optimizers[0].param_groups[0]["lr"])
        self.weights.append(weights(pl_module)[OUTPUT])


def test_one_optimizer_of_your_own_takes_a_plain_gradient_step_in_each_phase():
    class Plain(SAC):
        def configure_optimizers(self):
            return SGD([p for p in self.parameters() if p.requires_grad], lr=0.5)

        def on_before_optimizer_step(self, optimizer):
            for name, parameter in self.named_parameters():
                if parameter.grad is not None and "output" in name:
                    assert name not in expected
                    expected[name] = parameter.detach() - 0.5 * parameter.grad

    expected = {}
    model = run(Plain, steps=1)
    assert {name.split(".")[1] for name in expected} == {"critic", "actor"}
    torch.testing.assert_close({name: weights(model)[name] for name in expected}, expected)
    assert model.trainer.global_step == 1


def test_adamw_from_the_settings_decays_the_weights():
    adamw = {"class_path": "torch.optim.AdamW", "init_args": {"weight_decay": 50.0}}
    plain, decayed = (run(critic={"optimizer": optimizer}, steps=1) for optimizer in (None, adamw))
    name = "agent.critic.mlp.layers.0.norm.weight"
    torch.testing.assert_close(
        weights(plain)[name] - weights(decayed)[name], torch.full((2, 1, 8), 50 * 2e-3)
    )


@pytest.mark.parametrize(
    ("critic", "message"),
    [
        ({"optimizer": {"class_path": SGD, "init_args": {"lr": 0.1}}, "lr": 0.2}, "critic.lr and .* differ"),
        ({"optimizer": SGD, "betas": [0.5, 0.9]}, "SGD takes no critic.betas"),
        ({"optimizer": {"class_path": SGD, "init_args": {"momentun": 0.1}}}, "momentun"),
        ({"optimizer": "torch.nn.Linear"}, "not a subclass of Optimizer"),
        ({"optimizer": torch.optim.LBFGS}, "LBFGS needs"),
    ],
)
def test_an_optimizer_that_cannot_do_as_asked_is_refused(critic, message):
    with pytest.raises(UsageError, match=message):
        run(critic=critic)


def test_a_loss_that_is_not_finite_changes_nothing_under_any_optimizer():
    class Spoiled(SAC):
        def td_target(self, batch, update):
            self.before = weights(self)
            return super().td_target(batch, update) * (torch.nan if self.global_step == 2 else 1)

    model = Spoiled(**tiny_settings(critic={"optimizer": SGD, "norm": "none"}, actor={"optimizer": SGD}))
    with pytest.raises(TrainingError, match=r"critic loss .* by update 3"):
        fit(model, ReplayDataModule(logs()))
    assert not differing(model.before, weights(model))


class Third(SAC):
    """It steps a third optimizer itself, in Lightning's usual way."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.value = nn.Parameter(torch.zeros(()))

    def configure_optimizers(self):
        return [*super().configure_optimizers(), SGD([self.value], lr=1.0)]

    def training_step(self, batch, batch_idx):
        super().training_step(batch, batch_idx)
        optimizer = self.optimizers()[2]
        optimizer.zero_grad()
        self.manual_backward(-self.value * (1 + 2 * self.global_rank))
        optimizer.step()


@pytest.mark.filterwarnings("error::UserWarning:lightning_sac")
@pytest.mark.parametrize(("devices", "slope"), [(1, 1), (2, 2)])
def test_a_third_optimizer_steps_on_the_ranks_mean_and_global_step_counts_updates(devices, slope, tmp_path):
    options = {"devices": devices, "strategy": "ddp_notebook" if devices > 1 else "auto", "root": tmp_path}
    assert run(Third, steps=7, options=options).value.item() == pytest.approx(7 * slope)
    assert torch.load(tmp_path / "checkpoints/last.ckpt")["global_step"] == 7


def test_a_training_step_all_of_your_own_counts_as_one_update():
    class Own(SAC):
        def training_step(self, batch, batch_idx):
            calls.append(batch_idx)
            for optimizer in self.optimizers():
                optimizer.step()

    calls = []
    assert run(Own, steps=5).trainer.global_step == len(calls) == 5


class Halving(SAC):
    interval = "step"

    def configure_optimizers(self):
        optimizers = super().configure_optimizers()
        return optimizers, [
            {"scheduler": lr_scheduler.StepLR(optimizers[0], 1, 0.5), "interval": self.interval}
        ]


class SelfStepped(Halving):
    def training_step(self, batch, batch_idx):
        super().training_step(batch, batch_idx)
        self.lr_schedulers().step()


class ByEpoch(Halving):
    interval = "epoch"


@BACKENDS
@pytest.mark.filterwarnings("error::UserWarning:torch.optim")
@pytest.mark.parametrize(
    ("cls", "halvings"),
    [(Halving, [0, 1, 2, 3, 4]), (SelfStepped, [1, 2, 3, 4, 5]), (ByEpoch, [0, 0, 1, 1, 2])],
)
def test_a_scheduler_steps_once_at_its_interval(cls, halvings, backend):
    data, watch = ReplayDataModule(logs(), updates_per_epoch=2), Watch()
    fit(cls(**tiny_settings(backend=backend)), data, steps=5, callbacks=[watch])
    assert watch.rates == pytest.approx([2e-3 / 2**n for n in halvings])


@pytest.mark.parametrize("stops", [[3], [4], [2, 3, 4, 6]])
def test_a_resume_counts_each_epoch_once(stops, tmp_path):
    watch, path = Watch(), None
    for steps in (*stops, 10):
        data = ReplayDataModule(logs(), updates_per_epoch=3)
        trainer = fit(ByEpoch(**tiny_settings()), data, tmp_path, steps, ckpt_path=path, callbacks=[watch])
        path = last(trainer)
    assert watch.rates == pytest.approx([2e-3 / 2 ** (step // 3) for step in range(10)])


def test_a_scheduler_that_never_stepped_is_pointed_out():
    with pytest.warns(UserWarning, match='StepLR never stepped. Give it "interval": "step"'):
        run(ByEpoch)


def test_the_learning_rate_monitor_logs_the_rates_that_are_used(tmp_path):
    monitor, logger = LearningRateMonitor("step"), CSVLogger(tmp_path)
    options = {"callbacks": [monitor], "logger": logger, "log_every_n_steps": 1}
    run(steps=4, options=options, schedule={"updates": 4, "final_factor": 0})
    assert monitor.lrs["lr-Adam"] == pytest.approx([2e-3, 1.5e-3, 1e-3, 0.5e-3])


class SetRate(lightning.Callback):
    def __init__(self, rate, at=2):
        self.rate, self.at = rate, at

    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == self.at:
            trainer.optimizers[0].param_groups[0]["lr"] = self.rate


@BACKENDS
def test_a_rate_that_a_callback_sets_is_used_and_stays_over_a_resume(backend, tmp_path):
    watch = Watch()
    path = last(
        run(steps=4, options={"callbacks": [SetRate(0.0), watch], "root": tmp_path}, backend=backend).trainer
    )
    fit(SAC(), ReplayDataModule(logs()), steps=6, ckpt_path=path, callbacks=[watch])
    assert [torch.equal(watch.weights[1], later) for later in watch.weights] == [False] + [True] * 5


def test_the_schedule_goes_on_from_a_rate_that_a_callback_sets():
    watch = Watch()
    run(steps=4, options={"callbacks": [SetRate(0.5), watch]}, schedule={"updates": 4, "final_factor": 0})
    assert watch.rates == pytest.approx([2e-3, 1.5e-3, 0.5, 0.25])


class OwnAdam(SAC):
    def configure_optimizers(self):
        return super().configure_optimizers()


def online_rates(model, **options):
    fit(model, online(), **{"steps": 7, "limit_val_batches": 0} | options, callbacks=[watch := Watch()])
    return watch.rates


def test_online_the_default_rates_are_held_and_then_fall_as_one_over_the_updates(monkeypatch, tmp_path):
    monkeypatch.setattr(rates, "HOLD", 2)
    model, expected = tiny(schedule={"final_factor": 0.45}), [2e-3] * 3 + [4e-3 / 3, 1e-3, 9e-4, 9e-4]
    assert online_rates(model, root=tmp_path, steps=4) == pytest.approx(expected[:4])
    assert online_rates(SAC(), ckpt_path=last(model.trainer)) == pytest.approx(expected[4:])


@pytest.mark.parametrize(
    "model",
    [
        partial(tiny, actor={"lr": 1e-3}),
        partial(tiny, critic={"optimizer": "torch.optim.AdamW"}),
        partial(OwnAdam, **tiny_settings()),
    ],
)
def test_the_rates_fall_whatever_the_optimizer(model, monkeypatch):
    monkeypatch.setattr(rates, "HOLD", 2)
    assert online_rates(model(), steps=5) == pytest.approx([2e-3] * 3 + [4e-3 / 3, 1e-3])


def test_without_a_schedule_the_rates_stay_constant(monkeypatch):
    monkeypatch.setattr(rates, "HOLD", 2)
    assert online_rates(tiny(schedule={"updates": None})) == [2e-3] * 7


def test_offline_the_default_rates_stay_constant(monkeypatch):
    monkeypatch.setattr(rates, "HOLD", 2)
    run(options={"callbacks": [watch := Watch()]})
    assert watch.rates == [2e-3] * 6


def test_on_resume_a_changed_option_of_an_optimizer_is_applied_or_refused(tmp_path):
    def adamw(decay):
        return {"class_path": "torch.optim.AdamW", "init_args": {"weight_decay": decay}}

    path = last(run(Halving, 3, {"root": tmp_path}, critic={"optimizer": adamw(0.1)}).trainer)
    model = Halving(critic={"optimizer": adamw(0.3), "lr": 8e-3})
    group = fit(model, ReplayDataModule(logs()), steps=4, ckpt_path=path).optimizers[0].param_groups[0]
    assert (group["weight_decay"], group["lr"]) == (0.3, pytest.approx(8e-3 / 2**3))
    with pytest.raises(UsageError, match="optimizer is AdamW, whose state SGD cannot take"):
        fit(Halving(critic={"optimizer": SGD}), ReplayDataModule(logs()), steps=4, ckpt_path=path)


def test_a_checkpoint_whose_optimizer_lacked_a_subclass_parameter_resumes(tmp_path):
    class Later(SAC):
        def __init__(self, learns=False, **kwargs):
            super().__init__(**kwargs)
            self.value = nn.Parameter(torch.zeros(()), requires_grad=learns)

        def critic_losses(self, batch, update):
            return super().critic_losses(batch, update) | (
                {"rise": -self.value} if self.value.requires_grad else {}
            )

    path = last(run(Later, 3, {"root": tmp_path}).trainer)
    fit(model := Later(learns=True), ReplayDataModule(logs()), steps=5, ckpt_path=path)
    assert model.value.item() == pytest.approx(2 * 2e-3)


HOOKS = ["on_before_zero_grad", "on_before_backward", "on_after_backward", "on_before_optimizer_step"]
MODULE_HOOKS = ["optimizer_zero_grad", "backward", "configure_gradient_clipping", "optimizer_step"]


@pytest.fixture(scope="module")
def unhooked_weights():
    return weights(run(steps=4, backend="eager"))


@pytest.mark.parametrize(
    ("owner", "hook"),
    [*((lightning.Callback, hook) for hook in HOOKS), *((SAC, h) for h in HOOKS + MODULE_HOOKS)],
)
def test_each_hook_runs_once_for_each_phase(owner, hook, unhooked_weights):
    def counting(self, *arguments, **options):
        calls.append(hook)
        return getattr(owner, hook)(self, *arguments, **options)

    calls, cls = [], type("Own", (owner,), {hook: counting})
    model = run(cls, 4) if owner is SAC else run(steps=4, options={"callbacks": [cls()]})
    assert len(calls) == 4 + 2
    assert not differing(weights(model), unhooked_weights)


@pytest.mark.parametrize("hook", ["on_after_backward", "on_before_optimizer_step"])
def test_a_hook_can_change_the_gradients(hook):
    def erase(self, trainer, pl_module, *_):
        pl_module.agent.critic.mlp.output.weight.grad.zero_()

    watch = Watch()
    run(options={"callbacks": [type("Erase", (lightning.Callback,), {hook: erase})(), watch]})
    assert torch.equal(watch.weights[0], watch.weights[-1])


def test_hooks_that_do_not_call_super_break_nothing(tmp_path):
    events = "fit_start train_start train_end save_checkpoint load_checkpoint validation_epoch_end"
    quiet = type("Quiet", (SAC,), {f"on_{event}": lambda *_: None for event in events.split()})
    data = partial(ReplayDataModule, logs(), batch_size=16)
    fit(resumed := quiet(), data(), steps=9, ckpt_path=last(run(quiet, 4, {"root": tmp_path}).trainer))
    assert not differing(weights(resumed), weights(run(steps=9)))
    assert "val/td_error" in resumed.trainer.validate(resumed, datamodule=data(), verbose=False)[0]


@pytest.mark.parametrize("length", [1e4, 10_000 / 3, "auto", None])
def test_the_length_of_a_schedule_is_stored_as_it_was_given(length, tmp_path):
    fit(model := tiny(schedule={"updates": length}), online(), tmp_path, steps=2, limit_val_batches=0)
    assert SAC.load_from_checkpoint(last(model.trainer)).settings.schedule.updates == length


@pytest.mark.parametrize("length", [0, -1, "linear"])
def test_a_schedule_needs_a_length(length):
    with pytest.raises(UsageError, match="updates must be positive, auto or None"):
        SAC(schedule={"updates": length})
