import pytest

from benchmarks.remote.server import Server
from torchrec_io.storage import retries


@pytest.fixture(autouse=True)
def _empty_cache_and_short_pauses(cache, monkeypatch):
    monkeypatch.setattr(retries, "FIRST_PAUSE", 0.001)


@pytest.fixture
def data(tmp_path):
    (tmp_path / "data").mkdir()
    return tmp_path / "data"


@pytest.fixture
def server(data):
    with Server(data) as server:
        yield server
