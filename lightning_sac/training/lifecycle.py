"""Building, saving and restoring the learner. The algorithm is in module.py."""

import math
import os
from collections.abc import Mapping
from contextlib import nullcontext
from typing import IO, TYPE_CHECKING, Any, Self, cast

import torch
from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor, nn

from lightning_sac.callbacks.checkpoints import use_our_checkpoints
from lightning_sac.callbacks.cores import PinCores
from lightning_sac.callbacks.monitor import Monitor
from lightning_sac.callbacks.progress import calm_default_bar
from lightning_sac.core.batch import Batch
from lightning_sac.core.class_paths import already_imported, class_paths, refuse_untrusted
from lightning_sac.core.distributed import DistributedContext
from lightning_sac.core.options import NOT_STORED, as_group, merge, nested, to_plain
from lightning_sac.core.spec import DataSpec
from lightning_sac.errors import require
from lightning_sac.export.checkpoint import (
    HEADER_KEY,
    METADATA_KEY,
    Header,
    refuse_changes,
    refuse_other_task,
    with_choices,
)
from lightning_sac.export.folder import SavedModel
from lightning_sac.export.hub import HubMixin
from lightning_sac.networks.agent import Agent
from lightning_sac.networks.encoders.backbone import backbones, load_pretrained
from lightning_sac.networks.ensemble import EnsembleBatchNorm
from lightning_sac.networks.pretrained import architecture_of
from lightning_sac.policy import Policy
from lightning_sac.settings import Settings
from lightning_sac.training.federation import Federation
from lightning_sac.training.optimization import NonFiniteGuard, OptimizerStep, Polyak
from lightning_sac.training.protocols import DataSource
from lightning_sac.training.trainers import limits_of, refuse_unsupported

if TYPE_CHECKING:
    from lightning_sac.training.backends.cpu_kernels.update import FastUpdate
    from lightning_sac.training.backends.cuda_graph import CapturedUpdate

RUN_KEY = "run"


class Lifecycle(LightningModule, HubMixin):
    """Builds the networks from the data's spec, or from the spec inside a `state_dict`."""

    agent: Agent

    def __init__(self, given: dict[str, Any]) -> None:
        """`given` holds only the settings that the user chose. A checkpoint supplies the others."""
        super().__init__()
        self.automatic_optimization = False
        self._chosen = to_plain(given)
        require(
            NOT_STORED not in str(self._chosen), "Settings must be numbers, strings, lists and dicts of them."
        )
        self._apply_settings(self._chosen)
        self._trusted = set(class_paths(self._chosen))
        self.ranks, self.trained, self._went_online = DistributedContext(), False, False
        self.last_metrics: dict[str, Any] = {}
        self.metadata: dict[str, Any] = {}
        self._federation: Federation | None = None
        self._generator: torch.Generator | None = None
        self._fast: FastUpdate | CapturedUpdate | None = None
        self._saved_ranks: list[dict[str, Any]] = []

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls,
        checkpoint_path: str | os.PathLike[str] | IO[bytes],
        map_location: torch.device | str | None = None,
        *,
        strict: bool | None = None,
        weights_only: bool | None = None,
        trust: bool = False,
        **changes: Any,
    ) -> Self:
        """Load a model, onto the CPU by default. It needs neither the data nor the callbacks.

        Args:
            checkpoint_path: The file.
            map_location: The device to put the model on.
            strict: Whether every weight must be there. True by default.
            weights_only: Accepted as in Lightning. The file is always read without running code from it.
            trust: Allow importing encoder classes that the checkpoint names outside this package.
            changes: Settings to change, such as `critic={"lr": 1e-4}`.
        """
        stored = SavedModel.from_checkpoint(checkpoint_path)
        return cls._from_saved(stored, device=map_location, strict=strict, trust=trust, **changes)

    def to_policy(self, device: torch.device | str = "cpu") -> Policy:
        """A copy of the actor as it is now."""
        return Policy(self._to_saved(), device, trust=True)

    def _to_saved(self) -> SavedModel:
        self._ready()
        return SavedModel.of(self.state_dict(), dict(self.metadata))

    @classmethod
    def _from_saved(
        cls,
        stored: SavedModel,
        device: torch.device | str | None = None,
        strict: bool | None = None,
        trust: bool = False,
        **changes: Any,
    ) -> Self:
        require(
            strict is False or any(name.startswith("agent.critic.") for name in stored.weights),
            "This is a policy without its critics. Load it with Policy.load, or save it from SAC.",
        )
        model, settings = cls(**changes), stored.header.settings
        model._trusted.update(class_paths(settings) if trust else ())
        refuse_untrusted(settings, model._trusted)
        model.load_state_dict(stored.weights | {HEADER_KEY: stored.header.encode()}, strict is not False)
        model.metadata = dict(stored.metadata)
        return model if device is None else model.to(device)

    def get_extra_state(self) -> Tensor:
        header = Header(self.agent.spec, to_plain(self.settings)) if self._built else None
        return torch.zeros(0, dtype=torch.uint8) if header is None else header.encode()

    def set_extra_state(self, state: Tensor) -> None:
        """`load_state_dict` has read it already."""

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        """Build the networks first: the parent of a spawned run has none, and would keep nothing."""
        if HEADER_KEY in state_dict or not self._built:
            header = Header.of(state_dict)
            refuse_untrusted(header.settings, {*self._trusted, *already_imported(header.settings)})
            if self._built:
                refuse_changes(header.settings, to_plain(self.settings))
                refuse_other_task(header.spec, self.agent.spec)
            else:
                self._apply_settings(with_choices(header.settings, self._chosen))
            if not self._built or header.spec != self.agent.spec:
                with torch.random.fork_rng(devices=[]):
                    self.agent = Agent(header.spec, self.settings)
                self.to(self.device, state_dict["agent.action_scaler.low"].dtype)
        self.trained = True
        self.metadata.pop("scores", None)
        return super().load_state_dict(state_dict, strict, assign)

    def add_encoder_part(self, part: dict[str, Any], raw_keys: list[str]) -> None:
        current = to_plain(self.settings)
        parts = [part if other["keys"] == part["keys"] else other for other in current["encoder"]["parts"]]
        change = {
            "encoder": {"parts": parts if part in parts else [*parts, part]},
            "normalization": {"per_key": dict.fromkeys(raw_keys, "none")},
        }
        if self._built:
            refuse_changes(current, merge(current, change))
        self._chosen = merge(self._chosen, change)
        self._trusted.update(class_paths(part))
        self._apply_settings(merge(current, change))

    def configure_callbacks(self) -> list[Callback]:
        # Returning them would make Lightning drop the user's own callbacks of related types.
        callbacks = cast(Any, self.trainer).callbacks
        use_our_checkpoints(callbacks)
        calm_default_bar(callbacks)
        for kind in (Monitor, PinCores) if self.trainer.world_size > 1 else (Monitor,):
            if not any(isinstance(callback, kind) for callback in callbacks):
                callbacks.insert(0, kind())
        return []

    def setup(self, stage: str) -> None:
        refuse_unsupported(self.trainer)
        self.ranks, self._federation, self._generator = self._source.ranks, None, None
        self._apply_settings(to_plain(self.settings.resolved(self._source.spec)))
        if self._built:
            refuse_other_task(self.agent.spec, self._source.spec)
        elif not self.trainer.ckpt_path:
            self._build_new(self._source.spec)

    def configure_optimizers(self) -> list[torch.optim.Optimizer]:
        self.to(torch.float64 if self.trainer.precision == "64-true" else torch.float32)
        agent, settings = self.agent.train(), self.settings
        self._update_ranks = ranks = DistributedContext() if settings.federation.every else self.ranks
        self._guard = NonFiniteGuard(self.ranks, self.device)
        critics = [agent.critic_encoder, agent.critic]
        actor = [agent.actor] if agent.shared else [agent.encoder, agent.actor]
        others: list[tuple[nn.Module, float]] = [(agent.temperature, settings.temperature.lr)]
        others += [] if agent.behavior is None else [(agent.behavior, settings.actor.lr)]
        others += [(part, settings.camera.lr) for part in backbones(nn.ModuleList(actor))]
        tuned = [(part, settings.camera.lr) for part in backbones(agent.critic_encoder)]
        self._critic_descent = OptimizerStep("critic", critics, settings.critic, ranks, self._guard, tuned)
        self._actor_descent = OptimizerStep("actor", actor, settings.actor, ranks, self._guard, others)
        targets = [part for part in (agent.target_encoder, agent.target_critic) if part is not None]
        self._polyak = Polyak(critics[-len(targets) :], targets)
        synchronized = getattr(self.trainer.strategy, "_layer_sync", None) is not None
        for module in agent.modules():
            if isinstance(module, EnsembleBatchNorm):
                module.ranks = ranks if synchronized else DistributedContext()
        return [self._critic_descent.optimizer, self._actor_descent.optimizer]

    def on_fit_start(self) -> None:
        self.metadata["env"] = self._source.eval_env_id
        self._generator = torch.Generator(self.device).manual_seed(self.ranks.new_seed())

    def on_train_start(self) -> None:
        # DDP would copy rank 0's buffers over the others' on its first pass, undoing a federated resume.
        vars(self.trainer.strategy.model)["require_forward_param_sync"] = False
        if self.settings.federation.every:
            descents = self._critic_descent, self._actor_descent
            self._federation = Federation(self.agent, descents, self.settings.federation, self.ranks)
        self._went_online = self.agent.spec.mode == "offline" != self._source.spec.mode
        decayed = self.global_step >= (self.settings.schedule.updates or math.inf)
        if decayed and self._went_online:
            rank_zero_warn(
                "The offline run's learning rates have decayed, and stay so online. To have them back, give "
                "--model.schedule.updates null."
            )
        saved, self._saved_ranks = self._saved_ranks, []
        assert self._generator is not None
        if len(saved) == self.ranks.count and saved[self.ranks.rank]["device"] == self.device.type:
            own = saved[self.ranks.rank]
            self._generator.set_state(own["noise"].cpu())
            torch.set_rng_state(own["torch"].cpu())
            if self.device.type == "cuda":
                torch.cuda.set_rng_state(own["cuda"].cpu(), self.device)
            if self._federation is not None and "federation" in own:
                self._federation.restore(own["federation"])
        elif saved:
            self._generator.manual_seed(self._generator.initial_seed() + self.global_step)
        elif self.ranks.count > 1:
            torch.manual_seed(self.ranks.new_seed())  # Dropout uses the global generator.

    def on_train_end(self) -> None:
        self._fast = None
        if self._federation is not None:
            self._federation.synchronize()
        self._guard.check(self.global_step)

    def on_fit_end(self) -> None:
        self._federation = None  # It holds tensors that the model may have left behind on its way to the CPU.

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint[METADATA_KEY] = dict(self.metadata)
        if self._generator is None:
            return
        self._guard.check(self.global_step)
        device = self._generator.device  # After the run, the model is back on the CPU.
        own = {
            "device": device.type,
            "noise": self._generator.get_state(),
            "torch": torch.get_rng_state(),
        }
        if device.type == "cuda":
            own["cuda"] = torch.cuda.get_rng_state(device)
        if self._federation is not None:
            own["federation"] = self._federation.state()
            with self._federation.averaged():
                checkpoint["state_dict"] = {name: value.clone() for name, value in self.state_dict().items()}
        run = {"limits": limits_of(self.trainer), "precision": self.trainer.precision}
        checkpoint[RUN_KEY] = run | {"ranks": self.ranks.gather(own)}

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        header = Header.of(checkpoint.get("state_dict"))
        refuse_untrusted(header.settings, self._trusted)
        refuse_other_task(header.spec, self._source.spec)
        with_choices(header.settings, self._chosen)
        self._modules.pop("agent", None)  # `load_state_dict` builds it with the checkpoint's settings.
        self.metadata = dict(checkpoint.get(METADATA_KEY, {}))
        fitting = self.trainer.state.fn == "fit"
        if not fitting:
            checkpoint.pop("callbacks", None)  # Or Lightning asks for the callbacks of the training run.
        self._saved_ranks = checkpoint.get(RUN_KEY, {}).get("ranks", []) if fitting else []

    def __getstate__(self) -> dict[str, Any]:
        """A copy or a spawned process gets the model, without the state of a run."""
        run = ("_critic_descent", "_actor_descent", "_polyak", "_guard", "_evaluation", "_during_evaluation")
        state = {name: value for name, value in super().__getstate__().items() if name not in run}
        return state | {"_federation": None, "_generator": None, "_fast": None}

    @property
    def _built(self) -> bool:
        return "agent" in self._modules

    def _build_new(self, spec: DataSpec) -> None:
        camera = self.settings.camera
        require(
            spec.image_keys or not camera.shift, "camera.shift moves images, and the observation has none."
        )
        if camera.backbone:
            described = nested("camera.architecture", architecture_of(camera.backbone))
            self._apply_settings(merge(to_plain(self.settings), described))
        agent = Agent(spec, self.settings)
        if camera.backbone:
            load_pretrained(agent, camera.backbone)
        self.agent = agent

    def _count_env_steps(self, batch: Batch) -> float:
        """All that the model has learned from, over earlier buffers too. It is 0 in an offline run."""
        if batch.env_steps is None:
            return 0
        counted = self.metadata.get("env_steps", 0) + self.ranks.count / self.settings.updates_per_step
        self.metadata["env_steps"] = max(counted, batch.env_steps)
        return self.metadata["env_steps"]

    def _ready(self) -> Agent:
        require(self._built, "The model has no networks yet. Fit it, or use SAC.load_from_checkpoint.")
        return self.agent

    @property
    def _source(self) -> DataSource:
        source = getattr(self.trainer, "datamodule", None)
        require(hasattr(source, "spec"), "SAC gets its batches from a ReplayDataModule: pass datamodule=.")
        return cast(DataSource, source)

    def _averaged(self) -> Any:
        return nullcontext() if self._federation is None else self._federation.averaged()

    def _apply_settings(self, values: dict[str, Any]) -> None:
        self.settings = as_group(Settings, values, "model")
        self.hparams.update(to_plain(self.settings))
