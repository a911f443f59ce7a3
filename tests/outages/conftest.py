import pytest

from tests.outages.support import Site
from tests.support.faulty_front import FaultyFront


@pytest.fixture
def site(tmp_path, moto_server, moto_storage, monkeypatch):
    # Each outage here is longer than a request's usual retries.
    monkeypatch.setenv("DET_LITE_STORAGE_RETRY_SECONDS", "0.01")
    with FaultyFront(moto_server) as front:
        site = Site(tmp_path, front, moto_storage)
        with site.stack:
            yield site
