"""Train the graph encoder, a pooled encoder and a flat MLP on the point-cloud task, on one thread.

    python benchmarks/points.py [--encoders graph pooled flat] [--seeds 0 1 2] [--output FILE]

All three use configs/points.yaml. Each result is appended to the CSV file as it comes, and runs that are
there already are skipped. The scores are those of the last weights, on the test episodes.
"""

import argparse
import statistics
import time
from pathlib import Path
from typing import Any

import lightning
import torch
import yaml
from harness.records import QUIET, RESULTS, append, read

from lightning_sac import SAC, GraphEncoder, ReplayDataModule

HERE = Path(__file__).parent
ENCODERS = ("graph", "pooled", "flat")
FLAT = {"class_path": "lightning_sac.networks.encoders.joint.Concatenate"}
FIGURES = ("return", "cpu_seconds", "wall_seconds")


def run(config: dict[str, Any], encoder: str, seed: int) -> dict[str, Any]:
    cpu, wall = time.process_time(), time.perf_counter()
    lightning.seed_everything(seed, verbose=False)
    (graph,) = config["trainer"]["callbacks"]
    model = SAC(**config["model"], encoder=FLAT if encoder == "flat" else {})
    data = ReplayDataModule(**config["data"])
    trainer = lightning.Trainer(
        max_steps=config["trainer"]["max_steps"],
        callbacks=[GraphEncoder(**graph["init_args"])] if encoder == "graph" else [],
        **QUIET,
    )
    trainer.fit(model, datamodule=data)
    (scores,) = trainer.test(model, datamodule=data, verbose=False)
    return {
        "encoder": encoder,
        "seed": seed,
        "updates": trainer.global_step,
        "episodes": data.eval_episodes,
        "success_rate": round(scores["test/success_rate"], 3),
        "return": round(scores["test/return"], 3),
        "cpu_seconds": round(time.process_time() - cpu),
        "wall_seconds": round(time.perf_counter() - wall),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--encoders", nargs="+", choices=ENCODERS, default=ENCODERS)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--output", type=Path, default=RESULTS / "points.csv")
    options = parser.parse_args()
    config = yaml.safe_load((HERE.parent / "configs" / "points.yaml").read_text())
    torch.set_num_threads(1)

    done = {(row["encoder"], int(row["seed"])) for row in read(options.output)}
    for seed in options.seeds:
        for encoder in options.encoders:
            if (encoder, seed) not in done:
                append(options.output, row := run(config, encoder, seed))
                print(row, flush=True)
    for encoder in options.encoders:
        rows = [row for row in read(options.output) if row["encoder"] == encoder]
        rates = ", ".join(f"{float(row['success_rate']):.1%}" for row in rows)
        means = (f"{name} {statistics.mean(float(row[name]) for row in rows):.2f}" for name in FIGURES)
        print(f"{encoder}: success {rates}; mean {', '.join(means)}")


if __name__ == "__main__":
    main()
