"""gym-hil's PandaPickCube through the command, with the `gym_hil` preset: fit, test, collect to a
LeRobotDataset, fit from that, and test.

    apt-get install libosmesa6 && pip install gym-hil .     # in an environment of its own: it pins MuJoCo
    python benchmarks/panda.py FOLDER

Further options go to both fits. Each test is appended to results/panda.csv.
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path

import torch
from harness.records import RESULTS, append, read

ENV = "gym_hil:gym_hil/PandaPickCube-v0"
ONE_CORE = {"OMP_NUM_THREADS": "1", "LP_NUM_THREADS": "0"}


def command(*arguments: object) -> None:
    call = [sys.executable, "-m", "lightning_sac", *map(str, arguments)]
    subprocess.run(call, check=True, env=os.environ | ONE_CORE)


def fit_and_test(root: Path, seed: int, episodes: int, *arguments: str) -> dict[str, object]:
    common = f"--trainer.default_root_dir={root}", "--trainer.enable_progress_bar=false"
    command(
        "fit",
        "--config=gym_hil",
        "--trainer.limit_val_batches=0",
        f"--seed_everything={seed}",
        *common,
        *arguments,
    )
    (path,) = root.rglob("last.ckpt")
    logger = "--trainer.logger=CSVLogger", f"--trainer.logger.save_dir={root / 'test'}"
    command("test", f"--ckpt_path={path}", f"--data.eval_episodes={episodes}", *common, *logger)
    (scores,) = read(next((root / "test").rglob("metrics.csv")))
    figures = {name: round(float(scores[f"test/{name}"]), 2) for name in ("return", "success_rate")}
    return {"updates": torch.load(path)["global_step"], "episodes": episodes} | figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--minutes", type=int, default=60, help="of the online fit")
    parser.add_argument("--episodes", type=int, default=2, help="to test on, and to collect")
    parser.add_argument("--updates", type=int, default=1000, help="of the offline fit")
    parser.add_argument("--output", type=Path, default=RESULTS / "panda.csv")
    options, further = parser.parse_known_args()
    for seed in options.seeds:
        folder, labels = options.folder / str(seed), {"seed": seed, "minutes": options.minutes}
        limit = f"--trainer.max_time={{minutes: {options.minutes}}}"
        online = fit_and_test(folder / "online", seed, options.episodes, limit, *further)
        append(options.output, labels | {"stage": "online"} | online)

        policy = next((folder / "online").rglob("last.ckpt"))
        command(
            "collect",
            folder / "logs",
            f"--ckpt_path={policy}",
            f"--episodes={options.episodes}",
            "--format=lerobot",
        )
        data = *further, f"--data.dataset={folder / 'logs'}", "--data.env=null", f"--data.eval_env={ENV}"
        offline = fit_and_test(
            folder / "offline", seed, options.episodes, *data, f"--trainer.max_steps={options.updates}"
        )
        append(options.output, labels | {"stage": "offline"} | offline)


if __name__ == "__main__":
    main()
