"""Importing the modules that settings name by `class_path`."""

import sys
from collections.abc import Collection, Iterator
from importlib import import_module
from typing import Any

from torch import nn

from lightning_sac.errors import UsageError, require

ALWAYS_TRUSTED = ("lightning_sac.networks.", "torch.nn.", "torch_geometric.nn.")


def import_class(path: str) -> type[nn.Module]:
    module, _, name = path.rpartition(".")
    try:
        found = getattr(import_module(module), name)
    except (ImportError, AttributeError, ValueError) as error:
        raise UsageError(
            f"Cannot import the class_path {path}: {error}. Write it as package.module.Class."
        ) from None
    require(
        isinstance(found, type) and issubclass(found, nn.Module), f"{path} is not a torch.nn.Module class."
    )
    return found


def class_paths(settings: Any) -> Iterator[str]:
    """Every `class_path` in plain settings, at any depth."""
    if isinstance(settings, dict):
        if settings.get("class_path") is not None:
            yield str(settings["class_path"])
        settings = list(settings.values())
    if isinstance(settings, list):
        for item in settings:
            yield from class_paths(item)


def already_imported(settings: Any) -> list[str]:
    return [path for path in class_paths(settings) if path.rpartition(".")[0] in sys.modules]


def refuse_untrusted(stored: Any, trusted: Collection[str] = ()) -> None:
    """Raise if stored settings name a class that the user has not vouched for. Importing runs code."""
    for path in class_paths(stored):
        if not path.startswith(ALWAYS_TRUSTED) and path not in trusted:
            raise UsageError(
                f"The checkpoint names the class {path}, and importing it runs its code. "
                "If you trust it, pass --trust true, or trust=True to Policy.load or load_from_checkpoint."
            )
