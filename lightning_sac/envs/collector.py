"""Stepping environments into a ring."""

import copy
import math
from collections import deque
from functools import partial
from typing import Any

import numpy as np
import torch

from lightning_sac.core.devices import beside
from lightning_sac.core.observations import Arrays, as_array
from lightning_sac.core.spec import PREVIOUS_ACTIONS, DataSpec
from lightning_sac.data.episodes import Metadata
from lightning_sac.data.replay.ring import Layout, RingBuffer
from lightning_sac.data.returns import RewardTracker
from lightning_sac.envs.guide import Guide
from lightning_sac.envs.interventions import Interventions
from lightning_sac.envs.rollout import Act, ActionClip, ObservationAdapter
from lightning_sac.envs.vector import Environments, EnvStep
from lightning_sac.errors import TrainingError, require
from lightning_sac.extensions.chunks.envs import ChunkPlayer
from lightning_sac.networks.build import action_mask


def layout_of(envs: Environments, spec: DataSpec, double: bool, stacked: bool = False) -> Layout:
    """How a ring stores these environments' steps. Without `double`, float64 is narrowed to float32."""

    def stored(dtype: np.dtype) -> np.dtype:
        return np.dtype(np.float32) if dtype == np.float64 and not double else dtype

    names, features = ObservationAdapter(envs, spec).names, spec.observations if stacked else spec.unstacked()
    columns = {key: (features[key].shape, stored(envs.dtypes[name])) for key, name in names.items()}
    action_dtype = stored(np.dtype(spec.action_dtype))
    if stacked and spec.history > 1:
        columns[PREVIOUS_ACTIONS] = features[PREVIOUS_ACTIONS].shape, action_dtype
    return Layout(columns, (spec.action_shape, action_dtype), stored(np.dtype(np.float64)))


def metadata_of(spec: DataSpec, fps: float | None, env_id: str | None) -> Metadata:
    return Metadata(
        action_low=spec.action_low,
        action_high=spec.action_high,
        fps=float(fps) if fps else None,
        env_id=env_id,
        discrete_actions=spec.discrete_actions,
        action_parts=spec.action_parts,
    )


class RandomActions:
    """Uniform ones, among the choices that an observation's mask allows."""

    def __init__(self, spec: DataSpec, rng: np.random.Generator) -> None:
        self.spec, self.rng, self._mask = spec, rng, action_mask(spec)

    def __call__(self, observation: Arrays, count: int) -> np.ndarray:
        spec = self.spec
        actions = self.rng.uniform(spec.action_low, spec.action_high, (count, len(spec.action_low)))
        if spec.discrete_actions:
            scores = 1 + self.rng.random((count, sum(spec.choices)))
            if self._mask:
                scores *= self._mask(
                    {key: torch.tensor(as_array(observation[key])) for key in spec.mask_keys}
                ).numpy()
            for place, own in zip(
                spec.discrete_actions, np.split(scores, np.cumsum(spec.choices)[:-1], 1), strict=True
            ):
                actions[:, place] = spec.action_low[place] + own.argmax(1)
        return actions


class Collector:
    """Begins new episodes in `envs` and stores their steps.

    Name a subclass in `ReplayDataModule(collector=...)`. Its `init_args` follow these arguments.

    Attributes:
        next_episode: The number that the next episode gets.
        finished: The return and length of the latest episodes, until someone takes them.
        interventions: If it is set, overridden steps go there too.
        guide: If it is set, it acts in the warm-up.
    """

    guide: Guide | None = None

    def __init__(
        self,
        envs: Environments,
        spec: DataSpec,
        ring: RingBuffer,
        rng: np.random.Generator,
        discount: float = 1.0,
        first_episode: int = 0,
    ) -> None:
        require(
            ring.capacity >= envs.count, f"The buffer's capacity must be at least num_envs ({envs.count})."
        )
        self.envs, self.spec, self.ring, self.rng, self.discount = envs, spec, ring, rng, discount
        self.interventions: Interventions | None = None
        self.rewards = RewardTracker([0.0] * envs.count)
        self.finished: deque[tuple[float, int]] = deque(maxlen=10_000)
        self.next_episode = first_episode
        self._start()

    def _start(self) -> None:
        """Reset the environments, and say in the ring what its steps are."""
        envs, spec, ring = self.envs, self.spec, self.ring
        self._clip, self._random = ActionClip(spec), RandomActions(spec, self.rng)
        self.view, self._player = ObservationAdapter(envs, spec), ChunkPlayer(spec.action_shape)
        envs.watch_resolution(list(self.view.names.values()), np.result_type(ring.layout.reward, np.float32))
        self._episode = self.next_episode + np.arange(envs.count)
        self.next_episode += envs.count
        self._totals, self._interrupted = [(0.0, 0)] * envs.count, False
        self._observation = self.view.renamed(envs.reset(int(self.rng.integers(2**31))))
        self._stacked = self.view.stack.push(self._observation)
        fps = envs.env.metadata.get("render_fps")
        ring.metadata = metadata_of(spec, fps, getattr(envs.original.spec, "id", None))

    @property
    def longest_open(self) -> int:
        """The steps of the longest unfinished episode."""
        return max(length for _, length in self._totals)

    def choose_actions(self, observation: Arrays, act: Act | None) -> np.ndarray:
        """`[environments, ...]` as they are stored. `act` is the exploring policy, or None in the warm-up."""
        return (self.guide or self._random)(observation, self.envs.count) if act is None else act(observation)

    def step(self, act: Act | None) -> int:
        """Step every environment once. Returns the number of transitions stored."""
        if self._interrupted:
            self._start()
        chosen = self.choose_actions(self._stacked, act and partial(self._player, act))
        actions = self._clip(self.envs.as_native(without_nan(chosen)))
        step = self.envs.step(actions)
        self._player.drop(step.first)
        for env, taken in step.overrides.items():
            actions[env] = self._clip(self.envs.as_native(taken[None]))[0]
            self._player.drop([env])
        self.view.stack.record(actions)
        outcome = self.view.renamed(step.next_observation)
        stored = self._store_step(step, actions, outcome)
        if self.interventions is not None:
            self._keep_overridden(self.interventions, step, actions, outcome)
        same = step.observation is step.next_observation
        self._observation = outcome if same else self.view.renamed(step.observation)
        self._stacked = self.view.stack.push(self._observation, step.first)
        return stored

    def interrupt(self) -> None:
        """Something else is about to move the plant. Open episodes end here, and the next step resets."""
        self.ring.end_episodes()
        self.rewards.restart(self.envs.count)
        if self.interventions is not None:
            self.interventions.end_runs([])
        self._totals, self._interrupted = [(0.0, 0)] * self.envs.count, True

    def _store_step(self, step: EnvStep, actions: Any, outcome: Arrays) -> int:
        valid = [env for env, stepped in enumerate(step.valid.tolist()) if stepped]
        ends = step.terminated, step.truncated
        columns: Any = self._episode, self._observation, actions, step.reward, outcome, *ends, step.extras
        if len(valid) == self.envs.count:
            self.ring.append(*columns)
        elif valid:
            self.ring.append(*(rows_of(column, valid) for column in columns))
        for env in valid:
            self._count(env, step.reward.item(env), step.terminated.item(env), step.truncated.item(env))
        return len(valid)

    def _keep_overridden(
        self, kept: Interventions, step: EnvStep, actions: np.ndarray, outcome: Arrays
    ) -> None:
        overridden = [env for env in step.overrides if step.valid[env]]
        stacked = copy.deepcopy(self.view.stack).push(outcome) if overridden else {}
        for env in overridden:
            before, after = (rows_of(observation, [env]) for observation in (self._stacked, stacked))
            extras = {name: array[[env]] for name, array in step.extras.items()}
            ends = step.terminated[[env]], step.truncated[[env]]
            kept.add(env, before, actions[[env]], step.reward[[env]], after, *ends, extras)
        kept.end_runs([env for env in overridden if not (step.terminated[env] or step.truncated[env])])

    def _count(self, env: int, reward: float, terminated: bool, truncated: bool) -> None:
        self.rewards.add(env, reward, terminated, self.discount)
        total, length = self._totals[env]
        self._totals[env] = (total + reward, length + 1)
        if terminated or truncated:
            self.finished.append(self._totals[env])
            self._totals[env] = (0.0, 0)
            self._episode[env] = self.next_episode
            self.next_episode += 1


def without_nan(actions: Any) -> Any:
    """Call it before clipping, which casts NaN to a whole number. A tensor is for a simulator, and passes."""
    if isinstance(actions, np.ndarray) and math.isnan(actions.sum()):
        raise TrainingError("The policy gave NaN, which was not played. Check its weights and its base.")
    return actions


def rows_of(column: Any, rows: np.ndarray | list[int]) -> Any:
    """Of an array, a tensor or a dict of them."""
    if isinstance(column, dict):
        return {key: rows_of(array, rows) for key, array in column.items()}
    return column[beside(column, rows)]
