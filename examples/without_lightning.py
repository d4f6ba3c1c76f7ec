"""Textbook SAC in a loop of your own, from the networks, the losses and the buffer."""

import sys

import gymnasium as gym
import torch

from lightning_sac import ReplayBuffer, losses
from lightning_sac.algorithm import polyak_update
from lightning_sac.networks import Actor, Critic, Temperature, target_copy


def main(steps: int = 12000, seed: int = 0) -> dict[str, float]:
    torch.manual_seed(seed)
    env = gym.wrappers.RescaleAction(gym.make("Pendulum-v1"), -1, 1)  # The actor's actions lie in [-1, 1].
    plain = {"norm": "none", "unit_norm": False}
    actor, critic = Actor(3, 1, plain), Critic(3, 1, plain | {"bins": None})
    target, temperature, buffer = target_copy(critic), Temperature(1, {"initial": 0.2}), ReplayBuffer(steps)
    critic_optimizer = torch.optim.Adam(critic.parameters(), lr=2e-3)
    actor_optimizer = torch.optim.Adam([*actor.parameters(), *temperature.parameters()], lr=2e-3)

    (observation, _), rewards = env.reset(seed=seed), []
    for step in range(steps):
        with torch.no_grad():
            action = actor(torch.from_numpy(observation)[None], torch.randn(1, 1))[0].numpy()
        next_observation, reward, terminated, truncated, _ = env.step(action)
        buffer.add(observation, action, reward, next_observation, terminated, truncated)
        observation = env.reset()[0] if terminated or truncated else next_observation
        rewards.append(reward)
        if step < steps // 10:
            continue

        batch = buffer.sample(128)
        state, next_state = batch.observation["observation"], batch.next_observation["observation"]
        with torch.no_grad():
            next_action, log_prob = actor.sample(next_state, torch.randn(128, 1))
            next_q, bootstrap = target.value(target(next_state, next_action)), 0.99 * ~batch.terminated
            y = losses.soft_target(next_q, batch.reward.float(), bootstrap, -temperature() * log_prob)
        critic_optimizer.zero_grad()
        losses.critic_loss(critic.value(critic(state, batch.action)), y).backward()
        critic_optimizer.step()

        action, log_prob = actor.sample(state, torch.randn(128, 1))
        loss = losses.actor_loss(critic.value(critic(state, action)).amin(0), log_prob, temperature())
        actor_optimizer.zero_grad()
        (loss + losses.temperature_loss(temperature(), log_prob, temperature.target_entropy)).backward()
        actor_optimizer.step()
        polyak_update(critic, target, tau=0.02)
    return {"train/return": 200 * float(torch.tensor(rewards[-2000:]).mean())}  # Of the last ten episodes.


if __name__ == "__main__":
    print(main(*map(int, sys.argv[1:])))
