"""From settings to the extensions' parts of a run. Each is imported only if the run needs it."""

from collections.abc import Callable
from typing import Any

from lightning_sac.algorithm import LossTerm
from lightning_sac.core.batch import Batch
from lightning_sac.core.options import fields_of
from lightning_sac.core.spec import DataSpec
from lightning_sac.data.replay.transforms import BatchTransform, RandomShift
from lightning_sac.networks import Agent
from lightning_sac.settings import Settings
from lightning_sac.training.optimization import OptimizerStep
from lightning_sac.training.protocols import UpdateHook


def loss_terms(settings: Settings) -> list[LossTerm]:
    if not settings.federation.proximal:
        return []
    from lightning_sac.extensions.federation.algorithm import Proximal

    return [Proximal(settings.federation.proximal)]


def augmentations(settings: Settings) -> list[BatchTransform]:
    """They run after the normalisers have seen a batch."""
    return [RandomShift(settings.camera.shift)] if settings.camera.shift else []


def update_hooks(step: OptimizerStep, augment: Callable[[Batch], Batch]) -> dict[str, UpdateHook]:
    """In their order, under the keys that their states have in a checkpoint."""
    settings, hooks = step.model.settings, dict[str, UpdateHook]()
    if settings.base.is_used:
        from lightning_sac.extensions.bases.training.fitting import BaseTraining

        hooks["base"] = BaseTraining(step.model, step.ranks, augment)
    if settings.federation.every:
        from lightning_sac.extensions.federation.training import Federation

        hooks["federation"] = Federation(step, settings.federation.every)
    return hooks


class GivenParts:
    """What the user's arguments bring from outside: a policy to correct, or a pretrained backbone.

    Attributes:
        arguments: Those of the model, with a name in place of any Python object.
    """

    def __init__(self, arguments: dict[str, Any]) -> None:
        self.arguments, self._base = arguments, None
        if (fields_of(arguments.get("base")) or {}).get("policy") is not None:
            from lightning_sac.extensions.bases.training.given import GivenBase

            self._base = GivenBase(arguments["base"])
            self.arguments = arguments | {"base": self._base.chosen}

    @property
    def controller(self) -> Callable[..., Any] | None:
        return self._base.controller if self._base else None

    def descriptions(self, settings: Settings, spec: DataSpec) -> dict[str, Any]:
        """The settings with which a stored model can be built again without those sources."""
        described: dict[str, Any] = {}
        if settings.camera.backbone:
            from lightning_sac.extensions.cameras.networks.pretrained import architecture_of

            described["camera"] = {"architecture": architecture_of(settings.camera.backbone)}
        if self._base and (saved := self._base.description(settings.base, spec.without(settings.privileged))):
            described["base"] = {"saved": saved}
        return described

    def load_weights(self, agent: Agent, settings: Settings) -> None:
        """Into the networks of a new model."""
        if settings.camera.backbone:
            from lightning_sac.extensions.cameras.networks.backbone import load_pretrained

            load_pretrained(agent, settings.camera.backbone)
        if self._base:
            self._base.copy_weights(agent.base)
