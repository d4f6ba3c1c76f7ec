"""Rewards and values that are larger than the critics are meant to hold."""

import warnings

import torch
from torch import Tensor

from lightning_sac.core.batch import Batch, RewardSummary
from lightning_sac.core.outliers import GAP, TrimmedSummary, warn_of_wild
from lightning_sac.networks import Agent
from lightning_sac.settings import Settings

AT_THE_END = 0.98
"""A mean value beyond this part of the support is held back by it."""


def clip_wild_rewards(agent: Agent, settings: Settings, batch: Batch) -> Batch:
    """Clip the few rewards that the scale leaves out. Cut off by the support alone, they lure the actor."""
    seen, reward = batch.rewards_seen, batch.reward
    if not isinstance(seen, TrimmedSummary) or not settings.critic.scale_rewards:
        return batch
    limit = GAP * max(-seen.lowest, seen.highest)
    wild = (reward.abs() > max(limit, _largest_sum(seen))) & reward.isfinite()
    wild &= wild.sum() <= max(len(reward) // 4, 1)
    if reward.is_cpu and not wild.any():
        return batch
    # An estimate sees only some of the batches. A GPU leaves the warning to it, or it would have to wait.
    if reward.is_cpu and not seen.outliers and not agent.reward_scale.warned:
        agent.reward_scale.warned = True
        warn_of_wild(float(reward[wild][0]), seen)
    return batch._replace(reward=torch.where(wild, reward.clamp(-limit, limit), reward))


def warn_of_support(agent: Agent, settings: Settings, batch: Batch, q: Tensor) -> None:
    """Warn, once, if a categorical critic cuts values off. `q` holds the batch's, in the rewards' units."""
    scale, seen, scaled = agent.reward_scale, batch.rewards_seen, settings.critic.scale_rewards
    if scale.warned or seen is None:
        return
    end, mean, reward = scale.support * float(scale.value), float(q.mean()), float(batch.reward.abs().max())
    earned = (seen.highest if mean > 0 else -seen.lowest) * scale.horizon
    if not scaled and seen.return_peak > end:
        cause = f"discounted returns reach {seen.return_peak:.4g} in size"
    elif reward > max(2 * end, _largest_sum(seen)) and not isinstance(seen, TrimmedSummary):
        cause = f"a batch has a reward of size {reward:.4g}"
    elif abs(mean) > AT_THE_END * end and not (scaled and earned > 0.9 * end):  # Else the scale is growing.
        cause = f"the mean value has reached {mean:.4g}"
    else:
        return
    remedy = "Set critic.scale_rewards to true, raise critic.support, or set critic.bins to null."
    if scaled:
        remedy = "If that comes from a transform or the entropy bonus, reduce it or set critic.bins to null."
    scale.warned = True
    warnings.warn(
        f"The critics' support holds values from {-end:.4g} to {end:.4g} and clips all others, but {cause}. "
        f"{remedy}",
        stacklevel=2,
    )


def _largest_sum(seen: RewardSummary) -> float:
    """The rewards of some steps are the difference of two running returns, so no ordinary sum is larger."""
    return 2 * seen.return_peak
