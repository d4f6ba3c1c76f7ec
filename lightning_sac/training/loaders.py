"""What `ReplayDataModule` hands to the Trainer."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, cast

import numpy as np
import torch
from lightning.pytorch import Trainer

from lightning_sac.core.batch import Batch, Episodes, concatenate
from lightning_sac.core.distributed import DistributedContext
from lightning_sac.core.observations import Arrays
from lightning_sac.data.offline import OfflineData
from lightning_sac.data.replay.storage import SampleWindow
from lightning_sac.data.statistics import combine
from lightning_sac.envs.noise import HeldNoise
from lightning_sac.training.online import OnlineData
from lightning_sac.training.protocols import Learner

FIRST_SEED = {"val": 1_000_000, "test": 2_000_000}
"""Episode i gets this seed plus i. So scores compare across runs, and `best.ckpt` never saw the test's."""


class Loader:
    """Whole batches, each made by a function when it is asked for.

    Lightning reads one batch ahead from a loader without a length, which would act with a stale policy
    and put the random streams ahead of the checkpoint. A DataLoader's workers would each copy the buffer.
    """

    def __init__(self, makers: Sequence[Callable[[], Any]]) -> None:
        self.makers = makers

    def __len__(self) -> int:
        return len(self.makers)

    def __iter__(self) -> Iterator[Any]:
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
        trainer: Trainer,
        offline: OfflineData | None,
        online: OnlineData | None,
        window: SampleWindow,
        rng: np.random.Generator,
        size: int,
        dataset_share: float,
    ) -> None:
        self.trainer, self.learner = trainer, cast(Learner, trainer.lightning_module)
        self.offline, self.online, self.window, self.rng = offline, online, window, rng
        self.size, self.demonstrated = size, round(size * (dataset_share if online else 1))
        self.stored_rewards = offline.reward_summary(window.discount) if offline else None
        if online is not None:
            envs, longest = online.collector.envs.count, self.learner.settings.actor.noise_hold
            self.noise = HeldNoise(envs, online.spec.action_size, longest, rng)
            trainer.should_stop |= online.finished

    def next_batch(self) -> Batch:
        parts, rewards, learner, steps = [], self.stored_rewards, self.learner, None
        stored = self.demonstrated if self.offline else 0
        if (online := self.online) is not None:
            online.advance(1 / learner.settings.updates_per_step, self._explore if learner.trained else None)
            self.trainer.should_stop |= online.finished
            overridden = self._overridden_rows(online.interventions.ring.size)
            stored = max(stored - overridden, 0)
            if fresh := self.size - stored - overridden:
                parts.append(online.ring.sample(fresh, self.window, self.rng))
            if overridden:
                as_stored = self.window._replace(stacked=())
                parts.append(online.interventions.ring.sample(overridden, as_stored, self.rng))
            live = online.collector.rewards.summary()
            rewards = live if rewards is None else combine(rewards, live)
            steps = online.scheduled * online.ranks.count
        if self.offline is not None and stored:
            parts.append(self.offline.sample(stored, self.window, self.rng))
        device = self.trainer.strategy.root_device
        batch = concatenate([part.to(device) for part in parts])
        return batch._replace(rewards_seen=rewards, env_steps=steps)

    def _overridden_rows(self, held: int) -> int:
        """Interventions count as further rows of the data set. Without one, a few do not fill its share."""
        if self.offline is None or not held:
            return min(self.demonstrated, held)
        return int(self.rng.binomial(self.demonstrated, held / (held + self.offline.size)))

    def _explore(self, observation: Arrays) -> np.ndarray:
        return self.learner.explore(observation, self.noise.draw())


def episode_waves(split: str, episodes: int, copies: int, ranks: DistributedContext) -> list[range]:
    """The seeds of this rank's episodes, in groups that play at once."""
    first, last = (
        FIRST_SEED[split] + episodes * rank // ranks.count for rank in (ranks.rank, ranks.rank + 1)
    )
    return [range(start, min(start + copies, last)) for start in range(first, last, copies)]


def no_episodes() -> Episodes:
    """For a rank with nothing to evaluate: DDP's first forward pass is a collective, so each needs one."""
    return Episodes(*torch.zeros(3, 0))
