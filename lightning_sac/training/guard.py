"""Stopping a run at the first loss that is not finite, before it spoils a weight."""

import torch
from torch import Tensor

from lightning_sac.algorithm.update import Phase
from lightning_sac.core.batch import Batch
from lightning_sac.core.distributed import DistributedContext
from lightning_sac.core.options import dotted
from lightning_sac.errors import TrainingError

PHASES: tuple[Phase, Phase] = ("critic", "actor")


class NonFiniteGuard:
    """Remembers on the device which loss was the first not to be finite, and on which ranks.

    It sets the flag `tripped`, which holds all weights still. So the host need not read it on every update.
    """

    def __init__(self, ranks: DistributedContext, tripped: Tensor) -> None:
        self.rank, self.tripped = ranks.rank, tripped.fill_(False)
        self.culprits = tripped.new_zeros(len(PHASES), ranks.count)

    def record(self, phase: Phase, bad: Tensor) -> None:
        """`bad` is this rank's flag, or one for each rank."""
        self.culprits[PHASES.index(phase), slice(None) if bad.ndim else self.rank] |= bad & ~self.tripped
        self.tripped |= self.culprits.any()

    def check(self, update: int, batch: Batch | None = None) -> None:
        if not self.tripped:
            return
        phase = int(self.culprits.any(1).int().argmax())
        ranks = self.culprits[phase].nonzero().flatten().tolist()
        where = f" on rank {', '.join(map(str, ranks))}" if self.culprits.shape[1] > 1 else ""
        columns = dotted(batch._asdict()).items() if batch else ()
        bad = [name for name, value in columns if torch.is_tensor(value) and not value.isfinite().all()]
        cause = "Check the size of rewards and observations, lower the learning rates or set gradient_clip."
        if bad:
            cause = f"The batch holds NaN or infinity in {', '.join(bad)}."
        raise TrainingError(
            f"The {PHASES[phase]} loss or its gradient was not finite{where} by update {update}. "
            f"It changed no weight and no checkpoint. {cause}"
        )
