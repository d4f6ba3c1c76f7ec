"""Federated, pooled and each-client-alone training on skewed clients.

    python benchmarks/federated.py PENDULUM_LOGS [--clients 4] [--updates 4000] [--seeds 0 1 2]

The logs are partitioned by return, so the last client has only episodes that began near the top. Every
model gets the same number of updates and is scored on the same 100 episodes. Federated training uses
configs/federated.yaml with one rank a client, and the others the default networks. All are plain SAC, without
cloning. Results are appended to results/federated.csv.
"""

import argparse
import statistics
import tempfile
from pathlib import Path
from typing import Any

import lightning
import torch
import yaml
from harness.records import QUIET, RESULTS, append, read

from lightning_sac import SAC, ReplayDataModule
from lightning_sac.cli import main as command

CONFIG = Path(__file__).parents[1] / "configs" / "federated.yaml"


def run(method: str, seed: int, splits: Path, options: argparse.Namespace) -> float:
    lightning.seed_everything(seed, verbose=False)
    settings: dict[str, Any] = {}
    ranks: dict[str, Any] = {}
    if method.startswith("federated"):
        preset = yaml.safe_load(CONFIG.read_text())["model"]
        settings = preset if method == "federated" else {"federation": preset["federation"]}
        ranks = {"devices": options.clients, "strategy": "ddp_fork"}
    clients = [int(method.removeprefix("client "))] if method.startswith("client") else None
    model, data = (
        SAC(**settings, offline={"cloning": 0}),
        ReplayDataModule(options.dataset, index_dir=splits, clients=clients),
    )
    lightning.Trainer(max_steps=options.updates, **QUIET, **ranks).fit(model, datamodule=data)
    episodes = ReplayDataModule(eval_env="Pendulum-v1", eval_episodes=100)
    return lightning.Trainer(**QUIET).test(model, datamodule=episodes, verbose=False)[0]["test/return"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("dataset")
    parser.add_argument("--clients", type=int, default=4)
    parser.add_argument("--updates", type=int, default=4000)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--output", type=Path, default=RESULTS / "federated.csv")
    options = parser.parse_args()
    torch.set_num_threads(1)
    alone = [f"client {client}" for client in range(options.clients)]
    methods = ["federated", "federated with batch norm", "pooled", *alone]
    done = {(row["method"], int(row["seed"])) for row in read(options.output)}
    with tempfile.TemporaryDirectory() as folder:
        splits = Path(folder) / "splits"
        command(["partition", options.dataset, str(splits), f"--clients={options.clients}", "--skew=return"])
        for seed in options.seeds:
            for method in methods:
                if (method, seed) not in done:
                    score = round(run(method, seed, splits, options), 1)
                    append(options.output, {"method": method, "seed": seed, "return": score})
    for method in methods:
        scores = [float(row["return"]) for row in read(options.output) if row["method"] == method]
        print(f"{method}: mean {statistics.mean(scores):.1f} of {scores}")


if __name__ == "__main__":
    main()
