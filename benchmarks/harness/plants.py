"""Three textbook plants under PI control, each with noise, dead time and disturbances.

A plant steps many copies at once. Its PI controllers are tuned by the SIMC rule (Skogestad, 2003), with a
closed-loop time constant of twice the effective dead time.
"""

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy import ndarray

WEEK, SETPOINT_EVERY, SETTLING = 7 * 24 * 60, 150, 300


class Plant:
    """`gain`, `lag` and `delay` describe each loop as first order with dead time, in steps."""

    controlled: tuple[str, ...]
    measured: tuple[str, ...] = ()
    commands: tuple[str, ...]
    bounds: tuple[float, float]
    setpoints: tuple[float, float]
    rest: float
    start: tuple[float, ...]
    noise: float
    dead_time: int
    gain: float
    lag: float
    delay: float
    move_cost: float

    def __init__(self, copies: int, seed: int, setpoint_changes: bool = True) -> None:
        self.rng, self.copies, self.steps, loops = np.random.default_rng(seed), copies, 0, len(self.commands)
        self.changes, self.state = setpoint_changes, np.tile(self.start, (copies, 1)).T.copy()
        self.setpoint = np.full((copies, loops), np.mean(self.setpoints))
        self.queue, self.drift = (
            [np.full((copies, loops), self.rest)] * (self.dead_time + 1),
            np.zeros((2, copies)),
        )

    @classmethod
    def keys(cls) -> list[str]:
        return [*cls.controlled, *(f"{name}_sp" for name in cls.controlled), *cls.measured]

    @classmethod
    def reward(cls, log: Mapping[str, ndarray]) -> ndarray:
        """As the user would write it, from the logged columns."""
        errors = sum((log[f"next_{name}"] - log[f"{name}_sp"]) ** 2 for name in cls.controlled)
        moves = sum((log[name] - log[f"previous_{name}"]) ** 2 for name in cls.commands)
        return -errors - cls.move_cost * moves

    def observe(self) -> ndarray:
        readings = self.state[: len(self.commands)].T + self.noise * self.rng.standard_normal(
            self.setpoint.shape
        )
        return np.column_stack([readings, self.setpoint, *self.disturbances()]).round(3)

    def step(self, action: ndarray) -> ndarray:
        """The true cost: the squared error without the sensor's noise, and that of the moves."""
        action, before = action.clip(*self.bounds), self.queue[-1]
        self.queue, self.steps = [*self.queue[1:], action], self.steps + 1
        self.drift += -self.drift / 100 + self.rng.standard_normal(self.drift.shape) * (2 / 100) ** 0.5
        for _ in range(4):
            self.state += np.array(self.rates(self.queue[0].T)) / 4
        errors = self.state[: len(self.commands)].T - self.setpoint
        changed = self.changes & (self.rng.random(self.setpoint.shape) < 1 / SETPOINT_EVERY)
        self.setpoint = np.where(
            changed, self.rng.uniform(*self.setpoints, changed.shape).round(1), self.setpoint
        )
        return (errors**2 + self.move_cost * (action - before) ** 2).sum(1)

    def disturbances(self) -> list[ndarray]:
        """Those that are measured."""
        return []

    def rates(self, action: ndarray) -> list[ndarray]:
        """The change of each state in one step."""
        raise NotImplementedError


class Room(Plant):
    """Air, wall and a radiator, in °C and minutes. The outside is measured, but not people's heat."""

    controlled, measured, commands = ("temp",), ("outside",), ("valve",)
    bounds, setpoints, rest, start = (0.0, 100.0), (19.0, 23.0), 40.0, (21.0, 17.0, 40.0)
    noise, dead_time, gain, lag, delay, move_cost = 0.03, 3, 0.22, 30.0, 6.0, 1e-4

    def disturbances(self) -> list[ndarray]:
        return [5 + 4 * np.sin(2 * np.pi * self.steps / 1440) + self.drift[0]]

    def rates(self, action: ndarray) -> list[ndarray]:
        (air, wall, radiator), (outside,) = self.state, self.disturbances()
        heat = 0.008 * radiator + 0.015 * self.drift[1]
        return [
            heat + (wall - air) / 40 + (outside - air) / 80,
            (air - wall) / 300 + (outside - wall) / 900,
            (action[0] - radiator) / 5,
        ]


class Reactor(Plant):
    """The exothermic stirred reactor of Seborg et al., in K, with steps of 3 seconds and a slow jacket.

    The feed's temperature is measured, and its concentration is not.
    """

    controlled, measured, commands = ("temp",), ("feed_temp",), ("coolant",)
    bounds, setpoints, rest, start = (270.0, 305.0), (312.0, 322.0), 294.0, (317.0, 0.93, 294.0)
    noise, dead_time, gain, lag, delay, move_cost = 0.05, 3, 1.05, 12.0, 5.0, 1e-3

    def disturbances(self) -> list[ndarray]:
        return [350 + 2 * self.drift[0]]

    def rates(self, action: ndarray) -> list[ndarray]:
        (temp, concentration, jacket), (feed,) = self.state, self.disturbances()
        reaction = np.minimum(7.2e10 * np.exp(-8750 / temp), 40) * concentration
        return [
            0.05 * (feed - temp + 209.2 * reaction + 2.092 * (jacket - temp)),
            0.05 * (1 + 0.03 * self.drift[1] - concentration - reaction),
            (action[0] - jacket) / 3,
        ]


class Tanks(Plant):
    """Johansson's four tanks (2000) in cm, with steps of 3 seconds. Only the lower two have a sensor."""

    controlled, commands = ("level1", "level2"), ("pump1", "pump2")
    bounds, setpoints, rest, start = (0.0, 10.0), (11.0, 14.0), 3.0, (12.4, 12.7, 1.8, 1.4)
    noise, dead_time, gain, lag, delay, move_cost = 0.03, 3, 5.4, 25.0, 4.0, 1e-2

    def rates(self, action: ndarray) -> list[ndarray]:
        out = np.array([[0.071], [0.057], [0.071], [0.057]]) * np.sqrt(2 * 981 * self.state.clip(min=0))
        first, second = 3.33 * action[0], 3.35 * action[1]
        inflows = 0.7 * first + out[2] + 0.3 * self.drift[0], 0.6 * second + out[3] + 0.3 * self.drift[1]
        flows = np.array([*inflows, 0.4 * second, 0.3 * first]) - out
        return list(3 * flows / np.array([[28], [32], [28], [32]]))


PLANTS: dict[str, type[Plant]] = {"room": Room, "reactor": Reactor, "tanks": Tanks}


class PI:
    """It stops integrating at a bound. `speed` multiplies its gain, and `reset` divides its integral time."""

    def __init__(self, plant: type[Plant], speed: float = 1.0, reset: float = 1.0) -> None:
        self.plant, self.integral = plant, plant.rest
        self.kp = speed * plant.lag / (plant.gain * 3 * plant.delay)
        self.ki = self.kp * reset / min(plant.lag, 12 * plant.delay)

    def __call__(self, observation: ndarray) -> ndarray:
        loops = len(self.plant.commands)
        error = observation[:, loops : 2 * loops] - observation[:, :loops]
        wanted = self.integral + (self.kp + self.ki) * error
        action = wanted.clip(*self.plant.bounds)
        self.integral = self.integral + self.ki * error * (action == wanted)
        return action.round(3)


def run(plant: Plant, controller: Callable[[ndarray], ndarray], steps: int) -> Iterator[tuple[ndarray, ...]]:
    """The observation, the action and the true cost of each step."""
    for _ in range(steps):
        action = controller(observation := plant.observe())
        yield observation, action, plant.step(action)


def true_cost(kind: type[Plant], controller: Callable[[ndarray], ndarray], **options: Any) -> float:
    """The mean over 1,440 steps of 50 new plants, from the moment that the controller takes over."""
    return float(np.mean([cost for *_, cost in run(kind(50, 10**6, **options), controller, 1440)]))


def write_logs(kind: type[Plant], path: Path, seed: int, steps: int = WEEK, **options: Any) -> None:
    """As a historian would: a time, readings, set-points and commands."""
    rows = [
        [*seen[0], *action[0]]
        for seen, action, _ in run(kind(1, seed, **options), PI(kind), SETTLING + steps)
    ]
    table = pd.DataFrame(rows[SETTLING:], columns=[*kind.keys(), *kind.commands])
    table.insert(0, "time", pd.date_range("2026-01-05", periods=steps, freq="min"))
    table.to_csv(path, index=False)
