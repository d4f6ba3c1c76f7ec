"""Storing the pieces that actors deliver."""

import copy
import time
from collections import deque
from dataclasses import dataclass, field
from functools import partial
from typing import cast

import numpy as np

from lightning_sac.core.observations import Arrays
from lightning_sac.envs.collector import Collector, layout_of, metadata_of
from lightning_sac.envs.rollout import Act
from lightning_sac.extensions.history.envs import ObservationStack
from lightning_sac.extensions.realtime.envs.packets import EXTRA, OBSERVATION, check_packet, part_of
from lightning_sac.extensions.realtime.training.robots import Robots
from lightning_sac.extensions.realtime.training.server import SILENCE, Delivery

RECENT_STEPS, RECENT_EPISODES = 1000, 10


@dataclass
class Client:
    """What is logged about one actor."""

    place: int
    steps: int = 0
    missed: int = 0
    overridden: int = 0
    age: float = 0.0
    intervals: deque[float] = field(default_factory=partial(deque, maxlen=RECENT_STEPS))
    returns: deque[float] = field(default_factory=partial(deque, maxlen=RECENT_EPISODES))

    def metrics(self) -> dict[str, float]:
        metrics = {"env_steps": self.steps, "missed_beats": self.missed, "interventions": self.overridden}
        found: dict[str, float] = {**metrics, "weights_age": self.age}
        if self.intervals:
            times = 1000 * np.percentile(self.intervals, [50, 99, 100])
            found |= dict(zip(("beat_p50_ms", "beat_p99_ms", "beat_max_ms"), times.tolist(), strict=True))
        return found | ({"return": float(np.mean(self.returns))} if self.returns else {})


@dataclass
class OpenEpisode:
    """`total` and `length` count only if it is `whole`, that is, stored from its first step on."""

    number: int
    stack: ObservationStack
    whole: bool
    total: float = 0.0
    length: int = 0


class RealtimeCollector(Collector):
    """It steps nothing itself: `step` waits for the actors' next pieces.

    Attributes:
        stored: For each stream, the number of the next piece for the ring.
    """

    def _start(self) -> None:
        self.robots = cast(Robots, self.envs)
        self.resting, self._begun = False, False
        self.stored: dict[str, int] = {}
        self.clients: dict[str, Client] = {}
        self._open: dict[str, OpenEpisode] = {}
        self.ring.metadata = metadata_of(self.spec, self.robots.rate, None)

    def begin(self, stored: dict[str, int], saved: dict[str, int]) -> None:
        """Take the pieces from `stored` on. Those before `saved` are in a checkpoint."""
        server, layout = self.robots.server, layout_of(self.envs, self.spec, double=False)
        held = {name: tuple(column.shape[1:]) for name, column in self.ring.storage.extras.items()}
        extras = dict.fromkeys(self.robots.extras) | held
        bounds = (self.spec.action_low, self.spec.action_high)
        with server.changed:
            self.stored, server.received, server.saved = dict(stored), dict(stored), dict(saved)
            server.check = partial(check_packet, layout=layout, extras=extras, bounds=bounds)

    def step(self, act: Act | None) -> int:
        self.robots.wait_until(lambda: self.robots.server.has_mail, meanwhile=lambda: self._look_after(act))
        return self.poll(act)

    def poll(self, act: Act | None) -> int:
        """Store what has come, without waiting. Returns the number of transitions."""
        count = self.store_all()
        self._look_after(act)
        return count

    def store_all(self) -> int:
        return sum(map(self._store, self.robots.server.take()))

    def end_episodes(self, streams: list[str] | None = None) -> None:
        for stream in list(self._open) if streams is None else streams:
            if (episode := self._open.pop(stream, None)) is not None:
                self.ring.end_episodes([episode.number])

    def metrics(self) -> dict[str, float]:
        named = ((name, client.metrics()) for name, client in self.clients.items())
        return {f"actor_{name}/{key}": value for name, own in named for key, value in own.items()}

    def _look_after(self, act: Act | None) -> None:
        server = self.robots.server
        self.robots.publish(now=not self._begun)  # The start of a run changes a base's room.
        self._begun = True
        self.robots.follow(self.guide)
        server.mode = "pause" if self.resting else "random" if act is None else "policy"
        if not server.has_mail:
            self.end_episodes([own for own in self._open if time.monotonic() - server.heard[own] > SILENCE])

    def _store(self, delivery: Delivery) -> int:
        name, stream, number, piece = delivery
        if number < self.stored.get(stream, 0):  # It was in the inbox when `begin` asked for it again.
            return 0
        client = self.clients.setdefault(name, Client(len(self.clients)))
        if len(self.rewards.running) < len(self.clients):
            self.rewards.restart(len(self.clients))
        if piece["first"][0] or number != self.stored.get(stream, 0):
            self.end_episodes([stream])
        if stream not in self._open:
            self._open[stream] = OpenEpisode(
                self.next_episode, ObservationStack(self.spec), piece["first"][0]
            )
            self.next_episode += 1
        episode, steps = self._open[stream], len(piece["action"]) - 1
        for row in range(steps):
            self._store_row(piece, row, episode, client)
        if piece["terminated"][-2] or piece["truncated"][-2]:
            del self._open[stream]
            if episode.whole and not piece["evaluation"][0]:
                self.finished.append((episode.total, episode.length))
                client.returns.append(episode.total)
        intervals = piece["interval"][piece["interval"] > 0]
        client.intervals.extend(intervals.tolist())
        client.missed += int(np.maximum(np.round(intervals * self.robots.rate) - 1, 0).sum())
        client.steps, client.age = client.steps + steps, float(piece["age"][-2])
        self.stored[stream] = number + 1
        return steps

    def _store_row(self, piece: Arrays, row: int, episode: OpenEpisode, client: Client) -> None:
        before, after = (part_of(piece, OBSERVATION, own) for own in (row, row + 1))
        action, reward, *ends = (
            piece[n][row : row + 1] for n in ("action", "reward", "terminated", "truncated")
        )
        extras = part_of(piece, EXTRA, row)
        self.ring.append(np.array([episode.number]), before, action, reward, after, ends[0], ends[1], extras)
        self.rewards.add(client.place, reward.item(), ends[0].item(), self.discount)
        episode.total, episode.length = episode.total + reward.item(), episode.length + 1
        stacked = episode.stack.push(before)
        episode.stack.record(action)
        if self.interventions is None:
            return
        if piece["overridden"][row]:
            client.overridden += 1
            outcome = copy.deepcopy(episode.stack).push(after)
            self.interventions.add(episode.number, stacked, action, reward, outcome, *ends, extras)
        if not piece["overridden"][row] or ends[0].item() or ends[1].item():
            self.interventions.end_runs([own.number for own in self._open.values() if own is not episode])
