import multiprocessing
import os
import subprocess
from pathlib import Path

import hypothesis
import pytest

from benchmarks import environments

os.environ.update(environments.OFFLINE)
# From Python 3.14 on, workers start from the fork server. Each would take seconds to import these.
multiprocessing.set_forkserver_preload(["__main__", "numba", "pytest", "torch"])
hypothesis.settings.register_profile("quick", deadline=None, derandomize=True, database=None, print_blob=False)
hypothesis.settings.load_profile("quick")


@pytest.fixture(autouse=True, scope="session")
def _private_cache(tmp_path_factory):
    os.environ["TORCHREC_IO_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """An empty cache for one test."""
    monkeypatch.setenv("TORCHREC_IO_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def forking():
    """Workers are forked, on any Python: for tests that give them what cannot be pickled."""
    before = multiprocessing.get_start_method()
    multiprocessing.set_start_method("fork", force=True)
    yield
    multiprocessing.set_start_method(before, force=True)


@pytest.fixture(scope="session")
def shared():
    """The folder of real data, with `tfrecord/`, `mindrecord/` and `other/` in it."""
    if not os.environ.get("TORCHREC_IO_TEST_DATA"):
        pytest.skip("TORCHREC_IO_TEST_DATA is not set")
    return Path(os.environ["TORCHREC_IO_TEST_DATA"])


@pytest.fixture(scope="session")
def oracle():
    """`oracle(environment, code, *arguments)` runs Python code beside TensorFlow or MindSpore, and gives its output."""

    def run(environment, code, *arguments):
        command = [environments.python(environment), "-c", code, *map(str, arguments)]
        done = subprocess.run(command, capture_output=True, text=True, env=environments.variables())
        assert done.returncode == 0, done.stderr[-4000:]
        return done.stdout

    return run
