"""Push-T from keypoints. It needs `pip install gym-pusht 'pymunk<7' zarr`."""

from typing import Any

import gymnasium as gym
import numpy as np

from lightning_sac import Policy
from lightning_sac.training.loaders import FIRST_SEED


def make(shift: float = -1.0) -> gym.Env:
    """An episode ends on success. With the task's own rewards, from 0 to 1, that would be a loss."""
    env = gym.make("gym_pusht:gym_pusht/PushT-v0", obs_type="environment_state_agent_pos")
    return gym.wrappers.TransformReward(env, lambda reward: reward + shift)


def write_keypoints(source: str, target: str) -> None:
    """The demonstrations' states as the environment observes them. They have no rewards."""
    import zarr

    logs, env = zarr.open(source, mode="r"), make().unwrapped
    env.reset(seed=0)
    states, keypoints = logs["data/state"][:], []
    for state in states.astype(float):
        env.block.angle = state[4]  # It turns about its centre of mass, so the position comes second.
        env.block.position = list(state[2:4])
        keypoints.append(env.get_obs()["environment_state"])
    output = zarr.open(target, mode="w")
    output["data/agent_pos"], output["data/environment_state"] = states[:, :2], np.float32(keypoints)
    output["data/action"], output["meta/episode_ends"] = logs["data/action"][:], logs["meta/episode_ends"][:]


def best_reward(policy: Policy, episodes: int, split: str = "test") -> dict[str, Any]:
    """The mean over episodes of the best reward in each, and the part that succeed."""
    envs = [make(shift=0) for _ in range(episodes)]
    seen = [env.reset(seed=FIRST_SEED[split] + number)[0] for number, env in enumerate(envs)]
    best, playing = np.zeros(episodes), set(range(episodes))
    policy.reset()
    while playing:
        actions = policy({key: np.stack([own[key] for own in seen]) for key in seen[0]})
        for i in sorted(playing):
            seen[i], reward, terminated, truncated, _ = envs[i].step(actions[i])
            best[i] = max(best[i], reward)
            playing -= {i} if terminated or truncated else set()
    return {"best_reward": round(float(best.mean()), 3), "success": float((best >= 1).mean())}
