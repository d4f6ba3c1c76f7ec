"""Which runs the fast path can take over. It must know every part of the model, or it declines."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from lightning_sac.networks.actor import Actor
from lightning_sac.networks.agent import Agent
from lightning_sac.networks.behavior import BehaviorModel
from lightning_sac.networks.critic import CategoricalCritic, Critic
from lightning_sac.networks.encoders.camera import CameraEncoder
from lightning_sac.networks.encoders.joint import Concatenate, JointEncoder
from lightning_sac.networks.ensemble import (
    EnsembleBatchNorm,
    EnsembleLayerNorm,
    EnsembleLinear,
    EnsembleRMSNorm,
)
from lightning_sac.networks.mlp import ACTIVATIONS, MLP, HiddenLayer, ResidualBlock
from lightning_sac.networks.normalizers import (
    ActionScaler,
    Affine,
    ObservationNormalizer,
    OneHot,
    RewardScale,
    RunningNormalizer,
)
from lightning_sac.networks.temperature import Temperature
from lightning_sac.training.optimization import OptimizerStep

DERIVED = {
    *(Agent, Actor, BehaviorModel, Critic, CategoricalCritic, Temperature, Concatenate),
    *(ObservationNormalizer, Affine, RunningNormalizer, ActionScaler, RewardScale),
    *(MLP, HiddenLayer, EnsembleLinear, EnsembleBatchNorm, EnsembleLayerNorm, nn.ReLU, nn.ModuleList),
}
"""The modules whose derivatives the CPU's path knows."""
STATIC = {
    *(*DERIVED, *ACTIVATIONS.values(), ResidualBlock, EnsembleRMSNorm, OneHot),
    *(JointEncoder, CameraEncoder, nn.Sequential, nn.Linear, nn.LayerNorm, nn.Conv2d, nn.Flatten),
}
"""The modules whose work does not depend on the data, so that a CUDA graph can replay it."""
REPLACED_METHODS = ("_update", "_critic_loss", "_backup", "_actor_losses")
MODULE_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


def reason_to_decline(
    learner: Any, reference: type, descents: Sequence[OptimizerStep], device: str
) -> str | None:
    """Why this run needs the eager update, or None. `reference` is the class whose update is reproduced."""
    agent, settings = learner.agent, learner.settings
    modules, known = list(agent.modules()), DERIVED if device == "cpu" else STATIC
    unknown = sorted({type(module).__name__ for module in modules if type(module) not in known})
    weights = list(nn.ModuleList([agent.actor, agent.critic, agent.behavior]).parameters())
    reasons = {
        "fast is off": not settings.fast,
        "the device is neither a CPU nor CUDA": device not in ("cpu", "cuda"),
        f"the networks have {', '.join(unknown)}": unknown,
        "batch statistics span ranks": any(hasattr(m, "ranks") and m.ranks.count > 1 for m in modules),
        "part of a network is frozen": not all(w.requires_grad for w in weights)
        or not all(module.training for module in modules),
        "the update is overridden": any(_overrides(learner, reference, name) for name in REPLACED_METHODS),
        "a network has hooks": any(map(_hooked, modules)) or any(w._backward_hooks for w in weights),
        "an optimizer is customised": not all(map(_plain_adam, descents)),
        "the model is compiled": learner._compiler_ctx or any(m._compiled_call_impl for m in modules),
        "anomaly detection is on": torch.is_anomaly_enabled(),
    }
    if device == "cpu":
        reasons |= {
            "the precision is not 32": learner.trainer.precision != "32-true",
            "the networks have dropout": settings.actor.dropout or settings.critic.dropout,
            "there is a CQL penalty": settings.offline.cql,
            "a batch norm has its own momentum": any("momentum" in vars(module) for module in modules),
        }
    else:
        hooks = (owner.on_before_optimizer_step for owner in (learner, *learner.trainer.callbacks))
        reasons |= {
            "DDP wraps the model": learner.trainer.strategy.model is not learner,
            "a hook wants the gradients": not all(hook.__module__.startswith("lightning.") for hook in hooks),
        }
    return next((reason for reason, applies in reasons.items() if applies), None)


def _overrides(learner: Any, reference: type, name: str) -> bool:
    return getattr(getattr(learner, name), "__func__", None) is not getattr(reference, name)


def _hooked(module: nn.Module) -> bool:
    hooks = (getattr(module, name) or getattr(nn.modules.module, f"_global{name}") for name in MODULE_HOOKS)
    return "forward" in vars(module) or any(hooks)


def _plain_adam(descent: OptimizerStep) -> bool:
    optimizer = descent.optimizer
    return (
        type(descent) is OptimizerStep
        and type(optimizer) is torch.optim.Adam
        and "step" not in vars(optimizer)
        and not (optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks)
        and not any(group[key] for group in optimizer.param_groups for key in ("weight_decay", "amsgrad"))
    )
