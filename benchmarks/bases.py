"""Base policies: people's demonstrations, and corrections to a policy that is given. Each run has one thread.

    python benchmarks/bases.py pusht FOLDER --demonstrations pusht_cchi_v7_replay.zarr
    python benchmarks/bases.py floors
    python benchmarks/bases.py residual FOLDER
    python benchmarks/bases.py panda

To tune, use seeds below 100 and another `--output`, and give arguments of `SAC` as YAML in `options`.
"""

import re
import time
from collections.abc import Sequence
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import lightning
import numpy as np
import yaml
from harness import pusht as task
from harness.command import Bench, main
from harness.fitting import QUIET, VALIDATING, CpuLimit, Curve, curve_ends
from harness.floors import Obstacle, Tank, either_way, logs_of, pi_controller
from harness.learners import config
from harness.logs import train_good_policy
from harness.panda import ENV, OPTIONS, demonstrate
from harness.protocol import mean_return
from harness.records import every_row
from harness.robots import Shadowless

from lightning_sac import SAC, Policy, ReplayDataModule, UsageError
from lightning_sac.core.options import merge
from lightning_sac.training.loaders import FIRST_SEED

SEEDS = (101, 102, 103)


def pusht(
    bench: Bench,
    folder: Path,
    demonstrations: Path | None = None,
    minutes: float = 4,
    steps: int = 0,
    seeds: Sequence[int] = SEEDS,
    split: str = "test",
    options: str = "{}",
) -> None:
    """Push-T from keypoints: `minutes` on Diffusion Policy's demonstrations, and then `steps` online.

    The logs have no rewards. It needs `pip install gym-pusht 'pymunk<7' zarr`.
    """
    if not (logs := folder / "pusht.zarr").exists():
        bench.call(task.write_keypoints, {"source": demonstrations, "target": logs})
    for seed in seeds:
        job = {"logs": logs, "seed": seed, "split": split, "options": options}
        labels = {"options": options, "seed": seed}
        bench.run({"stage": "offline"} | labels, clone_pusht, job | {"minutes": minutes})
        if steps:
            bench.run({"stage": "online"} | labels, improve_pusht, job | {"steps": steps})


def clone_pusht(logs: str, seed: int, split: str, minutes: float, options: str) -> dict[str, Any]:
    lightning.seed_everything(seed)
    limit = CpuLimit(60 * minutes, {60 * minutes: Path(logs).with_name(f"pusht-{seed}.ckpt")})
    model = SAC(**yaml.safe_load(options))
    trainer = lightning.Trainer(callbacks=limit, max_epochs=-1, **QUIET)
    start = time.process_time()
    trainer.fit(model, datamodule=ReplayDataModule(logs, eval_env=task.make))
    figures = {"env_steps": 0, "seconds": round(time.process_time() - start)}
    return figures | task.best_reward(model.to_policy(), 100, split)


def improve_pusht(logs: str, seed: int, split: str, steps: int, options: str) -> dict[str, Any]:
    lightning.seed_everything(seed)
    model, start = SAC(**yaml.safe_load(options)), time.process_time()
    data = ReplayDataModule(logs, task.make, max_env_steps=steps)
    path = Path(logs).with_name(f"pusht-{seed}.ckpt")
    lightning.Trainer(max_epochs=-1, **QUIET).fit(model, datamodule=data, ckpt_path=path)
    figures = {"env_steps": steps, "seconds": round(time.process_time() - start)}
    return figures | task.best_reward(model.to_policy(), 100, split)


FLOORS = {
    "PI controller": (Tank, pi_controller, 14, 20, 10_000),
    "two ways": (Obstacle, either_way, 100, 200, 3000),
    "two ways, smooth": (Obstacle, partial(either_way, tremor=0.15, steadiness=0.98), 100, 200, 3000),
}
"""The task, who makes its logs, the logged and the tested episodes, and the updates."""


def floors(
    bench: Bench, logs: Sequence[str] = tuple(FLOORS), seeds: Sequence[int] = SEEDS, options: str = "{}"
) -> None:
    """The offline default beside whoever made its logs, on the same test episodes.

    Where the run asks for a history, it gets the one that it names.
    """
    for seed, name in product(seeds, logs):
        job = {"logs": name, "options": options, "seed": seed}
        bench.run(job, against_maker, job)


def against_maker(logs: str, options: str, seed: int) -> dict[str, Any]:
    kind, maker, logged, episodes, updates = FLOORS[logs]
    dataset, rng = logs_of(kind(), maker, logged, seed), np.random.default_rng(seed)

    def learned(history: int) -> Policy:
        lightning.seed_everything(seed)
        model, data = SAC(**yaml.safe_load(options)), ReplayDataModule(dataset, history=history)
        lightning.Trainer(max_steps=updates, **QUIET).fit(model, datamodule=data)
        return model.to_policy()

    try:
        policy = learned(history=1)
    except UsageError as error:
        policy = learned(history=int(re.findall(r"history=(\d+)", str(error))[0]))
    makers = [maker(rng) for _ in range(episodes)]
    players = {
        "maker": lambda seen: [act(own) for act, own in zip(makers, seen, strict=True)],
        "ours": policy,
    }
    envs = [kind() for _ in range(episodes)]
    returns = {name: round(mean_return(act, envs, FIRST_SEED["test"]), 3) for name, act in players.items()}
    return {"history": policy.spec.history, "base": policy._header.settings["base"]["kind"]} | returns


def swing_up(observation: np.ndarray, torque: float) -> np.ndarray:
    """For a batch: pump energy in with at most this `torque`, and near the top hold with a PD controller."""
    cos, sin, velocity = observation.T
    missing_energy = 15 * (1 - cos) - velocity**2 / 2
    pump, hold = 0.2 * missing_energy * velocity, -10 * np.arctan2(sin, cos) - 2 * velocity
    return np.where(cos > 0.85, hold.clip(-2, 2), pump.clip(-torque, torque))[:, None]


TORQUES = {"gentle controller": 1.0, "strong controller": 2.0}


def residual(
    bench: Bench,
    folder: Path,
    bases: Sequence[str] = (*TORQUES, "Walker2d-v5"),
    seeds: Sequence[int] = SEEDS,
    base_seeds: Sequence[int] = (100, 200),
    options: str = "{}",
) -> None:
    """Corrections to `swing_up` on Pendulum, and to a task's policy whose training was stopped halfway.

    A curve's first return is the base's. Every validation plays the same episodes.
    """
    for seed, base in product(seeds, bases):
        for base_seed in [""] if base in TORQUES else base_seeds:
            own = folder / str(base_seed)
            own.mkdir(parents=True, exist_ok=True)
            if base not in TORQUES and not (own / f"{base}.ckpt").exists():
                bench.call(train_good_policy, {"env": base, "seed": base_seed, "folder": own})
            labels = {"base": base, "base_seed": base_seed, "options": options, "seed": seed}
            bench.run(labels, correct, {"base": base, "options": options, "seed": seed, "folder": own})


def correct(base: str, options: str, seed: int, folder: str) -> list[dict[str, Any]]:
    lightning.seed_everything(seed)
    env, given, steps, episodes = base, {"policy": f"{folder}/{base}.ckpt"}, 41_000, 50
    if base in TORQUES:
        env, given = "Pendulum-v1", {"policy": partial(swing_up, torque=TORQUES[base]), "batched": True}
    model, curve = SAC(**merge({"base": given}, yaml.safe_load(options))), Curve()
    lengths = {"max_env_steps": steps, "updates_per_epoch": 4000}
    data = ReplayDataModule(env=env, eval_episodes=episodes, gym={"eval_copies": episodes}, **lengths)
    lightning.Trainer(callbacks=curve, **VALIDATING).validate(model, data, verbose=False)
    lightning.Trainer(callbacks=curve, **VALIDATING).fit(model, datamodule=data)
    return curve.rows


def panda(
    bench: Bench, cameras: bool = False, updates: int = 5000, episodes: int = 50, seeds: Sequence[int] = SEEDS
) -> None:
    """PandaPickCube offline, from 30 scripted demonstrations. It sees the cube's position, or two `cameras`.

    gym-hil pins MuJoCo, so use an environment of its own. It needs `apt-get install libosmesa6`.
    """
    for seed in seeds:
        job = {"cameras": cameras, "updates": updates, "episodes": episodes, "seed": seed}
        bench.run(job, pick_cube, job)


def pick_cube(cameras: bool, updates: int, episodes: int, seed: int) -> dict[str, Any]:
    lightning.seed_everything(seed)  # The task places the cube with NumPy's global generator.
    logs, start = demonstrate(30, seed, cameras), time.time()
    given = config("gym_hil") if cameras else {"model": {}, "data": {}}
    own = {"kwargs": OPTIONS | {"image_obs": cameras}, "eval_copies": 1}
    own["wrappers"] = [Shadowless] if cameras else []
    options = merge(given["data"], {"env": None, "eval_env": ENV, "eval_episodes": episodes, "gym": own})
    model, data = SAC(**given["model"]), ReplayDataModule(logs, **options)
    lightning.Trainer(max_steps=updates, **QUIET).fit(model, datamodule=data)
    seconds = round(time.time() - start)
    (scores,) = lightning.Trainer(**QUIET).test(model, datamodule=data, verbose=False)
    script = round(float((logs.recording().episode_returns() > 0).mean()), 2)
    return {"seconds": seconds, "script": script, "success": round(scores["test/success_rate"], 2)}


if __name__ == "__main__":
    main(__doc__, {pusht: every_row, floors: every_row, residual: curve_ends, panda: every_row}, resumes=True)
