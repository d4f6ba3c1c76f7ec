"""Running the same fit on both paths, and comparing all that it leaves behind."""

from functools import cache
from unittest import mock

import lightning
import numpy as np
import torch

from lightning_sac import SAC, ReplayBuffer, ReplayDataModule
from tests.toys import IDLE, fit, weights

PLAIN = {"norm": "none", "unit_norm": False}
EPS = 1e-2
"""Some gradients are zero but for rounding, such as a bias before a batch norm. With its usual epsilon, Adam
would blow their noise up to whole steps."""


def learner(cls=SAC, **settings):
    """Odd widths, and outputs and rates large enough for every term to show."""
    common = {"output_init": None, "lr": 5e-3}
    groups = {
        "actor": common | {"hidden": [9, 19]},
        "critic": common | {"hidden": [17, 11]},
        "temperature": {"initial": 0.3},
    }
    return cls(**settings | {name: group | settings.get(name, {}) for name, group in groups.items()})


@cache
def transitions():
    rng, buffer = np.random.default_rng(0), ReplayBuffer(90)
    states = rng.normal(size=(91, 4)) * [1, 3, 0.1, 1] + [0, 2, 0, -1]
    for row in range(90):
        action = rng.uniform([-1, -3], [5, 1])
        buffer.add(states[row], action, rng.normal(), states[row + 1], row % 10 == 4, row % 10 == 9)
    return buffer


def offline(**options):
    return ReplayDataModule(transitions(), **{"batch_size": 21} | options)


class Trace(lightning.Callback):
    """The state and the figures after each update. Forked ranks leave theirs in files."""

    def __init__(self, eps=EPS):
        self.eps, self.steps, self.fast = eps, [], set()

    def on_train_start(self, trainer, pl_module):
        for optimizer in trainer.optimizers:
            for group in optimizer.param_groups:
                group["eps"] = self.eps

    def on_train_batch_end(self, trainer, pl_module, *_):
        self.fast.add(pl_module._run.backend.name != "eager")
        last_metrics = {
            name: torch.as_tensor(value).float().clone() for name, value in pl_module.last_metrics.items()
        }
        self.steps.append(state_of(trainer) | {"latest": last_metrics})

    def on_train_end(self, trainer, pl_module):
        logged = {name: value for name, value in trainer.callback_metrics.items() if "second" not in name}
        self.steps.append(state_of(trainer) | {"logged": logged})
        if trainer.world_size > 1:
            torch.save((self.steps, self.fast), f"trace{trainer.global_rank}.pt")


def state_of(trainer):
    model = trainer.lightning_module
    names = {parameter: name for name, parameter in model.named_parameters()}
    optimizers = [
        {
            names[parameter]: {key: value.to("cpu", copy=True) for key, value in state.items()}
            for parameter, state in optimizer.state.items()
        }
        for optimizer in trainer.optimizers
    ]
    with mock.patch.object(model, "get_extra_state", dict):  # Describing it takes longer than an update.
        return {"weights": weights(model), "adam": optimizers, "step": torch.tensor(trainer.global_step)}


def traces(model, data, steps=6, callbacks=(), eps=EPS, **options):
    """Each rank's `(steps, paths taken)`. `model` and `data` are callables, run under a fixed seed."""
    torch.manual_seed(0)
    trace, options = Trace(eps), {"log_every_n_steps": 2, "limit_val_batches": 0} | options
    fit(model(), data(), steps=steps, callbacks=[trace, *callbacks], **options)
    if options.get("devices", 1) == 1:
        return [(trace.steps, trace.fast)]
    return [torch.load(f"trace{rank}.pt") for rank in range(options["devices"])]


def assert_paths_agree(settings, data=offline, **options):
    fast, eager = (
        traces(lambda on=on: learner(**settings, backend=on), data, **options) for on in ("auto", "eager")
    )
    for (ours, our_path), (theirs, their_path) in zip(fast, eager, strict=True):
        assert (our_path, their_path) == ({True}, {False})
        assert_alike(ours, theirs)
    return fast


def assert_alike(ours, theirs, name=""):
    """Nested tensors agree to a small part of each tensor's largest value."""
    if isinstance(theirs, torch.Tensor):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), name
        floor = 1e-12 if name.endswith("exp_avg_sq") else 2e-6
        ours, theirs = ours.cpu().numpy(), theirs.cpu().numpy()
        assert abs(ours - theirs).max() <= floor + 3e-4 * abs(theirs).max(), name
        return
    ours, theirs = (dict(enumerate(side)) if isinstance(side, list) else side for side in (ours, theirs))
    assert ours.keys() == theirs.keys(), name
    for key in theirs.keys() - {IDLE}:
        assert_alike(ours[key], theirs[key], f"{name}/{key}")
