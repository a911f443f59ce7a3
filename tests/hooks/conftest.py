import functools
import os

import pytest

from determined_lite import core
from tests.hooks import fakes
from tests.support.offline import OFFLINE_ENVIRONMENT


@pytest.fixture(autouse=True)
def _no_accounts(monkeypatch, tmp_path):
    """Keep the developer's logins and tracker settings away from the clients."""
    for name in set(os.environ) - set(OFFLINE_ENVIRONMENT):
        if name.startswith(("WANDB_", "COMET_", "NETRC", "GIT_")):
            monkeypatch.delenv(name)
    (tmp_path / "home").mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def storage(tmp_path, monkeypatch):
    monkeypatch.setenv("DET_LITE_STORAGE", str(tmp_path / "storage"))
    return tmp_path / "storage"


@pytest.fixture
def init(storage):
    return functools.partial(core.init, run="lm")


@pytest.fixture
def slack(monkeypatch):
    # On a loaded machine a message would be repeated, or a burst be split.
    monkeypatch.setattr("determined_lite._internal.hooks.slack._REQUEST_TIMEOUT", 120)
    monkeypatch.setattr("determined_lite._internal.hooks.slack._BETWEEN_ROUTINE_MESSAGES", 120)
    with fakes.serving(fakes.FakeSlack()) as fake:
        monkeypatch.setenv("SLACK_WEBHOOK_URL", fake.url)
        yield fake
        fake.answering.set()


def _serve_tracker(fake, monkeypatch):
    with fakes.serving(fake):
        for name, value in fake.env.items():
            monkeypatch.setenv(name, value)
        yield fake


@pytest.fixture
def wandb(monkeypatch):
    yield from _serve_tracker(fakes.FakeWandB(), monkeypatch)


@pytest.fixture
def comet(monkeypatch):
    yield from _serve_tracker(fakes.FakeComet(), monkeypatch)
