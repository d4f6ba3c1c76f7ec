"""Training on several ranks: its rate and its messages. It needs a system that forks."""

import json
import time
from collections import Counter
from pathlib import Path
from typing import Any
from unittest import mock

import lightning
import torch

from harness.fitting import QUIET
from harness.stepping import ENV
from lightning_sac import SAC, ReplayDataModule

BATCH, UNTIMED = 256, 50
FROM_RANK_0 = Path("rank0.json")


class Clock(lightning.Callback):
    def on_train_batch_end(self, trainer: lightning.Trainer, *_: Any) -> None:
        if trainer.global_step == UNTIMED:
            self.start = time.perf_counter()
        if trainer.global_step == trainer.max_steps and trainer.is_global_zero:
            FROM_RANK_0.write_text(json.dumps(time.perf_counter() - self.start))


class Listener(lightning.Callback):
    """Counts the all-reduces of each size."""

    def on_train_batch_end(self, trainer: lightning.Trainer, *_: Any) -> None:
        if trainer.global_step == UNTIMED:
            self.spy = mock.patch("torch.distributed.all_reduce", wraps=torch.distributed.all_reduce).start()
        if trainer.global_step == trainer.max_steps and trainer.is_global_zero:
            FROM_RANK_0.write_text(json.dumps([call.args[0].nbytes for call in self.spy.call_args_list]))


def fit(model: dict[str, Any], ranks: int, updates: int, callback: lightning.Callback) -> Any:
    """What the callback wrote on rank 0."""
    options = QUIET | {"logger": True, "enable_checkpointing": True, "callbacks": callback}
    strategy = "ddp_fork" if ranks > 1 else "auto"
    trainer = lightning.Trainer(max_steps=UNTIMED + updates, devices=ranks, strategy=strategy, **options)
    trainer.fit(SAC(**model), datamodule=ReplayDataModule(env=ENV, batch_size=BATCH))
    return json.loads(FROM_RANK_0.read_text())


def samples_a_second(model: dict[str, Any], ranks: int, updates: int) -> dict[str, int]:
    return {"samples_a_second": round(ranks * BATCH * updates / fit(model, ranks, updates, Clock()))}


def all_reduces(model: dict[str, Any], updates: int) -> list[dict[str, int]]:
    counts = Counter(fit(model, 2, updates, Listener()))
    return [{"bytes": size, "count": counts[size]} for size in sorted(counts, reverse=True)]
