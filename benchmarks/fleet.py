"""A fleet's logs: reading them, federating them, and a policy for each robot.

    python benchmarks/fleet.py table
    python benchmarks/fleet.py files
    python benchmarks/fleet.py flower
    python benchmarks/fleet.py personal

The last two learn LightningSAC/Drone-v0 from a slow pilot's noisy flights. To tune, use seeds below 100.
"""

import json
import resource
import statistics
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import duckdb
import lightning
from harness.command import Bench, main
from harness.fitting import QUIET
from harness.fleets import BOUNDS, MASSES, flown, pilot, write_fleet
from harness.learners import config
from harness.records import Rows, every_row, grouped
from harness.records import table as as_table

from lightning_sac import SAC, Policy, ReplayBuffer, ReplayDataModule
from lightning_sac.integrations.flower.local import LocalFederation, write_app
from lightning_sac.integrations.flower.shared import CHECKPOINT, ROUNDS, RunSettings

SEEDS = (101, 102, 103)


def table(bench: Bench, rows: int = 10_000_000, repeats: int = 3) -> None:
    """A CSV of 13 columns into a `ReplayBuffer`, beside DuckDB's own reading. Medians, on all cores."""
    bench.run({"rows": rows}, time_table, {"rows": rows, "repeats": repeats}, all_cores=True)


def write_rows(path: str, rows: int) -> None:
    numbers = [f"obs_{number}" for number in range(6)] + ["action_0", "action_1", "reward"]
    columns = ", ".join(f"round(random(), 6) AS {name}" for name in numbers)
    flags = "false AS terminated, range % 1000 = 999 AS truncated"
    query = f"SELECT range // 1000 AS episode, range % 1000 AS step, {columns}, {flags} FROM range({rows})"
    duckdb.sql(query).write_csv(path)


def time_table(rows: int, repeats: int) -> dict[str, float]:
    write_rows("log.csv", rows)
    readers = {
        "duckdb": lambda: duckdb.read_csv("log.csv").to_arrow_table(),
        "ours": lambda: ReplayBuffer.load("log.csv"),
    }
    seconds: dict[str, list[float]] = {name: [] for name in readers}
    for _ in range(repeats):
        for name, read in readers.items():
            start = time.perf_counter()
            read()
            seconds[name].append(time.perf_counter() - start)
    return {name: round(statistics.median(own), 2) for name, own in seconds.items()}


def files(bench: Bench, counts: Sequence[int] = (250, 500, 1000), rows: int = 2000) -> None:
    """A folder with a CSV file for each robot, beside one call of DuckDB. The memory is the peak's growth."""
    for count in counts:
        bench.run({"files": count, "rows": count * rows}, time_files, {"count": count, "rows": rows})


def time_files(count: int, rows: int) -> dict[str, float]:
    write_rows("log.csv", rows)
    folder = Path("fleet")
    folder.mkdir()
    for number in range(count):
        (folder / f"robot{number}.csv").hardlink_to("log.csv")
    ReplayBuffer.load("log.csv")
    before, start = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.perf_counter()
    ReplayBuffer.load(folder)
    seconds, peak = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    start = time.perf_counter()
    duckdb.read_csv(f"{folder}/*.csv").to_arrow_table()
    times = {"seconds": round(seconds, 1), "duckdb": round(time.perf_counter() - start, 1)}
    return times | {"megabytes": round((peak - before) / 1024)}


def flower(
    bench: Bench, flights: int = 20, rounds: int = 6, updates: int = 500, seeds: Sequence[int] = SEEDS
) -> None:
    """Four SuperNodes with a CSV file each, beside the default model on all files and on one.

    One node is killed after the first round, and started again after the second. All drones have mass 1.
    """
    for seed in seeds:
        job = {"flights": flights, "rounds": rounds, "updates": updates, "seed": seed}
        bench.run({"seed": seed}, federate, job, all_cores=True)


def federate(flights: int, rounds: int, updates: int, seed: int) -> dict[str, Any]:
    paths, folder = write_fleet(Path("logs").absolute(), [1.0] * 4, flights, seed), Path("run").absolute()
    networks = {name: config("federated")["model"][name] for name in ("actor", "critic")}
    write_app(folder / "app", networks, BOUNDS, RunSettings(4, rounds, updates, False, 40, seed, str(folder)))
    with LocalFederation(folder) as federation:

        def after_round(number: int) -> None:
            while not (folder / ROUNDS).exists() or (folder / ROUNDS).read_text().count("\n") < number:
                if federation.processes["server"].poll() is not None:
                    federation.wait()
                time.sleep(0.2)

        federation.start_link()
        for name, path in paths.items():
            federation.start_site(name, {"dataset": str(path)})
        federation.start_run(folder / "app")
        after_round(1)
        federation.kill("site-drone3")
        after_round(2)
        federation.start_site("drone3", {"dataset": str(paths["drone3"])})
        federation.wait(lambda _: None)
    history = [json.loads(line) for line in (folder / ROUNDS).read_text().splitlines()]
    return {
        "sites": " ".join(str(len(record["sites"])) for record in history),
        "pilot": flown(partial(pilot, mass=1), 1),
        "alone": flown(fitted(paths["drone0"], rounds * updates, seed).to_policy(), 1),
        "pooled": flown(fitted(paths, rounds * updates, seed).to_policy(), 1),
        "federated": flown(Policy.load(folder / CHECKPOINT), 1),
    }


def fitted(dataset: Any, updates: int, seed: int, **data: Any) -> SAC:
    lightning.seed_everything(seed)
    model = SAC()
    lightning.Trainer(max_steps=updates, **QUIET).fit(
        model, datamodule=ReplayDataModule(dataset, **BOUNDS, **data)
    )
    return model


def personal(bench: Bench, flights: int = 3, updates: int = 2000, seeds: Sequence[int] = SEEDS) -> None:
    """Four drones of masses from half to double. Every model gets the same number of updates."""
    for seed in seeds:
        bench.run(
            {"flights": flights, "seed": seed},
            compare,
            {"flights": flights, "updates": updates, "seed": seed},
        )


def compare(flights: int, updates: int, seed: int) -> list[dict[str, Any]]:
    paths = write_fleet(Path("logs"), list(MASSES), flights, seed)
    shared = fitted(paths, updates, seed)
    own = fitted(paths, updates, seed, personal=True).to_policy()
    return [
        {
            "mass": mass,
            "pilot": flown(partial(pilot, mass=mass), mass),
            "alone": flown(fitted(paths[name], updates, seed).to_policy(), mass),
            "shared": flown(shared.to_policy(), mass),
            "personal": flown(own.for_client(name), mass),
        }
        for name, mass in zip(paths, MASSES, strict=True)
    ]


def by_mass(rows: Rows) -> str:
    """Means over the seeds. The worst client is found for each seed."""
    lines, runs = [], grouped(rows, "seed").values()
    for name in ("pilot", "alone", "shared", "personal"):
        groups = [*grouped(rows, "mass").values(), rows]
        means = [statistics.mean(float(row[name]) for row in group) for group in groups]
        worst = statistics.mean(min(float(row[name]) for row in run) for run in runs)
        lines.append([name, *(f"{value:.1f}" for value in (*means, worst))])
    return as_table(["Policy", *(f"Mass {mass:g}" for mass in MASSES), "Mean", "Worst"], lines)


if __name__ == "__main__":
    main(__doc__, {table: every_row, files: every_row, flower: every_row, personal: by_mass}, resumes=True)
