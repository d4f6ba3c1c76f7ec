"""The former names of `shared.py`."""

from lightning_sac.integrations.flower.shared import *  # noqa: F403
from lightning_sac.integrations.flower.shared import ROUNDS

HISTORY = ROUNDS
