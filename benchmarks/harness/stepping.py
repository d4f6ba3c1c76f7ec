"""Steps a second of any learner, and their limit. Only the learner's library is imported."""

import logging
import math
import time
from itertools import pairwise
from logging.handlers import BufferingHandler
from typing import Any

from harness.training import train
from harness.worker import launched

ENV, OBSERVATIONS, ACTIONS = "HalfCheetah-v5", 17, 6
UNTIMED_UPDATES = 200


class Stopwatch:
    """Call `goes_on` after each step, until it returns False. The first calls are not timed."""

    def __init__(self, seconds: float, untimed: int) -> None:
        self.seconds, self.untimed, self.rate = seconds, untimed, math.nan

    def goes_on(self, steps: int, *_: Any) -> bool:
        now = time.time()
        if self.untimed > 0:
            self.untimed, self.start, self.first = self.untimed - 1, now, steps
            return True
        self.rate = round((steps - self.first) / (now - self.start), 1)
        return now - self.start < self.seconds


def calls_in_warm_up(learner: dict[str, Any]) -> int:
    """A peer calls back after each step, and ours after each update."""
    settings = learner.get("settings", {})
    return settings.get("learning_starts", settings.get("N_WARMUP_STEPS", 0))


def steps_a_second(learner: dict[str, Any], seconds: float, device: str = "cpu") -> dict[str, Any]:
    """With the line in which a run of ours names its backend, so that one that declined is seen."""
    log, lines = logging.getLogger("lightning_sac.fast"), BufferingHandler(1000)
    log.setLevel(logging.INFO)
    log.addHandler(lines)
    watch = Stopwatch(seconds, calls_in_warm_up(learner) + UNTIMED_UPDATES)
    train(learner, ENV, 0, watch.goes_on, device)
    return {"steps_a_second": watch.rate, "log": " ".join(line.getMessage() for line in lines.buffer)}


def seconds_to_start(learner: dict[str, Any], updates: int) -> dict[str, float]:
    watch = Stopwatch(0, calls_in_warm_up(learner) + updates)
    train(learner, ENV, 0, watch.goes_on)
    return {"seconds": round(watch.start - launched(), 1)}


def update_flops(settings: Any, batch_size: int) -> float:
    """The floating-point operations in the matrix products of one update on `ENV`."""
    actor, critic = settings.actor, settings.critic

    def layers(*widths: int) -> list[int]:
        return [2 * batch_size * inputs * outputs for inputs, outputs in pairwise(widths)]

    def gradients(costs: list[int], norm: str) -> int:
        """Each layer's weight and input. Only a batch norm in front needs the first layer's input."""
        return 2 * sum(costs) - (0 if norm == "batch" else costs[0])

    policy = layers(OBSERVATIONS, *actor.hidden, 2 * ACTIONS)
    one_critic = layers(OBSERVATIONS + ACTIONS, *critic.hidden, critic.bins or 1)
    q = [critic.num_critics * cost for cost in one_critic]
    joint = [2 * cost for cost in q[:-1]] + q[-1:] if critic.norm == "batch" else q
    critic_step = sum(policy) + 2 * sum(joint) + gradients(joint, critic.norm)
    actor_step = sum(policy) + gradients(policy, actor.norm) + 2 * sum(q)
    return critic_step + actor_step / actor.delay


def peak_flops(precision: str, device: str) -> float:
    """The best rate of large products, by torch or NumPy."""
    import torch

    from lightning_sac.utils import Timer

    side, best = 1024 if device == "cpu" else 8192, math.inf
    squares: list[Any] = [torch.randn(side, side, device=device).to(getattr(torch, precision))]
    if (device, precision) == ("cpu", "float32"):
        squares.append(squares[0].numpy())
    for square in squares:
        end = time.time() + 1
        while time.time() < end:
            with Timer(device) as timer:
                square @ square
            best = min(best, timer.elapsed)
    return 2 * side**3 / best


def limits(learner: dict[str, Any], device: str = "cpu") -> list[dict[str, Any]]:
    """Steps a second if only the matrix products took time, at the peak rate of each precision."""
    import lightning

    from harness.fitting import QUIET
    from lightning_sac import SAC, ReplayDataModule

    model = SAC(**learner.get("model", {}) | {"backend": "eager"})
    data = ReplayDataModule(env=ENV, **learner.get("data", {}))
    lightning.Trainer(max_steps=1, **QUIET).fit(model, datamodule=data)  # Some settings follow from the task.
    flops, rows = update_flops(model.settings, data.batch_size) * model.settings.updates_per_step, []
    for precision in ("float32", "bfloat16"):
        peak = peak_flops(precision, device)
        note = f"{flops / 1e6:.1f} MFLOP at {peak / 1e9:.1f} GFLOP/s"
        rows.append({"learner": f"{precision} limit", "steps_a_second": round(peak / flops, 1), "log": note})
    return rows
