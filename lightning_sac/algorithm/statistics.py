"""The running statistics that scale observations and rewards."""

from collections.abc import Callable
from functools import partial

import torch

from lightning_sac.algorithm.support import check_support
from lightning_sac.core.batch import Batch
from lightning_sac.core.distributed import DistributedContext
from lightning_sac.networks import Agent, CategoricalHead, evaluating
from lightning_sac.networks.normalizers import RunningNormalizer
from lightning_sac.settings import Settings


@torch.no_grad()
def refresh_statistics(
    agent: Agent, settings: Settings, batch: Batch, ranks: DistributedContext
) -> Callable[[], None]:
    """It does not wait for the device. What it returns does, and reports values that do not fit."""
    inputs = agent.inputs(batch.observation)
    agent.normalizer.update(inputs, ranks)
    if agent.privileged is not None:
        agent.privileged.update(inputs, ranks)
    if batch.rewards_seen is None:
        return partial(_check, agent, settings, batch, None)
    q = torch.zeros_like(agent.reward_scale.value)
    if bounded := isinstance(agent.critic.head, CategoricalHead):  # Other values press against no limit.
        with evaluating(agent):
            q = agent.q_values(agent.prepare(batch.observation), agent.action_scaler.to_unit(batch.action))
    if settings.critic.scale_rewards:
        rewards = batch.reward if batch.steps is None else batch.reward / batch.steps
        agent.reward_scale.update(batch.rewards_seen, rewards, q, ranks)
    return partial(_check, agent, settings, batch, q if bounded else None)


def _check(agent: Agent, settings: Settings, batch: Batch, q: torch.Tensor | None) -> None:
    if q is not None and batch.rewards_seen is not None:
        check_support(agent.reward_scale, settings.critic.scale_rewards, batch.rewards_seen, q)
    for module in () if batch.action.is_cpu else agent.modules():  # On a CPU they have raised already.
        if isinstance(module, RunningNormalizer):
            module.refuse_overflow()
