"""One vector from any mix of observation keys."""

import torch
from torch import Tensor, nn

from lightning_sac.core.batch import Observation
from lightning_sac.core.parts import build_part
from lightning_sac.core.spec import Feature, describe, mask_key
from lightning_sac.errors import require
from lightning_sac.extensions.cameras.networks.backbone import TunedCamera
from lightning_sac.extensions.cameras.networks.encoder import CameraEncoder
from lightning_sac.extensions.points.networks.pooled import PooledPoints
from lightning_sac.networks.modes import evaluating
from lightning_sac.settings import CameraSettings, EncoderSettings


class Concatenate(nn.Module):
    """The keys flattened and side by side."""

    def __init__(self, features: dict[str, Feature]) -> None:
        super().__init__()
        self.sizes = {key: feature.size for key, feature in features.items()}

    def forward(self, observation: Observation) -> Tensor:
        flat = [observation[key].reshape(-1, size) for key, size in self.sizes.items()]
        return flat[0] if len(flat) == 1 else torch.cat(flat, dim=1)


class JointEncoder(nn.Module):
    """Each key becomes a latent vector. The vectors are joined and projected to one."""

    def __init__(
        self, features: dict[str, Feature], settings: EncoderSettings, camera: CameraSettings
    ) -> None:
        super().__init__()
        self.parts, self.latents = nn.ModuleList(), nn.ModuleList()
        for part, own in _parts(features, settings, camera):
            self.parts.append(part)
            self.latents.append(_latent(output_size(part, own), settings.latent))
        many = len(self.parts) > 1
        self.projection = (
            _latent(len(self.parts) * settings.latent, settings.latent) if many else nn.Identity()
        )

    def prepare(self, observation: Observation) -> Observation:
        for part in self.parts:
            observation = prepared(part, observation)
        return observation

    def forward(self, observation: Observation) -> Tensor:
        latents = [latent(part(observation)) for part, latent in zip(self.parts, self.latents, strict=True)]
        return self.projection(torch.cat(latents, dim=1))


def build_encoder(
    features: dict[str, Feature], settings: EncoderSettings, camera: CameraSettings
) -> nn.Module:
    if settings.class_path:
        require(not settings.parts, "encoder.class_path replaces the whole encoder, so it cannot have parts.")
        named = {"class_path": settings.class_path, "init_args": settings.init_args}
        return build_part(named, nn.Module, features)
    only_states = all(feature.kind == "vector" for feature in features.values())
    if only_states and not (settings.encode_states or settings.parts or camera.backbone):
        return Concatenate(features)
    return JointEncoder(features, settings, camera)


@torch.no_grad()
def prepared(encoder: nn.Module, observation: Observation) -> Observation:
    """The observation with whatever the encoder computes once a batch."""
    prepare = getattr(encoder, "prepare", None)
    return observation if prepare is None else observation | prepare(observation)


@torch.no_grad()
def output_size(encoder: nn.Module, features: dict[str, Feature]) -> int:
    """The width of an encoder's output, found by running it."""
    example = {
        key: torch.ones(2, *feature.shape, dtype=torch.bool if feature.kind == "mask" else None)
        for key, feature in features.items()
    }
    with evaluating(encoder):
        output = encoder(prepared(encoder, example))
    valid = isinstance(output, Tensor) and output.ndim == 2 and len(output) == 2
    require(valid, f"The encoder {type(encoder).__name__} must return one tensor of shape [batch, features].")
    return output.shape[1]


def _latent(inputs: int, size: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, size), nn.LayerNorm(size), nn.Tanh())


def _parts(
    features: dict[str, Feature], settings: EncoderSettings, camera: CameraSettings
) -> list[tuple[nn.Module, dict[str, Feature]]]:
    parts, left = [], dict(features)
    for part in settings.parts:
        for key in part["keys"]:
            require(key in left, f"An encoder part asks for {key}, but the free keys are {describe(left)}.")
        own = {key: left.pop(key) for key in part["keys"]}
        named = {name: value for name, value in part.items() if name != "keys"}
        parts.append((build_part(named, nn.Module, own), own))
    for key in [key for key, feature in left.items() if feature.kind == "points"]:
        own = {name: left.pop(name) for name in (key, mask_key(key)) if name in left}
        parts.append((PooledPoints(own), own))
    for key, feature in left.items():
        own = {key: feature}
        require(feature.kind != "mask", f"{key} marks a point set's real rows: add it to that part's keys.")
        if feature.kind != "image":
            parts.append((Concatenate(own), own))
        elif camera.backbone:
            parts.append((TunedCamera(own, camera.architecture), own))
        else:
            parts.append((CameraEncoder(own, settings.channels), own))
    return parts
