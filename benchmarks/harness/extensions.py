"""The examples that change the algorithm, timed on one backend."""

import time
import warnings
from typing import Any

import lightning
import torch

from examples.costly_pendulum import CostlyPendulum
from examples.dynamics_loss import Dynamics
from examples.lagrangian import Lagrangian
from examples.own_trunk import CosineSAC, Residual
from examples.tqc import TQC
from harness.learners import config
from harness.stepping import UNTIMED_UPDATES, Stopwatch
from lightning_sac import SAC, ReplayDataModule

COMPARED_UPDATES = 10


def build(case: str, backend: str) -> tuple[SAC, dict[str, Any]]:
    """The model and the data's settings, as in the example's `main`. Any other name is a preset."""
    if case == "tqc":
        return TQC(actor={"q_reduction": "mean"}, backend=backend), {}
    if case == "lagrangian":
        data = {"env": CostlyPendulum, "gym": {"max_episode_steps": 200}, "extras": ["cost"]}
        return Lagrangian(backend=backend), data
    if case == "own_trunk":
        adamw = {"class_path": torch.optim.AdamW, "init_args": {"weight_decay": 0.01}}
        network = {"class_path": Residual, "init_args": {"width": 64}, "optimizer": adamw}
        return CosineSAC(actor=network, critic=network, backend=backend), {}
    if case == "dynamics_loss":
        return SAC(losses=[Dynamics(0.5)], encoder={"encode_states": True}, n_step=1, backend=backend), {}
    preset = config(case)
    return SAC(**preset.get("model", {}), backend=backend), preset.get("data", {})


def weights(model: SAC) -> list[float]:
    return torch.cat([weight.flatten() for weight in model.parameters() if weight.requires_grad]).tolist()


def fit(case: str, backend: str, seconds: float) -> dict[str, Any]:
    """The rate, the seconds for the untimed updates, and the weights at the start and a few updates later."""
    warnings.filterwarnings("error", ".*could not be compiled")
    watch, result = Stopwatch(seconds, UNTIMED_UPDATES), {}

    class Watch(lightning.Callback):
        def on_train_batch_start(self, trainer: lightning.Trainer, model: SAC, *_: Any) -> None:
            if trainer.global_step == 0:
                result["initial"], self.start = weights(model), time.time()

        def on_train_batch_end(self, trainer: lightning.Trainer, model: SAC, *_: Any) -> None:
            if trainer.global_step == COMPARED_UPDATES:
                result["weights"] = weights(model)
            trainer.should_stop = not watch.goes_on(trainer.global_step)

    lightning.seed_everything(0)
    (model, data), callback = build(case, backend), Watch()
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=-1, limit_val_batches=0, callbacks=callback)
    trainer.fit(model, datamodule=ReplayDataModule(**{"env": "Pendulum-v1"} | data))
    return result | {"updates_a_second": watch.rate, "start_seconds": round(watch.start - callback.start, 1)}
