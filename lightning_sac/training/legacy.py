"""The adapter for subclasses that override the deprecated `_critic_loss` or `_actor_losses`."""

from typing import Any

import torch
from lightning.pytorch.utilities import rank_zero_deprecation
from torch import Tensor

from lightning_sac import losses
from lightning_sac.algorithm.update import Losses, Update
from lightning_sac.core.batch import Batch, Observation
from lightning_sac.errors import require
from lightning_sac.training.protocols import overrides

DEPRECATED = {"_critic_loss": "critic_losses", "_actor_losses": "actor_losses"}
REMOVED = {"_backup": "td_target", "_update": "update_networks"}


def needs_adapter(model: Any) -> bool:
    return any(overrides(model, name) for name in DEPRECATED)


def warn_of_old_hooks(model: Any) -> None:
    for old, new in REMOVED.items():
        require(not overrides(model, old), f"SAC does not call {old}. Override {new} instead.")
    for old, new in DEPRECATED.items():
        if overrides(model, old):
            note = (
                " Of its entries, those whose names end in _loss are minimised, and the others only logged."
            )
            message = f"{old} is deprecated. Override {new} instead.{note if new == 'actor_losses' else ''}"
            rank_zero_deprecation(message)


def update_networks(model: Any, batch: Batch, update: Update) -> None:
    """`SAC.update_networks`, through the two old hooks."""
    model._current_update, (noise, subset, _) = (batch, update), update.draws
    loss, update.q, update.features = model._critic_loss(batch, update.joined_observations, noise[0], subset)
    terms = [term.critic_losses(batch, update) for term in model.loss_terms]
    update.minimize("critic", [{"critic_loss": loss}, *terms])
    if update.trains_actor:
        features = update.features.detach()
        own = features if model.agent.shared else model.agent.encoder(update.observation)
        named = model._actor_losses(own, features, update.action, noise[1])
        minimized = {name: named.pop(name).sum() for name in list(named) if name.endswith("_loss")}
        update.minimize("actor", [minimized])
        for name, value in named.items():
            update.log(name, value)
    model.update_targets()
    del model._current_update


def critic_loss(
    model: Any, batch: Batch, both: Observation, noise: Tensor, subset: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """The Bellman error, the Q-values and the features. `both` holds the observations s, then s'."""
    _, update = model._current_update
    update.draws = update.draws._replace(noise=torch.stack([noise, noise]), target_critics=subset)
    update.set_observations(both)
    update.action = model.agent.action_scaler.to_unit(batch.action)
    update.reward, update.bootstrap, _ = backup(model, batch, noise)
    update.evaluate_critics()
    with torch.no_grad():
        update.target = model.td_target(batch, update)
    loss = torch.stack(list(model.critic_losses(batch, update).values())).sum()
    return loss, update.q.detach(), update.features


def actor_losses(
    model: Any, features: Tensor, critic_features: Tensor, data_action: Tensor, noise: Tensor
) -> Losses:
    batch, update = model._current_update
    update.draws = update.draws._replace(noise=torch.stack([noise, noise]))
    update.features, update.action = critic_features, data_action
    update.evaluate_actor(features)
    parts = [part.actor_losses(batch, update) for part in (model, *model.loss_terms)]
    own = {name if name.endswith("_loss") else f"{name}_loss": v for p in parts for name, v in p.items()}
    return own | {"entropy": -update.log_prob.mean()}


def backup(model: Any, batch: Batch, next_log_prob: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The scaled reward, the weight of the next value, and the entropy bonus."""
    agent, settings = model.agent, model.settings
    reward = batch.reward.reshape(-1).to(next_log_prob.dtype) / agent.reward_scale.value
    bootstrap = losses.bootstrap_weight(batch.terminated.reshape(-1), settings.discount, batch.steps, reward)
    return reward, bootstrap, -agent.temperature() * settings.critic.entropy_backup * next_log_prob
