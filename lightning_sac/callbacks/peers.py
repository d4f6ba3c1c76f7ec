"""Ending a rank whose peer has died. Over NCCL it would wait in a collective for half an hour or more."""

import logging
import os
import threading
from datetime import timedelta

import torch
import torch.distributed as dist
from lightning.pytorch import Callback, LightningModule, Trainer

log = logging.getLogger(__name__)

GRACE = 10.0
"""Seconds for the run to end by itself, as it does if all ranks have met the same error."""
CONNECTING, FOREVER = timedelta(minutes=1), timedelta(days=3650)


class PeerWatch(Callback):
    """A thread waits for the next rank's farewell over gloo, which notices a closed connection at once."""

    def __init__(self) -> None:
        self._running: tuple[dist.ProcessGroup, threading.Thread, threading.Event] | None = None

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.strategy.root_device.type == "cpu":  # Its own collectives go over gloo.
            return
        try:
            group = dist.new_group(backend="gloo", timeout=CONNECTING)
        except RuntimeError as error:
            log.warning(f"A dead rank will show only at the time-out. Set GLOO_SOCKET_IFNAME. ({error})")
            return
        ended, peer = threading.Event(), (trainer.global_rank + 1) % trainer.world_size
        farewell = dist.irecv(torch.zeros(1), peer, group)
        thread = threading.Thread(target=_watch, args=(farewell, peer, ended), daemon=True)
        thread.start()
        self._running = group, thread, ended

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._running is not None:
            (group, thread, ended), self._running = self._running, None
            ended.set()
            dist.send(torch.zeros(1), (trainer.global_rank - 1) % trainer.world_size, group)
            thread.join()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        if self._running is not None:
            self._running[2].set()
            self._running = None


def _watch(farewell: dist.Work, peer: int, ended: threading.Event) -> None:
    try:
        farewell.wait(FOREVER)
    except RuntimeError:
        if not ended.wait(GRACE):
            os.write(2, f"Rank {peer} has ended, so this one does too. Resume with --ckpt_path.\n".encode())
            os._exit(1)
