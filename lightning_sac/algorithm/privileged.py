"""Teaching the actor's encoder with the keys that only the critics see."""

import torch

from lightning_sac.algorithm.terms import LossTerm
from lightning_sac.algorithm.update import Losses, Update
from lightning_sac.core.batch import Batch


class PrivilegedPrediction(LossTerm):
    """The actor's features must predict the privileged vectors (Pinto et al., 2018).

    The critics' gradient alone is a weak teacher for an encoder of images or points.
    """

    def __init__(self, weight: float) -> None:
        super().__init__()
        self.weight = weight

    def actor_losses(self, batch: Batch, update: Update) -> Losses:
        agent, features = update.agent, update.actor_features
        assert agent.predictor is not None
        truth = torch.cat([update.observation[key].reshape(len(features), -1) for key in agent.predicted], 1)
        return {"privileged_loss": self.weight * (agent.predictor(features) - truth).square().mean()}
