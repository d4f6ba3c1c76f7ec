"""All networks of one learner, and the part of them that is enough to act."""

import copy
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lightning_sac.core.batch import Observation
from lightning_sac.core.observations import Arrays, flatten, leading_shape, match_keys
from lightning_sac.core.spec import DataSpec
from lightning_sac.networks.actor import Actor
from lightning_sac.networks.behavior import BehaviorModel
from lightning_sac.networks.critic import Critic
from lightning_sac.networks.encoders.backbone import FrozenCameras
from lightning_sac.networks.encoders.joint import build_encoder, output_size, prepared
from lightning_sac.networks.heads import CategoricalHead, CriticHead
from lightning_sac.networks.modes import evaluating
from lightning_sac.networks.normalizers import ActionScaler, ObservationNormalizer, RewardScale
from lightning_sac.networks.temperature import Temperature
from lightning_sac.settings import Settings
from lightning_sac.utils.tensors import to_tensor


class PolicyNetwork(nn.Module):
    """Raw observations `[B, ...]` to actions in the environment's units."""

    def __init__(self, spec: DataSpec, settings: Settings) -> None:
        super().__init__()
        self.spec = spec
        camera, normalization = settings.camera, settings.normalization
        self.cameras = None
        if camera.backbone and camera.frozen and spec.image_keys:
            self.cameras = FrozenCameras(spec, camera.architecture)
            spec = replace(spec, observations=spec.observations | self.cameras.features)
            running: dict[str, Any] = dict.fromkeys(self.cameras.features, "running")
            normalization = replace(normalization, per_key=running | normalization.per_key)
        self.normalizer = ObservationNormalizer(spec, normalization)
        self.action_scaler = ActionScaler(spec)
        self.encoder = build_encoder(self.normalizer.features, settings.encoder, camera)
        self.width = output_size(self.encoder, self.normalizer.features)
        self.actor = Actor(self.width, spec.action_size, settings.actor)

    def own_keys(self, observation: dict[str, Any]) -> dict[str, Any]:
        """The entries that the networks use, under the names that they know."""
        features = self.spec.observations
        if observation.keys() == features.keys():
            return observation
        return {key: observation[name] for key, name in match_keys(observation, features).items()}

    def inputs(self, observation: Observation) -> Observation:
        """What the normaliser takes: the networks' keys, with a frozen backbone's features for images."""
        observation = self.own_keys(observation)
        return observation if self.cameras is None else self.cameras(observation)

    def extractors(self, data: DataSpec) -> dict[str, Callable[[Tensor], Tensor]]:
        """For each of the data's keys that a frozen backbone takes: from its frames to their features."""
        if (cameras := self.cameras) is None:
            return {}
        names = match_keys(data.observations, self.spec.observations)
        return {names[key]: partial(cameras.extract, key) for key in cameras.features}

    def batch_of(self, raw: Any) -> tuple[Observation, tuple[int, ...]]:
        """A user's observation as tensors with one batch axis, and the batch dimensions that it had."""
        arrays = flatten(raw, self.spec.observations)
        shapes = {key: feature.shape for key, feature in self.spec.observations.items()}
        leading = leading_shape(arrays, shapes)
        return {key: self.tensor(array.reshape(-1, *shapes[key])) for key, array in arrays.items()}, leading

    def tensor(self, array: Any) -> Tensor:
        """A NumPy array on the networks' device, floats in their dtype."""
        like = self.action_scaler.low
        return to_tensor(array, like.device, like.dtype)

    def prepare(self, observation: Observation) -> Observation:
        """What every encoder takes: normalised, with all that is computed once a batch."""
        return prepared(self.encoder, self.normalizer(self.inputs(observation)))

    def forward(self, observation: Observation, noise: Tensor | None = None) -> Tensor:
        return self.action_scaler.to_environment(self.actor(self.encoder(self.prepare(observation)), noise))

    @torch.no_grad()
    def act(self, observation: Arrays, noise: Tensor | None = None) -> np.ndarray:
        """`forward` on NumPy arrays, as at inference whatever the current mode."""
        tensors = {key: self.tensor(array) for key, array in observation.items()}
        with evaluating(self.encoder, self.actor):
            action = self(tensors, None if noise is None else noise.to(self.action_scaler.low))
        return action.cpu().numpy()


class Agent(PolicyNetwork):
    """All networks of a learner: the policy's, the critics, their targets and the temperature.

    Args:
        spec: The task.
        settings: The sizes and kinds of the networks.
        critic_head: What the critics predict, in place of what the settings say.

    Attributes:
        encoder: The actor's. The critics use it too, unless they have an `own_encoder`.
        width: The number of features that an encoder gives.
        halted: True once a loss was not finite. From then on no weight changes.
    """

    halted: Tensor

    def __init__(self, spec: DataSpec, settings: Settings, critic_head: CriticHead | None = None) -> None:
        super().__init__(spec, settings)
        self.shared = settings.encoder.shared
        self.own_encoder = (
            None
            if self.shared
            else build_encoder(self.normalizer.features, settings.encoder, settings.camera)
        )
        self.critic = Critic(self.width, spec.action_size, settings.critic, critic_head)
        self.target_encoder = None if settings.encoder.target is False else target_copy(self.critic_encoder)
        self.target_critic = target_copy(self.critic)
        self.temperature = Temperature(spec.action_size, settings.temperature)
        head = self.critic.head  # A head of the user's has a support of its own.
        support = float(head.atoms[-1]) if isinstance(head, CategoricalHead) else settings.critic.support
        self.reward_scale = RewardScale(support, settings.discount)
        adaptive = settings.offline.adaptive
        self.behavior = BehaviorModel(self.width, spec.action_size, settings.actor) if adaptive else None
        self.register_buffer("halted", torch.tensor(False), persistent=False)

    @property
    def critic_encoder(self) -> nn.Module:
        return self.encoder if self.own_encoder is None else self.own_encoder

    def target_pairs(self) -> list[tuple[nn.Module, nn.Module]]:
        """Each network that has a target, with that target."""
        pairs = [(self.critic_encoder, self.target_encoder), (self.critic, self.target_critic)]
        return [(source, target) for source, target in pairs if target is not None]

    def q_values(self, observation: Observation, action: Tensor, target: bool = False) -> Tensor:
        """`[E, B]` in the units of the rewards, for a prepared observation and an action in [-1, 1]."""
        encoder = self.target_encoder if target and self.target_encoder is not None else self.critic_encoder
        critic = self.target_critic if target else self.critic
        return critic.value(critic(encoder(observation), action)) * self.reward_scale.value


def target_copy(module: Any) -> Any:
    """A copy that no gradient trains, to follow `module` by Polyak averaging."""
    target = copy.deepcopy(module).requires_grad_(False)
    for part in target.modules():
        if hasattr(part, "running_mean"):
            part.track_running_stats = False  # Its statistics follow by Polyak averaging, like its weights.
    return target
