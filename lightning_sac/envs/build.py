"""From settings to the parts that extensions add to environments."""

from typing import Any

from lightning_sac.envs.settings import GymSettings
from lightning_sac.extensions.masks.envs import masked
from lightning_sac.extensions.simulators.envs.adapters import as_vector


def adapt_env(env: Any) -> Any:
    """What a user's id or callable made, with Gymnasium's interface if an extension knows its own."""
    return as_vector(env)


def wrap_env(env: Any, settings: GymSettings) -> Any:
    """The environment in the extensions' wrappers, which come after all others."""
    return masked(env, settings.max_points) if settings.masks else env
