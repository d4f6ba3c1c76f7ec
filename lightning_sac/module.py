"""`SAC`: Soft Actor-Critic as a LightningModule. `E` counts critics, `B` rows and `A` action dimensions."""

from functools import reduce
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from lightning_sac import losses
from lightning_sac.algorithm import regularizers
from lightning_sac.core.batch import Batch, Observation, concatenate
from lightning_sac.core.observations import Arrays
from lightning_sac.core.options import records_arguments
from lightning_sac.data.replay.transforms import shift_batch
from lightning_sac.networks.modes import evaluating
from lightning_sac.settings import (
    ActorSettings,
    CameraSettings,
    CriticSettings,
    EncoderSettings,
    FederationSettings,
    NormalizationSettings,
    OfflineSettings,
    ScheduleSettings,
    TemperatureSettings,
)
from lightning_sac.training.backends import choose_path
from lightning_sac.training.inference import Inference
from lightning_sac.training.optimization import ACTOR_LOSSES, Step, rate_factor

STATISTICS_INTERVAL = 16
"""Updates between two refreshes of the running normalisers and the reward scale."""


class SAC(Inference):
    """Soft Actor-Critic. Shapes come from the data and are saved with the model.

    Args:
        actor: The Gaussian policy.
        critic: The ensemble of Q-functions.
        temperature: The weight of the entropy bonus.
        encoder: From observations to one vector.
        camera: Augmentation and pretrained backbones.
        offline: What holds the policy near the data.
        normalization: How observations are scaled before the encoder.
        schedule: A decay of all learning rates.
        federation: Ranks that train alone and average their models now and then.
        discount: The weight of a reward one step later.
        n_step: Rewards summed before the target bootstraps. None is 3 online, and 1 with a data set.
        updates_per_step: Critic updates for each transition that a rank collects. It may be a fraction.
        fast: Where they apply, use the hand-derived update on a CPU and a CUDA graph on a GPU.
    """

    _given: dict[str, Any]

    @records_arguments
    def __init__(
        self,
        *,
        actor: ActorSettings = ActorSettings(),
        critic: CriticSettings = CriticSettings(),
        temperature: TemperatureSettings = TemperatureSettings(),
        encoder: EncoderSettings = EncoderSettings(),
        camera: CameraSettings = CameraSettings(),
        offline: OfflineSettings = OfflineSettings(),
        normalization: NormalizationSettings = NormalizationSettings(),
        schedule: ScheduleSettings = ScheduleSettings(),
        federation: FederationSettings = FederationSettings(),
        discount: float = 0.99,
        n_step: int | None = None,
        updates_per_step: float = 1.0,
        fast: bool = True,
    ) -> None:
        super().__init__(self._given)

    def training_step(self, batch: Batch, batch_idx: int) -> None:
        step, settings = self.global_step, self.settings
        if step % STATISTICS_INTERVAL == 0:
            self._refresh_statistics(batch)
        rate = rate_factor(settings.schedule, step)
        self._critic_descent.set_rates(rate)
        self._actor_descent.set_rates(rate * (settings.offline.online_rate if self._went_online else 1))
        regularizers.follow_run(self.agent, settings.offline, batch, self._count_env_steps(batch))
        if settings.camera.shift:
            batch = shift_batch(batch, self._source.spec.image_keys, settings.camera.shift, self._generator)
        update = self._update if self._fast is None else self._fast.update
        actions = 2 + (2 * settings.offline.cql_actions if settings.offline.cql else 0)
        draws = self._noise(actions, len(batch.action)), self._target_critics()
        # Only the critics' optimizer goes through Lightning's wrapper, so `global_step` counts their updates.
        counted = cast(Any, self.optimizers())[0].step
        self.last_metrics.update(update(batch, *draws, step % settings.actor.delay == 0, counted))
        # Reading the guard makes the host wait for a GPU, which the refresh does anyway.
        if self.device.type == "cpu" or step % STATISTICS_INTERVAL == 0:
            self._guard.check(step + 1, batch)
        if self._federation is not None:
            self._federation.after_update(step + 1)
        self.metadata.pop("scores", None)  # They were those of other weights.
        self.trained = True

    def _update(
        self, batch: Batch, noise: Tensor, subset: Tensor | None, with_actor: bool, step: Step
    ) -> dict[str, Tensor]:
        """One update, and its figures. It waits for the device only if an encoder does, as for point clouds.

        Args:
            noise: `[2 or more, B, A]`: for the next action, for the actor's own, and the rest for CQL.
            subset: The critics of the target, or None for all.
            step: Steps the critics' optimizer.
        """
        agent, size, cql = self.agent, len(batch.action), self.settings.offline.cql
        both = agent.prepare(concatenate([batch.observation, batch.next_observation]))
        action = agent.action_scaler.to_unit(batch.action)

        loss, q, features = self._critic_loss(batch, both, noise[0], subset)
        metrics, actor_features = {"critic_loss": loss, "q": q}, features.detach()
        if not agent.shared and (with_actor or cql):
            actor_features = agent.encoder(_rows(both, slice(size)))
        if cql:
            metrics["cql_loss"] = regularizers.conservatism(
                agent, cql, features, actor_features, action, noise[2:]
            )
            loss = loss + metrics["cql_loss"]
        metrics["critic_grad_norm"] = self._critic_descent.minimize(loss, step)

        if with_actor:
            metrics |= self._actor_losses(actor_features, features.detach(), action, noise[1])
            # The actor, the temperature and the model of the data share no parameter: one pass serves all.
            loss = reduce(torch.add, [metrics[name] for name in ACTOR_LOSSES if name in metrics])
            metrics["actor_grad_norm"] = self._actor_descent.minimize(loss)

        self._polyak.step(self.settings.critic.tau, self._guard)
        return {name: value.detach() for name, value in metrics.items()}

    def _critic_loss(
        self, batch: Batch, both: Observation, noise: Tensor, subset: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The Bellman error, the Q-values and the features of the observations. `both` holds s, then s'."""
        agent, size = self.agent, len(batch.action)
        following, action = _rows(both, slice(size, None)), agent.action_scaler.to_unit(batch.action)
        # Batch statistics must be those of (s, a) and (s', a') together, or the two would be on
        # different scales (Bhatt et al., 2024). So with them, each critic sees one joint batch.
        joint = self.settings.critic.norm == "batch"
        if joint and agent.target_encoder is not None:
            features, next_features = agent.critic_encoder(both).split(size)
        else:
            features = agent.critic_encoder(_rows(both, slice(size)))
            with torch.no_grad(), evaluating(agent.critic_encoder):
                next_features = agent.critic_encoder(following)
            if joint:
                # Batch statistics send s' a gradient that balances that of s. Dropped, it would let the
                # features drift until they saturate. So s takes it, which spares a backward pass through s'.
                next_features = next_features + (features - features.detach())

        with torch.no_grad():
            with evaluating(agent.encoder, agent.actor):
                actor_features = next_features if agent.shared else agent.encoder(following)
                next_action, next_log_prob = agent.actor.sample(actor_features, noise)
            target_features = (
                next_features if agent.target_encoder is None else agent.target_encoder(following)
            )
            if joint:
                action = next_action = torch.cat([action, next_action])
                target_features = torch.cat([features, target_features])
            next_prediction = agent.target_critic(target_features, next_action)[:, -size:]
            next_prediction = next_prediction if subset is None else next_prediction[subset]
            target = agent.critic.target(next_prediction, *self._backup(batch, next_log_prob))

        inputs = torch.cat([features, next_features]) if joint else features
        prediction = agent.critic(inputs, action)[:, :size]
        q = agent.critic.value(prediction.detach())
        return agent.critic.loss(prediction, target), q, features

    def _backup(self, batch: Batch, next_log_prob: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The scaled reward, the weight of the next value, and the entropy bonus: `[B]` each."""
        reward = batch.reward.reshape(-1).to(next_log_prob.dtype) / self.agent.reward_scale.value
        bootstrap = losses.bootstrap_weight(
            batch.terminated.reshape(-1), self.settings.discount, batch.steps, reward
        )
        temperature = self.agent.temperature() if self.settings.critic.entropy_backup else 0.0
        return reward, bootstrap, -temperature * next_log_prob

    def _actor_losses(
        self, features: Tensor, critic_features: Tensor, data_action: Tensor, noise: Tensor
    ) -> dict[str, Tensor]:
        agent, temperature = self.agent, self.agent.temperature()
        mean, log_std = agent.actor.gaussian(features)
        action, log_prob = agent.actor.draw(mean, log_std, noise)
        with evaluating(agent.critic):
            q = agent.critic.value(agent.critic(critic_features, action))
        q = q.amin(0) if self.settings.actor.q_reduction == "min" else q.mean(0)
        return regularizers.cloning(agent, self.settings.offline, features, mean, data_action, q) | {
            "actor_loss": losses.actor_loss(q, log_prob, temperature),
            "temperature_loss": losses.temperature_loss(
                temperature, log_prob, agent.temperature.target_entropy
            ),
            "entropy": -log_prob.mean(),
        }

    def _target_critics(self) -> Tensor | None:
        critics, subset = self.settings.critic.num_critics, self.settings.critic.target_subset
        if subset is None or subset == critics:
            return None
        return torch.rand(critics, generator=self._generator, device=self.device).topk(subset).indices

    def _noise(self, *leading: int) -> Tensor:
        shape = (*leading, self.agent.spec.action_size)
        return torch.randn(
            shape, generator=self._generator, device=self.device, dtype=self.agent.reward_scale.value.dtype
        )

    @torch.no_grad()
    def _refresh_statistics(self, batch: Batch) -> None:
        agent, ranks = self.agent, self._update_ranks
        agent.normalizer.update(agent.inputs(batch.observation), ranks)
        if self.settings.critic.scale_rewards and batch.rewards_seen is not None:
            with evaluating(agent):
                q = agent.q_values(
                    agent.prepare(batch.observation), agent.action_scaler.to_unit(batch.action)
                )
            agent.reward_scale.update(batch.rewards_seen, q if self.settings.critic.bins else q * 0, ranks)

    def explore(self, observation: Arrays, noise: np.ndarray) -> np.ndarray:
        if self._fast is not None:
            return self._fast.explore(observation, noise)
        return self.agent.act(observation, torch.from_numpy(noise))

    def on_train_start(self) -> None:
        super().on_train_start()
        # Chosen once a run: the two paths round differently, and a resumed run must repeat bit for bit.
        self._fast = choose_path(self, SAC, (self._critic_descent, self._actor_descent))


def _rows(observation: Observation, rows: slice) -> Observation:
    return {key: value[rows] for key, value in observation.items()}
