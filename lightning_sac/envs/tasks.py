"""The built-in tasks. Importing this module registers them with Gymnasium."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.envs.classic_control import PendulumEnv

from lightning_sac.errors import require

SPEED = 0.25
"""The longest step along each axis."""
TIGHT, LOOSE = 0.04, 0.25
"""How far the points of the cluster and those of a decoy lie from their centre at most, along each axis."""
GOAL_RADIUS = 0.15
REACH = 0.75
"""The start and all centres lie within this of the arena's centre, along each axis."""


class DenseCluster(gym.Env[Any, np.ndarray]):
    """Steer to the one tight cluster among loose decoys, in the arena [-1, 1]².

    The agent sees all points relative to itself, in a new random order on every step. A decoy has as many
    points as the cluster, so only the distances between neighbours tell them apart. The reward is minus
    the distance to the cluster, and `is_success` says whether that is within `GOAL_RADIUS`.

    Args:
        decoys: The number of loose groups.
        size: The fewest and the most points of any group.
    """

    def __init__(self, decoys: int = 3, size: tuple[int, int] = (4, 6)) -> None:
        require(decoys >= 0, f"decoys cannot be negative: {decoys}.")
        require(
            np.shape(size) == (2,) and 2 <= size[0] <= size[1],
            f"size must be [fewest, most], with at least 2 points, not {size}.",
        )
        self.decoys, self.size = decoys, size
        self.observation_space = spaces.Dict(points=spaces.Sequence(spaces.Box(-2, 2, (2,)), stack=True))
        self.action_space = spaces.Box(-1, 1, (2,))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        rng = self.np_random
        self.position = rng.uniform(-REACH, REACH, 2)
        centres = rng.uniform(-REACH, REACH, (1 + self.decoys, 2))
        sizes = rng.integers(self.size[0], self.size[1] + 1, len(centres))
        widths = np.repeat([TIGHT] + [LOOSE] * self.decoys, sizes)[:, None]
        self.goal = centres[0]
        self.points = centres.repeat(sizes, axis=0) + widths * rng.uniform(-1, 1, (sizes.sum(), 2))
        return self._observe(), {}

    def step(self, action: np.ndarray) -> tuple[dict[str, np.ndarray], float, bool, bool, dict[str, Any]]:
        self.position = (self.position + SPEED * np.clip(action, -1, 1)).clip(-1, 1)
        distance = float(np.linalg.norm(self.goal - self.position))
        return self._observe(), -distance, False, False, {"is_success": distance <= GOAL_RADIUS}

    def _observe(self) -> dict[str, np.ndarray]:
        return {"points": (self.np_random.permutation(self.points) - self.position).astype(np.float32)}


class Workbench(gym.Env[dict[str, Any], dict[str, Any]]):
    """Drive a fastener flush with the surface, which takes both a tool that fits and the right force.

    There are three kinds of fastener. Tools 0 to 2 fit one kind each, and so do the stronger tools 3 to 5. A
    tool that fits moves the fastener by its strength times the force, over the material's hardness. Any other
    slips, and knocks it out by a random amount. The reward is minus the distance from the surface, and
    `is_success` says whether that is within `FLUSH`.

    Args:
        shared: Others use some of the tools on each step, though never both that fit. The observation's
            `action_mask` says which are free, and taking another raises an error.
    """

    STRENGTHS, FLUSH = (0.25, 0.5), 0.03

    def __init__(self, shared: bool = False) -> None:
        self.shared = shared
        observed: dict[str, Any] = {
            "fastener": spaces.Discrete(3),
            "hardness": spaces.Box(1, 2, (1,)),
            "height": spaces.Box(-np.inf, np.inf, (1,)),
        }
        mask = {"action_mask": spaces.MultiBinary(6)} if shared else {}
        self.observation_space = spaces.Dict(observed | mask)
        self.action_space = spaces.Dict(tool=spaces.Discrete(6), force=spaces.Box(-1, 1, (1,)))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        rng = self.np_random
        self.fastener = int(rng.integers(3))
        self.hardness = rng.uniform(1, 2)
        self.height = rng.uniform(0.2, 0.8)
        return self._observe(), {}

    def step(self, action: dict[str, Any]) -> tuple[dict[str, Any], float, bool, bool, dict[str, Any]]:
        if not self.free[action["tool"]]:
            raise ValueError(f"Tool {action['tool']} is in use.")
        size, kind = divmod(int(action["tool"]), 3)
        if kind == self.fastener:
            self.height -= self.STRENGTHS[size] * float(np.clip(action["force"][0], -1, 1)) / self.hardness
        else:
            self.height += self.np_random.uniform(0, 0.2)
        distance = abs(self.height)
        return self._observe(), -distance, False, False, {"is_success": distance <= self.FLUSH}

    def _observe(self) -> dict[str, Any]:
        rng, self.free = self.np_random, np.ones(6, np.int8)
        measured = {name: np.array([getattr(self, name)], np.float32) for name in ("hardness", "height")}
        observation: dict[str, Any] = {"fastener": self.fastener, **measured}
        if self.shared:
            self.free = rng.integers(2, size=6, dtype=np.int8)
            self.free[self.fastener + 3 * rng.integers(2)] = 1
            observation["action_mask"] = self.free
        return observation


def pendulum_without_velocity(**options: Any) -> gym.Env[Any, Any]:
    """Pendulum, observed as the cosine and the sine of its angle alone."""
    space = spaces.Box(-1, 1, (2,))
    return gym.wrappers.TransformObservation(PendulumEnv(**options), lambda state: state[:2], space)


gym.register("LightningSAC/Workbench-v0", f"{__name__}:Workbench", max_episode_steps=10)
gym.register(
    "LightningSAC/PendulumWithoutVelocity-v0", f"{__name__}:pendulum_without_velocity", max_episode_steps=200
)
gym.register("LightningSAC/DenseCluster-v0", f"{__name__}:DenseCluster", max_episode_steps=10)
gym.register("LightningSAC/Drone-v0", "lightning_sac.envs.drone:Drone", max_episode_steps=100)
