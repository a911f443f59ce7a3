import pytest


@pytest.fixture
def storage(folder_storage, monkeypatch):
    monkeypatch.setenv("DET_LITE_STORAGE", folder_storage)
    return folder_storage
