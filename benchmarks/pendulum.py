"""Test returns on Pendulum-v1 through the command, on one thread.

    python benchmarks/pendulum.py online                    # defaults, 8,000 steps
    python benchmarks/pendulum.py offline --dataset FILE    # defaults, 8 clients, 5,000 updates
    python benchmarks/pendulum.py redq xqc --steps 4000     # presets by name

Each result is appended to results/pendulum.csv. It is the score of the last weights on the test episodes.
"""

import argparse
import tempfile
import time
from pathlib import Path

import lightning
import torch
from harness.records import QUIET, RESULTS, append

from lightning_sac import SAC, ReplayDataModule
from lightning_sac.cli import main as command

ENV = "Pendulum-v1"


def run(case: str, seed: int, options: argparse.Namespace, folder: Path) -> dict[str, object]:
    if case == "offline":
        command(["partition", options.dataset, str(folder / "splits"), "--clients=8", f"--seed={seed}"])
        data = [f"--data.dataset={options.dataset}", f"--data.index_dir={folder / 'splits'}"]
        arguments = [*data, "--trainer.max_steps=5000"]
    else:
        preset = [] if case == "online" else [f"--config={case}"]
        arguments = [*preset, f"--data.env={ENV}", f"--data.max_env_steps={options.steps}"]
    common = ["--trainer.limit_val_batches=0", "--trainer.enable_progress_bar=false"]
    start = time.perf_counter()
    command(["fit", *arguments, *common, f"--seed_everything={seed}", f"--trainer.default_root_dir={folder}"])
    seconds = time.perf_counter() - start
    (path,) = folder.rglob("last.ckpt")
    model, episodes = SAC.load_from_checkpoint(path), ReplayDataModule(eval_env=ENV, eval_episodes=100)
    (scores,) = lightning.Trainer(**QUIET).test(model, datamodule=episodes, verbose=False)
    return {
        "case": case,
        "seed": seed,
        "env_steps": 0 if case == "offline" else options.steps,
        "updates": torch.load(path)["global_step"],
        "return": round(scores["test/return"], 1),
        "seconds": round(seconds),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="+", help="online, offline or a preset")
    parser.add_argument("--dataset", help="Pendulum logs, for the offline case")
    parser.add_argument("--steps", type=int, default=8000, help="environment steps, warm-up included")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--output", type=Path, default=RESULTS / "pendulum.csv")
    options = parser.parse_args()
    if "offline" in options.cases and not options.dataset:
        parser.error("the offline case needs --dataset")
    torch.set_num_threads(1)
    for case in options.cases:
        for seed in options.seeds:
            with tempfile.TemporaryDirectory() as folder:
                append(options.output, row := run(case, seed, options, Path(folder)))
            print(row, flush=True)


if __name__ == "__main__":
    main()
