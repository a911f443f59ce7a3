import contextlib
import os
import pathlib
import tempfile

import pytest

from determined_lite._internal.storage.transfer import downloads
from tests.support.faulty_front import FaultyFront
from tests.support.stores import azure_connection_string


@pytest.fixture
def small_parts(monkeypatch):
    """Parts as small as S3 allows, so that files in parts are cheap."""
    monkeypatch.setattr("determined_lite._internal.storage.stores.bucket.BucketStore.smallest_part", 5 << 20)
    monkeypatch.setattr("determined_lite._internal.storage.stores.gcs.GCSStore.smallest_part", 300_000)
    monkeypatch.setattr(downloads, "RANGE_SIZE", 3 << 20)


@pytest.fixture
def staging_root(tmp_path, monkeypatch):
    monkeypatch.setenv("DET_LITE_STAGING", str(tmp_path / "staging"))
    (tmp_path / "staging").mkdir()
    return tmp_path / "staging"


@pytest.fixture
def unprivileged():
    """A folder, with permissions in force even if the tests run as root."""
    with contextlib.ExitStack() as stack:
        if os.geteuid() == 0:
            os.seteuid(65534)
            stack.callback(os.seteuid, 0)
        yield pathlib.Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp")))


@pytest.fixture
def front(request, monkeypatch):
    """A faulty front before moto, or before the server given as the parameter. It has a `location`."""
    kind = getattr(request, "param", "moto")
    location = request.getfixturevalue(f"{kind}_storage")
    with FaultyFront(request.getfixturevalue(f"{kind}_server")) as front:
        monkeypatch.setenv("AWS_ENDPOINT_URL", front.url)
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", front.url)
        monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", azure_connection_string(front.url))
        front.location = location
        yield front
