import pytest


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setenv("DET_LITE_MASTER_RETRY_SECONDS", "0.3")
