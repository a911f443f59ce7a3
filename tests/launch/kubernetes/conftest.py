import os

import pytest

from tests.launch.kubernetes import control_plane


@pytest.fixture(autouse=True)
def _no_other_cluster(tmp_path, monkeypatch):
    """A test that does not ask for `cluster` finds a kubectl that only fails."""
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/kubectl").write_text("#!/bin/sh\necho 'no cluster here' >&2; exit 1\n")
    (tmp_path / "bin/kubectl").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=os.pathsep)
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def _control_plane(tmp_path_factory):
    """It ends with the module, because it uses CPU time even when idle."""
    with control_plane.running(tmp_path_factory.mktemp("kubernetes")) as running:
        yield running


@pytest.fixture
def cluster(_control_plane, _no_other_cluster, monkeypatch):
    monkeypatch.setenv("PATH", str(_control_plane.bin), prepend=os.pathsep)
    yield _control_plane
    _control_plane.kubectl("delete", "jobs,pods", "--all", "--force", "--wait=false")
