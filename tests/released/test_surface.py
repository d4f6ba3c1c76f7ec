"""A program written against a release keeps working. surface.json may grow, and nothing in it may change."""

import json
from pathlib import Path

import pytest

from tests.released import surface

RELEASED = json.loads(Path(__file__).with_name("surface.json").read_text())


def parameters(signature):
    """The positional parameters in order, and the set of those that can only be named."""
    words = signature.split()
    cut = next((place for place, word in enumerate(words) if word.startswith("*")), len(words))
    return words[:cut], set(words[cut:]) - {"*"}


def accepts_every_call(now, released):
    (positional, named), (old_positional, old_named) = parameters(now), parameters(released)
    kept = len(positional) >= len(old_positional) and all(
        new in (old, f"{old}=") for new, old in zip(positional, old_positional, strict=False)
    )
    others = named | set(positional[len(old_positional) :])
    still_named = all({old, f"{old}="} & others for old in old_named)
    optional = all(word.endswith("=") or word.startswith("*") for word in others - old_named)
    return kept and still_named and optional


@pytest.mark.parametrize(
    ("now", "compatible"),
    [
        ("a b= * c=", True),
        ("a= b= d= * c= e=", True),
        ("a b= c=", True),
        ("a d= b= * c=", False),
        ("a * b= c=", False),
        ("a b * c=", False),
        ("a b= * c= d", False),
        ("a b=", False),
    ],
)
def test_what_counts_as_compatible(now, compatible):
    assert accepts_every_call(now, "a b= * c=") == compatible


def test_every_released_name_takes_the_calls_that_it_took():
    signatures = {name: (surface.signature(name), old) for name, old in RELEASED["signatures"].items()}
    broken = {name: pair for name, pair in signatures.items() if pair[1] and not accepts_every_call(*pair)}
    assert broken == {}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("command", RELEASED["options"])
def test_every_released_flag_and_config_key_is_there(command):
    assert set(RELEASED["options"][command].split()) - set(surface.options(command)) == set()


def test_every_released_preset_is_there():
    assert set(RELEASED["presets"]) <= set(surface.presets())


def test_every_released_metric_is_logged(tmp_path):
    assert set(RELEASED["metrics"]) - set(surface.metrics(tmp_path)) == set()
