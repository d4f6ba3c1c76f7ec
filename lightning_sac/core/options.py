"""Groups of settings: checking them, merging them and turning them into plain values."""

import difflib
import functools
import inspect
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import fields, is_dataclass
from typing import Any, Literal, TypeVar, cast, get_args, get_origin

from lightning_sac.errors import UsageError, require

Group = TypeVar("Group")
Init = TypeVar("Init", bound=Callable[..., None])

NOT_STORED = "<not stored>"


def suggestion(name: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(name, list(known), n=1)
    return f" Did you mean {close[0]}?" if close else ""


def as_group(group: type[Group], value: Any, name: str) -> Group:
    """A settings dataclass from itself or from a dict of some of its fields, nested groups included."""
    values = _fields_of(value)
    require(values is not None, f"{name} must be a dict or a {group.__name__}, not {value!r}.")
    types = {field.name: field.type for field in fields(cast(Any, group))}
    arguments = {}
    for key, item in (values or {}).items():
        if key not in types:
            raise UsageError(f"{name} has no setting {key}.{suggestion(key, types)}")
        kind = types[key]
        if get_origin(kind) is Literal and item not in get_args(kind):
            raise UsageError(f"{name}.{key} is {item!r}. Choose from {', '.join(map(str, get_args(kind)))}.")
        nested = isinstance(kind, type) and is_dataclass(kind)
        arguments[key] = as_group(cast(type, kind), item, f"{name}.{key}") if nested else item
    try:
        return group(**arguments)
    except UsageError as error:
        raise UsageError(f"{name}: {error}") from None


def to_plain(value: Any) -> Any:
    """Dicts, lists, strings and numbers only. Anything else, such as a function, becomes `NOT_STORED`."""
    if (items := _fields_of(value)) is not None:
        return {str(key): to_plain(item) for key, item in items.items()}
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, list | tuple | range | set):
        return [to_plain(item) for item in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value if isinstance(value, str | int | float | None) else NOT_STORED


def merge(base: dict[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """`base` with `changes` laid over it, group by group."""
    merged = dict(base)
    for key, value in changes.items():
        both_groups = isinstance(value, Mapping) and isinstance(base.get(key), dict)
        merged[key] = merge(base[key], value) if both_groups else value
    return merged


def dotted(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested groups as one dict with dotted names."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        flat |= dotted(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {prefix + key: value}
    return flat


def nested(name: str, value: Any) -> dict[str, Any]:
    """One dotted name as nested groups."""
    first, _, rest = name.partition(".")
    return {first: nested(rest, value) if rest else value}


def records_arguments(init: Init) -> Init:
    """Keep the arguments that the caller really gave in `self._given`, apart from the defaults."""
    signature = inspect.signature(init)

    @functools.wraps(init)
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> None:
        _, *given = signature.bind(self, *args, **kwargs).arguments.items()
        self.__dict__["_given"] = dict(given)
        init(self, *args, **kwargs)

    return cast(Init, wrapper)


def _fields_of(value: Any) -> Mapping[str, Any] | None:
    if is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in fields(value)}
    return value if isinstance(value, Mapping) else None
