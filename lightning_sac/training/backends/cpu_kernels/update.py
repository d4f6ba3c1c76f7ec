"""`SAC._update` and `SAC.explore`, step for step, on the same weights."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy import float32, ndarray
from torch import Tensor

from lightning_sac.core.batch import Batch
from lightning_sac.core.observations import Arrays
from lightning_sac.networks.agent import Agent
from lightning_sac.settings import Settings
from lightning_sac.training.backends.cpu_kernels import critics
from lightning_sac.training.backends.cpu_kernels.cloning import fit_behavior
from lightning_sac.training.backends.cpu_kernels.compiling import Table, view
from lightning_sac.training.backends.cpu_kernels.network import MLPPass
from lightning_sac.training.backends.cpu_kernels.optimizer import FlatOptimizerStep, polyak
from lightning_sac.training.backends.cpu_kernels.policy import GaussianPass
from lightning_sac.training.backends.cpu_kernels.scaling import Scaling, place, rows
from lightning_sac.training.optimization import ACTOR_LOSSES, OptimizerStep, Step, addresses

Metrics = dict[str, Any]


class FastUpdate:
    """It keeps no state between updates, only buffers and views, so a run resumes exactly."""

    def __init__(self, agent: Agent, settings: Settings, descents: Sequence[OptimizerStep]) -> None:
        self.agent, self.settings, self._descents = agent, settings, descents
        self._tensors = [*agent.parameters(), *agent.buffers()]
        self._all_critics = np.arange(settings.critic.num_critics)
        self._bind()

    @np.errstate(all="ignore")  # The guard reports what is not finite.
    def update(
        self, batch: Batch, noise: Tensor, subset: Tensor | None, with_actor: bool, step: Step
    ) -> Metrics:
        """One update. `subset` holds the target's critics, and `step` steps the critics' optimizer."""
        if addresses(self._tensors, self._descents) != self._bound:
            self._bind()
        next_noise, own_noise = noise.numpy()
        if len(own_noise) != self._size:
            self._plan(len(own_noise))

        loss = self._critic_gradient(
            batch, next_noise, self._all_critics if subset is None else subset.numpy()
        )
        metrics: Metrics = {"q": self._q.copy(), "critic_loss": loss}
        metrics["critic_grad_norm"] = self._critic_descent.step(loss, step)
        if with_actor:
            metrics |= self._actor_gradient(own_noise)
            loss = sum(metrics.get(name, 0) for name in ACTOR_LOSSES)
            metrics["actor_grad_norm"] = self._actor_descent.step(loss)
        if not self._descents[0].guard.tripped:
            polyak(self._polyak.cells, float32(self.settings.critic.tau))
        return metrics

    def explore(self, observation: Arrays, noise: ndarray) -> ndarray:
        if len(noise) not in self._acting:
            actor = MLPPass(self.agent.actor.mlp, len(noise), {}, training=False)
            self._acting[len(noise)] = GaussianPass(actor, self.settings.actor)
        sampler = self._acting[len(noise)]
        self._scaling.features(observation, sampler.features)
        sampler.sample(noise)
        return self._scaling.to_environment(sampler.action)

    def _critic_gradient(self, batch: Batch, noise: ndarray, subset: ndarray) -> float:
        settings, size, following = self.settings, self._size, self._next_actor
        self._scaling.features(batch.observation, self._features)
        self._scaling.features(batch.next_observation, following.features)
        self._scaling.to_unit(batch.action, self._action)
        following.sample(noise)
        reward = rows(batch.reward).reshape(size) / self._reward_scale
        steps = 1 if batch.steps is None else rows(batch.steps).reshape(size)
        bootstrap = (1 - rows(batch.terminated).reshape(size)) * float32(settings.discount) ** steps
        temperature = float32(math.exp(self._log_temperature[0]) * settings.critic.entropy_backup)

        # The two passes share their input. A joint batch has room for both halves; else they take turns.
        inputs = self._critic.input
        joint = inputs.shape[2] > size
        place(following.features, following.action, size * joint, inputs)
        if joint:
            place(self._features, self._action, 0, inputs)
        backup = reward, bootstrap, following.log_prob, temperature
        critics.target(self._target.forward(), subset, self._atoms, *backup, self._q, self._work, self._goal)
        if not joint:
            place(self._features, self._action, 0, inputs)
        loss = critics.critic_loss(self._critic.forward(), self._goal, self._atoms, self._q, self._work)
        self._critic.backward()
        return loss

    def _actor_gradient(self, noise: ndarray) -> Metrics:
        """For `mean(alpha log pi - Q)`, and for `alpha (entropy - target)`, its own slope in log alpha."""
        actor, critic, temperature = self._actor, self._fixed_critic, math.exp(self._log_temperature[0])
        actor.features[:] = self._features
        actor.sample(noise)
        place(self._features, actor.action, 0, critic.input)
        minimum = self.settings.actor.q_reduction == "min"
        value = critics.followed_value(critic.forward(), self._atoms, minimum, self._q, self._work)
        gradient, offline = critic.backward(), self.settings.offline
        metrics, mean_gradient = self._cloning() if offline.cloning or offline.adaptive else ({}, None)
        actor.backward(gradient, temperature / self._size, mean_gradient)

        entropy, target = -float(actor.log_prob.sum()) / self._size, self.agent.temperature.target_entropy
        self._temperature_gradient[0] = temperature_loss = temperature * (entropy - target)
        actor_loss = -temperature * entropy - value
        return metrics | {"actor_loss": actor_loss, "temperature_loss": temperature_loss, "entropy": entropy}

    def _cloning(self) -> tuple[Metrics, ndarray]:
        """The metrics, and the gradient of the actor's mean. `_q` holds the values of the actor's actions."""
        weight, metrics = float(self._regularizer_scale[0]) * (self.settings.offline.cloning or 0), {}
        q = self._q.min(0) if self.settings.actor.q_reduction == "min" else self._q.mean(0)
        size = np.abs(q).mean()
        if self._behavior is not None:
            metrics["behavior_loss"], narrowness = fit_behavior(self._behavior, self._features, self._action)
            weight, size = weight * narrowness, max(size, self._return_peak[0] / self._reward_scale[0])
        action, slope = self._actor.mode()
        distance = action - self._action
        pull = distance * float32(weight * size / distance.size)
        metrics |= {"cloning_loss": float(np.vdot(pull, distance)), "cloning_weight": weight}
        return metrics, 2 * pull * slope

    def _bind(self) -> None:
        """Make the views of the model's and the optimizers' memory."""
        agent = self.agent
        self._critic_descent, self._actor_descent = map(FlatOptimizerStep, self._descents)
        self._scaling, self._reward_scale = Scaling(agent), view(agent.reward_scale.value)
        self._atoms = view(agent.critic.atoms if self.settings.critic.bins else torch.zeros(1))
        self._regularizer_scale, self._return_peak = view(agent.regularizer_scale), view(agent.return_peak)
        log_temperature = agent.temperature.log_value
        self._log_temperature = view(log_temperature)
        self._temperature_gradient = view(self._actor_descent.slots.get(log_temperature, torch.zeros(1)))
        pairs = ([*critic.parameters(), *critic.buffers()] for critic in (agent.target_critic, agent.critic))
        self._polyak = Table((view(target), view(source)) for target, source in zip(*pairs, strict=True))
        self._acting: dict[int, GaussianPass] = {}
        self._size, self._bound = 0, addresses(self._tensors, self._descents)

    def _plan(self, size: int) -> None:
        """Make the passes and the buffers for a batch size."""
        agent, settings = self.agent, self.settings
        actor, critic, target = agent.actor.mlp, agent.critic.mlp, agent.target_critic.mlp
        both, first, last = 2 * size, slice(size), slice(size, None)
        if settings.critic.norm != "batch":
            both, first, last = size, slice(None), slice(None)
        ours: dict[Any, Tensor] = {}
        self._target = MLPPass(target, both, ours, training=True, kept=last)
        self._critic = MLPPass(
            critic, both, ours, training=True, kept=first, slots=self._critic_descent.slots
        )
        self._fixed_critic = MLPPass(critic, size, ours, training=False)
        actors: dict[Any, Tensor] = {}
        self._next_actor = GaussianPass(MLPPass(actor, size, actors, training=False), settings.actor)
        trained = MLPPass(actor, size, actors, training=True, slots=self._actor_descent.slots)
        self._actor = GaussianPass(trained, settings.actor)
        self._behavior: MLPPass | None = None
        if agent.behavior is not None:
            self._behavior = MLPPass(
                agent.behavior.mlp, size, {}, training=True, slots=self._actor_descent.slots
            )
        heights = agent.width, agent.spec.action_size, critic.members, 3, len(self._atoms)
        buffers = (np.zeros((height, size), float32) for height in heights)
        self._features, self._action, self._q, self._work, self._goal = buffers
        self._size = size
