"""The networks. They are plain torch modules, so they work in any training loop."""

from lightning_sac.networks.actor import Actor
from lightning_sac.networks.agent import Agent, target_copy
from lightning_sac.networks.critic import Critic
from lightning_sac.networks.heads import (
    ActionHead,
    CategoricalHead,
    ChoiceHead,
    CriticHead,
    GaussianHead,
    ScalarHead,
)
from lightning_sac.networks.mlp import MLP
from lightning_sac.networks.modes import evaluating
from lightning_sac.networks.temperature import Temperature

__all__ = [
    "MLP",
    "ActionHead",
    "Actor",
    "Agent",
    "CategoricalHead",
    "ChoiceHead",
    "Critic",
    "CriticHead",
    "GaussianHead",
    "ScalarHead",
    "Temperature",
    "evaluating",
    "target_copy",
]
