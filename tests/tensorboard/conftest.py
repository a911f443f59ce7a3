import tempfile

import pytest

from determined_lite._internal.storage.stores.filesystem import FilesystemStore
from tests.tensorboard.support import Bucket


@pytest.fixture(autouse=True)
def temporary_folder(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("temporary")
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.setattr(tempfile, "tempdir", None)
    return folder


@pytest.fixture
def root(tmp_path):
    return tmp_path / "storage"


@pytest.fixture
def bucket(root):
    return Bucket(root)


@pytest.fixture(params=[FilesystemStore, Bucket])
def store(request, root):
    return request.param(root)
