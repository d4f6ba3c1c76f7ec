"""The fast update against the eager one, through the real Trainer."""

from functools import partial, reduce

import lightning
import numpy as np
import pytest
import torch
from gymnasium import spaces
from lightning_utilities import apply_to_collection

from lightning_sac import SAC, ReplayDataModule, TrainingError
from lightning_sac.core.options import merge
from lightning_sac.data import PrioritizedSampler
from tests.toys import Sampled, differing, fit, last, weights, write_indices
from tests.training.backends.pairs import (
    PLAIN,
    assert_alike,
    assert_paths_agree,
    learner,
    offline,
    state_of,
    traces,
)

TEXTBOOK = {
    "actor": PLAIN | {"delay": 1, "soft_bounds": False, "log_std_bounds": [-20, 2]},
    "critic": PLAIN | {"bins": None, "scale_rewards": False},
    "normalization": {"default": "none"},
}
VARIANTS = {
    "batch norms": {"actor": {"norm": "batch"}, "critic": {"norm": "batch", "bins": 11, "tau": 0.2}},
    "layer norm in the critic": {"actor": {"norm": "none"}, "critic": {"norm": "layer", "tau": 0.2}},
    "layer norm in the actor": {"actor": {"norm": "layer"}, "critic": {"norm": "none", "tau": 0.2}},
    "batch norm in the critic": {"actor": {"norm": "none"}, "critic": {"norm": "batch", "tau": 0.2}},
    "scalar critic": {"critic": {"bins": None}},
    "one critic": {"critic": {"num_critics": 1, "bins": None}},
    "subset": {"critic": {"num_critics": 5, "target_subset": 2}, "actor": {"q_reduction": "mean"}},
    "scalar subset": {"critic": {"num_critics": 3, "target_subset": 1, "bins": None}},
    "no hidden layer": {"actor": {"hidden": []}, "critic": {"hidden": []}},
    "no hidden layer or norm": {"actor": PLAIN | {"hidden": []}, "critic": PLAIN | {"hidden": []}},
    "deep": {"actor": {"hidden": [7, 7, 7], "unit_norm": False}, "critic": {"hidden": [6, 40, 6, 6]}},
    "clamped deviation": {"actor": {"soft_bounds": False, "log_std_bounds": [-0.3, 0.2]}},
    "no squash": {"actor": {"squash": False}},
    "no squash, soft bounds": {"actor": {"squash": False, "soft_bounds": True}},
    "fixed deviation": {"actor": {"std": 0.4}},
    "n-step": {"n_step": 3, "discount": 0.8},
    "narrow support": {"critic": {"bins": 2, "support": 0.5}},
    "clipping": {"actor": {"gradient_clip": 0.02}, "critic": {"gradient_clip": 0.5}},
    "idle clipping": {"actor": {"gradient_clip": 1e3}, "critic": {"gradient_clip": 1e3}},
    "schedule": {"schedule": {"updates": 4, "shape": "cosine"}, "critic": {"betas": [0.5, 0.9]}},
    "delay": {"actor": {"delay": 3}, "temperature": {"lr": 0.1, "target_entropy": 1.0}},
    "fixed temperature": {"temperature": {"learn": False}, "critic": {"entropy_backup": False, "tau": 1}},
    "proximal": {"federation": {"every": 4, "proximal": 3.0}},
    "plain SAC": {"offline": {"cloning": 0}},
    "fixed cloning": {"offline": {"cloning": 2.0}, "actor": {"q_reduction": "mean", "squash": False}},
    "strong adaptive cloning": {"offline": {"cloning": 2.0, "adaptive": True}, "actor": {"std": 0.4}},
    "activations": {
        "actor": {"activation": "silu", "final_activation": "tanh"},
        "critic": {"activation": "elu", "final_activation": "relu"},
    },
    "running": {"normalization": {"default": "running"}},
}


TOGETHER = [
    ("batch norms", "scalar critic", "fixed deviation", "delay"),
    ("batch norms", "subset", "no squash", "schedule", "activations"),
    ("layer norm in the critic", "one critic", "clamped deviation", "n-step"),
    ("layer norm in the critic", "narrow support", "strong adaptive cloning"),
    ("layer norm in the actor", "scalar subset", "fixed temperature", "activations"),
    ("layer norm in the actor", "clipping", "fixed cloning"),
    ("batch norm in the critic", "scalar critic", "deep", "idle clipping"),
    ("batch norm in the critic", "no squash, soft bounds", "running"),
    ("no hidden layer", "proximal"),
    ("no hidden layer or norm", "plain SAC"),
]
"""Variants of different parts of the update share a pair of runs."""


@pytest.mark.parametrize("variants", TOGETHER, ids=" + ".join)
def test_each_setting_agrees(variants):
    assert {name for names in TOGETHER for name in names} == VARIANTS.keys()
    assert_paths_agree(reduce(merge, [VARIANTS[name] for name in variants]))


def test_fading_cloning_agrees():
    mixed = partial(
        offline, env=lambda: Sampled(spaces.Box(-9, 9, (4,)), spaces.Box(-3, 5, (2,))), random_steps=4
    )
    assert_paths_agree({"offline": {"cloning": 2.0, "adaptive": True, "fade_steps": 8}}, mixed)


def test_textbook_settings_agree_with_adams_own_epsilon():
    assert_paths_agree(TEXTBOOK, eps=1e-8)


@pytest.mark.parametrize("settings", [{}, {"actor": {"squash": False, "norm": "layer"}}])
def test_online_both_paths_take_the_same_actions(settings):
    observations = spaces.Dict(arm=spaces.Box(-9, 5, (2, 2)), grip=spaces.Box(0, 4, (3,), np.int64))
    low, high = np.float32([[0, -3], [2, -1]]), np.float32([[5, 1], [2, 1]])
    env, made = partial(Sampled, observations, spaces.Box(low, high)), []

    def data():
        made.append(ReplayDataModule(env=env, num_envs=2, random_steps=20, batch_size=16))
        return made[-1]

    assert_paths_agree(settings, data, steps=18)
    fast, eager = (torch.from_numpy(data.replay.recording().actions) for data in made)
    assert len(fast) == 38
    assert_alike(fast, eager)


MIXED = spaces.Tuple([spaces.Discrete(3, start=1), spaces.Box(-3, 5, (2,))])
CHOICES = {
    "one": (spaces.Discrete(3), {}),
    "more than are considered": (spaces.Discrete(20), VARIANTS["fixed temperature"]),
    "many elements": (spaces.MultiDiscrete([2, 3] * 5), VARIANTS["scalar critic"]),
    "beside continuous values": (MIXED, {}),
    "with the minimum": (MIXED, merge(VARIANTS["proximal"], {"actor": {"q_reduction": "min"}})),
}


@pytest.mark.parametrize("case", CHOICES)
def test_discrete_actions_and_observations_agree(case):
    (actions, settings), made = CHOICES[case], []
    observations = spaces.Dict(a=spaces.Box(-9, 5, (3,)), b=spaces.Discrete(4), c=spaces.Box(0, 1, (2,)))

    def data():
        made.append(
            ReplayDataModule(env=partial(Sampled, observations, actions), random_steps=20, batch_size=16)
        )
        return made[-1]

    assert_paths_agree(settings, data)
    assert_alike(*(torch.from_numpy(data.replay.recording().actions) for data in made))


@pytest.mark.parametrize("settings", [{}, VARIANTS["scalar critic"]], ids=["categorical", "scalar"])
def test_prioritised_replay_gets_the_same_priorities(settings):
    made = []

    def data():
        made.append(PrioritizedSampler(alpha=1, beta=1))
        return offline(sampler=made[-1])

    assert_paths_agree(settings, data)
    fast, eager = ([table["priorities"] for table in sampler.state_dict().values()] for sampler in made)
    assert len(eager[0].unique()) > 20
    assert_alike(fast, eager)


class Meddler(lightning.Callback):
    def __init__(self, action, at=2):
        self.action, self.at = action, at

    def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
        if trainer.global_step == self.at:
            self.before = state_of(trainer)
            self.action(trainer, pl_module, batch)


def new_memory(trainer, model, batch):
    for parameter in model.agent.actor.parameters():
        parameter.data = parameter.data * 0.5


def outlier(trainer, model, batch):
    batch.next_observation["observation"][0] = 1e3


@pytest.mark.parametrize("action", [new_memory, outlier, lambda run, *_: run.optimizers[0].state.clear()])
def test_what_a_callback_changes_is_followed(action):
    assert_paths_agree({"normalization": {"default": "running"}}, steps=4, callbacks=[Meddler(action)])


def test_batches_may_change_size():
    class Shrinking(ReplayDataModule):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            rows = slice(21 - self.trainer.global_step)
            return apply_to_collection(batch, torch.Tensor, lambda column: column[rows])

    assert_paths_agree({}, lambda: Shrinking(offline().dataset, batch_size=21), steps=3)


@pytest.mark.parametrize("settings", [{}, TEXTBOOK], ids=["default", "textbook"])
@pytest.mark.parametrize(
    "spoil",
    [
        lambda batch: batch.reward[3].fill_(torch.nan),
        lambda batch: batch.observation["observation"][3].fill_(torch.inf),
        lambda batch: batch.next_observation["observation"][3].fill_(torch.nan),
    ],
    ids=["reward", "observation", "next"],
)
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_a_batch_that_is_not_finite_changes_nothing(settings, spoil):
    messages = []
    for backend in ("auto", "eager"):
        model, meddler = learner(**settings, backend=backend), Meddler(lambda _, __, batch: spoil(batch))
        with pytest.raises(TrainingError, match="The critic loss") as error:
            fit(model, offline(), callbacks=[meddler])
        after = state_of(model.trainer) | {"step": meddler.before["step"]}
        torch.testing.assert_close(after, meddler.before, rtol=0, atol=0)
        messages.append(str(error.value))
    assert messages[0] == messages[1]


@pytest.mark.parametrize("backend", ["auto", "eager"])
def test_an_actor_loss_that_is_not_finite_leaves_the_actor_and_the_targets(backend):
    model = learner(backend=backend)
    meddler = Meddler(lambda *_: setattr(model.agent.temperature, "target_entropy", float("inf")))
    with pytest.raises(TrainingError, match="The actor loss"):
        fit(model, offline(), callbacks=[meddler])
    changed = differing(meddler.before["weights"], weights(model))
    assert {name.split(".")[1] for name in changed} == {"critic"}


def test_a_resumed_run_is_exact(tmp_path):
    whole = learner()
    torch.manual_seed(0)
    fit(whole, offline(), steps=20)
    torch.manual_seed(0)
    half, resumed = fit(learner(), offline(), tmp_path, steps=9), SAC()
    assert fit(resumed, offline(), steps=20, ckpt_path=last(half)).global_step == 20
    assert not differing(weights(whole), weights(resumed))


@pytest.mark.parametrize(("backend", "other"), [("auto", "eager"), ("eager", "auto")])
def test_a_checkpoint_of_one_path_resumes_on_the_other(tmp_path, backend, other):
    ((whole, _),) = traces(partial(learner, backend=backend), offline)
    traces(partial(learner, backend=backend), offline, steps=3, root=tmp_path)
    path = tmp_path / "checkpoints/last.ckpt"
    ((resumed, paths),) = traces(partial(SAC, backend=other), offline, ckpt_path=path)
    assert paths == {other == "auto"}
    assert_alike(resumed[-1], whole[-1])


@pytest.mark.parametrize("federation", [{}, {"every": 4, "proximal": 3.0}], ids=["ddp", "federated"])
def test_two_ranks_with_unequal_shares_agree(tmp_path, federation):
    folder = write_indices(tmp_path / "splits", train={0: range(70), 1: range(70, 90)})
    settings = {"federation": federation, "critic": {"gradient_clip": 0.5}}
    (first, _), (second, _) = assert_paths_agree(
        settings, partial(offline, index_dir=folder), steps=8, devices=2, strategy="ddp_notebook"
    )
    assert not differing(first[-1]["weights"], second[-1]["weights"])
