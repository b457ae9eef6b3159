import uuid

import fsspec
import pytest
from support import free_port


@pytest.fixture(scope="session")
def s3_options():
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", port := free_port(), verbose=False)
    server.start()
    yield {"endpoint_url": f"http://127.0.0.1:{port}", "key": "testing", "secret": "testing-secret"}
    server.stop()


@pytest.fixture
def bucket(s3_options):
    """The URL of an empty bucket."""
    fsspec.filesystem("s3", **s3_options).mkdir(name := uuid.uuid4().hex)
    return f"s3://{name}"
