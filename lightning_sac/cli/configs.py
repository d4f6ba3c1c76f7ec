"""The command line before the parser sees it: presets, sub-configs, and the spellings of a subclass."""

import codecs
import inspect
import json
import os
import re
from contextlib import suppress
from dataclasses import is_dataclass
from pathlib import Path
from typing import Any

import yaml

from lightning_sac.cli.stored import BASES
from lightning_sac.core.config_text import (
    Text,
    Unquoted,
    read_config,
    read_options,
    read_yaml,
    scalar,
    untyped,
)
from lightning_sac.core.configs import preset_file
from lightning_sac.core.options import dotted, merge, nested
from lightning_sac.core.parts import describe_part
from lightning_sac.errors import require
from lightning_sac.utils.private import with_private

EARLY = ("model_class", "data_class", "ckpt_path", "init_from", "trust", "trainer.default_root_dir")
"""They decide which classes the parser takes its options from, so they are read before it exists."""
TAKES_A_CLASS = r"model|data|model\.(actor|critic)\.(head|optimizer)|data\.(sampler|collector)"
GROUPS = {"trainer", *BASES} | {
    f"{group}.{name}"
    for group, cls in BASES.items()
    for name, parameter in inspect.signature(cls).parameters.items()
    if is_dataclass(parameter.default)
}
"""They hold further options, or name a sub-config that does."""
IN_PLACE = ("config", "model.init_args", "data.init_args")
"""Their options count as if they stood where these keys do."""
OBJECTS = r"trainer\.(callbacks|logger|plugins|profiler|strategy)\+?|data\.(sampler|transforms)\+?"
"""Each of their objects may be described in a sub-config."""


def prepare_arguments(arguments: list[str]) -> tuple[list[str], dict[str, Any]]:
    """The arguments as the parser takes them, and the values of the `EARLY` options."""
    early: dict[str, Any] = {}
    prepared, remaining = [], iter(_with_arguments_of_parts(arguments))
    for argument in remaining:
        flag, equals, value = argument.partition("=")
        flag = re.sub(r"^--(model|data)\.init_args\.", r"--\1.", "--config" if flag == "-c" else flag)
        name = re.sub(r"^(model|data)\.class_path$", r"\1_class", flag.removeprefix("--"))
        ours = name in ("config", "data.dataset", *EARLY, *GROUPS)
        if not flag.startswith("--") or not (ours or re.fullmatch(f"{TAKES_A_CLASS}|{OBJECTS}", name)):
            if (text := value if flag.startswith("--") else argument).startswith("{"):
                with suppress(yaml.YAMLError):
                    read_yaml(text, text)  # It refuses a repeated key.
            prepared.append(flag + equals + value)
            continue
        value = value if equals else next(remaining, "")
        is_class_path = re.fullmatch(r"\w+(\.\w+)+", value) and not _names_a_file(value)
        if re.fullmatch(TAKES_A_CLASS, name) and is_class_path:
            name += ".class_path" if "." in name else "_class"
        config, file = _config_of(name, value)
        if config is None:
            prepared.append(f"--{name}={value}")
            config = {name: None if value == "null" else value}
        else:
            written = _dump(config)
            flags = _take_classes_out(config)
            source = file if file and _dump(config) == written else _dump(config)
            prepared += [f"--config={source}", *flags]
        early |= {k: v and str(v) for k, v in dotted(config).items() if k in EARLY}
    return prepared, early | {"trust": scalar(early.get("trust") or "") is True}


def _with_arguments_of_parts(arguments: list[str]) -> list[str]:
    """`--model.losses+=CLASS --model.losses.weight 2` as one flag, as the parser does it for callbacks."""
    result: list[str] = []
    latest: dict[str, tuple[int, str]] = {}
    remaining = iter(arguments)
    for argument in remaining:
        flag, equals, value = argument.partition("=")
        if not (
            match := re.fullmatch(r"(--model\.losses|--data\.transforms)(\+|\.(init_args\.)?(.+))", flag)
        ):
            result.append(argument)
            continue
        name, key, value = match[1], match[4], value if equals else next(remaining, "")
        if key is None:
            latest[name] = len(result), value
            result.append(f"{name}+={value}")
            continue
        require(name in latest, f"{flag} sets an argument of the part before it. Add one with {name}+=CLASS.")
        place, part = latest[name]
        described = describe_part(untyped(read_yaml(part)))
        latest[name] = (
            place,
            json.dumps(merge(described, {"init_args": nested(key, untyped(read_yaml(value)))})),
        )
        result[place] = f"{name}+={latest[name][1]}"
    return result


def _config_of(name: str, value: str) -> tuple[dict[str, Any] | None, Path | None]:
    """What a flag says, as a config, and the file if the parser would read the same from it.

    It then takes the paths in that file as relative to it. Flags that need nothing of ours give no config.
    """
    if name == "config" and not value.lstrip().startswith("{"):
        path = Path(value).expanduser()
        path = path if path.exists() and not path.is_dir() else preset_file(value)
        written = read_options(_read_text(path), str(path))
        config = with_private(_expanded(written, "", (path.resolve(),)))
        # A pipe is read once.
        same = path.is_file() and path.read_bytes().isascii() and _dump(config) == _dump(written)
        return config, path if same else None
    if name == "config":
        return _expanded(read_options(value, "--config"), "", ()), None
    if name == "data.dataset" and not isinstance(scalar(value), str):
        return nested(name, Text(value)), None
    if name in GROUPS and value.lstrip().startswith("{"):
        return _expanded({name: read_options(value, f"--{name}")}, "", ()), None
    if (name in GROUPS or re.fullmatch(OBJECTS, name)) and _names_a_file(value):
        return _expanded({name: value}, "", ()), None
    if name in BASES:
        with suppress(yaml.YAMLError):  # The parser will report what is wrong with it.
            if isinstance(options := read_yaml(value), dict):
                return _expanded({name: options}, "", ()), None
    return None, None


def plain_config(name: str) -> dict[str, Any]:
    """What `--config name` stands for, as plain values."""
    return untyped(_config_of("config", name)[0])


def _expanded(options: dict[str, Any], prefix: str, files: tuple[Path, ...]) -> dict[str, Any]:
    """With sub-configs in place, dotted names as blocks, and without the headings of empty blocks.

    `files` are the configs that led here. A sub-config is looked for beside the last of them.
    """
    result: dict[str, Any] = {}
    for key, value in options.items():
        first, _, rest = str(key).partition(".")
        if rest and prefix + first in (*GROUPS, *IN_PLACE):
            key, value = first, {rest: value}
        name = f"{prefix}{key}"
        if name in GROUPS or name in IN_PLACE:
            value, sources = _sub_config(value, files)
            if value is None:
                continue
            if isinstance(value, dict):
                value = _expanded(value, prefix if name in IN_PLACE else f"{name}.", sources)
        elif re.fullmatch(OBJECTS, name):
            items = value if isinstance(value, list) else None
            value = [_sub_config(item, files)[0] for item in items] if items else _sub_config(value, files)[0]
        elif name == "data.dataset" and isinstance(value, Unquoted):
            value = Text(value)  # Its type is Any, since it takes objects too.
        result = merge(result, value if name in IN_PLACE and isinstance(value, dict) else {key: value})
    return result


def _sub_config(value: Any, files: tuple[Path, ...]) -> tuple[Any, tuple[Path, ...]]:
    """The contents of the file that a value names, or else the value."""
    if not isinstance(value, str) or not _names_a_file(
        value, folder := files[-1].parent if files else Path()
    ):
        return value, files
    path = folder / os.path.expanduser(value)
    require(path.exists(), f"There is no config file at {path}.")
    require(path.resolve() not in files, f"{path} includes itself. Remove the line that names it.")
    return read_config(_read_text(path), str(path)), (*files, path.resolve())


def _names_a_file(value: str, folder: Path = Path()) -> bool:
    path = os.path.join(folder, os.path.expanduser(value))
    return value.endswith((".yaml", ".yml")) or (os.path.exists(path) and not os.path.isdir(path))


def _take_classes_out(config: dict[str, Any]) -> list[str]:
    """The parser would mistake them for subclasses of our settings groups. Returns flags that name them."""
    for group in ("model", "data"):
        if isinstance(values := config.get(group), dict) and "class_path" in values:
            config[f"{group}_class"] = values.pop("class_path")
    flags = []
    for group in ("actor", "critic", "encoder") if isinstance(config.get("model"), dict) else ():
        if isinstance(values := config["model"].get(group), dict) and "class_path" in values:
            flags.append(f"--model.{group}.class_path={values.pop('class_path') or 'null'}")
    return flags


def _dump(config: dict[str, Any]) -> str:
    return yaml.safe_dump(config, sort_keys=False)


def _read_text(path: Path) -> str:
    data = path.read_bytes()
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16", errors="replace")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        return data.decode("cp1252", errors="replace")
