import copy
import functools

import pytest

from lightning_sac.cli import run_options

make_parser = functools.cache(run_options._make_parser)


@pytest.fixture(autouse=True)
def _parsers_built_once(monkeypatch):
    """Building one takes as long as a short run. Each command gets a copy to change."""
    monkeypatch.setattr(run_options, "_make_parser", lambda *a, **k: copy.copy(make_parser(*a, **k)))
