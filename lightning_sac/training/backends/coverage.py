"""Which runs the backends that bypass Python can take. Each must know every part of the model."""

from typing import Any

import torch
from lightning.pytorch.plugins import DoublePrecision, MixedPrecision, Precision
from torch import nn

from lightning_sac import networks
from lightning_sac.algorithm.regularizers import (
    BehaviorCloning,
    ChoiceEntropy,
    ConservativeQ,
    PrivilegedPrediction,
)
from lightning_sac.core.batch import Batch
from lightning_sac.core.devices import can_capture
from lightning_sac.core.distributed import DistributedContext
from lightning_sac.networks import ensemble, mlp, normalizers
from lightning_sac.networks.behavior import BehaviorModel
from lightning_sac.networks.encoders.joint import Concatenate, JointEncoder
from lightning_sac.training import compat
from lightning_sac.training.optimization import PHASES, OptimizerStep
from lightning_sac.training.optimizers import held_by, trainable
from lightning_sac.training.protocols import ALGORITHM, Learner, overrides

DERIVED = {
    *(networks.Agent, networks.Actor, networks.Critic, networks.Temperature, BehaviorModel, Concatenate),
    *(networks.GaussianHead, networks.ScalarHead, networks.CategoricalHead, BehaviorCloning),
    *(normalizers.ObservationNormalizer, normalizers.Affine, normalizers.RunningNormalizer),
    normalizers.ClippedAffine,
    *(normalizers.ActionScaler, normalizers.RewardScale, mlp.MLP, mlp.HiddenLayer, nn.ReLU, nn.ModuleList),
    *(ensemble.EnsembleLinear, ensemble.EnsembleBatchNorm, ensemble.EnsembleLayerNorm),
}
"""The modules whose derivatives `cpu_kernels` knows."""
STATIC = {
    *(*DERIVED, *mlp.ACTIVATIONS.values(), mlp.ResidualBlock, ensemble.EnsembleRMSNorm, normalizers.OneHot),
    *(JointEncoder, nn.Sequential, nn.Linear, nn.LayerNorm, nn.Conv2d, ConservativeQ),
    *(networks.ChoiceHead, normalizers.ChoiceScaler, ChoiceEntropy, PrivilegedPrediction),
}
"""The modules that do the same work on every update, so that a CUDA graph can replay it."""

STEP_HOOKS = (
    *("on_before_zero_grad", "on_before_backward", "on_after_backward", "on_before_optimizer_step"),
    *("optimizer_zero_grad", "manual_backward", "backward", "configure_gradient_clipping", "optimizer_step"),
)
ADAM_VARIANTS = ("weight_decay", "amsgrad", "maximize")


def reason_to_decline(backend: str, step: OptimizerStep, batch: Batch, traced: bool = False) -> str | None:
    """What in this run `backend` would bypass, or None. The user's own code is no reason if `traced`."""
    if backend == "eager":
        return None
    if backend == "compiled":
        return _first(_for_compiled(step))
    model = step.model
    outside = set(nn.ModuleList(model.agent.untrained_parts).modules())  # They run before it.
    modules = [module for module in list(model.modules())[1:] if module not in outside]
    # A replay runs no Python. Only the user knows whether their own code does the same on every update.
    vouched = traced or model.settings.backend == "cuda_graph"
    is_known = _is_derived if backend == "cpu_kernels" else is_static
    unknown = sorted({type(module).__name__ for module in modules if not is_known(module)})
    overridden = [name for name in ALGORITHM if overrides(model, name)]
    reasons = {
        f"the model has {', '.join(unknown)}": unknown and not vouched,
        f"{', '.join(overridden)} is overridden": overridden and not vouched,
        **_listeners(step),
        **_for_compiled(step),
        "the model is compiled": any(map(compat.is_compiled, model.modules())),
    }
    reasons |= _for_kernels(step, batch, modules) if backend == "cpu_kernels" else _for_graph(step)
    return _first(reasons)


def is_static(module: nn.Module) -> bool:
    """An extension's class says so itself, with `static = True`. Its subclasses may do anything."""
    return type(module) in STATIC or "static" in vars(type(module))


def can_capture_beside(model: Learner, ranks: DistributedContext, modules: list[nn.Module]) -> bool:
    """Whether an `UpdateHook` may replay these static modules as a CUDA graph."""
    plain = type(model.agent) is networks.Agent and not any(map(compat.has_hooks, modules))
    possible = can_capture(model.device) and not _talks_through_host(model, ranks)
    return model.settings.allows_graphs and possible and plain and not torch.is_anomaly_enabled()


def gains_by_compiling(model: Learner) -> bool:
    """Not with a backbone or point sets, whose time goes into a few large operators.

    A model that the user has compiled stays as it is.
    """
    features = model.agent.spec.observations.values()
    large = model.settings.camera.backbone or any(feature.kind == "points" for feature in features)
    return not large and not any(map(compat.is_compiled, model.modules()))


def watches_steps(step: OptimizerStep) -> bool:
    """Whether anything would notice a step that did not go through Lightning."""
    return _first(_listeners(step)) is not None or compat.has_hooks(step.model)


def _is_derived(module: nn.Module) -> bool:
    """The kernels also run input steps that take arrays, and add the pull of a term's `anchors`."""
    fits = getattr(module, "takes_arrays", False) or hasattr(module, "anchors")
    return type(module) in DERIVED or (fits and is_static(module))


def _listeners(step: OptimizerStep) -> dict[str, Any]:
    model, trainer = step.model, step.model.trainer
    owners = (model, *compat.callbacks_of(trainer))
    hooks = [name for owner in owners for name in STEP_HOOKS if _is_users(getattr(owner, name, None))]
    return {
        f"there is a hook {', '.join(dict.fromkeys(hooks))}": hooks,
        "a network has hooks": any(map(compat.has_hooks, list(model.modules())[1:])),
        "an optimizer has hooks": any(map(compat.has_step_hooks, step.optimizers)),
        "there is a precision plugin": type(trainer.precision_plugin)
        not in (Precision, DoublePrecision, MixedPrecision),
    }


def _for_compiled(step: OptimizerStep) -> dict[str, Any]:
    modules = list(step.model.modules())[1:]
    return {
        "batch statistics span ranks": any(hasattr(m, "ranks") and m.ranks.count > 1 for m in modules),
        "anomaly detection is on": torch.is_anomaly_enabled(),
    }


def _for_kernels(step: OptimizerStep, batch: Batch, modules: list[nn.Module]) -> dict[str, Any]:
    model, agent, settings = step.model, step.model.agent, step.model.settings
    weights = set(nn.ModuleList([agent.actor, agent.critic, agent.behavior]).parameters())
    expected = [set(trainable(agent.critic)), set(trainable(agent.actor, agent.temperature, agent.behavior))]
    groups = [group for optimizer in step.optimizers for group in optimizer.param_groups]
    plain = {type(optimizer) for optimizer in step.optimizers} == {torch.optim.Adam}
    networks = (settings.actor, settings.critic)
    return {
        "the device is not a CPU": model.device.type != "cpu",
        "the precision is not 32": model.trainer.precision != "32-true",
        "there are loss terms of your own": settings.losses,
        "the critics see privileged keys": settings.privileged,
        "a network is your own": any(n.class_path or n.head for n in networks),
        "the networks have dropout": any(network.dropout for network in networks),
        "part of a network is frozen": not all(weight.requires_grad for weight in weights)
        or not all(module.training for module in modules),
        "the model has parameters of its own": set(trainable(model)) != expected[0] | expected[1],
        "the optimizers are customised": not plain
        or any(group[key] for group in groups for key in ADAM_VARIANTS)
        or [set(held_by([optimizer])) for optimizer in step.optimizers] != expected
        or [set(step.parameters(phase)) for phase in PHASES] != expected,
        "a batch norm has its own momentum": any("momentum" in vars(module) for module in modules),
        "a sampler weights the rows or hears their errors": batch.weight is not None
        or model.data_source.wants_td_errors,
    }


def _for_graph(step: OptimizerStep) -> dict[str, Any]:
    groups = [group for optimizer in step.optimizers for group in optimizer.param_groups]
    return {
        "the device is not CUDA": not can_capture(step.model.device),
        "the ranks do not talk over NCCL": _talks_through_host(step.model, step.ranks),
        "an optimizer is not a fused Adam": not all(g.get("fused") and "capturable" in g for g in groups),
    }


def _talks_through_host(model: Learner, ranks: DistributedContext) -> bool:
    return ranks.count > 1 and model.device.type == "cuda" and "nccl" not in torch.distributed.get_backend()


def _first(reasons: dict[str, Any]) -> str | None:
    return next((reason for reason, applies in reasons.items() if applies), None)


def _is_users(hook: Any) -> bool:
    module = getattr(hook, "__module__", None) or ""
    return hook is not None and not module.startswith(("lightning.", "lightning_sac."))
