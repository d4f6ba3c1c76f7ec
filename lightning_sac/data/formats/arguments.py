"""`ReadOptions` as the flags of a command that does not use LightningCLI."""

import argparse
import json
import re
from dataclasses import fields
from typing import Any, get_args

import yaml

from lightning_sac.data.formats.options import Done, OutOfBounds, ReadOptions
from lightning_sac.errors import UsageError

SETTINGS: dict[str, dict[str, Any]] = {
    "done": {"choices": get_args(Done)},
    "out_of_bounds": {"choices": get_args(OutOfBounds)},
    "time_limit": {"type": int},
    "max_gap": {"type": float},
    "observation_after_action": {"nargs": "?", "const": "true", "choices": ("true", "false")},
    "cache": {"nargs": "?", "const": "true", "choices": ("true", "false")},
}
LISTS = ("keys", "image_size", "episodes", "skip_episodes", "extras")


def add_read_arguments(parser: argparse.ArgumentParser) -> None:
    """Each option also goes by its name in `fit`, so that a remedy in a message can be pasted."""
    group = parser.add_argument_group(
        "reading", "Write lists as 0 1 2, as 0,1,2 or as [0,1,2], and a reward function as module:function."
    )
    helps = dict(re.findall(r"^ +(\w+): (.*?)(?=\n +\w+: |\Z)", ReadOptions.__doc__ or "", re.M | re.S))
    for name in (field.name for field in fields(ReadOptions)):
        settings: dict[str, Any] = SETTINGS.get(name, {}) | ({"nargs": "+"} if name in LISTS else {})
        group.add_argument(f"--{name}", help=helps.get(name), **settings)
        group.add_argument(f"--data.read.{name}", dest=name, help=argparse.SUPPRESS, **settings)


def read_options(arguments: argparse.Namespace) -> ReadOptions:
    given = {f.name: value for f in fields(ReadOptions) if (value := getattr(arguments, f.name)) is not None}
    for name in given.keys() & {"keys", "action", "episode", "step"}:
        text = " ".join(given[name]) if name == "keys" else given[name]
        if text.startswith(("[", "{")):
            try:
                given[name] = yaml.load(text, yaml.BaseLoader)
            except yaml.YAMLError:
                raise UsageError(
                    f"--{name} {text} is no list. Put each name in it in double quotes."
                ) from None
    for name in given.keys() & {*LISTS} - {"keys"}:
        items = re.findall(r"""[^\s,\[\]'"]+""", " ".join(given[name]))
        given[name] = [
            int(item) if name != "extras" and re.fullmatch(r"-?\d+", item) else item for item in items
        ]
    if isinstance(keys := given.get("keys"), list) and keys is arguments.keys:
        given["keys"] = [name.strip() for key in keys for name in key.split(",") if name.strip()]
    if len(episodes := given.get("episodes", ())) == 1 and isinstance(episodes[0], str):
        given["episodes"] = episodes[0]
    for name in given.keys() & {"cache", "observation_after_action"}:
        given[name] = json.loads(given[name])
    return ReadOptions(**given)
