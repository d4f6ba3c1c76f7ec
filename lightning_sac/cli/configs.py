"""The command line before the parser sees it: presets, encodings, and the spellings of a subclass."""

import codecs
import json
import os
import re
from pathlib import Path
from typing import Any

import yaml

from lightning_sac.core.configs import preset_file
from lightning_sac.core.options import dotted

EARLY = ("model_class", "data_class", "ckpt_path", "init_from", "trust", "trainer.default_root_dir")
"""They decide which classes the parser takes its options from, so they are read before it exists."""
TAKES_A_CLASS = r"model|data|model\.(actor|critic)\.(head|optimizer)|data\.(sampler|collector)"


def prepare_arguments(arguments: list[str]) -> tuple[list[str], dict[str, Any]]:
    """The arguments as the parser takes them, and the values of the `EARLY` options."""
    early: dict[str, Any] = {}
    prepared, remaining = [], iter(arguments)
    for argument in remaining:
        flag, equals, value = argument.partition("=")
        flag = re.sub(r"^--(model|data)\.init_args\.", r"--\1.", "--config" if flag == "-c" else flag)
        name = re.sub(r"^(model|data)\.class_path$", r"\1_class", flag.removeprefix("--"))
        if not flag.startswith("--") or not (name in ("config", *EARLY) or re.fullmatch(TAKES_A_CLASS, name)):
            prepared.append(flag + equals + value)
            continue
        value = value if equals else next(remaining, "")
        if (
            name not in ("config", *EARLY)
            and re.fullmatch(r"\w+(\.\w+)+", value)
            and not os.path.exists(value)
        ):
            name += ".class_path" if "." in name else "_class"
        value = _resolve(value) if name == "config" else value
        config = (
            _load(value) if name == "config" else {name: _load(value)} if name in ("model", "data") else None
        )
        if isinstance(config, dict) and re.search("class_path|init_args", str(config)):
            prepared += _with_classes_apart(config)
        else:
            prepared.append(f"--{name}={value}")
        given = {name: _load(value) if name == "trust" or value == "null" else value}
        early |= {
            k: v for k, v in dotted(config if isinstance(config, dict) else given).items() if k in EARLY
        }
    return prepared, early


def _with_classes_apart(config: dict[str, Any]) -> list[str]:
    """Takes out of `config` what the parser would mistake for a subclass of one of our settings groups."""
    for group in ("model", "data"):
        if isinstance(values := config.get(group), dict):
            config |= {f"{group}_class": values.pop("class_path")} if "class_path" in values else {}
            values |= values.pop("init_args", None) or {}
    flags = []
    for group in ("actor", "critic", "encoder") if isinstance(config.get("model"), dict) else ():
        if isinstance(values := config["model"].get(group), dict) and "class_path" in values:
            flags.append(f"--model.{group}.class_path={values.pop('class_path') or 'null'}")
    return [f"--config={json.dumps(config, default=str)}", *flags]


def _load(value: str) -> Any:
    """A file or a text of YAML. The parser will report what is wrong with it."""
    try:
        return yaml.safe_load(Path(value).read_bytes() if os.path.isfile(value) else value)
    except (yaml.YAMLError, ValueError):
        return None


def _resolve(name: str) -> str:
    if name.lstrip().startswith("{"):
        return name
    path = Path(name).expanduser()
    if not path.exists() or path.is_dir():
        return str(preset_file(name))
    data = path.read_bytes()
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16")
    try:
        return (
            str(path) if data.isascii() and path.is_file() else data.decode("utf-8-sig")
        )  # A pipe is read once.
    except UnicodeDecodeError:
        return data.decode("cp1252", errors="replace")
