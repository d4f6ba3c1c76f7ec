"""Samples a second on one rank and on several, each with one thread. It needs a system that forks.

    python benchmarks/ranks.py [--ranks 2] [--updates 300] [--rounds 3]

The networks are 256x256 and each rank takes batches of 256 from its own HalfCheetah-v5. The runs take turns,
and the table has the median and range over the rounds. Ranks that exchange nothing show the machine's limit.
"""

import argparse
import logging
import multiprocessing
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import lightning
import torch
import yaml
from harness.records import QUIET

from lightning_sac import SAC, ReplayDataModule

BATCH, UNTIMED = 256, 50
TEXTBOOK = yaml.safe_load((Path(__file__).parents[1] / "configs" / "sac.yaml").read_text())["model"]
WIDE = {"hidden": [256, 256]}
CASES = {
    "The defaults at that size": {"actor": WIDE, "critic": WIDE},
    "`sac`": TEXTBOOK,
    "`sac` with `fast=False`": TEXTBOOK | {"fast": False},
}
NO_EXCHANGE = {"federation": {"every": 10**9}}


class Clock(lightning.Callback):
    def __init__(self) -> None:
        self.seconds = multiprocessing.get_context("fork").Value("d", 0.0)

    def on_train_batch_end(self, trainer: lightning.Trainer, *_: Any) -> None:
        if trainer.global_step == UNTIMED:
            self.start = time.perf_counter()
        if trainer.global_step == trainer.max_steps and trainer.is_global_zero:
            self.seconds.value = time.perf_counter() - self.start


def rate(settings: dict[str, Any], ranks: int, updates: int) -> float:
    clock, strategy = Clock(), "ddp_fork" if ranks > 1 else "auto"
    with tempfile.TemporaryDirectory() as folder:
        options = QUIET | {"logger": True, "enable_checkpointing": True, "default_root_dir": folder}
        trainer = lightning.Trainer(
            max_steps=UNTIMED + updates, devices=ranks, strategy=strategy, callbacks=clock, **options
        )
        trainer.fit(SAC(**settings), datamodule=ReplayDataModule(env="HalfCheetah-v5", batch_size=BATCH))
    return ranks * BATCH * updates / clock.seconds.value


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--updates", type=int, default=300)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    torch.set_num_threads(1)
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    print(f"| Settings | 1 rank | {options.ranks} ranks | Ratio | Without exchange |\n|---|--:|--:|--:|--:|")
    for name, settings in CASES.items():
        runs = (settings, 1), (settings, options.ranks), (settings | NO_EXCHANGE, options.ranks)
        rounds = [[rate(*run, options.updates) for run in runs] for _ in range(options.rounds)]
        one, many, _ = map(statistics.median, zip(*rounds, strict=True))
        ratios = sorted(many / one for one, many, _ in rounds)
        spread = f"{statistics.median(ratios):.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f})"
        limit = statistics.median(apart / one for one, _, apart in rounds)
        print(f"| {name} | {one:,.0f} | {many:,.0f} | {spread} | {limit:.2f} |", flush=True)


if __name__ == "__main__":
    main()
