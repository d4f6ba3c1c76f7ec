"""The running statistics that scale observations and rewards."""

import warnings
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from lightning_sac.core.batch import Batch, RewardSummary
from lightning_sac.core.distributed import DistributedContext
from lightning_sac.errors import UsageError
from lightning_sac.networks import Agent, CategoricalHead, evaluating
from lightning_sac.networks.normalizers import RewardScale, RunningNormalizer
from lightning_sac.settings import Settings

INTERVAL = 16
"""Updates between two refreshes."""
SETTLED, SETTLED_INTERVAL = 4096, 64
"""Online, the interval from that update on. A refresh costs as much as an update."""
AT_THE_END = 0.98
"""A mean value beyond this part of the support is held back by it."""


@torch.no_grad()
def refresh_statistics(
    agent: Agent, settings: Settings, batch: Batch, seen: RewardSummary, ranks: DistributedContext
) -> Callable[[], None]:
    """It does not wait for the device. What it returns does, and reports values that do not fit."""
    inputs = agent.inputs(batch.observation)
    agent.normalizer.update(inputs, ranks)
    if agent.privileged is not None:
        agent.privileged.update(inputs, ranks)
    q = torch.zeros_like(agent.reward_scale.value)
    if isinstance(agent.critic.head, CategoricalHead):  # Other values press against no limit.
        with evaluating(agent):
            q = agent.q_values(agent.prepare(batch.observation), agent.learned_action(batch))
    if settings.critic.scale_rewards:
        rewards = batch.reward if batch.steps is None else batch.reward / batch.steps
        agent.reward_scale.update(seen, rewards, q, ranks)
    return partial(_check, agent, settings, seen, q)


def _check(agent: Agent, settings: Settings, seen: RewardSummary, q: Tensor) -> None:
    if isinstance(agent.critic.head, CategoricalHead):
        check_support(agent.reward_scale, settings.critic.scale_rewards, seen, q)
    for module in () if q.is_cpu else agent.modules():  # On a CPU they have raised already.
        if isinstance(module, RunningNormalizer):
            module.refuse_overflow()


def check_support(scale: RewardScale, scaled: bool, seen: RewardSummary, q: Tensor) -> None:
    """Raise if unscaled rewards do not fit, and warn once if the entropy bonus does not.

    `q` holds a batch's values, in the rewards' units.
    """
    end, mean = scale.support * float(scale.value), float(q.mean())
    if not scaled and (largest := max(seen.return_peak, -seen.lowest, seen.highest)) > end:
        raise UsageError(
            f"The critics' support holds values from {-end:.4g} to {end:.4g}, but rewards or discounted "
            f"returns reach {largest:.4g} in size, and would be clipped. Set critic.scale_rewards to true, "
            "raise critic.support, or set critic.bins to null."
        )
    earned = (seen.highest if mean > 0 else -seen.lowest) * scale.horizon
    if abs(mean) > AT_THE_END * end and not (scale.warned or (scaled and earned > 0.9 * end)):
        scale.warned = True
        warnings.warn(
            f"The critics' support holds values from {-end:.4g} to {end:.4g}, and the mean value has reached "
            f"{mean:.4g}. If that comes from the entropy bonus, reduce it or set critic.bins to null.",
            stacklevel=2,
        )
