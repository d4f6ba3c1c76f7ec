"""What `ReplayDataModule` hands to the Trainer."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, cast

import numpy as np
import torch

from lightning_sac.core.batch import Batch, Episodes, Progress, concatenate
from lightning_sac.core.devices import beside, to_device
from lightning_sac.core.distributed import DistributedContext
from lightning_sac.core.observations import Arrays
from lightning_sac.data.offline import OfflineData
from lightning_sac.data.replay.samplers import ClientSampler, RowPool
from lightning_sac.data.replay.storage import SampleWindow
from lightning_sac.data.statistics import combine
from lightning_sac.envs.guide import Guide, clone
from lightning_sac.envs.noise import HeldNoise
from lightning_sac.errors import UsageError, require
from lightning_sac.extensions.goals.data import GoalSampler, Hindsight
from lightning_sac.training.online import OnlineData
from lightning_sac.training.protocols import Learner

FIRST_SEED = {"val": 1_000_000, "test": 2_000_000}
"""Episode i gets this seed plus i. So scores compare across runs, and `best.ckpt` never saw the test's."""


class Loader:
    """Whole batches, each made by a function when it is asked for.

    Lightning reads one batch ahead from a loader without a length, which would act with a stale policy
    and put the random streams ahead of the checkpoint. A DataLoader's workers would each copy the buffer.
    """

    def __init__(
        self, makers: Sequence[Callable[[], Any]], on_start: Callable[[], None] | None = None
    ) -> None:
        """`on_start` is called before each pass."""
        self.makers, self.on_start = makers, on_start

    def __len__(self) -> int:
        return len(self.makers)

    def __iter__(self) -> Iterator[Any]:
        if self.on_start is not None:
            self.on_start()
        return (make() for make in self.makers)

    def state_dict(self) -> dict[str, Any]:
        """Nothing: the data module holds the state. Having this tells Lightning that resuming is safe."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """See `state_dict`."""


class TrainingStream:
    """Steps the environments as far as the next update is owed, then samples its batch."""

    def __init__(
        self,
        data: Any,
        offline: OfflineData | None,
        online: OnlineData | None,
        window: SampleWindow,
        rng: np.random.Generator,
        hindsight: Hindsight | None = None,
    ) -> None:
        """`data` is the `ReplayDataModule`."""
        self.trainer, self.learner = data.trainer, cast(Learner, data.trainer.lightning_module)
        self.device = data.trainer.strategy.root_device
        self.offline, self.online, self.window, self.rng = offline, online, window, rng
        self.sampler, self.transforms, self.size = data.sampler, data.transforms, data.batch_size
        self.hindsight, self.handover = hindsight, data.handover
        if hindsight is not None and type(self.sampler) is ClientSampler:
            self.sampler = GoalSampler(hindsight)
        self.demonstrated: float = round(self.size * (data.sampling.dataset_share if online else 1))
        if offline and online and data.ranks.count > 1:
            self.demonstrated *= offline.share / data.ranks.share  # See `mixed_share`.
        self.stored_rewards = offline.reward_summary(window.discount) if offline else None
        self._stored_pool = offline.pool(window) if offline else None
        self.progress = Progress()
        self._drawn: list[tuple[RowPool | None, np.ndarray]] = []
        for transform in self.transforms:
            transform.setup(data.spec)
        if online is not None:
            envs, longest = online.collector.envs.count, self.learner.settings.actor.noise_hold or 1
            self.noise = HeldNoise(envs, online.spec.action_size, longest, rng)
            self.trainer.should_stop |= online.finished

    @property
    def relabels(self) -> bool:
        return self.hindsight is not None

    def next_batch(self) -> Batch:
        parts, rewards, learner, steps, self._drawn = [], self.stored_rewards, self.learner, None, []
        demonstrated = self._demonstrated_rows()
        stored = demonstrated if self.offline else 0
        if (online := self.online) is not None:
            online.collector.guide = online.guide = self._guide(online)
            knows_how = learner.trained or learner.agent.output_map.is_prior
            online.advance(1 / (learner.settings.updates_per_step or 1), self._explore if knows_how else None)
            self.trainer.should_stop |= online.finished
            overridden = self._overridden_rows(demonstrated, online.interventions.ring.size)
            stored = max(stored - overridden, 0)
            if fresh := self.size - stored - overridden:
                parts.append(self._draw(online.ring.pool(self.window, online.recency), fresh))
            if overridden:
                as_stored = self.window._replace(stacked=(), history=1, states=())
                pool = self._relabelled(online.interventions.ring.pool(as_stored), as_stored)
                parts.append(pool.read(self.rng.integers(pool.rows.start, pool.rows.stop, overridden)))
                self._drawn.append((None, np.zeros(overridden)))
            live = online.collector.rewards.summary()
            rewards = live if rewards is None else combine(rewards, live)
            steps = online.scheduled * online.ranks.count
        if self._stored_pool is not None and stored:
            parts.append(self._draw(self._stored_pool, stored))
        if self.hindsight is not None and rewards is not None:
            rewards = combine(rewards, self.hindsight.rewards)
        device = self.device
        batch = parts[0].to(device) if len(parts) == 1 else _joined(parts, device)
        self.progress = Progress(rewards, steps)
        for transform in self.transforms:
            batch = transform(batch, torch.Generator(device).manual_seed(int(self.rng.integers(2**62))))
            require(isinstance(batch, Batch), f"{type(transform).__name__} must return a Batch.")
        return batch

    def report(self, td_errors: np.ndarray) -> None:
        sizes = [len(rows) for _, rows in self._drawn]
        require(
            len(td_errors) == sum(sizes), "The sampler hears each row's error, so a batch must keep its rows."
        )
        for (pool, rows), errors in zip(self._drawn, np.split(td_errors, np.cumsum(sizes)[:-1]), strict=True):
            if pool is not None:
                self.sampler.update(pool, rows, errors)

    def _draw(self, pool: RowPool, count: int) -> Batch:
        drawn = self.sampler.sample(pool, count, self.rng)
        rows, weights = drawn if isinstance(drawn, tuple) else (drawn, None)
        rows = np.asarray(rows)
        if type(self.sampler) is not ClientSampler and not _are_in(pool, rows, count):
            raise UsageError(f"{type(self.sampler).__name__} must return {count} rows in {pool.rows}.")
        self._drawn.append((pool, rows))
        batch = self._relabelled(pool, self.window).read(rows)
        if weights is None:
            return batch
        return batch._replace(
            weight=to_device(torch.as_tensor(weights), batch.reward.device, batch.reward.dtype)
        )

    def _relabelled(self, pool: RowPool, window: SampleWindow) -> RowPool:
        return pool if self.hindsight is None else self.hindsight.relabelled(pool, window)

    def _demonstrated_rows(self) -> int:
        """A whole number that is right on average."""
        rows, fraction = divmod(round(self.demonstrated, 9), 1)
        return int(rows) + bool(fraction and self.rng.random() < fraction)

    def _overridden_rows(self, demonstrated: int, held: int) -> int:
        """Interventions count as further rows of the data set. Without one, a few do not fill its share."""
        if self.offline is None or not held:
            return min(demonstrated, held)
        return int(self.rng.binomial(demonstrated, held / (held + self.offline.size)))

    def _guide(self, online: OnlineData) -> Guide | None:
        """That of the next update. The model counts the guided ones, so a resumed run goes on from there."""
        learner = cast(Any, self.learner)
        if self.offline is None or learner.agent.output_map.is_prior:
            return None
        updates = learner.metadata.pop("guided_updates", None) if learner.trained else 0
        if updates is None or updates >= self.handover:
            return None
        guide = online.guide or clone(
            learner.agent, learner.settings, self.offline.pool(SampleWindow.of(online.spec)), self.rng
        )
        guide.share, learner.metadata["guided_updates"] = (updates / self.handover) ** 2, updates + 1
        return guide

    def _explore(self, observation: Arrays) -> np.ndarray:
        noise = beside(next(iter(observation.values())), self.noise.draw())
        actions, guide = self.learner.explore(observation, noise), self.online and self.online.guide
        return guide.mixed_with(actions, observation) if guide else actions


def _joined(parts: list[Batch], device: torch.device) -> Batch:
    if any(part.weight is not None for part in parts):
        parts = [p._replace(weight=torch.ones_like(p.reward)) if p.weight is None else p for p in parts]
    return concatenate([part.to(device) for part in parts])


def _are_in(pool: RowPool, rows: np.ndarray, count: int) -> bool:
    return rows.shape == (count,) and pool.rows.start <= rows.min() and rows.max() < pool.rows.stop


def mixed_share(offline_share: float, ranks: int, batch_size: int, dataset_share: float) -> float:
    """A rank's part of a mixed run's rows: its clients' part of the stored ones, and an equal one online.

    Its gradient gets this weight, and its batches mix the two kinds in this proportion. So every row counts
    as much as it would on one rank.
    """
    stored = round(batch_size * dataset_share) / batch_size
    return stored * offline_share + (1 - stored) / ranks


def episode_waves(split: str, episodes: int, copies: int, ranks: DistributedContext) -> list[range]:
    """The seeds of this rank's episodes, in groups that play at once."""
    first, last = (
        FIRST_SEED[split] + episodes * rank // ranks.count for rank in (ranks.rank, ranks.rank + 1)
    )
    return [range(start, min(start + copies, last)) for start in range(first, last, copies)]


def no_episodes() -> Episodes:
    """For a rank with nothing to evaluate: DDP's first forward pass is a collective, so each needs one."""
    return Episodes(*torch.zeros(4, 0))
