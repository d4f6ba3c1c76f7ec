"""One rank's online data: its ring, the pace at which it is filled, and its part of a checkpoint."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import torch

from lightning_sac.core.distributed import DistributedContext
from lightning_sac.core.parts import build_part
from lightning_sac.core.spec import DataSpec
from lightning_sac.data.formats.cache import available_memory
from lightning_sac.data.replay.memory import CPU, choose_device
from lightning_sac.data.replay.ring import Layout, RingBuffer
from lightning_sac.data.replay.segments import SegmentLog, reshard
from lightning_sac.data.returns import RewardTracker
from lightning_sac.data.settings import BufferSettings
from lightning_sac.envs.collector import Collector, layout_of
from lightning_sac.envs.guide import Guide
from lightning_sac.envs.interventions import Interventions
from lightning_sac.envs.rollout import Act
from lightning_sac.envs.vector import Environments
from lightning_sac.errors import EnvironmentFailure, require
from lightning_sac.extensions.simulators.envs.simulator import Simulator

DEFAULT_CAPACITY = 1_000_000
RANDOM_STEPS_PER_DIMENSION, MOST_RANDOM_STEPS = 1000, 5000
"""The default warm-up. After only 1,000 steps, a body with six joints often settles on a poor gait."""
RANDOM_STEPS_WITH_GOALS = 10_000
"""Hindsight needs some episodes in which the object moved, and a random arm seldom touches it."""


def default_random_steps(spec: DataSpec, limit: int | None, wanted: int = 0) -> int:
    """It gives the `wanted` steps, and those that goals need, as far as half of the `limit` allows."""
    steps = min(RANDOM_STEPS_PER_DIMENSION * len(spec.action_low), MOST_RANDOM_STEPS)
    wanted = max(wanted, RANDOM_STEPS_WITH_GOALS if spec.goals else 0)
    return max(steps, wanted if limit is None else min(wanted, limit // 2))


class OnlineData:
    """Collects as many transitions as the updates so far are owed, however many environments there are.

    Attributes:
        scheduled: The transitions that each rank should have by now. It is the same on all ranks, so they
            agree on when a limit is reached without asking each other.
        collected: Those that this rank has. A vector environment overshoots by less than one step.
        recency: How much sampling favours the newest transitions.
    """

    collector: Collector
    interventions: Interventions
    failure: EnvironmentFailure | None
    guide: Guide | None = None
    recency = 0.0

    def __init__(
        self,
        spec: DataSpec,
        settings: BufferSettings,
        ranks: DistributedContext,
        random_steps: int,
        limit: int | None,
        collector: Any = Collector,
    ) -> None:
        require(
            limit is None or limit > random_steps,
            f"max_env_steps is {limit}, so the run would end within its {random_steps} steps of random "
            "actions. Raise it, or lower random_steps.",
        )
        self.spec, self.settings, self.ranks = spec, settings, ranks
        self.warm_up_steps, self.limit = math.ceil(random_steps / ranks.count), limit
        self.scheduled, self.collected, self._collector_class = 0.0, 0, collector
        self.log, self._intervention_log = SegmentLog(ranks.rank), SegmentLog(ranks.rank)

    @property
    def ring(self) -> RingBuffer:
        return self.collector.ring

    @property
    def finished(self) -> bool:
        return self.limit is not None and self.scheduled * self.ranks.count > self.limit - 1e-6

    def updates_left(self, updates_per_step: float) -> int | None:
        if self.limit is None:
            return None
        steps = self.limit / self.ranks.count - (self.scheduled or self.warm_up_steps)
        return max(math.ceil(steps * updates_per_step - 1e-6), 0)

    def start(
        self,
        envs: Environments,
        rng: np.random.Generator,
        discount: float,
        horizon: float | None,
        device: torch.device,
        double: bool,
        saved: list[dict[str, Any]],
        near: str,
    ) -> None:
        """Make the ring and begin episodes.

        Args:
            horizon: The most transitions that this rank can still collect in this run. None if no update
                waits for them, so that only the memory limits them.
            saved: Each former rank's `state`, to resume from.
            near: Where the side files are if the checkpoint was moved.
        """
        self.failure = None
        earlier: Collector | None = getattr(self, "collector", None)
        segments, oldest = [state["segments"] for state in saved], [state["oldest"] for state in saved]
        held = earlier.ring.size if earlier else 0
        if len(saved) == self.ranks.count:
            held = saved[self.ranks.rank]["size"]
        elif saved:
            held = sum(part.num_rows for part in reshard(segments, oldest, near, self.ranks) if part)
        capacity = math.ceil((self.settings.capacity or DEFAULT_CAPACITY) / self.ranks.count)
        layout = layout_of(envs, self.spec, double)
        if horizon is None:
            horizon = (
                math.inf if self.settings.directory else available_memory() * 500 / layout.bytes_for(1000)
            )
        if self.settings.capacity is None:
            capacity = int(min(capacity, held + horizon + envs.count * (1 + isinstance(envs, Simulator))))
        if len(saved) != self.ranks.count:
            capacity = max(capacity, held)  # Episodes do not share out evenly, and none may be lost.

        directory = Path(self.settings.directory).expanduser() if self.settings.directory else None
        needed = layout.bytes_for(capacity, device)
        device = CPU if directory else choose_device(needed, device, self.settings.on_device)
        ring = RingBuffer(capacity, layout, device, directory)
        first_episode, rewards = 0, None
        if saved:
            self.log.restore(ring, segments, oldest, near, self.ranks)
            first_episode, rewards = self._restore_counters(saved)
        elif earlier:
            ring.take_over(earlier.ring)
            ring.end_episodes()
            first_episode, rewards = earlier.next_episode, earlier.rewards
        require(
            not ring.size or ring.storage.extras.keys() == {*envs.extras},
            f"The replay so far has the extras {list(ring.storage.extras)}. Keep those, or "
            "start a new run with --init_from.",
        )
        arguments = envs, self.spec, ring, rng, discount, first_episode
        self.collector = build_part(self._collector_class, Collector, *arguments)
        if not earlier:
            self._start_interventions(layout_of(envs, self.spec, double, stacked=True), saved, near)
        self.interventions.end_runs([])
        self.collector.interventions = self.interventions
        if rewards is not None:
            rewards.restart(envs.count)
            self.collector.rewards = rewards

    def advance(self, steps: float, act: Act | None) -> None:
        """Collect for one update. One of several ranks goes on after a failure, until all can save."""
        if self.finished and self.ring.size:  # The Trainer's min_steps keeps the run going.
            return
        try:
            if self.failure is None:
                self._collect(steps, act)
        except EnvironmentFailure as failure:
            if self.ranks.count == 1 or not self.ring.size:
                raise
            self.failure = failure
        self.scheduled += steps

    def _collect(self, steps: float, act: Act | None) -> None:
        """It warms up first if the ring is empty."""
        if self.scheduled == 0:
            self.scheduled = self.warm_up_steps
        elif self.ring.size == 0:
            # Only this rank may have lost its replay, so the common schedule stays as it is.
            while self.ring.size < min(max(self.warm_up_steps, 1), self.ring.capacity):
                self.collector.step(act)
        while self.collected < self.scheduled + steps - 1e-6:
            self.collected += self.collector.step(act)

    def state(self, folder: str) -> dict[str, Any]:
        """Write the new transitions to `folder`, and return what a checkpoint needs to find them all."""
        return {
            "segments": self.log.save(self.ring, folder),
            "interventions": self._intervention_log.save(self.interventions.ring, folder),
            "oldest": self.ring.count - self.ring.size,
            "size": self.ring.size,
            "scheduled": self.scheduled,
            "collected": self.collected,
            "next_episode": self.collector.next_episode,
            "recency": self.recency,
            "rewards": self.collector.rewards.state(),
        }

    def prune(self) -> None:
        """The latest `state` is on disk."""
        self.log.prune()

    def finish(self) -> None:
        """Training has ended, and the last checkpoint is yet to be written."""

    def metrics(self) -> dict[str, float]:
        return {}

    def _start_interventions(self, layout: Layout, saved: list[dict[str, Any]], near: str) -> None:
        segments = [state.get("interventions", []) for state in saved]
        self.interventions = Interventions(layout, 1 + sum(own[-1]["stop"] for own in segments if own))
        self._intervention_log.restore(self.interventions.ring, segments, [0] * len(saved), near, self.ranks)

    def _restore_counters(self, saved: list[dict[str, Any]]) -> tuple[int, RewardTracker]:
        own = saved[self.ranks.rank % len(saved)]
        self.scheduled = own["scheduled"]
        self.collected = own["collected"]
        first_episode = own["next_episode"]
        if len(saved) == 1 and self.collected < self.scheduled - 1e-6:  # It stopped in its warm-up.
            self.scheduled = max(self.warm_up_steps, self.collected)
        if len(saved) != self.ranks.count:
            total = sum(state["collected"] for state in saved)
            self.scheduled = total / self.ranks.count
            self.collected = (total + self.ranks.rank) // self.ranks.count
            first_episode = len(saved) * max(state["next_episode"] for state in saved)
        return first_episode, RewardTracker.from_state(own["rewards"])
