"""Make the narrow data sets of offline.py: 100,000 steps from a half-trained policy.

    python benchmarks/half_trained.py FOLDER

Training stops at the first validation with half an expert's return or more. That policy then samples its
actions into NAME.h5, and is kept as NAME.ckpt.
"""

import argparse
from pathlib import Path

import lightning
import torch
from scoring import VALIDATING

from lightning_sac import SAC, ReplayDataModule
from lightning_sac.cli import main as command

HALF_AN_EXPERT = {"HalfCheetah-v5": 5000, "Hopper-v5": 1700}


class StopAt(lightning.Callback):
    def __init__(self, score: float) -> None:
        self.score = score

    def on_validation_end(self, trainer: lightning.Trainer, _: lightning.LightningModule) -> None:
        trainer.should_stop = bool(trainer.callback_metrics.get("val/return", 0) >= self.score)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    torch.set_num_threads(1)
    for env, score in HALF_AN_EXPERT.items():
        lightning.seed_everything(0)
        trainer = lightning.Trainer(callbacks=StopAt(score), default_root_dir=folder, **VALIDATING)
        trainer.fit(SAC(), datamodule=ReplayDataModule(env=env, eval_episodes=5))
        trainer.save_checkpoint(policy := folder / f"{env}.ckpt", weights_only=True)
        command(["collect", str(folder / f"{env}.h5"), f"--ckpt_path={policy}", "--steps=100000"])


if __name__ == "__main__":
    main()
