"""What a validation return depends on beside the policy. Two returns compare only where that is the same."""

import inspect
import zlib
from contextlib import suppress
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import gymnasium

from lightning_sac.core.class_paths import resolve_class
from lightning_sac.core.options import to_plain
from lightning_sac.core.parts import describe_part
from lightning_sac.envs.settings import GymSettings
from lightning_sac.utils.private import with_private, without_private


def scoring_checksum(env: Any, gym: GymSettings, episodes: int) -> int:
    """Of the environment's code and arguments. It is too short to give away a secret in that code."""
    gym, usual = replace(gym, asynchronous=False, eval_copies=1), to_plain(GymSettings())
    settings = {name: value for name, value in to_plain(gym).items() if value != usual[name]}
    wrappers = [resolve_class(describe_part(wrapper)["class_path"]) for wrapper in gym.wrappers]
    task = [settings, *map(_described, [env, *wrappers])]
    # Secrets become marks, since a new password makes no new task.
    text = repr([episodes, with_private(without_private({"kwargs": to_plain(task)}))])
    return zlib.crc32(text.encode()) % 2**16


def _described(maker: Any) -> list[Any]:
    if isinstance(maker, partial):
        return [_described(maker.func), maker.args, maker.keywords]
    if isinstance(maker, str) and (spec := gymnasium.registry.get(maker)):
        return [_described(spec.entry_point), spec.kwargs, spec.max_episode_steps]
    code, values = "", {}
    with suppress(OSError, TypeError, ImportError, AttributeError, ValueError):  # Not all have their source.
        if isinstance(maker, str):  # Importing a robot's module may connect to it.
            module: Any = find_spec(maker.rpartition(":")[0] or maker.rpartition(".")[0])
            code = Path(module.origin).read_text()
        else:
            code = inspect.getsource(maker)
            used = inspect.getclosurevars(maker)
            variables = {**used.globals, **used.nonlocals}
            values = {name: value for name, value in variables.items() if isinstance(value, float | int)}
    return [getattr(maker, "__qualname__", maker), zlib.crc32(code.encode()), values]
