"""SAC written a second time, as plainly as possible and in float64: one critic at a time, torch's own
distributions, a loop for the projection, and Adam by hand. It shares no code with the package."""

import math

import numpy as np
import torch
from torch.distributions import Normal, TanhTransform


class Reference:
    def __init__(self, state, settings):
        self.w = {name.removeprefix("agent."): value.double().clone() for name, value in state.items()}
        self.s, self.moments, self.losses = settings, {}, {}

    def mlp(self, net, member, x, batch_statistics):
        settings = self.s.actor if net in ("actor", "behavior") else self.s.critic

        def get(name):
            return self.w[f"{net}.mlp.{name}"][member]

        def norm(name, x):
            if settings.norm == "layer":
                x = (x - x.mean(1, keepdim=True)) / (x.var(1, correction=0, keepdim=True) + 1e-5).sqrt()
            elif batch_statistics:
                if net != "target_critic":
                    get(f"{name}.running_mean").mul_(0.99).add_(0.01 * x.detach().mean(0))
                    get(f"{name}.running_var").mul_(0.99).add_(0.01 * x.detach().var(0))
                x = (x - x.mean(0)) / (x.var(0, correction=0) + 1e-3).sqrt()
            else:
                x = (x - get(f"{name}.running_mean")) / (get(f"{name}.running_var") + 1e-3).sqrt()
            return x * get(f"{name}.weight") + get(f"{name}.bias")

        x = norm("input_norm", x) if settings.norm == "batch" else x
        for layer in range(len(settings.hidden)):
            x = x @ get(f"layers.{layer}.linear.weight").T
            x = x if settings.norm == "batch" else x + get(f"layers.{layer}.linear.bias")
            x = x if settings.norm == "none" else norm(f"layers.{layer}.norm", x)
            x = getattr(torch.nn.functional, settings.activation)(x)
        return x @ get("output.weight").T + get("output.bias")

    def act(self, state, noise, batch_statistics):
        mean, raw = self.mlp("actor", 0, state, batch_statistics).chunk(2, 1)
        low, high = self.s.actor.log_std_bounds
        self.mode = mean.tanh()
        std = (low + (raw.tanh() + 1) / 2 * (high - low)).exp()
        u = mean + std * noise
        return u.tanh(), (
            Normal(mean, std).log_prob(u) - TanhTransform().log_abs_det_jacobian(u, u.tanh())
        ).sum(1)

    def critics(self, net, state, action, batch_statistics):
        x = torch.cat([state, action], 1)
        return [self.mlp(net, member, x, batch_statistics) for member in range(self.s.critic.num_critics)]

    def value(self, output):
        return output.softmax(1) @ self.atoms() if self.s.critic.bins else output[:, 0]

    def atoms(self):
        return torch.linspace(-5, 5, self.s.critic.bins, dtype=torch.float64)

    def critic_loss(self, state, action, reward, next_state, bootstrap, noise):
        n, joint = len(state), self.s.critic.norm == "batch"
        with torch.no_grad():
            next_action, log_prob = self.act(next_state, noise, False)
            bonus = -self.w["temperature.log_value"].exp() * log_prob * self.s.critic.entropy_backup
            pairs = torch.cat([state, next_state]), torch.cat([action, next_action])
            following = [out[n:] for out in self.critics("target_critic", *pairs, True)]
            values = torch.stack([self.value(out) for out in following])
        outputs = [out[:n] for out in self.critics("critic", *(pairs if joint else (state, action)), True)]
        if not self.s.critic.bins:
            target = reward + bootstrap * (values.min(0).values + bonus)
            return sum(((out[:, 0] - target) ** 2).mean() for out in outputs)
        atoms, target = self.atoms(), torch.zeros(n, self.s.critic.bins, dtype=torch.float64)
        for row in range(n):
            for mass, atom in zip(following[values[:, row].argmin()][row].softmax(0), atoms, strict=True):
                moved = (reward[row] + bootstrap[row] * (atom + bonus[row])).clamp(-5, 5)
                target[row] += mass * (1 - (atoms - moved).abs() / (atoms[1] - atoms[0])).clamp(min=0)
        return sum(torch.nn.functional.cross_entropy(out, target) for out in outputs)

    def descend(self, name, prefix, loss_of, lr, clip=None):
        names = [n for n in self.w if n.startswith(prefix) and "running" not in n]
        parameters = [self.w[n].requires_grad_() for n in names]
        loss = loss_of()
        gradients = torch.autograd.grad(loss, parameters)
        self.losses[name] = loss.item()
        norm = torch.cat([g.flatten() for g in gradients]).norm()
        for n, parameter, g in zip(names, parameters, gradients, strict=True):
            g = g * min(1, clip / (norm + 1e-6)) if clip else g
            t, m, v = self.moments.get(n, (0, 0, 0))
            t, m, v = self.moments[n] = t + 1, 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g * g
            self.w[n] = parameter.detach() - lr * m / (1 - 0.9**t) / ((v / (1 - 0.999**t)).sqrt() + 1e-8)
            if (
                n.endswith("linear.weight")
                and (self.s.critic if name == "critic" else self.s.actor).unit_norm
            ):
                self.w[n] = self.w[n] / self.w[n].norm(dim=2, keepdim=True)

    def update(self, batch, noise, with_actor, return_peak):
        w, s, noise = self.w, self.s, noise.double()
        state, next_state = (
            (o["observation"].double() - w["normalizer.parts.0.center"]) / w["normalizer.parts.0.spread"]
            for o in (batch.observation, batch.next_observation)
        )
        low, high = w["action_scaler.low"], w["action_scaler.high"]
        action = (batch.action.double() - low) / (high - low) * 2 - 1
        reward = batch.reward.double() / w["reward_scale.value"]
        steps = 1 if batch.steps is None else batch.steps.double()
        bootstrap = (1 - batch.terminated.double()) * s.discount**steps
        arguments = state, action, reward, next_state, bootstrap, noise[0]
        self.descend(
            "critic", "critic.", lambda: self.critic_loss(*arguments), s.critic.lr, s.critic.gradient_clip
        )

        def behavior_loss():
            mean, raw = self.mlp("behavior", 0, state, True).chunk(2, 1)
            std = (2 * raw.tanh() - 1.5).exp()
            covered = math.prod(min(4 * column.mean().item(), 2) / 2 for column in std.T)
            self.narrowness = float(np.interp(covered, [0.4, 0.75], [1, 0]))
            return -Normal(mean, std).log_prob(action).mean() - math.log(2 * math.pi) / 2

        def cloning_loss(q):
            weight, size = s.offline.cloning, q.abs().mean().item()
            if s.offline.adaptive:
                weight *= self.narrowness
                size = max(size, return_peak / w["reward_scale.value"].item())
            return weight * size * torch.nn.functional.mse_loss(self.mode, action)

        def actor_loss():
            own, log_prob = self.act(state, noise[1], True)
            q = torch.stack([self.value(out) for out in self.critics("critic", state, own, False)])
            self.entropy = -log_prob.mean().item()
            q = q.min(0).values if s.actor.q_reduction == "min" else q.mean(0)
            self.cloning = cloning_loss(q)
            return (w["temperature.log_value"].exp() * log_prob - q).mean() + self.cloning

        def temperature_loss():
            return w["temperature.log_value"].exp() * (self.entropy + action.shape[1] / 2)

        if with_actor:
            if s.offline.adaptive:
                self.descend("behavior", "behavior.", behavior_loss, s.actor.lr)
            self.descend("actor", "actor.", actor_loss, s.actor.lr, s.actor.gradient_clip)
            self.losses["cloning"] = self.cloning.item()
            self.losses["actor"] -= self.cloning.item()
            self.descend("temperature", "temperature.", temperature_loss, s.temperature.lr)
        for name in [n for n in w if n.startswith("critic.")]:
            w[f"target_{name}"] = (1 - s.critic.tau) * w[f"target_{name}"] + s.critic.tau * w[name]
