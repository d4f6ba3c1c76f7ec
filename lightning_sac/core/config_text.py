"""The YAML of configs, read so that it means what it says.

YAML 1.1 gives a word its type by its looks: `010` is 8, `1:30` is 90, and `no` is false. Here such a word
is kept as it was written, until the type of its option is known.
"""

import math
import re
from decimal import Decimal
from typing import Any

import yaml

from lightning_sac.errors import UsageError, require

_DIGITS = r"[0-9][0-9_]*"
_INTEGER = re.compile(rf"[-+]?{_DIGITS}")
_PREFIXED = re.compile(r"[-+]?0(x_?[0-9a-fA-F]+(_[0-9a-fA-F]+)*|o[0-7]+|b_?[01]+(_[01]+)*)")
_DECIMAL = re.compile(rf"[-+]?({_DIGITS}\.?[0-9_]*|\.{_DIGITS})([eE][-+]?[0-9]+)?")
_WORDS: dict[str, bool | float] = {
    sign + spelling: value
    for sign, word, value in [
        *(("", word, True) for word in ("true", "yes", "on")),
        *(("", word, False) for word in ("false", "no", "off")),
        *((".", "inf", math.inf), ("+.", "inf", math.inf), ("-.", "inf", -math.inf), (".", "NaN", math.nan)),
    ]
    for spelling in (word, word.lower(), word.upper(), word.capitalize())
}
_TAG = "tag:yaml.org,2002:"


class Unquoted(str):
    """A word that looks like a number or a truth value. Its option decides whether it is one."""


class Text(str):
    """A word that looks like a number or a truth value, and is known to be text."""


def scalar(word: str) -> bool | int | float | str:
    """The number or truth value that a word spells, or else the word. Leading zeros are only padding."""
    if _INTEGER.fullmatch(word):
        return int(word.replace("_", ""))
    if _PREFIXED.fullmatch(word):
        return int(word, 0)
    if _DECIMAL.fullmatch(word):
        return float(word.replace("_", ""))
    return _WORDS.get(word, word)


def whole_number(word: str) -> int:
    """Also from `1e6` or `2.5e3`."""
    value = scalar(word.strip())
    if type(value) is int:
        return value
    if isinstance(value, float) and value.is_integer():
        exact = Decimal(word.replace("_", ""))  # A float has lost the last digits of 1e23.
        if exact == int(exact):
            return int(exact)
    raise ValueError(f"Expected a whole number, not {word!r}")


def read_yaml(text: str, where: str | None = None) -> Any:
    """Dicts, lists, None and strings, some of them `Unquoted` or `Text`. Repeated blocks are merged.

    Given `where` the text is from, a key with two values is refused.
    """
    loader = _Loader(text)
    document = loader.get_single_node()
    if document is None:
        return None
    for message in _merge_repeated(document, "", set()):
        require(where is None, f"{where}: {message}")
    return loader.construct_document(document)


def read_config(text: str, where: str) -> dict[str, Any] | list[Any]:
    """`read_yaml`, with one message for a text that is neither a dict nor a list."""
    try:
        config = read_yaml(text, where)
    except yaml.MarkedYAMLError as error:
        cause = ", ".join(filter(None, [error.context, error.problem]))
        marks = (error.context_mark, error.problem_mark)
        lines = " to ".join(dict.fromkeys(str(mark.line + 1) for mark in marks if mark))
        if (place := text.find(":\N{NO-BREAK SPACE}")) >= 0:
            lines, cause = str(len(text[: place + 1].splitlines())), "a no-break space follows the colon"
        raise UsageError(f"{where} is not valid YAML in line {lines}: {cause}. Correct it there.") from None
    except yaml.YAMLError as error:
        cause = str(error).partition("\n")[0]
        raise UsageError(f"{where} is not valid YAML: {cause}. Save it as UTF-8 text.") from None
    if not isinstance(config, dict | list):
        raise UsageError(f"{where} holds no options. Write them as `name: value`, with a space between.")
    return config


def read_options(text: str, where: str) -> dict[str, Any]:
    """`read_config`, for a text that must hold options by name."""
    if not isinstance(options := read_config(text, where), dict):
        raise UsageError(f"{where} holds a list. Write options as `name: value`, without a dash in front.")
    return options


def untyped(value: Any) -> Any:
    """What `read_yaml` gave as ordinary values, where no type says more than the looks do."""
    if isinstance(value, dict):
        return {untyped(key): untyped(item) for key, item in value.items()}
    if isinstance(value, list):
        return [untyped(item) for item in value]
    if isinstance(value, Unquoted):
        return scalar(value)
    return str(value) if isinstance(value, Text) else value


def _merge_repeated(node: yaml.Node, prefix: str, seen: set[yaml.Node]) -> list[str]:
    """Leaves each key once in its mapping. Returns a message for each value that was replaced."""
    if node in seen or isinstance(node, yaml.ScalarNode):
        return []
    seen.add(node)
    if isinstance(node, yaml.SequenceNode):
        return [message for item in node.value for message in _merge_repeated(item, prefix, seen)]
    messages = []
    pairs: dict[Any, tuple[yaml.Node, yaml.Node]] = {}
    for key, value in node.value:
        name = key.value if isinstance(key, yaml.ScalarNode) and key.tag != f"{_TAG}merge" else key
        first, earlier = pairs.get(name, (key, value))
        both = earlier is not value and isinstance(earlier, yaml.MappingNode)
        if both and isinstance(value, yaml.MappingNode) and _same_class(earlier, value):
            value = yaml.MappingNode(value.tag, earlier.value + value.value)
        elif both and value.value == "":  # The block's heading alone.
            value = earlier
        elif earlier.value not in ("", value.value):
            lines = first.start_mark.line + 1, key.start_mark.line + 1
            messages.append(
                f"{prefix}{name} is given in line {lines[0]} and again in line {lines[1]}. Remove one."
            )
        pairs[name] = key, value
    node.value = list(pairs.values())
    return messages + [
        message
        for key, value in node.value
        for message in _merge_repeated(value, f"{prefix}{key.value}.", seen)
    ]


def _same_class(*blocks: yaml.Node) -> bool:
    """One class must not get the arguments of another."""
    named = {str(value.value) for block in blocks for key, value in block.value if key.value == "class_path"}
    return len(named) < 2


class _Loader(yaml.SafeLoader):
    def resolve(self, kind: Any, value: Any, implicit: Any) -> str:
        tag = super().resolve(kind, value, implicit)
        if kind is not yaml.ScalarNode or not implicit[0] or tag in (f"{_TAG}null", f"{_TAG}merge"):
            return tag
        return f"{_TAG}str" if isinstance(scalar(value), str) else "!unquoted"


def _construct_text(loader: _Loader, node: yaml.ScalarNode) -> str:
    return node.value if isinstance(scalar(node.value), str) else Text(node.value)


def _represent_unquoted(dumper: yaml.SafeDumper, word: Unquoted) -> yaml.Node:
    return dumper.represent_scalar(dumper.resolve(yaml.ScalarNode, word, (True, False)), str(word))


def _represent_text(dumper: yaml.SafeDumper, word: Text) -> yaml.Node:
    return dumper.represent_scalar(f"{_TAG}str", str(word), style="'")


_Loader.add_constructor("!unquoted", lambda _, node: Unquoted(node.value))
_Loader.add_constructor(f"{_TAG}str", _construct_text)
# `yaml.safe_dump` then writes both so that they are read back as they were.
yaml.SafeDumper.add_representer(Unquoted, _represent_unquoted)
yaml.SafeDumper.add_representer(Text, _represent_text)
