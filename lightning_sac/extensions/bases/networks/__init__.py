"""Base policies. With one, the actor's output is a correction: a place in the range that the base gives."""

from lightning_sac.extensions.bases.networks.base import Base
from lightning_sac.extensions.bases.networks.fitted import FittedBase
from lightning_sac.extensions.bases.networks.given import ControllerBase, SavedBase

__all__ = ["Base", "ControllerBase", "FittedBase", "SavedBase"]
