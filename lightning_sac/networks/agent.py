"""All networks of one learner, and the part of them that is enough to act."""

import copy
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lightning_sac.core.batch import Batch, Observation
from lightning_sac.core.observations import Arrays, flatten, leading_shape, match_keys, name_of
from lightning_sac.core.options import as_group, suggestion
from lightning_sac.core.spec import CLIENT_KEY, GOAL_OFFSET, DataSpec, Feature
from lightning_sac.errors import require
from lightning_sac.extensions.bases.networks import Base, ControllerBase, FittedBase, SavedBase
from lightning_sac.extensions.cameras.networks.backbone import FrozenCameras
from lightning_sac.extensions.masks.networks import ALLOWED, ActionMask
from lightning_sac.networks.actor import Actor
from lightning_sac.networks.behavior import BehaviorModel
from lightning_sac.networks.critic import Critic
from lightning_sac.networks.encoders.joint import build_encoder, output_size, prepared
from lightning_sac.networks.heads import CategoricalHead, CriticHead
from lightning_sac.networks.modes import evaluating
from lightning_sac.networks.normalizers import ActionScaler, ChoiceScaler, ObservationNormalizer, RewardScale
from lightning_sac.networks.temperature import Temperature
from lightning_sac.settings import Settings
from lightning_sac.utils.tensors import to_tensor


class PolicyNetwork(nn.Module):
    """Raw observations `[B, ...]` to actions in the environment's units.

    Attributes:
        policy_features: The observation keys that it takes: all but the privileged ones.
        base: The policy that the actor corrects, if there is one.
        client: The number of the one client that it acts for, if it has been told one.
    """

    client: int | None = None

    def __init__(self, spec: DataSpec, settings: Settings) -> None:
        super().__init__()
        hidden = _privileged(spec, settings)
        self.spec = spec = spec.without(settings.privileged)
        self.policy_features, self.action_mask = spec.observations, ActionMask(spec)
        camera, derived = settings.camera, dict[str, Feature]()
        self.cameras = None
        if camera.backbone and camera.frozen and spec.image_keys:
            self.cameras = FrozenCameras(spec, camera.architecture)
            derived |= self.cameras.features
        self._goal_keys = spec.goal_keys if spec.goals and not settings.encoder.class_path else None
        if self._goal_keys:
            derived[GOAL_OFFSET] = Feature(spec.observations[self._goal_keys[0]].shape)
        methods: dict[str, Any] = dict.fromkeys(derived, "running")
        methods |= {
            key: method for key, method in settings.normalization.per_key.items() if key not in hidden
        }
        self.normalizer = ObservationNormalizer(
            replace(spec, observations=spec.observations | derived),
            replace(settings.normalization, per_key=methods),
        )
        self.action_scaler = ChoiceScaler(spec) if spec.discrete_actions else ActionScaler(spec)
        parts = [part for part in settings.encoder.parts if hidden.keys().isdisjoint(part["keys"])]
        for keys in (part["keys"] for part in settings.encoder.parts if part not in parts):
            require(
                hidden.keys() >= {*keys}, f"The encoder part for {keys} mixes privileged keys with others."
            )
        self._encoder_settings = replace(settings.encoder, parts=parts)
        self.encoder = build_encoder(self.normalizer.features, self._encoder_settings, camera)
        self.width = self.actor_width = output_size(self.encoder, self.normalizer.features)
        self.actor = Actor(self.width, spec.action_size, settings.actor, spec.choices)
        self.base = self.build_base(settings)

    def build_base(self, settings: Settings) -> Base | None:
        base, spec = settings.base, replace(self.spec, observations=self.policy_features)
        require(
            not spec.discrete_actions or not (base.policy or base.kind == "flow" or (base.chunk or 1) > 1),
            "base.policy, a flow and chunks need actions that are all continuous, and these have choices.",
        )
        if base.is_fitted:
            encoder = build_encoder(self.normalizer.features, self._encoder_settings, settings.camera)
            return FittedBase(self.normalizer, encoder, spec, base)
        if base.policy is None:
            return None
        require(not spec.clients, "A personal model cannot correct base.policy. Leave out one of the two.")
        require(self.cameras is None, "base.policy needs the images, which a frozen backbone does not keep.")
        if not base.saved:
            return ControllerBase(spec, base)
        own = as_group(Settings, base.saved["settings"], "base.saved", stored=True)
        network = PolicyNetwork(DataSpec.from_plain(base.saved["spec"]), own)
        return SavedBase(network, network.played, spec)

    def act_for(self, client: str) -> None:
        """From now on, observations need not say whose they are."""
        names = self.spec.clients
        require(names, "This model has no policy for each client. Train it with data.personal.")
        require(client in names, f"The model has no client {client}.{suggestion(client, names)}")
        self.client = names.index(client)
        self.spec = replace(self.spec.without([CLIENT_KEY]), clients=[])
        self.policy_features = self.spec.observations

    @property
    def played(self) -> int:
        """The steps for which `forward` acts at once."""
        return 1 if self.base is None else self.base.played

    def own_keys(self, observation: dict[str, Any]) -> dict[str, Any]:
        """The arrays or tensors that the networks use, under the names that they know."""
        features = self.policy_features
        if observation.keys() != features.keys():
            observation = {key: observation[name] for key, name in match_keys(observation, features).items()}
        if self.client is not None:
            like = next(iter(observation.values()))
            observation = observation | {
                CLIENT_KEY: torch.full((like.shape[0], 1), self.client, device=like.device)
            }
        if self._goal_keys is None:
            return observation
        achieved, desired = (1.0 * observation[key] for key in self._goal_keys)  # They may be bytes or flags.
        return observation | {GOAL_OFFSET: desired - achieved}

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

    def batch_of(self, raw: Any, privileged: bool = True) -> tuple[Observation, tuple[int, ...]]:
        """A user's observation as tensors with one batch axis, and the batch dimensions that it had."""
        features = self.spec.observations if privileged else self.policy_features
        arrays, shapes = flatten(raw, features), {key: feature.shape for key, feature in features.items()}
        leading = leading_shape(arrays, shapes)
        return {key: self.tensor(array.reshape(-1, *shapes[key])) for key, array in arrays.items()}, leading

    def tensor(self, array: Any) -> Any:
        """An array, or a dict of them, on the networks' device, floats in their dtype."""
        like = self.action_scaler.low
        return to_tensor(array, like.device, like.dtype)

    def prepare(self, observation: Observation) -> Observation:
        """What every encoder takes: normalised, with all that is computed once a batch."""
        inputs = self.inputs(observation)
        ready = prepared(self.encoder, self.normalizer(inputs))
        allowed = self.action_mask(inputs) if self.action_mask else None
        if self.base is not None:
            allowed = self.base.allowed(inputs, allowed)
        return ready if allowed is None else ready | {ALLOWED: allowed}

    def forward(self, observation: Observation, noise: Tensor | None = None) -> Tensor:
        """Actions `[B, ...]`, or `[B, played, ...]` if they come in chunks."""
        if self.base is not None:
            observation = self.inputs(observation)  # So a frozen backbone runs only once.
        ready = self.prepare(observation)
        actions = self.to_actions(observation, self.actor(self.encoder(ready), noise, *allowed_in(ready)))
        return actions if self.played > 1 else actions[:, 0]

    def to_actions(self, observation: Observation, output: Tensor) -> Tensor:
        """From the actor's `[B, A]` to `[B, played, ...]` in the environment's units."""
        if self.base is not None:
            output = self.base.range_at(self.inputs(observation)).to_actions(output).flatten(0, 1)
        return self.action_scaler.to_environment(output).reshape(-1, self.played, *self.spec.action_shape)

    @torch.no_grad()
    def act(self, observation: Arrays | Observation, noise: Tensor | None = None) -> Any:
        """`forward` as at inference, whatever the current mode. It gives a tensor if it gets tensors."""
        with evaluating(self.encoder, self.actor):
            action = self(self.tensor(observation), None if noise is None else self.tensor(noise))
        return action if isinstance(next(iter(observation.values())), Tensor) else action.cpu().numpy()


class Agent(PolicyNetwork):
    """All networks of a learner: the policy's, the critics, their targets and the temperature.

    Args:
        spec: The task.
        settings: The sizes and kinds of the networks.
        critic_head: What the critics predict, in place of what the settings say.

    Attributes:
        encoder: The actor's. The critics use it too, unless they have an `own_encoder`.
        width: The number of features that the critics' encoder gives.
        actor_width: That of the actor's. It differs only with privileged keys.
        privileged: The normaliser of the keys that only the critics see, if there are any.
        predictor: From the actor's features to the privileged keys in `predicted`, if its encoder learns.
        imitator: The weights that cloning trains, which those of a fitted base follow.
        halted: True once a loss was not finite. From then on no weight changes.
    """

    halted: Tensor

    def __init__(self, spec: DataSpec, settings: Settings, critic_head: CriticHead | None = None) -> None:
        super().__init__(spec, settings)
        self.spec, self._hidden, features = spec, _privileged(spec, settings), self.normalizer.features
        self.privileged = None
        if self._hidden:
            images = [key for key in spec.image_keys if key in self._hidden]
            require(
                not (images and settings.camera.backbone and settings.camera.frozen),
                f"A frozen backbone belongs to the policy, so it cannot take the privileged {images}.",
            )
            methods = {key: m for key, m in settings.normalization.per_key.items() if key in self._hidden}
            self.privileged = ObservationNormalizer(
                replace(spec, observations=self._hidden), replace(settings.normalization, per_key=methods)
            )
            features = features | self.privileged.features
        self.shared = settings.encoder.shared is not False and not self._hidden
        self.own_encoder = None if self.shared else build_encoder(features, settings.encoder, settings.camera)
        if self._hidden:
            self.width = output_size(self.critic_encoder, features)
        self.critic = Critic(self.width, spec.action_size, settings.critic, critic_head)
        self.target_encoder = None if settings.encoder.target is False else target_copy(self.critic_encoder)
        self.target_critic = target_copy(self.critic)
        self.temperature = Temperature(spec.continuous_size, settings.temperature, bool(spec.choices))
        head = self.critic.head  # A head of the user's has a support of its own.
        support = float(head.atoms[-1]) if isinstance(head, CategoricalHead) else settings.critic.support
        self.reward_scale = RewardScale(support, settings.discount)
        self.behavior = self.behavior_model(settings)
        self.predicted = [key for key in self._hidden if features[key].kind == "vector"]
        self.predictor = None
        encoder_learns = len(list(self.encoder.parameters())) > 0
        if self.predicted and settings.encoder.prediction and encoder_learns:
            self.predictor = nn.Linear(self.actor_width, sum(features[key].size for key in self.predicted))
        self.imitator = self.copy_imitator()
        self.register_buffer("halted", torch.tensor(False), persistent=False)

    @property
    def critic_encoder(self) -> nn.Module:
        return self.encoder if self.own_encoder is None else self.own_encoder

    def behavior_model(self, settings: Settings) -> BehaviorModel | None:
        """A new model of the logged policy, if cloning is to adapt to it."""
        if not settings.offline.adaptive:
            return None
        return BehaviorModel(self.actor_width, self.spec.action_size, settings.actor)

    def copy_imitator(self) -> Any:
        return copy.deepcopy(self.base.model) if isinstance(self.base, FittedBase) else None

    def chunk_of(self, batch: Batch) -> Tensor:
        """`[B, steps, A]`: the actions that the base needs, in the learner's units."""
        require(
            batch.chunk is not None or self.base is None or self.base.chunk == 1,
            "A base with chunks needs each batch's `chunk`. Use a ReplayDataModule, or set base.chunk to 1.",
        )
        actions = self.action_scaler.to_unit(batch.action if batch.chunk is None else batch.chunk)
        return actions.unflatten(0, (len(batch.action), -1))

    def to_output(self, observation: Observation, action: Tensor) -> Tensor:
        """From single actions in the environment's units to what the actor gives and the critics take."""
        action = self.action_scaler.to_unit(action)
        if self.base is None:
            return action
        correction = self.base.range_at(self.inputs(observation)).to_correction(action[:, None])
        return torch.cat([correction, action[:, correction.shape[1] :]], dim=1)

    @torch.no_grad()
    def as_corrections(self, batch: Batch) -> Batch:
        """The batch whose actions `action_scaler` turns into corrections. An update then knows no base."""
        if self.base is None or not self.spec.continuous_size:
            return batch
        within = self.base.range_at(self.inputs(batch.observation))
        action = self.action_scaler.with_values(
            batch.action, within.to_correction(self.chunk_of(batch), batch.steps)
        )
        narrowness = within.narrowness(batch.env_steps, batch.above_average)
        return batch._replace(action=action, chunk=None, narrowness=narrowness, above_average=None)

    def own_keys(self, observation: dict[str, Any]) -> dict[str, Any]:
        """With the privileged keys that are there. Acting does without them."""
        own = super().own_keys(observation)
        if not self._hidden:
            return own
        names = {key: name_of(key, feature, observation) for key, feature in self._hidden.items()}
        return own | {key: observation[name] for key, name in names.items() if name is not None}

    def prepare(self, observation: Observation) -> Observation:
        ready = super().prepare(observation)
        if self.privileged is None or not (own := self.own_keys(observation)).keys() >= self._hidden.keys():
            return ready
        return prepared(self.critic_encoder, ready | self.privileged(own))

    def target_pairs(self) -> list[tuple[nn.Module, nn.Module]]:
        """Each network that has a target, with that target."""
        pairs = [(self.critic_encoder, self.target_encoder), (self.critic, self.target_critic)]
        return [(source, target) for source, target in pairs if target is not None]

    def q_values(self, observation: Observation, action: Tensor, target: bool = False) -> Tensor:
        """`[E, B]` in the units of the rewards, for a prepared observation and an output of the actor."""
        encoder = self.target_encoder if target and self.target_encoder is not None else self.critic_encoder
        critic = self.target_critic if target else self.critic
        return critic.value(critic(encoder(observation), action)) * self.reward_scale.value


def allowed_in(observation: Observation) -> list[Tensor]:
    """The actor's further arguments for a prepared observation. An actor without choices need take none."""
    return [observation[ALLOWED]] if ALLOWED in observation else []


def _privileged(spec: DataSpec, settings: Settings) -> dict[str, Feature]:
    public = spec.without(settings.privileged).observations
    return {key: feature for key, feature in spec.observations.items() if key not in public}


def target_copy(module: Any) -> Any:
    """A copy that no gradient trains, to follow `module` by Polyak averaging."""
    target = copy.deepcopy(module).requires_grad_(False)
    for part in target.modules():
        if hasattr(part, "running_mean"):
            part.track_running_stats = False  # Its statistics follow by Polyak averaging, like its weights.
    return target
