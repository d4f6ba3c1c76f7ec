"""`LossTerm`: a further loss, given to `SAC(losses=[...])`."""

from torch import nn

from lightning_sac.algorithm.update import Losses, Phase, Update
from lightning_sac.core.batch import Batch, Progress
from lightning_sac.core.parts import Part
from lightning_sac.networks import Agent


class LossTerm(nn.Module, Part):
    """Override `critic_losses`, `actor_losses` or both. Each entry is minimised, and logged as `train/NAME`.

    Its parameters are saved with the model, and trained in its `phase`.
    """

    @property
    def phase(self) -> Phase:
        """The critics', unless the term has only `actor_losses`."""
        return "actor" if type(self).critic_losses is LossTerm.critic_losses else "critic"

    def setup(self, agent: Agent) -> None:
        """Make layers here, where `agent.width` and `agent.spec` give their sizes."""

    def note_progress(self, progress: Progress) -> None:
        """Hear how many steps and which rewards the data has seen. It runs just before `before_update`."""

    def before_update(self, batch: Batch, step: int) -> None:
        """Runs before each update under every backend. `step` counts the updates so far."""

    def critic_losses(self, batch: Batch, update: Update) -> Losses:
        return {}

    def actor_losses(self, batch: Batch, update: Update) -> Losses:
        return {}
