"""Heads give a network's outputs their meaning: a distribution over actions, or a value."""

from lightning_sac.networks.heads.action import ActionHead, GaussianHead
from lightning_sac.networks.heads.choice import ChoiceHead
from lightning_sac.networks.heads.critic import CategoricalHead, CriticHead, ScalarHead

__all__ = ["ActionHead", "CategoricalHead", "ChoiceHead", "CriticHead", "GaussianHead", "ScalarHead"]
