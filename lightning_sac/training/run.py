"""`TrainingRun`: all that `fit` keeps beside the model, and what happens around each update."""

from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Callback, Trainer
from torch import Tensor
from torch.optim import Optimizer

from lightning_sac.algorithm.statistics import refresh_statistics
from lightning_sac.algorithm.update import Draws
from lightning_sac.core.batch import Batch, RewardSummary, concatenate
from lightning_sac.core.class_paths import path_of
from lightning_sac.core.distributed import DistributedContext
from lightning_sac.core.options import to_plain
from lightning_sac.data.map_style import as_batch
from lightning_sac.data.replay.transforms import RandomShift
from lightning_sac.data.returns import RewardSizes, combine, estimate_rewards
from lightning_sac.export.checkpoint import METADATA_KEY, RUN_KEY
from lightning_sac.extensions.bases.training.fitting import BaseTraining, refuse_unfit
from lightning_sac.extensions.federation.training import Federation
from lightning_sac.networks.ensemble import EnsembleBatchNorm
from lightning_sac.training import compat
from lightning_sac.training.backends import Backends
from lightning_sac.training.backends.compiled import History
from lightning_sac.training.compat_loop import restore_loop, shorten_loop
from lightning_sac.training.optimization import HookedOptimizerStep, NonFiniteGuard, average_gradients
from lightning_sac.training.optimizers import adopt_parameters
from lightning_sac.training.rates import LearningRates
from lightning_sac.training.reach import PATIENCE, ReachCheck
from lightning_sac.training.stored_data import DATA_KEY, as_stored
from lightning_sac.training.trainers import limits_of, updates_between_waits
from lightning_sac.utils.private import without_private

STATISTICS_INTERVAL = 16
"""Updates between two refreshes of the running normalisers and the reward scale."""
SETTLED, SETTLED_INTERVAL = 4096, 64
"""Online, the interval from that update on. A refresh costs as much as an update."""


class TrainingRun(Callback):
    """It is a callback, so that a subclass may override the module's hooks without calling `super()`."""

    def __init__(self, model: Any) -> None:
        self.model, self.source, self.active = model, model.data_source, False
        self.backends: Backends | None = None
        self.federation: Federation | None = None
        self.base: BaseTraining | None = None
        self._unfinished_round: dict[str, Any] | None = None
        self._saved_ranks: list[dict[str, Any]] = []
        self._rewards, self._history = RewardSummary(), History()
        self._sizes, self._unread = RewardSizes(), list[tuple[int, Tensor, Tensor]]()
        self._warn: Callable[[], None] | None = None

    def train_on(self, item: Any) -> None:
        """One update, with all that comes before and after it."""
        model, step, spec = self.model, self._updates(), self.source.spec
        batch = self._complete(as_batch(item, spec), step)
        settled = step >= SETTLED and spec.mode == "online"
        refresh = step % (SETTLED_INTERVAL if settled else STATISTICS_INTERVAL) == 0
        if spec.rewarded or spec.mode != "offline":
            self._update(batch if self.base is None else self.base.corrections(batch, step), step, refresh)
        if self.base is not None:
            model.last_metrics.update(self.base.clone(batch, step, refresh, self._transformed))
        if (step + 1) % self._wait_interval == 0:
            self._check(step + 1, batch)
        self._count()
        if self.federation is not None:
            self.federation.after_update(step + 1)

    def _update(self, batch: Batch, step: int, refresh: bool) -> None:
        model = self.model
        assert self.backends is not None
        if refresh:
            self._warn = refresh_statistics(model.agent, model.settings, batch, self.step.ranks)
        for term in model.loss_terms:
            term.before_update(batch, step)
        batch = self._transformed(batch)
        model.last_metrics.update(self.backends.update(batch, self.draw(batch.action.shape[0], step)))
        td_errors = model.last_metrics.pop("td_error", None)
        if self.source.wants_td_errors:
            self.guard.check(step + 1, batch)
            self.source.report_td_errors(td_errors)

    def _check(self, update: int, batch: Batch | None = None) -> None:
        """Read what the device has noted since the last call."""
        self._read_rewards()
        if self._warn is not None:
            warn, self._warn = self._warn, None
            warn()
        if self.base is not None:
            self.base.check(update)
        self.guard.check(update, batch)

    def _transformed(self, batch: Batch) -> Batch:
        for transform in self._transforms:
            batch = transform(batch, self.generator)
        return batch

    def draw(self, rows: int, step: int) -> Draws:
        agent, settings = self.model.agent, self.model.settings
        like = agent.action_scaler.low
        options: dict[str, Any] = {"generator": self.generator, "device": like.device}
        noise = torch.randn(2, rows, agent.spec.action_size, dtype=like.dtype, **options)
        critics, size = settings.critic.num_critics, settings.critic.target_subset
        subset = None if size in (None, critics) else torch.rand(critics, **options).topk(size).indices
        return Draws(noise, subset, trains_actor=step % settings.actor.delay == 0)

    def on_fit_start(self, trainer: Trainer, pl_module: Any) -> None:
        model, source, self.active = self.model, self.source, True
        model.to(torch.float64 if trainer.precision == "64-true" else torch.float32).train()
        model.metadata["env"] = source.eval_env_id
        refuse_unfit(model, model._builder.base_is_default)
        adopt_parameters(model, trainer.optimizers)
        went_online = model.agent.spec.mode == "offline" and source.spec.mode != "offline"
        self.rates = LearningRates(model, went_online)
        self.guard = NonFiniteGuard(model.ranks, model.agent.halted)
        self.generator = torch.Generator(model.device).manual_seed(model.ranks.new_seed())
        self._transforms = [RandomShift(shift)] if (shift := model.settings.camera.shift) else []
        for transform in self._transforms:
            transform.setup(source.spec)

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        model, federated = self.model, self.model.settings.federation.every
        compat.keep_ddp_idle(trainer)
        compat.restart_validation(trainer)
        compat.agree_on_timed_validation(trainer)
        shorten_loop(trainer)
        self._count, self._first_step = compat.take_over_global_step(trainer), trainer.global_step
        self._updates = compat.global_step_reader(trainer)
        self._wait_interval = updates_between_waits(trainer)
        ranks = DistributedContext() if federated else model.ranks
        for module in model.modules():
            if isinstance(module, EnsembleBatchNorm):
                module.ranks = ranks if compat.syncs_batch_norm(trainer) else DistributedContext()
        self.step = HookedOptimizerStep(model, trainer.optimizers, ranks, self.guard)
        self.federation = Federation(model, self.step, model.ranks) if federated else None
        self.base = None if model.agent.base is None else BaseTraining(model, ranks)
        self._restore_own_state(trainer)
        self.rates.start()
        self._reach = ReachCheck(self.step)
        self.backends = Backends(self.step, self._reach, self._history)

    def on_train_batch_start(self, trainer: Trainer, *_: Any) -> None:
        self._step_before, self.step.optimizers = self._updates(), trainer.optimizers
        self.rates.before_update()

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: Any, optimizer: Optimizer) -> None:
        if not self.step.stepping:
            average_gradients(optimizer, self.step.ranks)

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        if self._updates() == self._step_before:  # A subclass has a `training_step` all of its own.
            self._count()
        self.model.metadata.pop("scores", None)  # They were those of other weights.
        if not self.model.trained:
            self.model.trained = True
        if self._updates() == self._first_step + PATIENCE:
            self._reach.warn_of_untrained()

    def on_train_end(self, trainer: Trainer, pl_module: Any) -> None:
        self.source.finish_collecting()
        if self.federation is not None:
            self._unfinished_round = self.federation.state()  # The last checkpoint goes on from there.
            self.federation.synchronize()
        self.federation = None
        self._check(trainer.global_step)
        self.rates.warn_of_idle_schedulers()
        self._reach.warn_of_untrained()

    def on_fit_end(self, trainer: Trainer, pl_module: Any) -> None:
        # A backend holds tensors that the model may have left behind on its way to the CPU.
        self._leave(trainer)
        self.backends, self._unfinished_round = None, None

    def on_exception(self, trainer: Trainer, pl_module: Any, exception: BaseException) -> None:
        self._leave(trainer)

    def on_save_checkpoint(self, trainer: Trainer, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if not hasattr(self, "generator") or pl_module is not self.model or RUN_KEY in checkpoint:
            return
        self._check(trainer.global_step)
        device = self.generator.device  # After the run, the model is back on the CPU.
        own: dict[str, Any] = {"device": device.type, "rewards": list(self._rewards)}
        own["compiled"] = asdict(self._history)
        own |= {"noise": self.generator.get_state(), "torch": torch.get_rng_state()}
        if device.type != "cpu":
            own[device.type] = torch.get_device_module(device).get_rng_state(device)
        if self.base is not None:
            own["base"] = self.base.state()
        if self._unfinished_round is not None:
            own["federation"] = self._unfinished_round
        if self.federation is not None:
            own["federation"] = self.federation.state()
            with self.federation.averaged():
                checkpoint["state_dict"] = {name: v.clone() for name, v in self.model.state_dict().items()}
        run = {
            "limits": limits_of(trainer),
            "precision": trainer.precision,
            "data": path_of(type(self.source)),
            "trained": self.model.trained,
        }
        checkpoint[RUN_KEY] = run | {"ranks": self.model.ranks.gather(own)}
        describe_in(checkpoint, self.model)

    def on_load_checkpoint(self, trainer: Trainer, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if trainer.state.fn != "fit":
            return
        compat.mend_epoch_count(checkpoint)
        self._saved_ranks = checkpoint.get(RUN_KEY, {}).get("ranks", [])
        # A run that stopped in its warm-up goes on with random actions.
        self.model.trained = bool(checkpoint.get(RUN_KEY, {}).get("trained", True))
        # Lightning keeps a data module's state under the name of its class, and a subclass has another.
        if hasattr(self.source, "load_state_dict") and type(self.source).__qualname__ not in checkpoint:
            states = [
                v for k, v in checkpoint.items() if k != RUN_KEY and isinstance(v, dict) and "ranks" in v
            ]
            self.source.load_state_dict(states[0] if states else {"ranks": []})

    def _leave(self, trainer: Trainer) -> None:
        self.active = False
        restore_loop(trainer)
        if self.backends is not None:
            self.backends.current.close()
        if self.base is not None:
            self.base.close()

    def _complete(self, batch: Batch, step: int) -> Batch:
        """With the summary of the rewards, and all environment steps that the model has learned from."""
        if batch.rewards_seen is None:
            self._unread.append((step, batch.reward, batch.terminated))
            if batch.reward.is_cpu or not self._rewards.return_peak:
                self._read_rewards()
            batch = batch._replace(rewards_seen=self._rewards)
        if batch.env_steps is not None:
            model = self.model
            new_steps = model.ranks.count / (model.settings.updates_per_step or 1)
            counted = model.metadata.get("env_steps", 0) + new_steps
            model.metadata["env_steps"] = max(counted, batch.env_steps)
            if counted > batch.env_steps:
                batch = batch._replace(env_steps=counted)
        # A loader's last batch may have a single row, and batch statistics need two.
        return batch if batch.action.shape[0] > 1 else concatenate([batch, batch])

    def _read_rewards(self) -> None:
        """Those of a loader that brings no summary. It waits for the device."""
        unread, self._unread = self._unread, []
        for step, reward, terminated in unread:
            rewards, ends = reward.float().cpu().numpy().ravel(), terminated.cpu().numpy()
            if np.isfinite(rewards).all():  # Else the loss reports them.
                self._rewards = combine(
                    self._rewards, estimate_rewards(rewards, ends, self.model.settings.discount)
                )
                self._sizes.add_all(rewards, f"row {{}} of batch {step}".format).refuse_gap()

    def _restore_own_state(self, trainer: Trainer) -> None:
        """This rank's random streams, and under federation its own weights."""
        saved, self._saved_ranks = self._saved_ranks, []
        ranks, device = self.model.ranks, self.model.device
        if saved and self.base is not None:
            self.base.restore(saved[ranks.rank % len(saved)].get("base", {}))
        if len(saved) == ranks.count and saved[ranks.rank]["device"] == device.type:
            own: dict[str, Any] = saved[ranks.rank]
            self._rewards = RewardSummary(*own.get("rewards", ()))
            self._history = History(**own.get("compiled", {}))
            self.generator.set_state(own["noise"].cpu())
            torch.set_rng_state(own["torch"].cpu())
            if device.type in own:
                torch.get_device_module(device).set_rng_state(own[device.type].cpu(), device)
            if self.federation is not None and "federation" in own:
                self.federation.restore(own["federation"])
        elif saved:
            self.generator.manual_seed(self.generator.initial_seed() + trainer.global_step)
        elif ranks.count > 1:
            torch.manual_seed(ranks.new_seed())  # Dropout and loss terms use the global generator.


def describe_in(checkpoint: dict[str, Any], model: Any) -> None:
    """As plain values: a subclass's hyperparameters may be objects, which a safe load would refuse.

    This is the last to touch a checkpoint, so it also takes out the secrets and the absolute paths.
    """
    checkpoint[METADATA_KEY] = to_plain(model.metadata)
    for key in checkpoint.keys() & {model.CHECKPOINT_HYPER_PARAMS_KEY, DATA_KEY}:
        checkpoint[key] = as_stored(checkpoint[key])
    checkpoint.update(without_private(checkpoint))
