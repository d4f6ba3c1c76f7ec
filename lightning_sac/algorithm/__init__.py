"""The parts of an update: what it computes, the terms of its losses, and how targets follow."""

from lightning_sac.algorithm.regularizers import BehaviorCloning, ConservativeQ
from lightning_sac.algorithm.terms import LossTerm
from lightning_sac.algorithm.update import Update, polyak_update

__all__ = ["BehaviorCloning", "ConservativeQ", "LossTerm", "Update", "polyak_update"]
