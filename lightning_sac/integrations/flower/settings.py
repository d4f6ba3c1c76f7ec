"""The run config of the Flower app."""

from dataclasses import dataclass

from lightning_sac.errors import require

CHECKPOINT, HISTORY, FINISHED = "last.ckpt", "rounds.jsonl", "finished"
"""What the server writes into its output folder."""


@dataclass(frozen=True)
class RunSettings:
    """Each can be changed with `flwr run --run-config`.

    Args:
        sites: How many must be there to agree on the statistics. Later rounds take those that answer.
        rounds: How often the models are averaged.
        updates: Those of each site in a round.
        personal: Learn a policy for each of the sites that are there at the start.
        patience: The seconds that a round waits for the other sites, once the first has answered.
        seed: For the first weights and for each site's batches.
        output: The server's folder. If it holds a checkpoint, the run resumes from that.
    """

    sites: int = 2
    rounds: int = 10
    updates: int = 500
    personal: bool = False
    patience: float = 300.0
    seed: int = 0
    output: str = "federated"

    def __post_init__(self) -> None:
        for name, least in (("sites", 1), ("rounds", 1), ("updates", 1), ("patience", 0)):
            require(
                getattr(self, name) >= least, f"{name} must be at least {least}, not {getattr(self, name)}."
            )
