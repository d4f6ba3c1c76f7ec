"""The arguments of the commands that take a trained model."""

import argparse

from lightning_sac.export.checkpoint import find_checkpoint
from lightning_sac.policy import Policy


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a checkpoint, last, best, a safetensors folder or a Hub id")
    parser.add_argument("--root", help="where last and best are looked for (default: lightning_logs)")
    parser.add_argument("--trust", action="store_true", help="import the classes that the model names")


def load_policy(options: argparse.Namespace, device: str = "cpu") -> Policy:
    name = options.model
    source = find_checkpoint(name, options.root) if name in ("last", "best") else name
    return Policy.load(source, device=device, trust=options.trust)
