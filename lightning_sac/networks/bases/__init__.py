"""Base policies. With one, the actor's output is a correction: a place in the range that the base gives."""

from lightning_sac.networks.bases.base import Base
from lightning_sac.networks.bases.fitted import FittedBase
from lightning_sac.networks.bases.given import ControllerBase, SavedBase

__all__ = ["Base", "ControllerBase", "FittedBase", "SavedBase"]
