"""Final scores of runs that are given nothing but an environment and a number of steps.

python benchmarks/budget.py scores --suites control --cores 0
python benchmarks/budget.py scores --envs Ant-v5 --seeds 1 --options '{model: {n_step: 1}}' --output my.csv
python benchmarks/budget.py scores --report
"""

import statistics
import time
from collections.abc import Sequence
from itertools import product
from typing import Any

import gymnasium as gym
import lightning
import yaml
from harness import control
from harness.command import Bench, main
from harness.fitting import QUIET
from harness.protocol import mean_return
from harness.records import Rows, grouped, table
from harness.suite import SEEDS

from lightning_sac import SAC, ReplayDataModule

EPISODES = 20
TUNED = ["CartpoleSwingupSparse", "FingerTurnHard", "FishSwim", "HopperHop", "QuadrupedRun"]
HELD_OUT = ["AcrobotSwingup", "CheetahRun", "QuadrupedWalk", "ReacherHard", "WalkerRun"]
"""No default was chosen by a score on these."""
BODIES = ["HalfCheetah-v5", "Hopper-v5", "Walker2d-v5", "Ant-v5", "Humanoid-v5"]
SUITES = {
    "control": {f"dm_control/{task}-v1": 100_000 // control.REPEAT for task in TUNED},
    "control_held_out": {f"dm_control/{task}-v1": 100_000 // control.REPEAT for task in HELD_OUT},
    "mujoco": dict.fromkeys(BODIES, 100_000),
    "deceptive": {"MountainCarContinuous-v0": 50_000, "Swimmer-v5": 300_000},
}
STEPS = {env: steps for suite in SUITES.values() for env, steps in suite.items()}


def scores(
    bench: Bench,
    suites: Sequence[str] = tuple(SUITES),
    envs: Sequence[str] = (),
    seeds: Sequence[int] = tuple(SEEDS),
    options: str = "{}",
) -> None:
    """The mean return of the last policy over 20 episodes, and the CPU seconds of the process until then.

    `envs` picks tasks of any suite. To tune, use seeds below 100 and another `--output`, and give `model` and
    `data` as YAML in `options`.
    """
    for seed, env in product(seeds, envs or [env for suite in suites for env in SUITES[suite]]):
        labels = {"env": env, "steps": STEPS[env], "options": options, "seed": seed}
        bench.run(labels, final_score, labels)


def final_score(env: str, steps: int, options: str, seed: int) -> dict[str, Any]:
    control.register(env)
    lightning.seed_everything(seed)
    given = yaml.safe_load(options)
    model = SAC(**given.get("model", {}))
    data = ReplayDataModule(env=env, max_env_steps=steps, **given.get("data", {}))
    lightning.Trainer(**QUIET).fit(model, datamodule=data)
    seconds = round(time.process_time())
    score = mean_return(lambda states: model(states).numpy(), [gym.make(env) for _ in range(EPISODES)])
    return {"return": round(score, 1), "seconds": seconds}


def by_task(rows: Rows) -> str:
    """A suite of dm_control also gets the mean of its tasks, once each has a run."""
    lines = []
    for ((options,), same), (suite, envs) in product(grouped(rows, "options").items(), SUITES.items()):
        runs, means = grouped(same, "env"), []
        for env in (env for env in envs if (env,) in runs):
            returns = [float(row["return"]) for row in sorted(runs[env,], key=lambda row: int(row["seed"]))]
            minutes = max(float(row["seconds"]) for row in runs[env,]) / 60
            means.append(statistics.mean(returns))
            each = ", ".join(f"{value:,.0f}" for value in returns)
            lines.append([env, options, f"{means[-1]:,.0f}", each, f"{minutes:.1f}"])
        if suite.startswith("control") and len(means) == len(envs):
            lines.append([f"Mean of {suite}", options, f"{statistics.mean(means):,.0f}", "", ""])
    return table(["Task", "Options", "Mean", "Seeds", "Most CPU minutes"], lines)


if __name__ == "__main__":
    main(__doc__, {scores: by_task}, resumes=True)
