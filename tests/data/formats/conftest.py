import socket

import pytest

from lightning_sac.data.formats.tables.files import connect


@pytest.fixture(scope="module")
def database():
    """DuckDB would start anew for each table, which takes longer than to read it."""
    with connect():
        yield


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """No test here may use the network, or the user's caches and data sets."""

    def refuse(*args, **kwargs):
        pytest.fail("the network was used")

    monkeypatch.setattr(socket.socket, "connect", refuse)
    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    for variable in ("XDG_CACHE_HOME", "MINARI_DATASETS_PATH", "HF_LEROBOT_HOME"):
        monkeypatch.setenv(variable, str(tmp_path / variable))
