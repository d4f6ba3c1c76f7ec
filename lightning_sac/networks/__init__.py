"""The networks. They are plain torch modules, so they work in any training loop."""

from typing import TYPE_CHECKING

from lightning_sac.core.lazy import lazy_exports

if TYPE_CHECKING:
    from lightning_sac.networks.actor import Actor as Actor
    from lightning_sac.networks.agent import Agent as Agent
    from lightning_sac.networks.agent import target_copy as target_copy
    from lightning_sac.networks.critic import Critic as Critic
    from lightning_sac.networks.heads import ActionHead as ActionHead
    from lightning_sac.networks.heads import CategoricalHead as CategoricalHead
    from lightning_sac.networks.heads import ChoiceHead as ChoiceHead
    from lightning_sac.networks.heads import CriticHead as CriticHead
    from lightning_sac.networks.heads import GaussianHead as GaussianHead
    from lightning_sac.networks.heads import ScalarHead as ScalarHead
    from lightning_sac.networks.mlp import MLP as MLP
    from lightning_sac.networks.modes import evaluating as evaluating
    from lightning_sac.networks.temperature import Temperature as Temperature

__getattr__, __dir__, __all__ = lazy_exports(__name__)
