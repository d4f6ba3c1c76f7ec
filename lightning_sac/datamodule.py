"""`ReplayDataModule`: batches from a data set, from environments or from both."""

import math
import os
import warnings
import weakref
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Self, cast

import numpy as np
import torch
from lightning.pytorch import LightningDataModule, Trainer

from lightning_sac.core.batch import Batch, Episodes, Progress, RewardSummary
from lightning_sac.core.devices import can_capture
from lightning_sac.core.distributed import DistributedContext
from lightning_sac.core.options import as_group, merge, require_given, to_plain
from lightning_sac.core.parts import build_part, describe_part
from lightning_sac.core.spec import DataSpec
from lightning_sac.data.action_spec import GivenActions, announce_bounds
from lightning_sac.data.clients.fleet import with_paths
from lightning_sac.data.clients.owners import on_all_ranks
from lightning_sac.data.clients.splits import NO_ROWS
from lightning_sac.data.datasets import GrowthWatch, anchored, may_be_several, stored_form
from lightning_sac.data.describe import make_spec
from lightning_sac.data.episodes import EpisodeTable
from lightning_sac.data.formats import ReadOptions
from lightning_sac.data.offline import OfflineData, every_row
from lightning_sac.data.replay import segments
from lightning_sac.data.replay.buffer import ReplayBuffer
from lightning_sac.data.replay.samplers import ClientSampler, Sampler
from lightning_sac.data.replay.storage import SampleWindow
from lightning_sac.data.replay.transforms import BatchTransform
from lightning_sac.data.settings import RECENCY, BufferSettings, GoalSettings, SamplingSettings
from lightning_sac.defaults import Task
from lightning_sac.envs.collector import Collector
from lightning_sac.envs.rollout import ObservationAdapter
from lightning_sac.envs.settings import GymSettings
from lightning_sac.errors import require
from lightning_sac.export.checkpoint import read_checkpoint
from lightning_sac.extensions.goals.data import Hindsight
from lightning_sac.extensions.goals.envs import goal_task
from lightning_sac.extensions.realtime.envs.settings import RealtimeSettings
from lightning_sac.extensions.simulators.envs.pace import SHORTEST_EPOCH, Pace
from lightning_sac.training import environments
from lightning_sac.training.loaders import Loader, TrainingStream, mixed_share, no_episodes
from lightning_sac.training.logs import Logs
from lightning_sac.training.online import OnlineData
from lightning_sac.training.protocols import DataSource, Learner
from lightning_sac.training.provenance import LoadedData, Provenance
from lightning_sac.training.scoring import scoring_checksum
from lightning_sac.training.stored_data import TYPES, as_stored, stored_data, without_code
from lightning_sac.training.trainers import ranks_of, suited_to
from lightning_sac.utils import remote
from lightning_sac.utils.remembered import note_folders_above, remember


class ReplayDataModule(LightningDataModule, DataSource):
    """Serves batches of transitions: offline from `dataset`, online from `env`, or mixed from both.

    Args:
        dataset: A path, a Minari id, a Hugging Face id, a DataFrame, a ReplayBuffer or a map-style Dataset. A
            list or a dict of them, a folder of them or a pattern gives each client its own.
        env: A Gymnasium id, "module:id", "module:Class", "module:function", or a callable that makes one.
        eval_env: The environment of `validate` and `test`. By default, `env`.
        index_dir: The folder of per-client index pickles. Without it, all rows are trained on.
        clients: The clients to use. By default, all that have a file.
        personal: Learn a policy for each client, with shared weights and a small part of its own. A list
            names all clients of the model, if the data set has only some.
        batch_size: Transitions in one update, on each rank. None is 128, or more for a large simulator.
        num_envs: Training environments on each rank.
        random_steps: Steps of random actions before the first update, over all ranks. By default 1,000 for
            each dimension of the action, and at most 5,000. A task with goals gets 10,000.
        handover: With demonstrations, a clone of them makes a new model's warm-up, and the policy takes over
            from it bit by bit in so many updates. With 0, the warm-up is random.
        max_env_steps: Stop after so many environment steps, over all ranks.
        eval_episodes: Episodes in one evaluation.
        updates_per_epoch: The length of an epoch. By default Lightning validates after each. None is
            1,000, or with a batched simulator at least the updates of one episode.
        frame_stack: How many of the latest frames of each camera make an observation.
        image_size: Resize every camera to this side, or to [height, width]. The policy will do so too.
        action_low: Lower action bounds, one or one a dimension. They override the environment's.
        action_high: Upper action bounds.
        discrete_actions: The places in the flat action that hold a choice among whole numbers. By default,
            those that the action space or the data set declares.
        history: How many of the latest states make an observation, with the actions between them.
        goals: Hindsight relabelling.
        read: How to read the data set.
        sampling: Where the rows of a batch come from.
        buffer: Where transitions are kept.
        gym: How environments are made.
        extras: Further `info` keys or columns, to carry as `batch.extras`.
        sampler: A `Sampler`: an object, a class, or a dict of `class_path` and `init_args`.
        transforms: `BatchTransform`s for each training batch, given in the same ways.
        collector: A subclass of `Collector`, or its `class_path` and `init_args`.
        realtime: Step `env` in a process of its own at a fixed rate, or listen for actors elsewhere.
    """

    def __init__(
        self,
        dataset: Any = None,
        env: str | Callable[..., Any] | None = None,
        eval_env: str | Callable[..., Any] | None = None,
        *,
        index_dir: str | Path | None = None,
        clients: list[int | str] | None = None,
        personal: bool | list[int | str] = False,
        batch_size: int | None = None,
        num_envs: int = 1,
        random_steps: int | None = None,
        handover: int = 1000,
        max_env_steps: int | None = None,
        eval_episodes: int = 10,
        updates_per_epoch: int | None = None,
        frame_stack: int = 1,
        image_size: int | list[int] | None = None,
        action_low: float | list[float] | None = None,
        action_high: float | list[float] | None = None,
        discrete_actions: list[int] | None = None,
        history: int = 1,
        goals: GoalSettings = GoalSettings(),
        read: ReadOptions = ReadOptions(),
        sampling: SamplingSettings = SamplingSettings(),
        buffer: BufferSettings = BufferSettings(),
        gym: GymSettings = GymSettings(),
        extras: list[str] | None = None,
        sampler: dict[str, Any] | str | type | Sampler | None = None,
        transforms: list[dict[str, Any] | str | type | BatchTransform] | None = None,
        collector: dict[str, Any] | str | type | None = None,
        realtime: RealtimeSettings = RealtimeSettings(),
    ) -> None:
        arguments = {name: value for name, value in locals().items() if name not in ("self", "__class__")}
        super().__init__()
        for name in ("num_envs", "eval_episodes", "updates_per_epoch", "frame_stack", "history"):
            given = arguments[name]
            require(given is None or given >= 1, f"{name} must be at least 1, not {given}.")
        require(batch_size is None or batch_size >= 2, f"batch_size must be at least 2, not {batch_size}.")
        require((random_steps or 0) >= 0, f"random_steps cannot be negative: {random_steps}.")
        require(handover >= 0, f"handover cannot be negative: {handover}.")
        require(
            dataset is not None or index_dir is None, "index_dir names rows of a data set: give dataset too."
        )
        require(
            index_dir is not None or clients is None or may_be_several(dataset),
            "clients are read from an index folder: give index_dir too.",
        )
        self.realtime = as_group(RealtimeSettings, realtime, "realtime")
        online = env is not None or self.realtime.wanted
        require(online or max_env_steps is None, "max_env_steps needs env. Offline, use max_steps.")
        require(
            not personal or (not online and eval_env is None),
            "A personal model learns from logs, and no one environment fits its clients. Leave out env and "
            "eval_env. To try a client's policy, use collect --client, or Policy.for_client.",
        )
        self.personal = personal
        self.dataset, self.env, self.eval_env = dataset, env, env if eval_env is None else eval_env
        self.index_dir = None if index_dir is None else Path(index_dir).expanduser().resolve()
        self.clients, self.action_bounds = clients, (action_low, action_high)
        self.batch_size = batch_size or Pace().batch_size
        self.num_envs = num_envs
        self.frame_stack = frame_stack
        self.image_size, self.history, self.discrete_actions = image_size, history, discrete_actions
        self.goals = as_group(GoalSettings, goals, "goals")
        self.random_steps, self.handover, self.max_env_steps = random_steps, handover, max_env_steps
        self.eval_episodes, self.updates_per_epoch = eval_episodes, updates_per_epoch or SHORTEST_EPOCH
        self.read = as_group(ReadOptions, read, "read")
        self.sampling = as_group(SamplingSettings, sampling, "sampling")
        require(online or not self.sampling.recency, "sampling.recency is for online rows: give env.")
        self.buffer = as_group(BufferSettings, buffer, "buffer")
        self.gym = as_group(GymSettings, gym, "gym")
        self.dataset = None if dataset is None else with_paths(dataset, anchored)
        arguments["dataset"] = stored_form(self.dataset)
        unused = {} if online or self.eval_env is not None else {"gym": None}
        require_given(arguments | unused | {"dataset": dataset if may_be_several(dataset) else None}, "data")
        groups = ("index_dir", "goals", "read", "sampling", "buffer", "gym", "realtime")
        resolved = {name: getattr(self, name) for name in groups}
        self.extras = [extras] if isinstance(extras, str) else list(extras or self.read.extras or ())
        require(env is not None or collector is None, "A collector steps environments: give env too.")
        self.sampler: Sampler = build_part(sampler or ClientSampler, Sampler)
        require(
            type(self.sampler) is ClientSampler or self.goals.moving_share in (0, GoalSettings.moving_share),
            "goals.moving_share applies to the default sampler alone. Leave out one of the two.",
        )
        self.transforms = [build_part(transform, BatchTransform) for transform in transforms or ()]
        self.collector = collector or Collector
        resolved |= {
            name: describe_part(arguments[name]) for name in ("sampler", "collector") if arguments[name]
        }
        resolved |= {"transforms": [describe_part(part) for part in transforms or ()], "extras": self.extras}
        sizes = {name: getattr(self, name) for name in ("batch_size", "updates_per_epoch")}
        self._default_sizes = {name: size for name, size in sizes.items() if arguments[name] is None}
        self.hparams.update(as_stored(arguments | resolved | sizes))
        remember("environment", self.env, self.eval_env)
        remember("folder", self.buffer.directory, self.read.cache_dir, self.realtime.folder)
        if self.realtime.wanted:
            environments.realtime().check_arguments(self)

        self.ranks = DistributedContext()
        self._stream: TrainingStream | None = None
        self.agreed_rewards: RewardSummary | None = None
        self._model: DataSpec | None = None
        self._question: str | None = None
        self._offline: OfflineData | None = None
        self._online: OnlineData | None = None
        self._all_rows: EpisodeTable | None = None
        self._loaded: LoadedData | None = None
        self._growth = GrowthWatch(None)
        self._envs = environments.StageEnvironments()
        self._rng: np.random.Generator | None = None
        self._saved: list[dict[str, Any]] = []
        self._filled_by: Callable[[], Any] = lambda: None

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls,
        checkpoint_path: Any,
        map_location: Any = None,
        *,
        weights_only: Any = None,
        trust: bool = False,
        **changes: Any,
    ) -> Self:
        """The data module of a stored run. `trust` lets it import what the file names."""
        note_folders_above(checkpoint_path)
        stored = stored_data(read_checkpoint(checkpoint_path), cls)
        stored = {name: value for name, value in stored.items() if name != "dataset" or name not in changes}
        require_given({name: stored[name] for name in stored.keys() - changes.keys() - TYPES.keys()})
        return cls(**merge(stored if trust else without_code(stored, to_plain(changes)), changes))

    @property
    def replay(self) -> ReplayBuffer:
        """This rank's online transitions."""
        require(self._online is not None and self._rng, "There is no online buffer before `fit` with an env.")
        return ReplayBuffer._around(cast(OnlineData, self._online).ring)

    @property
    def collects_steps(self) -> bool:
        return self.env is not None or self.realtime.wanted

    @property
    def client_ids(self) -> list[int | str]:
        return self._offline.clients if self._offline else []

    @property
    def eval_env_id(self) -> str | None:
        return self.eval_env if isinstance(self.eval_env, str) else None

    @property
    def scoring(self) -> int:
        return scoring_checksum(self.eval_env, self.gym, self.eval_episodes)

    @property
    def task(self) -> Task:
        envs = self._envs.training
        limit, count = (envs.time_limit, getattr(envs, "count", 1)) if envs else (None, 1)
        return Task(self.spec, limit, count, self._envs.batched, self.ranks.count, self.max_env_steps)

    def progress(self) -> Progress:
        progress = Progress() if self._stream is None else self._stream.progress
        return progress if self.agreed_rewards is None else progress._replace(rewards=self.agreed_rewards)

    @property
    def trainer(self) -> Trainer | None:
        return self._trainer

    @trainer.setter
    def trainer(self, trainer: Trainer | None) -> None:
        """No hook comes before Lightning sets its default of 1,000 epochs."""
        self._trainer = trainer
        if not isinstance(trainer, Trainer):
            return
        if trainer.state.fn == "fit" and trainer.max_epochs is None and self.max_env_steps:
            trainer.fit_loop.max_epochs = -1

    def setup(self, stage: str = "fit") -> None:
        # Lightning 2.6 uses a name that torch 2.13 has deprecated. Users can do nothing about it.
        warnings.filterwarnings("ignore", ".*LeafSpec", FutureWarning, "lightning")
        self.ranks = ranks_of(self.trainer)
        needs = {"fit": ("dataset", "env"), "predict": ("dataset",)}.get(stage, ("dataset", "eval_env"))
        stage = getattr(stage, "value", stage)
        has_actors = self.realtime.wanted and stage != "predict"
        given = has_actors or any(getattr(self, name) is not None for name in needs)
        require(given, f"{stage} needs {' or '.join(needs)}.")
        self.teardown()
        spaces = None if stage == "predict" else self._envs.open(self, stage)
        self._suggest("batch_size", self._envs.pace.batch_size)
        self._offline = self._loaded = logs = None
        if self.dataset is not None and (stage in ("fit", "predict") or self.index_dir or spaces is None):
            logs, self._growth = Logs(self, stage, self._model), GrowthWatch(self.dataset)
        self._model, self._question = None, logs.question if logs else None
        recording, rows = (logs.recording, logs.rows) if logs else (None, NO_ROWS)
        actions = GivenActions(*self.action_bounds, self.discrete_actions)
        spec = make_spec(spaces, recording, rows, actions, self.frame_stack, self.image_size, self.history)
        mode: Any = "offline" if not self.collects_steps else "online" if self.dataset is None else "mixed"
        goals = spec.goals and self.goals.relabel != 0
        spec = replace(spec, mode=mode, action_repeat=self.gym.action_repeat, goals=goals)
        self.spec = logs.described(spec) if logs else spec
        if self._envs.evaluation is not None:  # This raises now if the two environments differ.
            ObservationAdapter(self._envs.evaluation, self.spec)
        if logs is not None and stage == "predict":
            self._all_rows = logs.conformed(self.spec)
        elif logs is not None:
            if spaces is None and self.ranks.rank == 0:
                announce_bounds(self.spec, logs.recording, actions)
            self._keep(logs)

    def match_model(self, model: DataSpec) -> None:
        if self._question or (model.names and self.spec.names and model.names != self.spec.names):
            self._model = model
            self.setup(self._attached()[0].state.fn or "fit")

    def teardown(self, stage: str | None = None) -> None:
        self._all_rows = None
        self._envs.close()
        if stage == "fit":
            self._growth.check(finished=True)

    def on_exception(self, exception: BaseException) -> None:
        self.teardown()

    def train_dataloader(self) -> Loader:
        trainer, learner = self._attached()
        require(not self._question, self._question or "")
        if self._loaded is not None:
            on_all_ranks(self.ranks, partial(self._loaded.begin_training, learner, bool(self._saved)))
        settings = learner.settings
        extractors = learner.agent.extractors(self.spec)
        window = self._window(learner)._replace(
            n_step=settings.n_step or 1,
            discount=settings.discount,
            extractors=extractors,
            captured=settings.allows_graphs and can_capture(trainer.strategy.root_device),
        )
        if self._filled_by() is not learner or self._saved:
            self._online = None  # The same model may go on with its buffer, but another starts afresh.
            self.sampler.reset()
            self.replay_folder = None
        self._filled_by = weakref.ref(learner)
        if self._rng is None or self._online is None:
            self._rng = np.random.default_rng(self.ranks.new_seed())
        if len(self._saved) == self.ranks.count:
            self._rng.bit_generator.state = self._saved[self.ranks.rank]["rng"]
            kind, state = self._saved[self.ranks.rank].get("sampler", (None, {}))
            if kind == type(self.sampler).__name__:
                self.sampler.load_state_dict(state)
            else:
                chosen = not state or self.hparams["sampler"]
                require(chosen, f"The run sampled with {kind}. Give that sampler again, or name another.")
        elif self._saved:
            if self._saved[0].get("sampler", (None, {}))[1]:
                warnings.warn("On another number of ranks, the sampler starts afresh.", stacklevel=2)
            self._rng = np.random.default_rng([self.ranks.new_seed(), trainer.global_step])
        hindsight = self._hindsight(settings.discount, self._rng)
        if self._envs.training is not None:
            self._start_online(self._rng)
        self._saved = []
        offline = self._offline if self.spec.rewarded or self._envs.training is None else None
        self._stream = TrainingStream(self, offline, self._online, window, self._rng, hindsight)
        return Loader([self._stream.next_batch] * self.updates_per_epoch, on_start=self._growth.check)

    def val_dataloader(self) -> Loader:
        return self._evaluation_loader("val")

    def test_dataloader(self) -> Loader:
        return self._evaluation_loader("test")

    def predict_dataloader(self) -> Loader:
        assert self._all_rows is not None
        size = self.batch_size
        starts = range(self.ranks.rank * size, self._all_rows.num_rows, self.ranks.count * size)
        self.allow_zero_length_dataloader_with_multiple_devices = True
        return Loader(every_row(self._all_rows, starts, size, SampleWindow.of(self.spec)))

    def transfer_batch_to_device(self, batch: Any, device: torch.device, dataloader_idx: int) -> Any:
        if isinstance(batch, Batch):
            return batch.to(device)
        return super().transfer_batch_to_device(suited_to(device, batch), device, dataloader_idx)

    def state_dict(self) -> dict[str, Any]:
        """Every rank's random stream and replay. All ranks must call it: it writes their side files."""
        if self._rng is None:
            return {}
        own: dict[str, Any] = {"rng": self._rng.bit_generator.state}
        own["sampler"] = type(self.sampler).__name__, self.sampler.state_dict()
        own["relabels"] = self._stream is not None and self._stream.relabels
        if self._online is not None:
            root = remote.absolute(self._attached()[0].default_root_dir)
            own["online"] = self._online.state(self.replay_folder or remote.join(root, segments.FOLDER))
        return {"ranks": self.ranks.gather(own)} | Provenance.state_of(self._attached()[1])

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self.trainer is not None and self.trainer.state.fn == "fit":
            self._saved = state_dict["ranks"]

    @property
    def wants_td_errors(self) -> bool:
        return type(self.sampler).update is not Sampler.update

    @property
    def failure(self) -> Exception | None:
        return None if self._online is None else self._online.failure

    def report_td_errors(self, td_errors: torch.Tensor) -> None:
        assert self._stream is not None
        self._stream.report(td_errors.cpu().numpy())

    def updates_left(self) -> int | None:
        if self._online is None:
            return None
        return self._online.updates_left(self._attached()[1].settings.updates_per_step or 1)

    def prune_replay(self) -> None:
        if self._online is not None:
            self._online.prune()

    def finish_collecting(self) -> None:
        if self._online is not None:
            self._online.finish()

    def collection_metrics(self) -> dict[str, float]:
        return {} if self._online is None else self._online.metrics()

    def take_progress(self) -> tuple[int, list[tuple[float, int]]] | None:
        if self._online is None:
            return None
        finished = self._online.collector.finished
        return self._online.collected, [finished.popleft() for _ in range(len(finished))]

    def __getstate__(self) -> dict[str, Any]:
        """What a spawned process gets: the settings, without environments or buffers."""
        live = ("_offline", "_online", "_all_rows", "_rng", "_stream")
        return (
            vars(self)
            | dict.fromkeys(live)
            | {"_filled_by": type(None), "_envs": environments.StageEnvironments()}
        )

    def _attached(self) -> tuple[Trainer, Learner]:
        require(
            self.trainer is not None,
            "The loaders need a policy and its settings: use them through a Trainer.",
        )
        trainer = cast(Trainer, self.trainer)
        return trainer, cast(Learner, trainer.lightning_module)

    def _window(self, learner: Learner) -> SampleWindow:
        actions = learner.agent.output_map
        return SampleWindow.of(self.spec)._replace(chunk=actions.logged_steps, rated=actions.rates_episodes)

    def _keep(self, logs: Logs) -> None:
        device = self.trainer.strategy.root_device if self.trainer else torch.device("cpu")
        self._offline, self._loaded = logs.to_sample(self.spec, device), logs.loaded
        share = self._offline.share
        if self._envs.training is not None and not self.spec.rewarded:
            share = self.ranks.share
        elif self._envs.training is not None and self.ranks.count > 1:
            share = mixed_share(share, self.ranks.count, self.batch_size, self.sampling.dataset_share)
        self.ranks = replace(self.ranks, share=share)

    def _start_online(self, rng: np.random.Generator) -> None:
        trainer, learner = self._attached()
        if self._online is None:
            self._online = self._envs.online_data(self)
            self._online.recency = self._recency()
        if (length := self._envs.begin_training(self, learner, self._online)) is not None:
            self._suggest("updates_per_epoch", length)
        self._online.limit, warm_up = self.max_env_steps, self._online.warm_up_steps
        limits = [(self.max_env_steps or math.inf) / self.ranks.count]
        for updates in (trainer.max_steps, (trainer.max_epochs or -1) * self.updates_per_epoch):
            if updates >= 0:
                limits.append(warm_up + (updates + 1) / (learner.settings.updates_per_step or 1))
        self._online.start(
            self._envs.training,
            rng,
            learner.settings.discount,
            horizon=min(limits),
            device=trainer.strategy.root_device,
            double=trainer.precision == "64-true",
            saved=[state["online"] for state in self._saved if "online" in state],
            near=remote.join(os.path.dirname(remote.absolute(trainer.ckpt_path or ".")), segments.FOLDER),
        )

    def _suggest(self, name: str, size: int) -> None:
        """It replaces only a default."""
        if self._default_sizes.get(name) == getattr(self, name):
            setattr(self, name, size)
            self.hparams[name] = size

    def _recency(self) -> float:
        if self.sampling.recency is not None:
            return self.sampling.recency
        if self.dataset is not None or type(self.sampler) is not ClientSampler:
            return 0.0
        stored = self._saved[0].get("online") if self._saved else None
        return stored.get("recency", 0.0) if stored else RECENCY  # Earlier releases sampled uniformly.

    def _hindsight(self, discount: float, rng: np.random.Generator) -> Hindsight | None:
        if self.goals == GoalSettings() and self._saved and not self._saved[0].get("relabels"):
            return None  # A run resumes as it was.
        task = goal_task(self._envs.with_task, self.spec, self.goals)
        return None if task is None else Hindsight(task, self.goals, discount, rng)

    def _evaluation_loader(self, split: str) -> Loader:
        trainer, learner = self._attached()
        envs, offline = self._envs.evaluation, self._offline
        require(
            envs or (offline and offline.counts[split]) or trainer.state.fn == "fit",
            f"There is nothing to evaluate: no eval_env and no {split} indices.",
        )
        if self._loaded is not None and trainer.state.fn != "fit":
            on_all_ranks(self.ranks, partial(self._loaded.check, learner, split))
        waves = self._envs.waves(self, split)

        def episodes(seeds: range) -> Episodes:
            return self._envs.play(learner, self.spec, range(0) if trainer.sanity_checking else seeds)

        rows = offline.held_out(split, self.batch_size, self._window(learner)) if offline else []
        return Loader([partial(episodes, seeds) for seeds in waves] + rows or [no_episodes])
