"""What the benchmarks of learning from logs, demonstrations and cameras share."""

import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gymnasium as gym
import lightning
import numpy as np
import yaml
from harness.records import QUIET, append

from lightning_sac.core.configs import PRESETS

FIRST_SEED = 2_000_000
VALIDATING = QUIET | {"limit_val_batches": 1.0, "max_epochs": -1}


def mean_return(act: Callable[[np.ndarray], np.ndarray], env: str, episodes: int) -> float:
    envs = gym.make_vec(env, episodes, vectorization_mode="sync")
    observation, _ = envs.reset(seed=FIRST_SEED)
    total, playing = 0.0, np.ones(episodes, bool)
    while playing.any():
        observation, reward, terminated, truncated, _ = envs.step(act(observation))
        total += reward[playing].sum()
        playing &= ~(terminated | truncated)
    envs.close()
    return round(float(total) / episodes, 1)


class CpuLimit(lightning.Callback):
    """Stops after so many CPU seconds from the start of training."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds

    def on_train_start(self, *_: Any) -> None:
        self.end = time.process_time() + self.seconds

    def on_train_batch_end(self, trainer: lightning.Trainer, *_: Any) -> None:
        trainer.should_stop |= time.process_time() >= self.end


class Curve(lightning.Callback):
    """Appends `labels` and the figures of each validation to a CSV file. It can stop at a `target` return."""

    def __init__(self, path: Path, labels: dict[str, Any], target: float = math.inf) -> None:
        self.path, self.labels, self.target, self.start = path, labels, target, time.time()

    def on_validation_end(self, trainer: lightning.Trainer, _: lightning.LightningModule) -> None:
        if trainer.sanity_checking:
            return
        score = float(trainer.callback_metrics["val/return"])
        steps = len(trainer.datamodule.replay) if trainer.state.fn == "fit" else 0
        row = {"env_steps": steps, "seconds": round(time.time() - self.start), "return": round(score, 1)}
        append(self.path, self.labels | row)
        print(self.labels | row, flush=True)
        trainer.should_stop |= score >= self.target


def preset(name: str) -> dict[str, Any]:
    """A shipped config by name, or any by its path."""
    return yaml.safe_load((Path(name) if name.endswith(".yaml") else PRESETS / f"{name}.yaml").read_text())
