"""Any DataLoader, a LightningCLI of the user's own, and presets in Python."""

import sys
from collections import namedtuple

import numpy as np
import pytest
import torch
from gymnasium import spaces
from lightning.pytorch.cli import LightningCLI
from torch.utils.data import DataLoader, IterableDataset

from lightning_sac import SAC, DataSpec, GraphEncoder, Policy, ReplayDataModule, UsageError, presets
from lightning_sac.cli import main
from tests.algorithm.test_hooks import WithHead
from tests.toys import differing, fit, last, logs, tiny, trainer, unit_box, weights

SPEC = DataSpec.from_spaces(spaces.Box(-200, 200, (3,)), unit_box(2))
Step = namedtuple("Step", "done next_state reward action state")


def as_tuple(step):
    state, next_state = (step[name]["observation"] for name in ("observation", "next_observation"))
    return state, step["action"], step["reward"], next_state, step["terminated"]


SPELLINGS = {
    "tuple": as_tuple,
    "lists and numbers": lambda step: [value.tolist() for value in as_tuple(step)],
    "named tuple": lambda step: Step(*reversed(as_tuple(step))),
    "columns": lambda step: (
        step | {"reward": step["reward"][None], "terminated": step["terminated"].float()[None]}
    ),
}


def trained(items, steps=5, root=None, batch_size=16, validation=None, options=None, **settings):
    torch.manual_seed(0)
    model, options = (
        tiny(spec=SPEC, **settings),
        {"limit_val_batches": 1.0 if validation else 0} | (options or {}),
    )
    trainer(root, steps, **options).fit(model, DataLoader(items, batch_size=batch_size), validation)
    return model


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_spelling_of_a_transition_trains_alike(spelling):
    expected, model = trained(logs()), trained([SPELLINGS[spelling](step) for step in logs()])
    assert differing(weights(tiny(spec=SPEC).agent.critic), weights(model.agent.critic))
    assert not differing(weights(expected), weights(model))


def test_values_come_out_in_the_units_of_large_rewards():
    state = np.zeros(3, np.float32)
    items = [
        (state, action, -300.0, state, False) for action in np.random.default_rng(0).uniform(-1, 1, (64, 2))
    ]
    critic = {"lr": 0.02, "tau": 0.5, "entropy_backup": False, "norm": "none"}
    model = trained(items, 150, critic=critic, discount=0.5)
    assert model.q_values(state, [0, 0]).tolist() == pytest.approx([-600, -600], rel=0.05)


def test_it_validates_saves_resumes_and_takes_a_last_batch_of_one_row(tmp_path):
    validation = DataLoader(logs(2), batch_size=7)
    model = trained(logs(), 18, tmp_path, batch_size=7, validation=validation)
    held_out = logs(2).recording()
    q = model.q_values(held_out.observations["observation"][:20], held_out.actions).mean()
    assert model.trainer.callback_metrics["val/q"] == pytest.approx(q.item(), rel=1e-4)
    assert Policy.load(last(model.trainer))([1, 2, 3]) == pytest.approx(model([1, 2, 3]).numpy(), abs=1e-6)
    run, resumed = trainer(steps=36, limit_val_batches=0), SAC(spec=SPEC)
    run.fit(resumed, DataLoader(logs(), batch_size=7), ckpt_path=last(model.trainer))
    assert not differing(weights(resumed), weights(trained(logs(), 36, batch_size=7)))


def test_two_ranks_share_the_loader_and_the_parent_gets_the_model(tmp_path):
    model = trained(logs(), root=tmp_path, options={"devices": 2, "strategy": "ddp_notebook"})
    assert not differing(weights(model), weights(tmp_path / "checkpoints/last.ckpt"))


def test_a_stream_counts_as_online_and_other_data_as_logs():
    class Stream(IterableDataset):
        def __iter__(self):
            return iter(logs())

    assert [trained(items).settings.base.kind for items in (Stream(), logs())] == ["none", "gaussian"]


def test_mistakes_are_named():
    with pytest.raises(UsageError, match=r"DataSpec\.from_spaces"):
        trainer().fit(tiny(), DataLoader(logs(), batch_size=4))
    with pytest.raises(UsageError, match=r"action has the shape \(16, 1\); expected \(16, 2\)"):
        trained([step | {"action": step["action"][:1]} for step in logs()])
    with pytest.warns(UserWarning, match="n_step applies to a ReplayDataModule"):
        trained(logs(), n_step=3)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("subclass_mode", [False, True])
def test_a_lightning_cli_of_your_own_fits_and_tests(subclass_mode, monkeypatch, tmp_path):
    subcommands = LightningCLI.subcommands()

    def cli(command, *arguments):
        named = [f"--model={WithHead.__module__}.WithHead"] if subclass_mode else []
        common = [
            "--data.env=Pendulum-v1",
            "--data.random_steps=9",
            "--data.eval_episodes=1",
            "--data.gym.max_episode_steps=7",
            "--trainer.accelerator=cpu",
        ]
        monkeypatch.setattr(sys, "argv", ["train.py", command, *named, *common, *arguments])
        # Building the other subcommands' parsers would take half of the time.
        monkeypatch.setattr(LightningCLI, "subcommands", lambda _: {command: subcommands[command]})
        cls = SAC if subclass_mode else WithHead
        return LightningCLI(cls, ReplayDataModule, subclass_mode_model=subclass_mode)

    first = cli("fit", "--model.width=3", "--model.critic.hidden=[5]", "--trainer.max_steps=3")
    tested = cli("test", f"--ckpt_path={last(first.trainer)}")
    assert not differing(weights(first.model), weights(tested.model))
    assert tested.trainer.callback_metrics["test/episode_length"] == 7
    assert WithHead.load_from_checkpoint(last(first.trainer)).head[0].out_features == 3

    resume = "fit", f"--ckpt_path={last(first.trainer)}", "--trainer.max_steps=4"
    resumed = cli(*resume, "--model.critic.lr=0.0123", "--model.discount=0.5", "--model.width=3")
    assert resumed.trainer.optimizers[0].param_groups[0]["lr"] == 0.0123
    assert (resumed.model.settings.discount, resumed.model.settings.critic.hidden) == (0.5, [5])
    with pytest.raises(ValueError, match="replaces your width=4 with the checkpoint's 3"):
        cli(*resume, "--model.width=4")


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("name", presets.names())
def test_a_preset_in_python_has_the_settings_that_it_has_on_the_command_line(name, monkeypatch):
    made = []
    monkeypatch.setattr("lightning.Trainer.fit", lambda _, **given: made.append(given))
    source, value = ("dataset", "owner/logs") if name == "plant" else ("env", "Hopper-v5")
    main(
        [
            "fit",
            "--config",
            name,
            f"--data.{source}={value}",
            "--data.batch_size=9",
            "--trainer.accelerator=cpu",
        ]
    )
    model, data = presets.load(name, **{source: value}, batch_size=9)
    assert (model.hparams, data.hparams) == (made[0]["model"].hparams, made[0]["datamodule"].hparams)


def test_a_preset_brings_its_callbacks_and_names_its_trainer_options(caplog):
    with caplog.at_level("WARNING", "lightning_sac.presets"):
        model, data = presets.load("points", model={"critic": {"hidden": [4]}}, random_steps=16, batch_size=4)
    assert "also sets {'max_steps': 8000}" in caplog.text
    run = fit(model, data, steps=1, limit_val_batches=0)
    assert (model.settings.critic.hidden, model.settings.critic.tau) == ([4], 0.03)
    assert [callback.key for callback in run.callbacks if isinstance(callback, GraphEncoder)] == ["points"]
    assert isinstance(presets.load("sac", model_class=WithHead)[0], WithHead)
    with pytest.raises(UsageError, match="Did you mean droq"):
        presets.load("drq")
