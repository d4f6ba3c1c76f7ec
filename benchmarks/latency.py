"""Microseconds for one action of a state policy, beside Stable-Baselines3's `predict`. Prints a table.

    python benchmarks/latency.py [--rounds 5]

All take one raw observation of HalfCheetah-v5 on one thread. They take turns, half a second each a round.
"""

import argparse
import statistics
import tempfile
from functools import partial
from pathlib import Path

import gymnasium as gym
import lightning
import numpy as np
import onnxruntime
import stable_baselines3
import torch
from harness.records import QUIET
from threadpoolctl import threadpool_limits

from lightning_sac import SAC, ReplayDataModule
from lightning_sac.utils import measure_latency

ENV = "HalfCheetah-v5"


def row(hidden: list[int], rounds: int, folder: Path) -> str:
    model = SAC(actor={"hidden": hidden})
    lightning.Trainer(max_steps=10, **QUIET).fit(
        model, datamodule=ReplayDataModule(env=ENV, random_steps=200)
    )
    policy = model.to_policy()
    policy.export(path := folder / f"{hidden[0]}.onnx")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options)
    peer = stable_baselines3.SAC("MlpPolicy", ENV, policy_kwargs={"net_arch": hidden}, device="cpu")
    observation, _ = gym.make(ENV).reset(seed=0)
    calls = [
        partial(policy.select_action, observation),
        partial(peer.predict, observation, deterministic=True),
        lambda: session.run(None, {"observation": observation[None].astype(np.float32)}),
    ]
    turns = [[1e3 * measure_latency(call, "cpu", 0.5).median_ms for call in calls] for _ in range(rounds)]
    ours, theirs, onnx = map(statistics.median, zip(*turns, strict=True))
    return f"| {'x'.join(map(str, hidden))} | {ours:.0f} | {theirs:.0f} | {ours / theirs:.2f} | {onnx:.0f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder, threadpool_limits(1):
        rows = [row(hidden, options.rounds, Path(folder)) for hidden in ([64, 64], [256, 256])]
    print("| Actor | `Policy` | SB3 `predict` | Ours / SB3 | Ours in onnxruntime |\n|---|--:|--:|--:|--:|")
    print("\n".join(rows))


if __name__ == "__main__":
    main()
