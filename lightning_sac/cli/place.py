"""Where a command's own logger or callback keeps checkpoints. `last` and `best` are looked for there."""

import os
from pathlib import Path
from typing import Any

import yaml
from lightning.pytorch import Trainer
from lightning.pytorch.cli import LightningArgumentParser
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger

from lightning_sac.callbacks import Checkpoints
from lightning_sac.core.class_paths import resolve_class
from lightning_sac.core.config_text import read_yaml
from lightning_sac.utils import remote


def place_of(arguments: list[str], parser: LightningArgumentParser) -> str | None:
    """None if the options do not say. `arguments` are prepared ones, and `parser` is a new one.

    The Trainer's options are parsed ahead of the others, since the checkpoint decides what those are.
    """
    own = _trainer_arguments(arguments)
    if not any("logger" in argument or "dirpath" in argument for argument in own):
        return None
    parser.add_lightning_class_args(Trainer, "trainer")
    trainer = parser.parse_args(own).as_dict()["trainer"]
    for options in _options_of(trainer["callbacks"], Checkpoints):
        if options.get("dirpath"):
            return str(options["dirpath"])
    first = trainer["logger"][:1] if isinstance(trainer["logger"], list) else trainer["logger"]
    # Other loggers name their folders by what a server tells them.
    for options in _options_of(first, CSVLogger, TensorBoardLogger):
        version = options.get("version")
        place = str(options.get("save_dir") or trainer["default_root_dir"] or ".")
        for part in (options.get("name"), f"version_{version}" if isinstance(version, int) else version):
            place = remote.join(place, part) if part else place
        return place
    return None


def _trainer_arguments(arguments: list[str]) -> list[str]:
    own, keeps = [], False
    for argument in arguments:
        keeps = argument.startswith("--trainer") if argument.startswith("--") else keeps
        if keeps:
            own.append(argument)
        elif argument.startswith("--config="):
            source = argument.removeprefix("--config=")
            config = read_yaml(Path(source).read_text("ascii") if os.path.isfile(source) else source) or {}
            own += [f"--trainer={yaml.safe_dump(config['trainer'])}"] if config.get("trainer") else []
    return own


def _options_of(objects: Any, *kinds: type) -> list[dict[str, Any]]:
    described = [
        item for item in (objects if isinstance(objects, list) else [objects]) if isinstance(item, dict)
    ]
    return [
        item.get("init_args") or {}
        for item in described
        if issubclass(resolve_class(item["class_path"], object), kinds)
    ]
