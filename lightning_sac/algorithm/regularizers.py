"""The terms that hold a policy near its data. docs/offline.md explains them."""

import math

import torch
from torch import Tensor

from lightning_sac import losses
from lightning_sac.core.batch import Batch
from lightning_sac.networks.agent import Agent
from lightning_sac.networks.modes import evaluating
from lightning_sac.settings import OfflineSettings


def follow_run(agent: Agent, settings: OfflineSettings, batch: Batch, env_steps: float) -> None:
    """Note how far the weights have faded, and how large returns are."""
    if settings.cloning or settings.cql:
        # It never quite reaches 0: with none left, a policy that is young online has sudden falls.
        agent.regularizer_scale.fill_(1 / (1 + env_steps / (settings.fade_steps or math.inf)))
        agent.return_peak.fill_(batch.rewards_seen.return_peak if batch.rewards_seen else 0)


def cloning(
    agent: Agent, settings: OfflineSettings, features: Tensor, mean: Tensor, data_action: Tensor, q: Tensor
) -> dict[str, Tensor]:
    """Draw the action of the actor's `mean` to the data's. If adaptive, only as far as the data is narrow."""
    if not (settings.cloning or settings.adaptive):
        return {}
    weight, least_size, metrics = agent.regularizer_scale * (settings.cloning or 0), q.new_zeros(()), {}
    if agent.behavior is not None:
        data_mean, data_log_std = agent.behavior(features.detach())
        metrics["behavior_loss"] = losses.behavior_loss(data_mean, data_log_std, data_action)
        weight = weight * losses.narrowness(data_log_std)
        # Q starts at 0, and with negative rewards it returns there just as it runs away.
        least_size = agent.return_peak / agent.reward_scale.value
    loss = weight * losses.cloning_loss(agent.actor.squashed(mean), data_action, q, least_size)
    return metrics | {"cloning_loss": loss, "cloning_weight": weight}


def conservatism(
    agent: Agent, weight: float, features: Tensor, actor_features: Tensor, data_action: Tensor, noise: Tensor
) -> Tensor:
    """CQL's penalty over the data's action and `N` others. `noise` is `[N, B, A]`: half of it makes actions
    of the policy, and half uniform ones."""
    policy_noise, other_noise = (half.flatten(0, 1) for half in noise.chunk(2))
    # The critics run as the actor sees them: batch statistics of these actions would hide their values.
    with evaluating(agent.actor, agent.critic):
        with torch.no_grad():
            own = agent.actor(actor_features.repeat(len(noise) // 2, 1), policy_noise)
            actions = torch.cat([data_action, own, torch.erf(other_noise / math.sqrt(2))])
        q = agent.critic.value(agent.critic(features.repeat(len(noise) + 1, 1), actions))
    penalty = losses.conservative_loss(q.unflatten(1, (-1, len(features))), 1 / agent.reward_scale.value)
    return weight * agent.regularizer_scale * penalty
