"""pytest fixtures. Installing the package registers them."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import pytest

from determined_lite import testing

if TYPE_CHECKING:
    from determined_lite import core


@pytest.fixture
def scratch_run(tmp_path_factory: pytest.TempPathFactory) -> Iterator["testing.ScratchRun"]:
    """Keeps `core.init()` on scratch storage. It can request preemption, and reads back what was reported."""
    with testing.ScratchRun(tmp_path_factory.mktemp("scratch-run")) as scratch:
        yield scratch


@pytest.fixture
def core_context(scratch_run: "testing.ScratchRun") -> "core.Context":
    """A started `Context` of the `scratch_run`."""
    return scratch_run.init()


@pytest.fixture
def fake_master(tmp_path_factory: pytest.TempPathFactory) -> Iterator["testing.FakeMaster"]:
    """A running `FakeMaster`. Inside `with fake_master.task():`, `core.init()` talks to it."""
    with testing.FakeMaster(tmp_path_factory.mktemp("fake-master")) as master:
        yield master
