"""Training from a plain DataLoader, here over a list of random transitions."""

import sys

import gymnasium as gym
import lightning
from torch.utils.data import DataLoader

from lightning_sac import SAC, DataSpec, ReplayDataModule


def main(steps: int = 8000, seed: int = 0) -> dict[str, float]:
    lightning.seed_everything(seed)
    env, transitions = gym.make("Pendulum-v1"), []
    env.action_space.seed(seed)
    observation, _ = env.reset(seed=seed)
    for _ in range(4 * steps):
        action = env.action_space.sample()
        next_observation, reward, terminated, truncated, _ = env.step(action)
        transitions.append((observation, action, reward, next_observation, terminated))
        observation = env.reset()[0] if terminated or truncated else next_observation

    model = SAC(spec=DataSpec.from_spaces(env.observation_space, env.action_space))
    trainer = lightning.Trainer(max_steps=steps, limit_val_batches=0)
    trainer.fit(model, DataLoader(transitions, batch_size=256, shuffle=True))
    return trainer.test(model, datamodule=ReplayDataModule(eval_env="Pendulum-v1"))[0]


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
