import os
import pathlib
import tempfile

import pytest

from tests.support.processes import run_script


@pytest.fixture(scope="session")
def sample_storage(tmp_path_factory):
    """The sample is shared by all tests, so copy it before changing it."""
    folder = tmp_path_factory.mktemp("sample")
    root = pathlib.Path(__file__).parents[2]
    run_script(folder, "-m", "tests.chaos.sample", folder / "storage", env={"PYTHONPATH": root})
    return folder / "storage"


@pytest.fixture
def scratch():
    """A folder in memory, where there is one: waiting for the disk would be most of a fuzzer's time."""
    with tempfile.TemporaryDirectory(dir="/dev/shm" if os.access("/dev/shm", os.W_OK) else None) as folder:
        yield pathlib.Path(folder)
