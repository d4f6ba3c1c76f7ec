"""Roll out a checkpoint, or random actions, into a data set."""

import argparse
import math
import signal
import sys
from dataclasses import replace

import numpy as np
import torch
from tqdm.auto import tqdm

from lightning_sac.cli.parser import CommandParser
from lightning_sac.core.class_paths import refuse_untrusted
from lightning_sac.core.config_text import read_options, untyped
from lightning_sac.core.options import NOT_STORED, as_group, merge, require_given
from lightning_sac.data import formats
from lightning_sac.data.action_spec import GivenActions
from lightning_sac.data.describe import make_spec
from lightning_sac.data.replay.ring import RingBuffer
from lightning_sac.envs.collector import Collector, layout_of
from lightning_sac.envs.rollout import Act, refuse_endless
from lightning_sac.envs.settings import GymSettings
from lightning_sac.envs.vector import Environments
from lightning_sac.errors import require
from lightning_sac.export.checkpoint import find_checkpoint, read_checkpoint, refuse_other_task
from lightning_sac.export.folder import SavedModel
from lightning_sac.policy import load_network
from lightning_sac.training.stored_data import stored_data, without_code

DEFAULT_STEPS = 10_000


def main(argv: list[str]) -> None:
    parser = CommandParser("collect", __doc__)
    parser.add_argument("output", help="the data set to write")
    parser.add_argument(
        "--env", help='a Gymnasium id, "module:Class" or "module:function"; by default the checkpoint\'s'
    )
    parser.add_argument(
        "--ckpt_path", help="the policy: a file, last or best; without it, actions are random"
    )
    parser.add_argument("--client", help="of a personal model: whose policy to take")
    amount = parser.add_mutually_exclusive_group()
    amount.add_argument("--steps", type=int, help=f"transitions to collect (default: {DEFAULT_STEPS})")
    amount.add_argument("--episodes", type=int, help="whole episodes to collect")
    parser.add_argument("--deterministic", action="store_true", help="take the policy's mean action")
    parser.add_argument("--gym", default="{}", help="as --data.gym, such as '{max_episode_steps: 50}'")
    parser.add_argument("--image_size", type=int, help="resize images to this side, for random actions")
    parser.add_argument("--format", choices=list(formats.WRITERS), help="default: hdf5 for .h5, else replay")
    parser.add_argument("--video", action="store_true", help="store a LeRobot set's images as video")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--overwrite", action="store_true", help="replace a data set that is there")
    parser.add_argument("--trust", action="store_true", help="import the classes that the checkpoint names")
    _collect(parser.parse_args(argv))


def _collect(options: argparse.Namespace) -> None:
    require(all(n is None or n > 0 for n in (options.steps, options.episodes)), "Collect at least one step.")
    require(
        options.ckpt_path or options.client is None, "--client needs the --ckpt_path of a personal model."
    )
    given = untyped(read_options(options.gym, "--gym"))
    formats.check_target(options.output, options.format, options.video, options.overwrite)
    checkpoint = read_checkpoint(find_checkpoint(options.ckpt_path)) if options.ckpt_path else {}
    stored = stored_data(checkpoint)
    env = options.env or stored.get("env") or stored.get("eval_env")
    if not (options.trust or options.env):
        without_code({"env": env}, {})
    if not options.trust and "wrappers" not in given:
        refuse_untrusted(stored.get("gym"))
    require(isinstance(env, str) and env != NOT_STORED, "Name the environment with --env.")
    gym = as_group(GymSettings, merge(stored.get("gym", {}), given), "--gym")
    require_given(gym, "--gym")
    envs = Environments(str(env), 1, replace(gym, asynchronous=False), training=True)
    actions = GivenActions(*map(stored.get, ("action_low", "action_high", "discrete_actions")))
    size = options.image_size or stored.get("image_size")
    frames, history = stored.get("frame_stack", 1), stored.get("history", 1)
    spec = make_spec(envs.spaces, None, np.zeros(0), actions, frames, size, history)
    spec = replace(spec, action_repeat=gym.action_repeat)

    act: Act | None = None
    if checkpoint:
        network = load_network(SavedModel.of_checkpoint(checkpoint), options.trust)
        if options.client is not None:
            network.act_for(options.client)
        require(not network.spec.clients, "The model has a policy for each client. Choose one with --client.")
        refuse_other_task(network.spec, spec)
        generator = torch.Generator().manual_seed(options.seed)
        deviation = 0 if options.deterministic else 1

        def act(observation: dict[str, np.ndarray]) -> np.ndarray:
            return network.act(
                observation, deviation * torch.randn(envs.count, spec.action_size, generator=generator)
            )

    steps = math.inf if options.episodes else options.steps or DEFAULT_STEPS
    ring = RingBuffer(
        1024 if options.episodes else int(steps) + envs.count, layout_of(envs, spec, double=True)
    )
    collector = Collector(envs, spec, ring, np.random.default_rng(options.seed))
    returns: list[float] = []
    earlier = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        with tqdm(
            total=options.episodes or steps,
            unit=" episodes" if options.episodes else " steps",
            disable=None,
            leave=False,
        ) as bar:
            while ring.count < steps and len(returns) < (options.episodes or math.inf):
                if ring.count + envs.count > ring.capacity:
                    collector.ring = ring = ring.copy(2 * ring.capacity)
                collector.step(act)
                if options.episodes:
                    refuse_endless(envs, collector.longest_open, "--gym '{max_episode_steps: 1000}'")
                returns += [collector.finished.popleft()[0] for _ in range(len(collector.finished))]
                bar.update((len(returns) if options.episodes else ring.count) - bar.n)
    except BaseException:
        if ring.count:
            _write(ring, returns, options)
        raise
    else:
        _write(ring, returns, options)
    finally:
        signal.signal(signal.SIGTERM, earlier)
        envs.close()
    if gym.action_repeat > 1:
        print(
            f"Each spans {gym.action_repeat} steps: train with --data.gym.action_repeat {gym.action_repeat}"
        )


def _write(ring: RingBuffer, returns: list[float], options: argparse.Namespace) -> None:
    ring.end_episodes()
    recording = ring.recording()
    recording = replace(recording, index=np.arange(recording.num_rows))
    formats.write(recording, options.output, options.format, options.video, options.overwrite)
    score = f", mean return {np.mean(returns):,.1f}" if returns else ""
    print(f"Wrote {ring.size:,} transitions ({len(returns):,} whole episodes{score}) to {options.output}")
