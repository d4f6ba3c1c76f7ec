"""An actor in a process of its own. All robots here are simulated.

python benchmarks/realtime.py beat
python benchmarks/realtime.py faults
python benchmarks/realtime.py pendulum
python benchmarks/realtime.py panda
python benchmarks/realtime.py classifier

To tune, use seeds below 100 and another `--output`.
"""

import os
import random
import secrets
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Sequence
from ctypes import CDLL
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import lightning
import numpy as np
import pyarrow as pa
import yaml
from harness import networks
from harness.command import Bench, main
from harness.fitting import QUIET, VALIDATING, score
from harness.learners import config
from harness.panda import ENV, OPTIONS, demonstrate
from harness.records import every_row
from harness.robots import Filmed, Helped, Shadowless, Unmeasured
from lightning.pytorch.callbacks import LambdaCallback

from lightning_sac import SAC, ReplayDataModule
from lightning_sac.callbacks import Checkpoints
from lightning_sac.core.options import merge
from lightning_sac.envs import SuccessClassifier, SuccessReward
from lightning_sac.extensions.realtime.envs.packets import from_arrow
from lightning_sac.extensions.realtime.envs.tokens import TOKEN_VARIABLE

SEEDS = (101, 102, 103)
COMMAND = [sys.executable, "-m", "lightning_sac"]
NEW_NETWORK = 0x40000000
FOR_CAMERAS = {
    "model": {
        "critic": {"lr": 1e-3},
        "camera": {"shift": 2},
        "encoder": {"channels": 16},
        "updates_per_step": 1,
    },
    "data": {"batch_size": 64},
}
"""What one core can train at 10 Hz."""


def beat(bench: Bench, seconds: int = 100) -> None:
    """The times between the steps of a robot with two cameras at 20 Hz, as the robot itself measures them.

    The learner trains, validates after every 100 updates and saves every 5 seconds, on the same cores.
    """
    bench.run({"seconds": seconds}, time_beat, {"seconds": seconds}, all_cores=True, threads=len(bench.cores))


def time_beat(seconds: int) -> dict[str, float]:
    options = {
        "gym": {"max_episode_steps": 50},
        "random_steps": 40,
        "eval_episodes": 1,
        "updates_per_epoch": 100,
    }
    data = ReplayDataModule(env=partial(Filmed, "times.npy"), realtime={"rate": 20}, batch_size=32, **options)
    saving = {"enable_checkpointing": True, "callbacks": Checkpoints(every_seconds=5)}
    trainer = lightning.Trainer(max_time={"seconds": seconds}, **VALIDATING | saving)
    trainer.fit(SAC(updates_per_step=4), datamodule=data)
    intervals = 1000 * np.diff(np.load("times.npy"))
    figures = {
        "steps": len(intervals) + 1,
        "updates": trainer.global_step,
        "validations": trainer.current_epoch,
    }
    times = dict(
        zip(
            ("median_ms", "p99_ms", "longest_ms"),
            np.percentile(intervals, [50, 99, 100]).round(1),
            strict=True,
        )
    )
    return figures | {"within_60_ms": round(float((intervals <= 60).mean()), 4)} | times


def faults(bench: Bench, trials: int = 30, seed: int = 101) -> None:
    """Two actors at 50 Hz. At random moments, the learner or an actor is killed, or their link is cut.

    All trials are in one run, whose learner saves every 2 seconds. Each killed process is started again.
    """
    bench.run({"trials": trials, "seed": seed}, survive, {"trials": trials, "seed": seed})


def survive(trials: int, seed: int) -> dict[str, int]:
    rng, port = random.Random(seed), networks.free_port()
    cable = networks.Cable(port)
    cable.start()
    learner = [
        *COMMAND,
        "fit",
        "--ckpt_path=last",
        f"--data.realtime.listen={port}",
        "--data.random_steps=100",
    ]
    learner += ["--model.backend=eager", "--model.updates_per_step=0.1", "--trainer.limit_val_batches=0"]
    learner += [
        "--trainer.callbacks+=lightning_sac.callbacks.Checkpoints",
        "--trainer.callbacks.every_seconds=2",
    ]
    actor = [*COMMAND, "act", f"--learner={cable.port}", "--env=harness.robots:Counting", "--rate=50"]
    commands = {
        "learner": [*learner, "--trainer.max_epochs=-1"],
        "a": [*actor, "--name=a"],
        "b": [*actor, "--name=b"],
    }
    start = partial(subprocess.Popen, stdout=subprocess.DEVNULL)
    running = {name: start(command) for name, command in commands.items()}
    spooled: dict[int, int] = {}
    try:
        for kind in rng.sample(["learner", "actor", "link"] * (trials // 3), trials // 3 * 3):
            _wait_until_all_work(running)
            time.sleep(rng.uniform(0, 2.5))
            if kind == "link":
                cable.cut = True
                time.sleep(rng.uniform(0.1, 3))
                cable.cut = False
                continue
            name = "learner" if kind == "learner" else rng.choice("ab")
            killed = running[name]
            killed.kill()
            killed.wait()
            if kind == "actor":
                spooled[killed.pid] = _steps_spooled(name, killed.pid)
            running[name] = start(commands[name])
        _wait_until_all_work(running)
        running["learner"].kill()
        running["learner"].wait()
        data = ReplayDataModule(realtime={"listen": port})
        last = max(Path().glob("**/last.ckpt"), key=os.path.getmtime)
        seconds = LambdaCallback(on_train_batch_end=partial(_stop_after, time.monotonic() + 10))
        lightning.Trainer(max_epochs=-1, callbacks=seconds, **QUIET).fit(
            SAC(), datamodule=data, ckpt_path=last
        )
        assert [running[name].wait(30) for name in "ab"] == [0, 0]
    finally:
        for process in running.values():
            process.kill()
    made = {int(path.name.removeprefix("steps-")): path.stat().st_size for path in Path().glob("steps-*")}
    table = data.replay.recording()
    stored = Counter(map(tuple, table.observations["observation"][: table.num_rows].astype(int).tolist()))
    newest = {
        process: max((step + 1 for own, step in stored if own == process), default=0) for process in made
    }
    owed = {process: max(spooled.get(process, count), newest[process]) for process, count in made.items()}
    return {
        "steps": sum(made.values()),
        "stored": len(stored),
        "twice": stored.total() - len(stored),
        "missing": sum(
            (process, step) not in stored for process, count in owed.items() for step in range(count)
        ),
        "most_lost_by_a_kill": max(made[process] - owed[process] for process in made),
    }


def _stop_after(deadline: float, trainer: lightning.Trainer, *_: Any) -> None:
    trainer.should_stop |= time.monotonic() > deadline


def _wait_until_all_work(running: dict[str, subprocess.Popen[bytes]]) -> None:
    """Until both actors step, and the learner has saved again."""
    since = time.time()
    while not (
        all(Path(f"steps-{running[name].pid}").exists() for name in "ab")
        and any(
            path.stat().st_mtime > since for path in Path().glob("lightning_logs/*/checkpoints/last.ckpt")
        )
    ):
        assert all(process.poll() is None for process in running.values())
        assert time.time() < since + 120
        time.sleep(0.1)


def _steps_spooled(name: str, process: int) -> int:
    pieces = (
        from_arrow(pa.ipc.open_file(path).get_batch(0)) for path in Path("realtime", name).glob("*.arrow")
    )
    ends = (piece["observation.observation"][-1] for piece in pieces)
    return max((int(step) for own, step in ends if own == process), default=0)


class Snapshots(lightning.Callback):
    """Keeps the weights whenever the environment has made so many more steps."""

    def __init__(self, every: int) -> None:
        self.every, self.kept, self.start = every, [], time.monotonic()

    def on_train_batch_end(self, trainer: lightning.Trainer, model: SAC, *_: Any) -> None:
        steps = len(trainer.datamodule.replay)
        if steps // self.every > (self.kept[-1][0]["env_steps"] // self.every if self.kept else 0):
            figures = {
                "env_steps": steps,
                "updates": trainer.global_step,
                "seconds": round(time.monotonic() - self.start),
            }
            self.kept.append((figures, {name: value.clone() for name, value in model.state_dict().items()}))

    def models(self) -> Any:
        for figures, weights in self.kept:
            model = SAC()
            model.load_state_dict(weights)
            yield figures, model


def pendulum(
    bench: Bench,
    links: Sequence[str] = ("in-process", "local", "lossy"),
    seeds: Sequence[int] = SEEDS,
    steps: int = 3500,
) -> None:
    """The steps after which Pendulum-v1 stays at -200 or better. An actor makes 50 a second.

    `lossy` is between two network namespaces, with 100 ms of delay and 1% loss each way. It needs root.
    """
    for seed, link in product(seeds, links):
        bench.run({"link": link, "seed": seed}, learn_pendulum, {"link": link, "seed": seed, "steps": steps})


def learn_pendulum(link: str, seed: int, steps: int) -> dict[str, Any]:
    options: dict[str, Any] = {"env": "Pendulum-v1", "realtime": {"rate": 50} if link == "local" else {}}
    if link == "lossy":
        assert CDLL(None).unshare(NEW_NETWORK) == 0
        (inside, holder), address = networks.lossy_namespace(0.1, 0.01, seed), f"{networks.LEARNER_HOST}:7400"
        request = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=learner -keyout tls.key -out tls.pem"
        subprocess.run(
            [*request.split(), "-addext", f"subjectAltName=IP:{networks.LEARNER_HOST}"], check=True
        )
        os.environ[TOKEN_VARIABLE] = secrets.token_hex(16)
        options = {"realtime": {"listen": address, "certificate": "tls.pem", "key": "tls.key"}}
        arguments = [
            f"--learner={address}",
            "--tls=tls.pem",
            "--env=Pendulum-v1",
            "--rate=50",
            f"--seed={seed}",
            "--patience=60",
        ]
        actor = subprocess.Popen([*inside, *COMMAND, "act", *arguments], stdout=subprocess.DEVNULL)
    lightning.seed_everything(seed)
    trainer = lightning.Trainer(callbacks=(snapshots := Snapshots(125)), **QUIET)
    trainer.fit(SAC(), datamodule=ReplayDataModule(max_env_steps=steps, **options))
    if link == "lossy":
        actor.wait()
        holder.kill()
    age = max(
        (float(v) for name, v in trainer.callback_metrics.items() if name.endswith("weights_age")), default=0
    )
    returns = [(own["env_steps"], score(model, "Pendulum-v1", 30)) for own, model in snapshots.models()]
    good = [count for place, (count, _) in enumerate(returns) if all(r >= -200 for _, r in returns[place:])]
    return {"env_steps": good[0] if good else "", "return": returns[-1][1], "weights_age": round(age, 2)}


def panda(
    bench: Bench,
    cameras: bool = False,
    steps: int = 6000,
    every: int = 1500,
    episodes: int = 50,
    rate: float = 10,
    seeds: Sequence[int] = SEEDS,
    options: str = "{}",
) -> None:
    """PandaPickCube with the `robot` preset, from 30 scripted demonstrations and with scripted interventions.

    The policy sees the cube's position, or two `cameras`. It is scored without help. A `rate` of 0 runs it in
    the learner's process. gym-hil pins MuJoCo, so use an environment of its own. It needs libosmesa6.
    """
    for seed in seeds:
        labels = {"cameras": cameras, "rate": rate, "options": options, "seed": seed}
        job = labels | {"steps": steps, "every": every, "episodes": episodes}
        bench.run(labels, pick_cube, job, all_cores=cameras)


def classifier(
    bench: Bench, steps: int = 6000, every: int = 3000, episodes: int = 50, seeds: Sequence[int] = SEEDS
) -> None:
    """`panda --cameras` for a robot that cannot measure success, so a classifier gives the rewards.

    That learns from the demonstrations and 10 scripted failures. The scores are the task's own.
    """
    for seed in seeds:
        job = {"cameras": True, "rate": 10, "options": "{}", "seed": seed, "measured": False}
        job |= {"steps": steps, "every": every, "episodes": episodes}
        bench.run({"seed": seed}, pick_cube, job, all_cores=True)


def pick_cube(
    cameras: bool,
    rate: float,
    options: str,
    seed: int,
    steps: int,
    every: int,
    episodes: int,
    measured: bool = True,
) -> list[Any]:
    lightning.seed_everything(seed)  # The task places the cube with NumPy's global generator.
    os.environ["LP_NUM_THREADS"] = "0"  # OSMesa would take the learner's core too.
    wrappers = [Shadowless] if cameras else []
    gym = {"kwargs": OPTIONS | {"image_obs": cameras}, "wrappers": wrappers, "eval_copies": 1}
    task = {"gym": gym, "discrete_actions": [3]} | ({"image_size": 64} if cameras else {})
    given = merge(merge(config("robot"), FOR_CAMERAS if cameras else {}), yaml.safe_load(options))
    logs = demonstrate(30, seed, cameras, failures=0 if measured else 10)
    robot, held_out = [*wrappers, Helped], {}
    if not measured:
        logs.save("demos")
        judge = SuccessClassifier.fit("demos", seed=seed, image_size=64)
        judge.save("success.safetensors")
        robot += [
            Unmeasured,
            {"class_path": SuccessReward, "init_args": {"classifier": "success.safetensors"}},
        ]
        held_out = {name: round(judge.scores.get(name, 0), 2) for name in ("precision", "recall")}
    training = {"gym": gym | {"wrappers": robot}, "realtime": {"rate": rate or None}}
    data = ReplayDataModule(logs, ENV, max_env_steps=steps, **merge(given["data"], task | training))
    lightning.Trainer(callbacks=(snapshots := Snapshots(every)), **QUIET).fit(
        SAC(**given["model"]), datamodule=data
    )
    helped, rows = data._online.replay.interventions.ring.size, []
    for figures, model in snapshots.models():
        alone = ReplayDataModule(eval_env=ENV, eval_episodes=episodes, **task)
        (scores,) = lightning.Trainer(**QUIET).test(model, datamodule=alone, verbose=False)
        rows.append(
            figures | {"success": round(scores["test/success_rate"], 2), "helped_steps": helped} | held_out
        )
    return rows


if __name__ == "__main__":
    main(__doc__, dict.fromkeys([beat, faults, pendulum, panda, classifier], every_row), resumes=True)
