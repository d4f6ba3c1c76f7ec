"""Real processes over gloo. Most are forked, which spares them the imports."""

import os
import signal
from functools import partial
from pathlib import Path

import lightning
import pytest
import torch
from gymnasium import spaces
from lightning.pytorch.strategies import ModelParallelStrategy

from lightning_sac import SAC, Policy, ReplayDataModule, TrainingError, UsageError
from lightning_sac.algorithm.update import Draws, Update
from lightning_sac.callbacks import Checkpoints
from lightning_sac.core.batch import concatenate
from lightning_sac.training.trainers import refuse_unsupported
from tests.toys import (
    IDLE,
    Counter,
    Delayed,
    Sampled,
    Spot,
    differing,
    fit,
    logs,
    online,
    step_of,
    tiny,
    tiny_settings,
    trainer,
    weights,
    write_indices,
)

TWO = {"devices": 2, "strategy": "ddp_notebook"}
UNEQUAL = {0: range(50), 1: range(50, 80), 2: range(80, 90)}
LAST = "checkpoints/last.ckpt"


class Report(lightning.Callback):
    """Each rank writes down how it ended."""

    def __init__(self):
        self.batches, self.states = [], []

    def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
        self.batches.append(batch)
        self.states.append(weights(pl_module) if batch_idx < 12 else None)

    def on_fit_end(self, trainer, pl_module):
        data = trainer.datamodule
        drawn = torch.cat([batch.observation["observation"].flatten(1)[:, 0] for batch in self.batches])
        report = {
            "weights": weights(pl_module),
            "states": self.states,
            "rows": set(drawn.tolist()),
            "drawn": drawn,
            "share": pl_module.ranks.share,
            "kept": data._offline and len(data._offline.storage.actions),
            "replay": data.env and [step["action"][0].item() for step in data.replay],
            "noise": pl_module._run.draw(1, 0).noise,
            "metrics": dict(trainer.callback_metrics),
        }
        torch.save(report, f"rank{trainer.global_rank}.pt")


def run(model, data, root=None, steps=10, ckpt_path=None, callbacks=(), **options):
    options = TWO | options
    fit(model, data, root, steps, ckpt_path, callbacks=[Report(), *callbacks], **options)
    return [torch.load(f"rank{rank}.pt") for rank in range(options["devices"])]


def clients(tmp_path, train=UNEQUAL, **options):
    folder = write_indices(tmp_path / "splits", train=train, val={0: range(90, 101), 5: range(101, 104)})
    return ReplayDataModule(logs(), index_dir=folder, **{"batch_size": 8} | options)


def test_after_two_epochs_on_unequal_clients_both_ranks_and_the_parent_hold_the_same_model(tmp_path):
    model = tiny(
        encoder={"class_path": "tests.toys.OwnEncoder"},
        critic={"dropout": 0.1},
        normalization={"default": "running"},
    )
    first, second = run(model, clients(tmp_path, updates_per_epoch=20, batch_size=40), tmp_path, 40)
    for other in (second["weights"], weights(model), weights(tmp_path / LAST)):
        assert not differing(first["weights"], other)
    assert (first["rows"], second["rows"]) == (set(range(50)), set(range(50, 90)))
    assert (first["kept"], second["kept"]) == (50 + 11 + 3, 40)
    assert not torch.equal(first["noise"], second["noise"])
    assert model.agent.normalizer.parts[0].center[0].item() == pytest.approx(44.5, abs=4)
    alone = trainer().validate(model, datamodule=clients(tmp_path), verbose=False)[0]
    assert alone["val/client_5/rows"] == 3
    assert {name: first["metrics"][name].item() for name in alone} == pytest.approx(alone, rel=1e-4)


@pytest.mark.usefixtures("brief_guide")
def test_in_a_mixed_run_every_row_has_the_weight_that_it_has_on_one_rank(tmp_path):
    env = partial(Sampled, spaces.Box(-9, -5, (3,)))
    data = clients(tmp_path, {0: range(72), 1: range(72, 80)}, env=env, random_steps=6, batch_size=64)
    weighted = [
        report["share"] * torch.histogram(report["drawn"], torch.tensor([-9.0, 0, 72, 80])).hist / (20 * 64)
        for report in run(tiny(), data, steps=20, limit_val_batches=0)
    ]
    # Half of the weight is online, evenly over the ranks. The clients share the other half by size.
    assert torch.cat(weighted).tolist() == pytest.approx([0.25, 0.45, 0, 0.25, 0, 0.05], abs=0.003)


class Recorded(SAC):
    def update_networks(self, batch, update):
        torch.save((batch, update.draws.noise, weights(self)), f"update{self.global_rank}.pt")
        super().update_networks(batch, update)


class Joined(SAC):
    copies = (1, 1)

    def update_networks(self, batch, update):
        parts = [
            torch.load(f"update{r}.pt", weights_only=False) for r in (0, 1) for _ in range(self.copies[r])
        ]
        self.load_state_dict(parts[0][2], strict=False)
        batch, draws = (
            concatenate([part[0] for part in parts]),
            Draws(torch.cat([part[1] for part in parts], 1)),
        )
        super().update_networks(
            batch, Update(self.agent, batch, self.settings.discount, draws, self._run.step)
        )


@pytest.mark.parametrize(("norm", "cut", "copies"), [("layer", 60, (3, 1)), ("batch", 40, (1, 1))])
def test_one_update_on_two_ranks_equals_one_on_the_joined_batch(tmp_path, norm, cut, copies):
    settings = tiny_settings(actor={"norm": norm}, critic={"norm": norm, "gradient_clip": 0.01})
    settings["base"] = {
        "kind": "none"
    }  # A base learns outside `update_networks`, so not on the joined batch.
    data = partial(clients, tmp_path, {0: range(cut), 1: range(cut, 80)})
    first, _ = run(Recorded(**settings), data(), tmp_path, steps=1, sync_batchnorm=norm == "batch")
    joined = Joined(**settings)
    joined.copies = copies
    alone = fit(joined, data(), steps=1)
    torch.testing.assert_close(first["weights"] | {IDLE: 0}, weights(joined) | {IDLE: 0}, rtol=0, atol=1e-5)
    # Adam's first step shows only the gradient's sign, and its moments show the rest.
    for saved, optimizer in zip(
        torch.load(tmp_path / LAST)["optimizer_states"], alone.optimizers, strict=True
    ):
        torch.testing.assert_close(saved["state"], optimizer.state_dict()["state"], rtol=1e-3, atol=1e-8)


@pytest.mark.usefixtures("brief_guide")
@pytest.mark.parametrize(
    ("data", "settings", "options"),
    [
        (lambda tmp: clients(tmp, {0: [3]}), {}, {}),
        (
            lambda tmp: clients(tmp, {0: range(60), 1: [70]}, sampling={"clients": "equal"}),
            {},
            {"devices": 3},
        ),
        (
            lambda tmp: clients(tmp, env=partial(Sampled, spaces.Box(-9, -5, (3,))), random_steps=6),
            {},
            {"precision": "64-true"},
        ),
        (
            lambda _: ReplayDataModule(
                env=Spot, random_steps=9, batch_size=4, eval_episodes=1, updates_per_epoch=5
            ),
            {"encoder": {"channels": 2}},
            {"precision": "bf16-mixed"},
        ),
    ],
    ids=["one row", "three ranks", "mixed", "online camera"],
)
def test_every_mode_finishes_with_equal_ranks(tmp_path, data, settings, options):
    first, *others = run(tiny(**settings), data(tmp_path), **options)
    assert differing(first["states"][0], first["weights"])
    for other in others:
        assert not differing(first["weights"], other["weights"])
        assert not set(first["replay"] or ()) & set(other["replay"] or ())


@pytest.mark.usefixtures("forked_python")
def test_each_episode_counts_once_and_spawned_ranks_give_the_parent_its_model(tmp_path):
    model, data = (
        tiny(),
        partial(
            ReplayDataModule,
            env=Delayed,
            random_steps=10,
            eval_episodes=5,
            batch_size=4,
            updates_per_epoch=10,
        ),
    )
    first, _ = run(model, data(), tmp_path, strategy="ddp_spawn")
    alone = trainer().validate(model, datamodule=data(), verbose=False)[0]
    assert first["metrics"]["val/return"].item() == pytest.approx(alone["val/return"], abs=1e-6)
    assert first["metrics"]["train/env_steps"] == 30
    assert Policy.load(tmp_path / LAST)([0.6, 0, 0]) == pytest.approx(model([0.6, 0, 0]).numpy(), abs=1e-6)
    assert Policy.load(tmp_path / LAST)([0.6, 0, 0]) == model.to_policy()([0.6, 0, 0])


class CountCollectives(lightning.Callback):
    def __init__(self):
        self.counts = []

    def on_train_batch_start(self, trainer, *_):
        self.counts.append(torch.distributed.group.WORLD._get_sequence_number_for_group())
        torch.save(self.counts, f"counts{trainer.global_rank}.pt")


@pytest.mark.parametrize(("every", "expected"), [(None, [2, 3, 2, 3, 2, 3]), (3, [0, 2, 0, 0, 2, 0])])
def test_there_is_one_collective_for_each_optimizer_step_or_two_for_a_round(tmp_path, every, expected):
    """The base has an optimizer too."""
    run(tiny(federation={"every": every}), clients(tmp_path), tmp_path, callbacks=[CountCollectives()])
    assert torch.tensor(torch.load("counts0.pt")).diff()[1:7].tolist() == expected


def test_federated_ranks_drift_apart_and_meet_at_the_average_weighted_by_size(tmp_path):
    data = partial(clients, tmp_path, {0: range(60), 1: range(60, 80)})
    never, rounds, pulled = (
        torch.manual_seed(0) and run(tiny(federation=federation), data(), steps=9)
        for federation in ({"every": 100}, {"every": 4}, {"every": 100, "proximal": 1e3})
    )
    apart = [
        bool(differing(*states)) for states in zip(rounds[0]["states"], rounds[1]["states"], strict=True)
    ]
    assert apart == [step % 4 != 0 for step in range(9)]
    for name, value in rounds[0]["states"][4].items():
        torch.testing.assert_close(
            value, 0.75 * never[0]["states"][4][name] + 0.25 * never[1]["states"][4][name]
        )
    assert not differing(rounds[0]["weights"], rounds[1]["weights"])
    name = "agent.critic.mlp.output.weight"
    drifts = [(ranks[0]["states"][8][name] - ranks[0]["states"][0][name]).norm() for ranks in (pulled, never)]
    assert drifts[0] < 0.3 * drifts[1]


@pytest.mark.parametrize("every", [None, 7])
def test_24_updates_equal_12_a_resume_and_12_more(tmp_path, every):
    settings = {"critic": {"dropout": 0.1}, "federation": {"every": every, "proximal": 0.1 if every else 0}}
    whole, _ = run(tiny(**settings), clients(tmp_path), steps=24)
    torch.manual_seed(0)
    run(tiny(**settings), clients(tmp_path, updates_per_epoch=5), tmp_path, steps=12)
    resumed, _ = run(SAC(), clients(tmp_path), steps=24, ckpt_path=tmp_path / LAST)
    assert not differing(whole["weights"], resumed["weights"])


def test_resuming_on_other_numbers_of_ranks_loses_no_transition(tmp_path):
    path, before = None, []
    for stage, devices in enumerate((2, 2, 1, 3, 2)):
        data = ReplayDataModule(env=Counter, random_steps=20, batch_size=4, eval_episodes=1)
        saves = [Checkpoints(every_n_steps=3)]
        reports = run(
            tiny(),
            data,
            tmp_path / str(stage),
            7 * (stage + 1),
            path,
            saves,
            devices=devices,
            strategy="ddp_notebook",
        )
        path, held = (
            tmp_path / str(stage) / LAST,
            [action for report in reports for action in report["replay"]],
        )
        assert set(before) <= set(held)
        assert len(held) == pytest.approx((len(before) or 20) + 7 * devices, abs=devices - 1)
        assert len(held) == reports[0]["metrics"]["train/env_steps"]
        before = held


class OnRankOne(lightning.Callback):
    def __init__(self, action):
        self.action = action

    def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
        if trainer.global_step == 20 and trainer.global_rank == 1:
            self.action(batch)


class Failing(SAC):
    """Forked ranks get no `on_exception`, so the model itself notes what a failed update changed."""

    def training_step(self, batch, batch_idx):
        before = weights(self)
        try:
            super().training_step(batch, batch_idx)
        except TrainingError:
            Path(f"changed{self.global_rank}").write_text(str(differing(before, weights(self))))
            torch.distributed.barrier()  # The launcher ends the other rank as soon as one has failed.
            raise


@pytest.mark.parametrize(
    ("action", "message", "saved"),
    [
        (
            lambda batch: batch.reward.fill_(torch.nan),
            "critic loss or its gradient was not finite on rank 1",
            15,
        ),
        (lambda _: os.kill(os.getpid(), signal.SIGKILL), "SIGKILL|lost contact", 15),
        (lambda _: os.kill(os.getpid(), signal.SIGTERM), "exit code 143", 32),
    ],
    ids=["nan", "killed", "terminated"],
)
def test_trouble_on_one_rank_ends_the_job_with_its_cause_and_it_resumes(tmp_path, action, message, saved):
    callbacks = [OnRankOne(action), Checkpoints(every_n_steps=15 if saved == 15 else None)]
    with pytest.raises(Exception, match=message):
        run(Failing(**tiny_settings()), clients(tmp_path), tmp_path, 10_000, callbacks=callbacks)
    if "finite" in message:
        assert [Path(f"changed{rank}").read_text() for rank in (0, 1)] == ["[]", "[]"]
    assert torch.load(tmp_path / LAST)["global_step"] == saved
    first, _ = run(SAC(), clients(tmp_path), steps=saved + 2, ckpt_path=tmp_path / LAST)
    assert all(value.isfinite().all() for value in first["weights"].values())


def test_a_strategy_that_shards_is_refused():
    with pytest.raises(UsageError, match="ModelParallelStrategy is not supported"):
        refuse_unsupported(trainer(strategy=ModelParallelStrategy()))
    with pytest.raises(UsageError, match="16-mixed is not supported: its one loss scaler"):
        refuse_unsupported(trainer(plugins=lightning.pytorch.plugins.MixedPrecision("16-mixed", "cpu")))


class Cores(lightning.Callback):
    def on_train_batch_end(self, *_):
        self.during = os.sched_getaffinity(0)

    def on_fit_end(self, trainer, pl_module):
        torch.save((self.during, os.sched_getaffinity(0)), f"cores{trainer.global_rank}.pt")


@pytest.mark.skipif(
    not hasattr(os, "SCHED_BATCH") or len(os.sched_getaffinity(0)) < 2, reason="needs Linux and two cores"
)
def test_ranks_that_fill_the_cores_keep_to_their_own_while_they_train(tmp_path):
    everything = os.sched_getaffinity(0)
    first, second = sorted(everything)[:2]
    os.sched_setaffinity(0, {first, second})
    try:
        run(tiny(), clients(tmp_path), steps=2, callbacks=[Cores()])
    finally:
        os.sched_setaffinity(0, everything)
    found = [torch.load(f"cores{rank}.pt") for rank in (0, 1)]
    assert found == [({first}, {first, second}), ({second}, {first, second})]


def fails_on_rank_one():
    return Counter(fail_at=30 if os.environ["LOCAL_RANK"] == "1" else None)


def test_when_one_ranks_environment_fails_all_ranks_save_and_name_the_cause(tmp_path):
    with pytest.raises(Exception, match=r"On rank 1: .*the robot is gone"):
        run(tiny(), online(fails_on_rank_one, random_steps=20), tmp_path, 1000, limit_val_batches=0)
    assert step_of(tmp_path / LAST) == 32
    reports = run(SAC(), online(random_steps=20), steps=33, ckpt_path=tmp_path / LAST)
    assert [len(report["replay"]) for report in reports] == [43, 43]


class SkewedClock(lightning.Callback):
    """Only rank 1 finds that it is time to validate."""

    def on_train_batch_end(self, trainer, *_):
        if (trainer.global_step, trainer.global_rank) == (5, 1):
            trainer._last_val_time -= 3600

    def on_validation_end(self, trainer, pl_module):
        with open(f"validated{trainer.global_rank}", "a") as file:
            print(trainer.global_step, file=file)


def test_ranks_validate_by_time_together():
    timed = {"val_check_interval": "00:00:30:00", "check_val_every_n_epoch": None, "num_sanity_val_steps": 0}
    run(tiny(), online(), callbacks=[SkewedClock()], **timed)
    assert [Path(f"validated{rank}").read_text() for rank in (0, 1)] == ["5\n", "5\n"]
