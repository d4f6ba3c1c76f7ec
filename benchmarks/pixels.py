"""Pendulum-v1 from its rendered picture alone, with the `pixels` preset, on one thread.

    python benchmarks/pixels.py

A run ends at the first validation of -250 or better, or after 45 minutes. Each validation is appended to
results/pixels.csv, and then the last weights' score on 50 other episodes as the split `test`.
"""

import argparse
import time
from pathlib import Path

import lightning
import torch
from harness.records import RESULTS, append
from scoring import VALIDATING, Curve, preset

from lightning_sac import SAC, ReplayDataModule

ENV = "Pendulum-v1"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--config", default="pixels")
    parser.add_argument("--minutes", type=float, default=45)
    parser.add_argument("--output", type=Path, default=RESULTS / "pixels.csv")
    options = parser.parse_args()
    torch.set_num_threads(1)
    config = preset(options.config)
    for seed in options.seeds:
        lightning.seed_everything(seed, verbose=False)
        model, data = SAC(**config["model"]), ReplayDataModule(env=ENV, **config["data"])
        curve = Curve(options.output, {"seed": seed, "split": "val"}, target=-250)
        trainer = lightning.Trainer(callbacks=curve, max_time={"minutes": options.minutes}, **VALIDATING)
        trainer.fit(model, datamodule=data)
        row = {
            "seed": seed,
            "split": "test",
            "env_steps": len(data.replay),
            "seconds": round(time.time() - curve.start),
        }
        episodes = ReplayDataModule(eval_env=ENV, eval_episodes=50, **config["data"])
        (scores,) = trainer.test(model, datamodule=episodes, verbose=False)
        append(options.output, row := row | {"return": round(scores["test/return"], 1)})
        print(row, flush=True)


if __name__ == "__main__":
    main()
