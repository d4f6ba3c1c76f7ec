"""The arguments of the commands that take a trained model."""

import argparse
import os

from lightning_sac.export.checkpoint import find_checkpoint
from lightning_sac.policy import Policy


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a checkpoint, last, best, a safetensors folder or a Hub id")
    parser.add_argument("--client", help="of a personal model: whose policy to take")
    add_loading_arguments(parser)


def add_loading_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--root", help="where last and best are looked for (default: lightning_logs)")
    parser.add_argument("--trust", action="store_true", help="import the classes that the model names")


def find_model(name: str, root: str | None) -> str | os.PathLike[str]:
    return find_checkpoint(name, root) if name in ("last", "best") else name


def load_policy(options: argparse.Namespace, device: str = "cpu") -> Policy:
    policy = Policy.load(find_model(options.model, options.root), device=device, trust=options.trust)
    return policy if options.client is None else policy.for_client(options.client)
