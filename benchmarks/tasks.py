"""What the presets and the examples score on their own tasks. Each run has one core and one thread.

    python benchmarks/tasks.py pendulum --cases redq droq --steps 2000 --seeds 0
    python benchmarks/tasks.py pendulum --report

A score is that of the last weights, on the test episodes. A run that is in the part's file in results/ is not
made again: to measure anew, delete the file or give another `--output`.
"""

import os
import shlex
import subprocess
import sys
import time
from collections.abc import Sequence
from importlib import import_module
from itertools import product
from pathlib import Path
from typing import Any

import gymnasium as gym
import lightning
import numpy as np
import torch
from harness.command import SEEDS, Bench, main
from harness.fitting import QUIET, VALIDATING, Curve, curve_ends, score
from harness.learners import config
from harness.protocol import mean_return
from harness.records import every_row, read

from lightning_sac import SAC, GraphEncoder, ReplayDataModule, cli
from lightning_sac.training.loaders import FIRST_SEED

PENDULUM, PANDA = "Pendulum-v1", "gym_hil:gym_hil/PandaPickCube-v0"
ONLY_FIT = ["--trainer.limit_val_batches=0", "--trainer.enable_progress_bar=false"]
EXAMPLES = (
    "tqc",
    "costly_pendulum",
    "dynamics_loss",
    "resets",
    "own_trunk",
    "data_loader",
    "without_lightning",
)


def pendulum(
    bench: Bench,
    cases: Sequence[str] = ("online",),
    steps: int = 8000,
    seeds: Sequence[int] = SEEDS,
    dataset: Path | None = None,
) -> None:
    """Pendulum-v1 through the command, tested on 100 episodes.

    The case `online` is the defaults. `offline` makes 5,000 updates of adaptive cloning on `dataset`, split
    among 8 clients. Any other is a preset. `steps` includes the warm-up.
    """
    if "offline" in cases and dataset is None:
        raise SystemExit("The case offline needs --dataset.")
    for case, seed in product(cases, seeds):
        labels = {"case": case, "seed": seed, "env_steps": 0 if case == "offline" else steps}
        bench.run(labels, fit_pendulum, labels | {"dataset": dataset})


def fit_pendulum(case: str, seed: int, env_steps: int, dataset: str | None) -> dict[str, Any]:
    if case == "offline":
        cli.main(["partition", str(dataset), "splits", "--clients=8", f"--seed={seed}"])
        arguments = [f"--data.dataset={dataset}", "--data.index_dir=splits", "--trainer.max_steps=5000"]
        arguments.append("--model.offline.adaptive=true")
    else:
        preset = [] if case == "online" else [f"--config={case}"]
        arguments = [*preset, f"--data.env={PENDULUM}", f"--data.max_env_steps={env_steps}"]
    start = time.perf_counter()
    cli.main(["fit", *arguments, *ONLY_FIT, f"--seed_everything={seed}"])
    seconds = round(time.perf_counter() - start)
    (path,) = Path().rglob("last.ckpt")
    result = score(SAC.load_from_checkpoint(path), PENDULUM, 100)
    return {"updates": torch.load(path)["global_step"], "return": result, "seconds": seconds}


def examples(
    bench: Bench,
    cases: Sequence[str] = (*EXAMPLES, "no_cost_limit", "default", "random"),
    seeds: Sequence[int] = (1,),
    steps: int | None = None,
) -> None:
    """Each example, `costly_pendulum` with a limit that never binds, the defaults and random actions."""
    for case, seed in product(cases, seeds):
        labels = {"case": case, "seed": seed, "steps": steps or "default"}
        bench.run(labels, run_example, labels | {"steps": steps})


def run_example(case: str, seed: int, steps: int | None) -> dict[str, Any]:
    if case == "random":
        rng, envs = np.random.default_rng(seed), [gym.make(PENDULUM) for _ in range(10)]
        result = mean_return(lambda _: rng.uniform(-2, 2, (10, 1)), envs, FIRST_SEED["test"])
        return {"return": round(result, 1), "cost": ""}
    if case == "default":
        lightning.seed_everything(seed)
        model = SAC()
        lightning.Trainer(max_steps=steps or 8000).fit(model, datamodule=ReplayDataModule(env=PENDULUM))
        return {"return": score(model, PENDULUM, 10), "cost": ""}
    options: dict[str, Any] = {"steps": steps} if steps else {}
    if case == "no_cost_limit":
        case, options = "costly_pendulum", options | {"cost_limit": 1}
    results = import_module(f"examples.{case}").main(seed=seed, **options)
    result = results.get("test/return", results.get("train/return"))
    return {"return": round(result, 1), "cost": results.get("cost", "")}


def pixels(bench: Bench, seeds: Sequence[int] = SEEDS, minutes: float = 45) -> None:
    """Pendulum-v1 from its rendered picture alone, with the `pixels` preset.

    A run ends at the first validation of -250 or better, and is then tested on 50 other episodes.
    """
    for seed in seeds:
        bench.run({"seed": seed}, fit_pixels, {"seed": seed, "minutes": minutes})


def fit_pixels(seed: int, minutes: float) -> list[dict[str, Any]]:
    lightning.seed_everything(seed)
    preset, curve = config("pixels"), Curve(target=-250)
    model, data = SAC(**preset["model"]), ReplayDataModule(env=PENDULUM, **preset["data"])
    lightning.Trainer(callbacks=curve, max_time={"minutes": minutes}, **VALIDATING).fit(
        model, datamodule=data
    )
    test = {"split": "test", "env_steps": len(data.replay), "seconds": round(time.time() - curve.start)}
    test["return"] = score(model, PENDULUM, 50, **preset["data"])
    return [*({"split": "val"} | row for row in curve.rows), test]


def points(
    bench: Bench,
    encoders: Sequence[str] = ("graph", "pooled", "flat"),
    seeds: Sequence[int] = SEEDS,
    updates: int = 8000,
) -> None:
    """The graph encoder, a pooled encoder and a flat MLP, with the `points` preset."""
    for seed, encoder in product(seeds, encoders):
        job = {"encoder": encoder, "seed": seed, "updates": updates}
        bench.run(job, fit_points, job)


def fit_points(encoder: str, seed: int, updates: int) -> dict[str, Any]:
    cpu, wall, preset = time.process_time(), time.perf_counter(), config("points")
    lightning.seed_everything(seed)
    flat = {"class_path": "lightning_sac.networks.encoders.joint.Concatenate"}
    model = SAC(**preset["model"], encoder={"graph": {}, "pooled": {}, "flat": flat}[encoder])
    (graph,), data = preset["trainer"]["callbacks"], ReplayDataModule(**preset["data"])
    callbacks = [GraphEncoder(**graph["init_args"])] if encoder == "graph" else []
    trainer = lightning.Trainer(max_steps=updates, callbacks=callbacks, **QUIET)
    trainer.fit(model, datamodule=data)
    (scores,) = trainer.test(model, datamodule=data, verbose=False)
    return {
        "episodes": data.eval_episodes,
        "success_rate": round(scores["test/success_rate"], 3),
        "return": round(scores["test/return"], 3),
        "cpu_seconds": round(time.process_time() - cpu),
        "wall_seconds": round(time.perf_counter() - wall),
    }


def panda(
    bench: Bench,
    seeds: Sequence[int] = SEEDS,
    minutes: int = 60,
    episodes: int = 2,
    updates: int = 1000,
    fit_options: str = "",
) -> None:
    """gym-hil's PandaPickCube through the command, with the `gym_hil` preset.

    It fits online for `minutes` and tests, collects `episodes` into a LeRobotDataset, makes `updates` on that
    and tests again. `fit_options` go to both fits. gym-hil pins MuJoCo, so use an environment of its own:

        apt-get install libosmesa6 && pip install gym-hil .
    """
    for seed in seeds:
        labels = {"seed": seed, "minutes": minutes}
        job = labels | {"episodes": episodes, "updates": updates, "options": shlex.split(fit_options)}
        bench.run(labels, fit_panda, job)


def fit_panda(
    seed: int, minutes: int, episodes: int, updates: int, options: list[str]
) -> list[dict[str, Any]]:
    def command(*arguments: str) -> None:
        one_renderer = os.environ | {"LP_NUM_THREADS": "0"}
        subprocess.run([sys.executable, "-m", "lightning_sac", *arguments], check=True, env=one_renderer)

    def fit_and_test(stage: str, *arguments: str) -> dict[str, Any]:
        root = f"--trainer.default_root_dir={stage}"
        command("fit", "--config=gym_hil", f"--seed_everything={seed}", root, *ONLY_FIT, *options, *arguments)
        (path,) = Path(stage).rglob("last.ckpt")
        logger = "--trainer.logger=CSVLogger", f"--trainer.logger.save_dir={stage}_test"
        command("test", f"--ckpt_path={path}", f"--data.eval_episodes={episodes}", root, *logger)
        (scores,) = read(next(Path(f"{stage}_test").rglob("metrics.csv")))
        figures = {name: round(float(scores[f"test/{name}"]), 2) for name in ("return", "success_rate")}
        return {"stage": stage, "updates": torch.load(path)["global_step"], "episodes": episodes} | figures

    online = fit_and_test("online", f"--trainer.max_time={{minutes: {minutes}}}")
    (policy,) = Path("online").rglob("last.ckpt")
    command("collect", "logs", f"--ckpt_path={policy}", f"--episodes={episodes}", "--format=lerobot")
    logs = "--data.dataset=logs", "--data.env=null", f"--data.eval_env={PANDA}"
    return [online, fit_and_test("offline", *logs, f"--trainer.max_steps={updates}")]


if __name__ == "__main__":
    parts = {
        pendulum: every_row,
        examples: every_row,
        pixels: curve_ends,
        points: every_row,
        panda: every_row,
    }
    main(__doc__, parts, resumes=True)
