"""The entropy bonus of discrete choices."""

from typing import cast

from lightning_sac import losses
from lightning_sac.algorithm.terms import LossTerm
from lightning_sac.algorithm.update import Losses, Update
from lightning_sac.core.batch import Batch
from lightning_sac.networks import ChoiceHead


class ChoiceEntropy(LossTerm):
    """Rewards the choices' entropy in the actor's loss, and adjusts the temperature that weights it.

    Args:
        share: The target, as a part of the largest entropy that the mask allows.
        target: The target in nats, in place of that.
    """

    def __init__(self, share: float, target: float | None = None) -> None:
        super().__init__()
        self.share, self.target = share, target

    def actor_losses(self, batch: Batch, update: Update) -> Losses:
        entropy, largest = cast(ChoiceHead, update.agent.actor.head).entropy(update.actor_output)
        temperature = update.agent.temperature.log_choice_value.exp()
        target = self.share * largest.mean() if self.target is None else self.target
        update.log("choice_entropy", entropy)
        update.log("choice_temperature", temperature)
        return {
            "choice_entropy_loss": -temperature.detach() * entropy.mean(),
            "choice_temperature_loss": losses.temperature_loss(temperature, -entropy, target),
        }
