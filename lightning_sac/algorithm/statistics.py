"""The running statistics that scale observations and rewards."""

import torch

from lightning_sac.core.batch import Batch, RewardSummary
from lightning_sac.core.distributed import DistributedContext
from lightning_sac.networks import Agent, CategoricalHead, evaluating
from lightning_sac.settings import Settings


@torch.no_grad()
def refresh_statistics(agent: Agent, settings: Settings, batch: Batch, ranks: DistributedContext) -> None:
    agent.normalizer.update(agent.inputs(batch.observation), ranks)
    if settings.critic.scale_rewards and batch.rewards_seen is not None:
        with evaluating(agent):
            q = agent.q_values(agent.prepare(batch.observation), agent.action_scaler.to_unit(batch.action))
        bounded = isinstance(agent.critic.head, CategoricalHead)  # Other values press against no limit.
        agent.reward_scale.update(batch.rewards_seen, q if bounded else torch.zeros_like(q), ranks)


def estimate_rewards(batch: Batch, discount: float, earlier: RewardSummary) -> RewardSummary:
    """For batches that come without a summary, and in no order: the largest return that any has suggested.

    A return is taken to be the batch's mean reward, earned until it is discounted away or terminates.
    """
    reward, goes_on = batch.reward.float(), float((~batch.terminated).float().mean())
    typical = abs(float(reward.mean())) / max(1 - discount * goes_on, 1e-3)
    lowest, highest = min(earlier.lowest, float(reward.min())), max(earlier.highest, float(reward.max()))
    return RewardSummary(0.0, max(earlier.return_peak, typical, -lowest, highest), lowest, highest)
