import pytest


@pytest.fixture
def storage(folder_storage, monkeypatch):
    monkeypatch.setenv("DET_LITE_STORAGE", folder_storage)
    return folder_storage


@pytest.fixture
def each_storage(any_storage, monkeypatch):
    monkeypatch.setenv("DET_LITE_STORAGE", any_storage)
    return any_storage
