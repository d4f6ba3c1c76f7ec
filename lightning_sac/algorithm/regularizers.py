"""The built-in loss terms. docs/offline.md and docs/distributed.md explain them."""

import math

import torch
from torch import Tensor

from lightning_sac import losses
from lightning_sac.algorithm.terms import LossTerm
from lightning_sac.algorithm.update import Losses, Phase, Update
from lightning_sac.core.batch import Batch
from lightning_sac.networks import evaluating
from lightning_sac.settings import Settings


class FadingTerm(LossTerm):
    """Its weight is divided by `1 + environment steps / fade_steps`."""

    regularizer_scale: Tensor
    return_peak: Tensor

    def __init__(self, weight: float, fade_steps: float | None = None) -> None:
        super().__init__()
        self.weight, self.fade_steps = weight, fade_steps
        self.register_buffer("regularizer_scale", torch.ones(()), persistent=False)
        self.register_buffer("return_peak", torch.zeros(()), persistent=False)

    def before_update(self, batch: Batch, step: int) -> None:
        # It never quite reaches 0: with none left, a policy that has just gone online has sudden falls.
        self.regularizer_scale.fill_(1 / (1 + (batch.env_steps or 0) / (self.fade_steps or math.inf)))
        self.return_peak.fill_(batch.rewards_seen.return_peak if batch.rewards_seen else 0)


class BehaviorCloning(FadingTerm):
    """Draws the deterministic action to the logged one.

    If the agent has a model of the logged policy, this trains it, and clones less the more its actions vary.
    """

    def actor_losses(self, batch: Batch, update: Update) -> Losses:
        agent, named = update.agent, {}
        weight, least_size = self.regularizer_scale * self.weight, update.policy_q.new_zeros(())
        if agent.behavior is not None:
            mean, log_std = agent.behavior(update.actor_features.detach())
            named["behavior_loss"] = losses.behavior_loss(mean, log_std, update.action)
            weight = weight * losses.narrowness(log_std)
            # Q starts at 0, and with negative rewards it returns there just as it runs away.
            least_size = self.return_peak / agent.reward_scale.value
        update.log("cloning_weight", weight)
        distance = losses.cloning_loss(update.policy_mode, update.action, update.policy_q, least_size)
        return named | {"cloning_loss": weight * distance}


class ConservativeQ(FadingTerm):
    """CQL's penalty, over the logged action, `actions` from the policy and as many uniform ones."""

    def __init__(self, weight: float, fade_steps: float | None = None, actions: int = 4) -> None:
        super().__init__(weight, fade_steps)
        self.actions = actions

    def critic_losses(self, batch: Batch, update: Update) -> Losses:
        agent, count = update.agent, self.actions
        # The critics run as the actor sees them: batch statistics of these actions would hide their values.
        with evaluating(agent.actor, agent.critic):
            with torch.no_grad(), evaluating(agent.encoder):
                seen = update.features if agent.shared else agent.encoder(update.observation)
                like = update.action.repeat(count, 1)
                own = agent.actor(seen.repeat(count, 1), torch.randn_like(like))
                actions = torch.cat([update.action, own, 2 * torch.rand_like(like) - 1])
            q = agent.critic.value(agent.critic(update.features.repeat(2 * count + 1, 1), actions))
        penalty = losses.conservative_loss(q.unflatten(1, (2 * count + 1, -1)), 1 / agent.reward_scale.value)
        return {"cql_loss": self.weight * self.regularizer_scale * penalty}


class Proximal(LossTerm):
    """FedProx's `weight / 2 * |parameters - anchors|^2` (Li et al., 2020).

    Attributes:
        anchors: For each phase, its parameters with their values at the last average of all ranks.
    """

    def __init__(self, weight: float) -> None:
        super().__init__()
        self.weight = weight
        self.anchors: dict[Phase, list[tuple[Tensor, Tensor]]] = {}

    def critic_losses(self, batch: Batch, update: Update) -> Losses:
        return {"critic_proximal_loss": self.penalty("critic")}

    def actor_losses(self, batch: Batch, update: Update) -> Losses:
        return {"actor_proximal_loss": self.penalty("actor")}

    def penalty(self, phase: Phase) -> Tensor:
        distances = [(parameter - anchor).square().sum() for parameter, anchor in self.anchors[phase]]
        return self.weight / 2 * torch.stack(distances).sum()


def terms_of(settings: Settings) -> list[LossTerm]:
    """The loss terms that the groups `offline` and `federation` ask for."""
    offline = settings.offline
    terms: list[LossTerm] = []
    if offline.cloning or offline.adaptive:
        terms.append(BehaviorCloning(offline.cloning or 0.0, offline.fade_steps))
    if offline.cql:
        terms.append(ConservativeQ(offline.cql, offline.fade_steps, offline.cql_actions))
    if settings.federation.proximal:
        terms.append(Proximal(settings.federation.proximal))
    return terms
