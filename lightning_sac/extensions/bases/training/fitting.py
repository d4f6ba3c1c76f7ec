"""A base policy during `fit`: cloning the logs, and showing the critics corrections in place of actions."""

import logging
from collections.abc import Callable
from typing import Any

import torch
from lightning.pytorch.utilities import rank_zero_only, rank_zero_warn
from torch import Tensor

from lightning_sac.algorithm.update import polyak_update
from lightning_sac.core.batch import Batch
from lightning_sac.core.distributed import DistributedContext
from lightning_sac.core.spec import DataSpec
from lightning_sac.errors import TrainingError, require
from lightning_sac.extensions.bases.networks import ControllerBase, FittedBase
from lightning_sac.extensions.bases.networks.base import full_precision
from lightning_sac.extensions.cameras.networks.backbone import backbones
from lightning_sac.settings import Settings, idle_base_settings
from lightning_sac.training import compat
from lightning_sac.training.backends import coverage
from lightning_sac.training.optimization import copy_from_flat, flat_copy
from lightning_sac.utils.cuda_graphs import Graphed, cloned

log = logging.getLogger(__name__)

AVERAGED_PART, LEAST_RATE = 0.1, 2e-4
"""The base is an average over about this last part of its updates, and at most over 1 / this many."""
GRADIENT_CLIP, WEIGHT_DECAY = 1.0, 0.01


class BaseTraining:
    """A fitted base learns only offline, with an optimizer of its own. So every backend can run the rest."""

    def __init__(self, model: Any, ranks: DistributedContext) -> None:
        self.model, self.ranks, self.agent, self.base = model, ranks, model.agent, model.agent.base
        self._offline, self._checked = model.data_source.spec.mode == "offline", False
        self._optimizer: torch.optim.Optimizer | None = None
        if isinstance(self.base, FittedBase) and self._offline:
            self._weights = [self.agent.imitator.get_parameter(name) for name in self.base.trained_names]
            tuned = {weight for part in backbones(self.agent.imitator) for weight in part.parameters()}
            groups = [{"params": [w for w in self._weights if (w in tuned) == own]} for own in (False, True)]
            self._optimizer = torch.optim.AdamW(groups, weight_decay=WEIGHT_DECAY, fused=True)
        elif self._offline:
            self.base.least_room.fill_(model.settings.base.scale)
        else:
            self.base.widen(model.settings.base, model.metadata.get("env_steps", 0))
        self._failed = torch.zeros_like(self.agent.halted)
        self._tensors = [*self.agent.parameters(), *self.agent.buffers()]
        self._graphs: dict[str, Graphed] = {}
        if self._optimizer is not None and coverage.can_capture_base(model, ranks):
            self._graphs = {
                "corrections": Graphed(self.agent.as_corrections, model.device, "The base"),
                "step": Graphed(self._step, model.device, "The base's update", [self._optimizer]),
            }

    def corrections(self, batch: Batch, step: int) -> Batch:
        if not self._checked and isinstance(self.base, ControllerBase):
            self.base.refuse_memory(self.agent.inputs(batch.observation))
        self._checked = True
        if not self._offline:
            # A stream of the user's own may not count its steps.
            batch = batch._replace(env_steps=batch.env_steps or step + 1)
            self.base.widen(self.model.settings.base, batch.env_steps)
        if not self._graphs:
            return self.agent.as_corrections(batch)
        corrected = self._graphs["corrections"](batch._replace(rewards_seen=None), reads=self._tensors)
        return cloned(corrected)._replace(rewards_seen=batch.rewards_seen)

    def clone(
        self, batch: Batch, step: int, refresh: bool, augment: Callable[[Batch], Batch]
    ) -> dict[str, Tensor]:
        """One step on the logged actions, unless the base has had its updates."""
        settings, agent = self.model.settings, self.agent
        if self._optimizer is None or step >= (settings.base.updates or step + 1):
            return {}
        for group, rate in zip(
            self._optimizer.param_groups, (settings.base.lr, settings.camera.lr), strict=True
        ):
            group["lr"] = rate
        with full_precision(self.base.least_room), torch.no_grad():
            inputs = agent.inputs(augment(batch).observation)
            if refresh:
                self.base.normalizer.update(inputs, self.ranks)
        rate = self.base.least_room.new_full((), max(1 / (1 + AVERAGED_PART * step), LEAST_RATE))
        arguments = inputs, agent.chunk_of(batch), rate
        loss = (
            self._graphs["step"](*arguments, reads=self._tensors) if self._graphs else self._step(*arguments)
        )
        if self.ranks.count < self.model.ranks.count and (step + 1) % settings.federation.every == 0:
            self._share_step_sizes()
        return {"base_loss": loss}

    def check(self, update: int) -> None:
        if self._failed:
            raise TrainingError(
                f"The base's gradient was not finite by update {update}. It changed no weight and no "
                "checkpoint. Check the observations and actions for NaN, or lower base.lr."
            )

    def close(self) -> None:
        self._graphs = {}

    def state(self) -> dict[str, Any]:
        return {} if self._optimizer is None else self._optimizer.state_dict()

    def restore(self, state: dict[str, Any]) -> None:
        if self._optimizer is not None and state:
            self._optimizer.load_state_dict(state)

    def _share_step_sizes(self) -> None:
        """Adam's own scales would make the steps of clients that disagree cancel (Chen et al., 2020)."""
        assert self._optimizer is not None
        squares = [state["exp_avg_sq"] for state in self._optimizer.state.values()]
        copy_from_flat(self.model.ranks.mean(flat_copy(squares)), squares)

    def _step(self, inputs: dict[str, Tensor], actions: Tensor, rate: Tensor) -> Tensor:
        """Once a loss has not been finite, it changes no weight."""
        with full_precision(rate):
            loss = self._descend(self.base.normalizer(inputs), actions)
        polyak_update(self.agent.imitator, self.base.model, rate * ~self.agent.halted)
        return loss

    def _descend(self, normalized: dict[str, Tensor], actions: Tensor) -> Tensor:
        assert self._optimizer is not None
        weights, imitator = self._weights, self.agent.imitator
        for weight in weights:  # Only for this step, so that Lightning's optimizers leave them alone.
            weight.requires_grad_(True)
        try:
            loss = imitator.loss(normalized, actions)
            gradients = torch.autograd.grad(loss, weights, materialize_grads=True)
        finally:
            for weight in weights:
                weight.requires_grad_(False)
        statistics = [buffer for buffer in imitator.buffers() if buffer.is_floating_point()]
        if statistics and self.ranks.count > 1:
            copy_from_flat(self.ranks.mean(flat_copy(statistics)), statistics)
        flat = self.ranks.mean(flat_copy(gradients))
        norm, halted = torch.linalg.vector_norm(flat), self.agent.halted
        self._failed |= ~(norm.isfinite() | halted)
        halted |= self._failed
        flat *= (GRADIENT_CLIP / (norm + 1e-6)).clamp(max=1)
        for weight, part in zip(weights, flat.split([weight.numel() for weight in weights]), strict=True):
            weight.grad = part.view_as(weight)
        if halted.device.type not in ("cpu", "mps"):
            compat.skip_step_if(self._optimizer, halted)
            self._optimizer.step()
        elif not halted and not compat.step_fused_adam(self._optimizer):
            self._optimizer.step()
        for weight in weights:
            weight.grad = None
        return loss.detach()


@rank_zero_only
def announce(settings: Settings, spec: DataSpec, asked_for: bool | None) -> None:
    """Say what `base.kind auto` came to, where that may surprise. `asked_for` is `offline.adaptive`."""
    if settings.base.noise and spec.history == 1:
        log.info(
            "The logged actions depend on more than the observation, so the policy's will vary as they do. "
            "If a controller with memory made the logs, give data.history."
        )
    if settings.offline.adaptive and not asked_for:
        log.info(
            "Your own losses, head or algorithm see actions as they were logged, so this run has adaptive "
            "cloning in place of a base policy. To have a base, set base.kind to gaussian or flow."
        )


def refuse_unfit(model: Any, base_is_default: bool) -> None:
    """Raise if the model's base, or its lack of one, cannot learn from this run's data."""
    spec, fitted = model.data_source.spec, isinstance(model.agent.base, FittedBase)
    # Before now, a checkpoint that is to be resumed may not have brought its base.
    if idle := idle_base_settings(model.settings):
        rank_zero_warn(f"These settings do not apply to this task: {', '.join(idle)}.")
    if spec.mode != "offline":
        remedy = "Fit on the logs without env first, and then resume that run with env."
        require(model.trained or not fitted, f"A fitted base learns only offline. {remedy}")
        require(
            model.trained or spec.rewarded, f"The data set has no rewards, so it can only be cloned. {remedy}"
        )
        return
    require(
        spec.rewarded or fitted,
        "The data set has no rewards, so it can only be cloned, and this model has no fitted base. Set "
        "read.reward, or start a run with base.kind flow.",
    )
    require(
        not (fitted and spec.rewarded and not model.agent.spec.rewarded),
        "This model was cloned from logs without rewards, so offline the rewards would change no action. To "
        "learn from them, start a new run.",
    )
    require(
        model.trained or not (fitted and spec.remembers and spec.history == 1 and base_is_default),
        "These logs look like those of a controller with memory, such as a PID: its actions depend on "
        "earlier readings, and a policy that sees only the present one would do worse. Give it a memory with "
        "history=4 (--data.history 4). To do without, choose base.kind or base.chunk yourself.",
    )
