"""One update, through the real Trainer."""

import lightning
import pytest
import torch

from lightning_sac import SAC, ReplayBuffer, ReplayDataModule, TrainingError, UsageError
from lightning_sac.settings import ScheduleSettings
from lightning_sac.training.rates import rate_factor
from tests.algorithm.reference import Reference
from tests.toys import IDLE, Counter, Spot, differing, fit, logs, tiny, tiny_settings, weights

PLAIN = {"norm": "none", "unit_norm": False}
VARIANTS = {
    "default": {},
    "textbook": {"actor": PLAIN | {"delay": 1}, "critic": PLAIN | {"bins": None, "scale_rewards": False}},
    "fixed cloning": {"offline": {"cloning": 3.0}, "actor": PLAIN, "critic": PLAIN | {"output_init": 1.0}},
    "others": {
        "actor": {
            "norm": "layer",
            "activation": "silu",
            "q_reduction": "mean",
            "gradient_clip": 1e-3,
            "lr": 3e-4,
        },
        "critic": {
            "norm": "layer",
            "bins": None,
            "num_critics": 3,
            "entropy_backup": False,
            "gradient_clip": 0.1,
        },
        "temperature": {"initial": 0.7, "lr": 2e-2},
        "n_step": 3,
    },
}


class Checked(SAC):
    """Runs the reference beside each update."""

    reference = None

    def on_train_start(self):
        if self.agent.behavior is not None:
            self.agent.behavior.mlp.output.bias.data[..., 2:] = 0.25  # Between narrow and broad.
        super().on_train_start()

    def update_networks(self, batch, update):
        self.reference = self.reference or Reference(weights(self), self.settings)
        self.reference.update(
            batch, update.draws.noise, update.trains_actor, self._run.progress.rewards.return_peak
        )
        super().update_networks(batch, update)


def ending_both_ways():
    buffer = ReplayBuffer(120)
    for row, step in enumerate(logs()):
        values = [step[name] for name in ("observation", "action", "reward", "next_observation")]
        buffer.add(*values, row % 20 == 9, row % 20 == 19)
    return buffer


@pytest.mark.parametrize(("precision", "steps", "tolerance"), [("32-true", 1, 1e-5), ("64-true", 4, 1e-5)])
@pytest.mark.parametrize("variant", VARIANTS)
def test_updates_match_an_independent_calculation(variant, precision, steps, tolerance):
    model = Checked(**tiny_settings(**VARIANTS[variant]), base={"kind": "none"})
    data = ReplayDataModule(ending_both_ways(), batch_size=16, action_low=[-1, -3], action_high=[5, 1])
    fit(model, data, steps=steps, precision=precision)
    for name, loss in model.reference.losses.items():
        assert float(model.last_metrics[f"{name}_loss"]) == pytest.approx(loss, rel=tolerance, abs=tolerance)
    assert set(model.reference.losses) == {name[:-5] for name in model.last_metrics if name.endswith("_loss")}
    for name, value in weights(model).items():
        if name == IDLE and precision == "32-true":
            continue
        expected = model.reference.w[name.removeprefix("agent.")]
        torch.testing.assert_close(value.double(), expected, rtol=0, atol=tolerance, msg=name)


class Snapshots(lightning.Callback):
    def __init__(self):
        self.states = []

    def on_train_batch_start(self, trainer, pl_module, *_):
        self.states.append(weights(pl_module))

    def on_train_end(self, trainer, pl_module):
        self.states.append(weights(pl_module))

    def moved(self, prefix):
        pairs = zip(self.states, self.states[1:], strict=False)
        return [any(name.startswith(f"agent.{prefix}") for name in differing(*pair)) for pair in pairs]


@pytest.mark.parametrize("learn", [True, False])
def test_global_step_counts_critic_updates(learn):
    seen = Snapshots()
    run = fit(
        tiny(actor={"delay": 3}, temperature={"learn": learn}), ReplayDataModule(logs()), callbacks=[seen]
    )
    assert run.global_step == 10
    assert seen.moved("critic") == seen.moved("target_critic") == [True] * 10
    assert seen.moved("actor") == [step % 3 == 0 for step in range(10)]
    assert seen.moved("temperature") == [learn and step % 3 == 0 for step in range(10)]


@pytest.mark.parametrize("shared", [True, False])
def test_with_tau_1_the_targets_equal_their_sources_and_share_no_memory(shared):
    model = tiny(critic={"tau": 1.0}, encoder={"class_path": "tests.toys.OwnEncoder", "shared": shared})
    fit(model, ReplayDataModule(logs()), steps=3)
    agent = model.agent
    for source, target in ((agent.critic, agent.target_critic), (agent.critic_encoder, agent.target_encoder)):
        assert not differing(weights(source), weights(target))
        assert any("running_mean" in name and value.any() for name, value in weights(target).items())
        addresses = [{value.data_ptr() for value in part.state_dict().values()} for part in (source, target)]
        assert not addresses[0] & addresses[1]


@pytest.mark.parametrize("shared", [True, False])
def test_only_the_critic_trains_a_shared_encoder(shared):
    seen = Snapshots()
    model = tiny(critic={"lr": 0.0}, encoder={"encode_states": True, "shared": shared})
    fit(model, ReplayDataModule(logs()), steps=3, callbacks=[seen])
    assert any(seen.moved("actor"))
    assert any(seen.moved("encoder")) == (not shared)


def test_the_target_takes_a_random_subset_of_the_critics():
    model = tiny(critic={"num_critics": 5, "target_subset": 2})
    fit(model, ReplayDataModule(logs()), steps=2)
    subsets = {frozenset(model._run.draw(1, 0).target_critics.tolist()) for _ in range(200)}
    assert {len(subset) for subset in subsets} == {2}
    assert len(subsets) == 10


class Spoil(lightning.Callback):
    def __init__(self, step, change):
        self.step, self.change = step, change

    def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
        if trainer.global_step == self.step:
            self.before = weights(pl_module)
            self.change(batch)


@pytest.mark.parametrize("variant", ["default", "textbook"])
@pytest.mark.parametrize(
    ("column", "change"),
    [
        ("reward", lambda batch: batch.reward[:1].fill_(torch.nan)),
        (
            "next_observation.observation",
            lambda batch: batch.next_observation["observation"][:1].fill_(torch.nan),
        ),
    ],
)
def test_a_loss_that_is_not_finite_changes_nothing_and_names_its_source(tmp_path, variant, column, change):
    model, spoil = tiny(**VARIANTS[variant]), Spoil(4, change)
    with pytest.raises(TrainingError, match=f"critic loss .* update 5.* in {column}"):
        fit(model, ReplayDataModule(logs()), tmp_path, callbacks=[spoil])
    assert not differing(spoil.before, weights(model))
    assert all(value.isfinite().all() for value in weights(tmp_path / "checkpoints/last.ckpt").values())


def test_rewards_in_a_column_give_the_same_update():
    class Column(ReplayDataModule):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            return batch._replace(reward=batch.reward[:, None], terminated=batch.terminated[:, None])

    results = []
    for data in (ReplayDataModule, Column):
        torch.manual_seed(0)
        fit(model := tiny(), data(logs()), steps=2, limit_val_batches=0)
        results.append(weights(model))
    assert not differing(*results)


def test_under_bf16_every_weight_gets_a_finite_gradient_and_the_target_moves():
    model, seen = tiny(encoder={"shared": False, "channels": 4, "target": True}), Snapshots()
    data = ReplayDataModule(env=Spot, random_steps=20, batch_size=8)
    gradients = {}
    seen.on_train_batch_end = lambda *_: gradients.update(
        {n: p.grad for n, p in model.named_parameters() if p.requires_grad}
    )
    fit(model, data, steps=3, precision="bf16-mixed", callbacks=[seen])
    assert all(g is not None and g.isfinite().all() and g.any() for g in gradients.values())
    assert all(seen.moved("target_critic") + seen.moved("target_encoder"))
    assert model.last_metrics["entropy"].dtype == model.last_metrics["q"].dtype == torch.float32


@pytest.mark.parametrize(("precision", "reason"), [("16-true", "round"), ("bf16-true", "round")])
def test_a_precision_that_cannot_work_is_refused(precision, reason):
    with pytest.raises(UsageError, match=f"{precision} is not supported: .*{reason}"):
        fit(tiny(), ReplayDataModule(env=Counter), precision=precision)


def test_the_schedule_sets_every_rate_and_stays_at_its_end():
    model = tiny(
        schedule={"updates": 4, "final_factor": 0.5},
        actor={"lr": 0.02},
        temperature={"lr": 0.04},
        offline={"adaptive": True},
    )
    run = fit(model, ReplayDataModule(logs()), steps=7)
    assert [group["lr"] for optimizer in run.optimizers for group in optimizer.param_groups] == [
        1e-3,
        0.01,
        0.02,
        0.01,
    ]
    assert rate_factor(ScheduleSettings(100, 0.2), 25) == pytest.approx(0.8)
    assert rate_factor(ScheduleSettings(300, 0.0, "cosine"), 100) == pytest.approx(0.75)
