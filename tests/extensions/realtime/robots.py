"""Environments for an actor's process. It imports no Lightning, so the actor's own imports show."""

import os
import socket
import sys
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Robot(gym.Env):
    """Observes (process, episode, t) and rewards t. It notes in `diary` what is done to it.

    A person takes over at t = 2, if there is one.
    """

    observation_space, action_space = spaces.Box(0, np.inf, (3,)), spaces.Box(-1, 1, (1,))

    def __init__(self, diary="diary", length=5, person=False, fail_at=None):
        self.diary, self.length, self.person, self.fail_at = Path(diary), length, person, fail_at
        self.episode, self.steps = -1, 0
        self.note("open")

    def note(self, text):
        with self.diary.open("a") as file:
            file.write(f"{os.getpid()} {time.monotonic()} {text}\n")

    def reset(self, *, seed=None, options=None):
        self.episode, self.t = self.episode + 1, 0
        return self.observe(), {}

    def step(self, action):
        self.steps, overridden = self.steps + 1, self.person and self.t == 2
        if self.steps == self.fail_at:
            raise ConnectionError("the arm is gone")
        self.note(f"step {self.episode} {self.t} {action[0]}")
        self.t += 1
        info = {
            "is_intervention": overridden,
            "teleop_action": [0.25],
            "cost": self.t,
            "is_success": self.t == 5,
        }
        return self.observe(), float(self.t), False, self.t == self.length, info

    def observe(self):
        return np.float32([os.getpid(), self.episode, self.t])

    def close(self):
        self.note(f"close {'lightning' in sys.modules}")


class Wider(Robot):
    action_space = spaces.Box(-1, 1, (2,))


def read_diary(path="diary"):
    """Each line's words after the process and the time, with those two in front."""
    lines = Path(path).read_text().splitlines() if Path(path).exists() else []
    return [(int(pid), float(when), *words) for pid, when, *words in map(str.split, lines)]


def steps_in(path="diary"):
    """(process, episode, t) of each step that a robot has made."""
    return [(pid, int(words[1]), int(words[2])) for pid, _, *words in read_diary(path) if words[0] == "step"]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)
