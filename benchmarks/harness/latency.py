"""One action of a state policy: ours, ours in onnxruntime, and Stable-Baselines3's."""

import os
from functools import partial

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import gymnasium as gym
import lightning
import numpy as np
import onnxruntime
import stable_baselines3

from harness.fitting import QUIET
from harness.stepping import ENV
from lightning_sac import SAC, ReplayDataModule
from lightning_sac.utils import measure_latency


def microseconds(hidden: list[int], rounds: int) -> list[dict[str, float]]:
    model, data = SAC(actor={"hidden": hidden}), ReplayDataModule(env=ENV, random_steps=200)
    lightning.Trainer(max_steps=10, **QUIET).fit(model, datamodule=data)
    policy = model.to_policy()
    policy.export("policy.onnx")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession("policy.onnx", options)
    peer = stable_baselines3.SAC("MlpPolicy", ENV, policy_kwargs={"net_arch": hidden}, device="cpu")
    observation, _ = gym.make(ENV).reset(seed=0)
    calls = {
        "ours": partial(policy.select_action, observation),
        "sb3": partial(peer.predict, observation, deterministic=True),
        "onnxruntime": lambda: session.run(None, {"observation": observation[None].astype(np.float32)}),
    }
    rows = []
    for turn in range(rounds):
        times = {
            name: round(1e3 * measure_latency(call, "cpu", 0.5).median_ms, 1) for name, call in calls.items()
        }
        rows.append({"round": turn} | times)
    return rows
