"""HalfCheetah-v5 online, from the checkpoints that offline.py left in FOLDER. No setting changes but `env`.

    python benchmarks/going_online.py FOLDER

The return at the start and after every 1,000 updates is appended to results/going_online.csv.
"""

import argparse
from pathlib import Path

import lightning
import torch
from harness.records import RESULTS
from scoring import VALIDATING, Curve

from lightning_sac import SAC, ReplayDataModule

ENV = "HalfCheetah-v5"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--steps", type=int, default=60_000)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--output", type=Path, default=RESULTS / "going_online.csv")
    options = parser.parse_args()
    torch.set_num_threads(1)
    for seed in options.seeds:
        lightning.seed_everything(seed, verbose=False)
        path, curve = options.folder / f"halfcheetah-{seed}.ckpt", Curve(options.output, {"seed": seed})
        data = ReplayDataModule(
            options.folder / f"{ENV}.h5", ENV, max_env_steps=options.steps, eval_episodes=5
        )
        lightning.Trainer(callbacks=curve, **VALIDATING).validate(SAC(), data, path, verbose=False)
        lightning.Trainer(callbacks=curve, **VALIDATING).fit(SAC(), datamodule=data, ckpt_path=path)


if __name__ == "__main__":
    main()
