"""Asking a trained model, and scoring it. The algorithm is in module.py."""

from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from lightning.pytorch.utilities.seed import isolate_rng
from torch import Tensor

from lightning_sac import losses
from lightning_sac.core.batch import Batch, Episodes, Rows
from lightning_sac.core.observations import as_array
from lightning_sac.errors import require
from lightning_sac.networks.modes import evaluating
from lightning_sac.training.evaluation import Evaluation
from lightning_sac.training.lifecycle import Lifecycle

MOST_CLIENTS_DURING_FIT = 32


class Inference(Lifecycle):
    """All that `SAC` does without changing its weights."""

    @torch.no_grad()
    def forward(self, observation: Any) -> Tensor:
        """The deterministic action for a raw observation, single or batched, in the environment's units."""
        batch, leading = self._ready().batch_of(observation)
        with evaluating(self.agent):
            return self.agent(batch).reshape((*leading, *self.agent.spec.action_shape))

    @torch.no_grad()
    def encode(self, observation: Any) -> Tensor:
        """The critics' features of raw observations: `[..., features]`."""
        batch, leading = self._ready().batch_of(observation)
        with evaluating(self.agent):
            return self.agent.critic_encoder(self.agent.prepare(batch)).reshape(*leading, -1)

    @torch.no_grad()
    def q_values(self, observation: Any, action: Any, target: bool = False) -> Tensor:
        """`[E, B]` in the units of the rewards, for raw observations and actions."""
        agent = self._ready()
        (batch, leading), actions = agent.batch_of(observation), agent.tensor(as_array(action))
        expected = (*leading, *agent.spec.action_shape)
        require(
            actions.numel() == np.prod(expected),
            f"The actions have the shape {tuple(actions.shape)}; expected {expected}.",
        )
        with evaluating(agent):
            q = agent.q_values(agent.prepare(batch), agent.action_scaler.to_unit(actions), target)
        return q.reshape(-1, *leading)

    # Evaluation

    def validation_step(self, batch: Episodes | Batch, batch_idx: int) -> None:
        if isinstance(batch, Episodes):
            self._evaluation.add_episodes(batch)
            return
        agent = self.agent
        observation, following = agent.prepare(batch.observation), agent.prepare(batch.next_observation)
        action, scale = agent.action_scaler.to_unit(batch.action), agent.reward_scale.value
        # The deterministic next action keeps the figure free of noise, however rows are batched.
        next_action, next_log_prob = agent.actor.sample(agent.encoder(following), torch.zeros_like(action))
        next_q = agent.q_values(following, next_action, target=True) / scale
        target = losses.soft_target(next_q, *self._backup(batch, next_log_prob)) * scale
        q = agent.q_values(observation, action)
        chosen = agent.action_scaler.to_environment(agent.actor(agent.encoder(observation)))
        action_error = (chosen.reshape(action.shape) - batch.action.reshape(action.shape)).abs().mean(1)
        assert batch.client is not None
        self._evaluation.add_rows(batch.client, (q - target).abs().mean(0), q.mean(0), action_error)

    def predict_step(self, batch: Rows, batch_idx: int) -> dict[str, Tensor]:
        agent = self.agent
        observation = agent.prepare(batch.observation)
        action = agent.actor(agent.encoder(observation))
        return {
            "index": batch.row,
            "episode": batch.episode,
            "action": agent.action_scaler.to_environment(action).reshape(action.shape),
            "action_q": agent.q_values(observation, action).T,
            "data_action": batch.action.reshape(action.shape),
            "data_action_q": agent.q_values(observation, agent.action_scaler.to_unit(batch.action)).T,
        }

    def on_validation_epoch_start(self) -> None:
        self._evaluation = Evaluation(self._source.client_ids, self.device, self.ranks.count > 1)
        self._during_evaluation = ExitStack()
        self._during_evaluation.enter_context(self._averaged())
        # An environment may draw from the global generators, and evaluating must not change the training.
        self._during_evaluation.enter_context(isolate_rng(include_cuda=False))

    def on_validation_epoch_end(self) -> None:
        self._during_evaluation.close()
        many = self.trainer.state.fn == "fit" and len(self._source.client_ids) > MOST_CLIENTS_DURING_FIT
        prefix = "test" if self.trainer.testing else "val"
        results = self._evaluation.results(per_client=not many)
        if not self.trainer.sanity_checking:
            scores = {f"{prefix}/{name}": float(value) for name, value in results.items() if "/" not in name}
            self.metadata |= {"env": self._source.eval_env_id, "scores": scores}
        for name, value in results.items():
            # The metrics are over all ranks already. Left alone, Lightning would advise reducing them again.
            self.log(
                f"{prefix}/{name}",
                value,
                prog_bar=name == "return",
                sync_dist=self.ranks.count > 1,
                reduce_fx="max",
            )

    test_step = validation_step
    on_test_epoch_start = on_validation_epoch_start
    on_test_epoch_end = on_validation_epoch_end

    def _backup(self, batch: Batch, next_log_prob: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The algorithm's terms of a target."""
        raise NotImplementedError
