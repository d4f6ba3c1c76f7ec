"""Where a data module's steps come from: ordinary environments, a batched simulator or actors."""

import math
import warnings
from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np

from lightning_sac.core.batch import Episodes
from lightning_sac.core.class_paths import resolve_class
from lightning_sac.core.observations import Arrays
from lightning_sac.core.parts import describe_part
from lightning_sac.core.spec import DataSpec
from lightning_sac.data.describe import Spaces
from lightning_sac.envs.collector import Collector
from lightning_sac.envs.opening import Opener
from lightning_sac.envs.rollout import play, refuse_endless
from lightning_sac.errors import require
from lightning_sac.extensions.simulators.envs.collector import BatchedCollector
from lightning_sac.extensions.simulators.envs.pace import MANY_ENVIRONMENTS, Pace, epoch_length
from lightning_sac.extensions.simulators.envs.simulator import Simulator
from lightning_sac.training.evaluation import scoring_policy
from lightning_sac.training.loaders import episode_waves, no_episodes
from lightning_sac.training.online import OnlineData, default_random_steps
from lightning_sac.training.protocols import Learner, overrides


def realtime() -> Any:
    """Only a run with actors waits for Arrow Flight to be imported."""
    return import_module("lightning_sac.extensions.realtime.training.source")


class StageEnvironments:
    """Those of the current stage. In its methods, `data` is the `ReplayDataModule`.

    Attributes:
        training: `Environments`, `Robots` or None.
        evaluation: The same. It may be `training` itself.
        pace: The defaults that suit `training`.
    """

    def __init__(self) -> None:
        self.training: Any = None
        self.evaluation: Any = None
        self._robots: Any = None
        self._before_evaluation: Callable[[], None] | None = None
        self._online: Any = None
        self.pace, self._opener = Pace(), Opener()

    @property
    def batched(self) -> bool:
        return isinstance(self.training, Simulator)

    @property
    def with_task(self) -> Any:
        """Those whose own methods, such as `compute_reward`, can be called here, if any can."""
        opened = [envs for envs in (self.training, self.evaluation) if envs is not None]
        return next((envs for envs in opened if envs is not self._robots), self._robots)

    def open(self, data: Any, stage: str) -> Spaces | None:
        self.close()
        trainer = data.trainer
        collector = resolve_class(describe_part(data.collector)["class_path"], Collector)
        batched = collector is Collector or issubclass(collector, BatchedCollector)
        arrays = overrides(getattr(trainer, "lightning_module", None), "explore")
        make = partial(
            self._opener.open, settings=data.gym, extras=data.extras, batched=batched, arrays=arrays
        )
        robot_evaluates = data.realtime.wanted and data.eval_env == data.env
        if data.realtime.wanted and (stage == "fit" or robot_evaluates):
            self._robots = realtime().open_robots(data, trainer)
        if stage == "fit" and data.collects_steps:
            self.training = self._robots or make(data.env, data.num_envs, training=True)
        if isinstance(self.training, Simulator):
            self.pace = Pace.of(self.training.count, self.training.time_limit)
        unused = self.training is not None and trainer is not None and trainer.limit_val_batches == 0
        if robot_evaluates:
            self.evaluation = self._robots
        elif data.eval_env is not None and not unused:
            copies = min(data.gym.eval_copies, math.ceil(data.eval_episodes / data.ranks.count))
            self.evaluation = make(data.eval_env, copies, training=False)
        if self.training and self.evaluation not in (None, self.training) and self._robots is None:
            require(
                self.training.original.unwrapped is not self.evaluation.original.unwrapped,
                "Evaluation would reset the training environment, which is the same object. Make a new one "
                "on each call, or turn validation off with limit_val_batches=0.",
            )
        envs = self.training or self.evaluation
        return None if envs is None else envs.spaces

    def close(self) -> None:
        opened = dict.fromkeys([self._robots, self.training, self.evaluation])
        self.training = self.evaluation = self._robots = self._before_evaluation = self._online = None
        for envs in opened:
            self._opener.release(envs)

    def online_data(self, data: Any) -> OnlineData:
        kind, collector, steps = OnlineData, data.collector, data.random_steps
        if self._robots is not None:
            kind, collector = realtime().RealtimeData, realtime().RealtimeCollector
        elif collector is Collector and isinstance(self.training, Simulator):
            collector = BatchedCollector
        if steps is None:
            steps = default_random_steps(
                data.spec, data.max_env_steps, self.pace.random_steps * data.ranks.count
            )
        return kind(data.spec, data.buffer, data.ranks, steps, data.max_env_steps, collector)

    def begin_training(self, data: Any, learner: Learner, online: Any) -> int | None:
        """Returns the length of an epoch, if the environments need a certain one."""
        self._online = online
        if self._robots is not None:
            self._robots.serve(learner, data.spec)
            online.checkpoints = bool(data.trainer.checkpoint_callbacks)
        elif data.gym.eval_copies == 1 and not isinstance(self.training, Simulator):
            episodes_end = self.training.time_limit is not None or data.eval_env == data.env
            self._before_evaluation = partial(_hand_over, online, learner, episodes_end)
        if not isinstance(simulator := self.training, Simulator):
            return None
        updates = (ratio := learner.settings.updates_per_step or 1) * simulator.count
        if ratio == 1 and simulator.count > MANY_ENVIRONMENTS:
            warnings.warn(
                f"With updates_per_step 1, each step of the simulator waits for {updates:,.0f} updates. "
                f"A new model would take {self.pace.updates:.3g}.",
                stacklevel=2,
            )
        return epoch_length(simulator.time_limit, updates) if simulator is self.evaluation else None

    def waves(self, data: Any, split: str) -> list[range]:
        """The seeds of this rank's evaluation episodes, in groups for `play`."""
        if self.evaluation is None:
            return []
        copies = data.eval_episodes if self.evaluation is self._robots else self.evaluation.count
        return episode_waves(split, data.eval_episodes, copies, data.ranks)

    def play(self, learner: Learner, spec: DataSpec, seeds: range) -> Episodes:
        envs = self.evaluation
        if isinstance(envs, Simulator) and envs is self.training:  # A reset would cut all of its episodes.
            return self._online.collector.latest_episodes() if seeds and self._online else no_episodes()
        if self._before_evaluation is not None:
            self._before_evaluation()
        if envs is not self._robots:
            return play(envs, spec, scoring_policy(learner.agent, envs.count), seeds)
        envs.serve(learner, spec)
        return envs.evaluate(seeds)


def _hand_over(online: OnlineData, learner: Learner, episodes_end: bool) -> None:
    """Evaluation may move the training plant. So a single episode that is known to end does that first."""
    collector, limit = online.collector, (online.limit or math.inf) / online.ranks.count

    def explore(observation: Arrays) -> np.ndarray:
        return learner.explore(
            observation, collector.rng.standard_normal((1, online.spec.action_size), np.float32)
        )

    while episodes_end and collector.envs.count == 1 and collector.longest_open and online.collected < limit:
        online.collected += collector.step(explore)
        refuse_endless(collector.envs, collector.longest_open, "--data.gym.max_episode_steps")
    collector.interrupt()
