"""What the learner asks of a Trainer, and what it keeps of one."""

from typing import Any, cast

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import Timer
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy

from lightning_sac.errors import UsageError, require

PRECISIONS = ("32-true", "64-true", "bf16-mixed")


def limits_of(trainer: Trainer) -> dict[str, Any]:
    """As arguments of the Trainer."""
    limits: dict[str, Any] = {"max_steps": trainer.max_steps, "max_epochs": trainer.max_epochs}
    for timer in cast(Any, trainer).callbacks:
        if isinstance(timer, Timer) and timer._duration is not None:
            limits["max_time"] = {"seconds": round(timer._duration)}
    return limits


def refuse_unsupported(trainer: Trainer) -> None:
    if trainer.precision not in PRECISIONS:
        reason = (
            "its one loss scaler cannot serve two optimizers that step at different times"
            if trainer.precision == "16-mixed"
            else "the target networks' small steps would round to nothing"
        )
        raise UsageError(
            f"The precision {trainer.precision} is not supported: {reason}. Use 32, 64 or bf16-mixed."
        )
    name = type(trainer.strategy).__name__
    require(
        isinstance(trainer.strategy, SingleDeviceStrategy | DDPStrategy)
        and not name.startswith(("DeepSpeed", "SingleDeviceXLA", "XLA")),
        f"The strategy {name} is not supported: SAC needs whole networks on every rank, and averages their "
        "gradients itself. Use one device, ddp, ddp_spawn or ddp_notebook.",
    )
