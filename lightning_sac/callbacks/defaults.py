"""The callbacks that `SAC` adds to every Trainer."""

from collections.abc import Sequence

from lightning.pytorch import Callback, Trainer

from lightning_sac.callbacks.checkpoints import use_our_checkpoints
from lightning_sac.callbacks.cores import PinCores
from lightning_sac.callbacks.monitor import Monitor
from lightning_sac.callbacks.peers import PeerWatch
from lightning_sac.callbacks.progress import calm_default_bar
from lightning_sac.callbacks.signals import Signals
from lightning_sac.callbacks.threads import ThreadCount
from lightning_sac.training import compat


def add_default_callbacks(trainer: Trainer, others: Sequence[Callback]) -> None:
    """One that the Trainer has already is left as it is."""
    callbacks = compat.callbacks_of(trainer)
    use_our_checkpoints(callbacks)
    calm_default_bar(callbacks)
    for_ranks = [PinCores(), PeerWatch()] if trainer.world_size > 1 else []
    for callback in [*others, Monitor(), ThreadCount(), *for_ranks]:
        if not any(isinstance(present, type(callback)) for present in callbacks):
            callbacks.insert(0, callback)
    # Last, so that every other callback has seen an update before the run stops on it.
    callbacks[:] = [*(callback for callback in callbacks if not isinstance(callback, Signals)), Signals()]
