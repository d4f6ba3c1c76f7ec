from lightning_sac.data.rewards import *  # noqa: F403 TEMPORARY
