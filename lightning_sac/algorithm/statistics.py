"""The running statistics that scale observations and rewards."""

import torch

from lightning_sac.algorithm.support import warn_of_support
from lightning_sac.core.batch import Batch
from lightning_sac.core.distributed import DistributedContext
from lightning_sac.networks import Agent, CategoricalHead, evaluating
from lightning_sac.settings import Settings


@torch.no_grad()
def refresh_statistics(agent: Agent, settings: Settings, batch: Batch, ranks: DistributedContext) -> None:
    inputs = agent.inputs(batch.observation)
    agent.normalizer.update(inputs, ranks)
    if agent.privileged is not None:
        agent.privileged.update(inputs, ranks)
    if batch.rewards_seen is None:
        return
    q = torch.zeros(())
    if bounded := isinstance(agent.critic.head, CategoricalHead):  # Other values press against no limit.
        with evaluating(agent):
            q = agent.q_values(agent.prepare(batch.observation), agent.action_scaler.to_unit(batch.action))
    if settings.critic.scale_rewards:
        agent.reward_scale.update(batch.rewards_seen, q, ranks)
    if bounded:
        warn_of_support(agent, settings, batch, q)
