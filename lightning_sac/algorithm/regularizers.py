"""The built-in loss terms. docs/offline.md and docs/distributed.md explain them."""

import math

import torch
from torch import Tensor, nn

from lightning_sac import losses
from lightning_sac.algorithm.choices import ChoiceEntropy
from lightning_sac.algorithm.privileged import PrivilegedPrediction
from lightning_sac.algorithm.terms import LossTerm
from lightning_sac.algorithm.update import Losses, Phase, Update
from lightning_sac.core.batch import Batch
from lightning_sac.networks import Agent, ChoiceHead, evaluating
from lightning_sac.networks.agent import allowed_in
from lightning_sac.settings import FADE_STEPS, Settings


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
    """Draws the deterministic action to the logged one, and makes the logged choices more likely.

    If the agent has a model of the logged policy, this trains it, and clones less the more its actions vary.
    """

    def actor_losses(self, batch: Batch, update: Update) -> Losses:
        agent, named = update.agent, {}
        weight, least_size = self.regularizer_scale * self.weight, update.policy_q.new_zeros(())
        if agent.behavior is not None:
            named["behavior_loss"], narrowness = _fit_behavior(update, agent.behavior)
            weight = weight * narrowness
            # Q starts at 0, and with negative rewards it returns there just as it runs away.
            least_size = self.return_peak / agent.reward_scale.value
        update.log("cloning_weight", weight)
        if not isinstance(head := agent.actor.head, ChoiceHead):
            distance = losses.cloning_loss(
                update.policy_mode, update.action, update.policy_q, least_size, batch.narrowness
            )
            return named | {"cloning_loss": weight * distance}
        (values, choices), logits = head.split(update.action), head.split(update.actor_output)[1]
        size = update.policy_q.detach().abs().mean().clamp(min=least_size)
        # A base forbids the choices that the logs seldom make, so they need no loss.
        distance = size * (losses.choice_loss(logits, choices) if agent.base is None else 0.0)
        if head.continuous is not None:
            own = head.split(update.policy_mode)[0]
            distance = distance + losses.cloning_loss(
                own, values, update.policy_q, least_size, batch.narrowness
            )
        return named | {"cloning_loss": weight * distance}


def _fit_behavior(update: Update, behavior: nn.Module) -> tuple[Tensor, Tensor]:
    """The loss of the model of the logged policy, and how narrow that policy is."""
    (mean, log_std), head = behavior(update.actor_features.detach()), update.agent.actor.head
    if not isinstance(head, ChoiceHead):
        return losses.behavior_loss(mean, log_std, update.action), losses.narrowness(log_std)
    for allowed in allowed_in(update.observation):
        mean = head.masked(mean, allowed)
    values, choices = head.split(update.action)
    own_mean, logits = head.split(mean)
    own_log_std = head.split(log_std)[0]
    loss = losses.choice_loss(logits, choices)
    if head.continuous is not None:
        loss = loss + losses.behavior_loss(own_mean, own_log_std, values)
    entropy, largest = head.entropy(mean.detach())
    return loss, losses.narrowness(own_log_std, (entropy - largest).mean().exp())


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
                allowed = (mask.repeat(count, 1) for mask in allowed_in(update.observation))
                own = agent.actor(seen.repeat(count, 1), torch.randn_like(like), *allowed)
                actions = torch.cat([update.action, own, agent.action_scaler.uniform_like(like)])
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


def terms_of(settings: Settings, agent: Agent) -> list[LossTerm]:
    """The terms for discrete actions, privileged keys, and the groups `offline` and `federation`."""
    offline, temperature, spec = settings.offline, settings.temperature, agent.spec
    terms: list[LossTerm] = []
    fade_steps = FADE_STEPS if offline.fade_steps == "auto" else offline.fade_steps
    if spec.discrete_actions:
        target = None if spec.continuous_size else temperature.target_entropy
        terms.append(ChoiceEntropy(temperature.choice_entropy, target))
    if agent.predictor is not None:
        terms.append(PrivilegedPrediction(settings.encoder.prediction))
    if offline.cloning or offline.adaptive:
        terms.append(BehaviorCloning(offline.cloning or 0.0, fade_steps))
    if offline.cql:
        terms.append(ConservativeQ(offline.cql, fade_steps, offline.cql_actions))
    if settings.federation.proximal:
        terms.append(Proximal(settings.federation.proximal))
    return terms
