"""Package exports that are imported on first use, so that a light command does not wait for torch."""

import gc
import sys
from collections.abc import Callable
from importlib import import_module
from types import ModuleType
from typing import Any


def import_quickly(name: str, package: str | None = None) -> ModuleType:
    """With the garbage collector paused. It would spend a second on the objects of torch and Lightning."""
    collects = gc.isenabled()
    gc.disable()
    try:
        return import_module(name, package)
    finally:
        if collects and not gc.get_freeze_count():
            # This makes them old at once. As young objects, they would be searched twice more.
            gc.freeze()
            gc.unfreeze()
        if collects:
            gc.enable()


def lazy_exports(
    package: str, exports: dict[str, str]
) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """The `__getattr__` and `__dir__` of `package`, given each name's module (absolute, or `.relative`)."""

    def get(name: str) -> Any:
        if name not in exports:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        module = import_quickly(exports[name], package)
        value = module if module.__name__ == f"{package}.{name}" else getattr(module, name)
        setattr(sys.modules[package], name, value)
        return value

    def names() -> list[str]:
        return sorted({*vars(sys.modules[package]), *exports})

    return get, names
