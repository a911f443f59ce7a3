"""The bounds and the clean-up of the local folders, and leases across an outage."""

import os
import pathlib
import time

import pytest

from determined_lite import errors
from determined_lite._internal.record import lease
from determined_lite._internal.record.holder import Holder
from determined_lite._internal.storage import backlog_folder
from determined_lite._internal.storage.backlog_folder import BacklogFolder


def test_a_folder_is_removed_after_a_week_and_no_sooner(tmp_path):
    old, recent = (BacklogFolder.of(str(tmp_path), name, "rank-0") for name in ("old", "recent"))
    for folder, days in ((old, 8), (recent, 6)):
        folder.make()
        os.utime(folder.path, (0, time.time() - days * 24 * 3600))
    assert [folder.attempt_id for folder in backlog_folder.find_all(str(tmp_path))] == ["recent"]
    assert not old.path.exists()


def test_a_folder_that_others_can_enter_is_not_used(tmp_path):
    folder = BacklogFolder.of(str(tmp_path), "open", "rank-0")
    folder.path.mkdir()
    folder.path.chmod(0o777)
    with pytest.raises(errors.StorageError, match="not a private folder"):
        folder.make()
    assert backlog_folder.find_all(str(tmp_path)) == []


@pytest.mark.skipif(not pathlib.Path("/dev/shm").is_mount(), reason="needs a tmpfs")
def test_a_tmpfs_takes_only_a_share_of_the_memory(tmp_path, monkeypatch):
    (tmp_path / "memory.max").write_text("1000000\n")
    monkeypatch.setattr(backlog_folder, "_MEMORY_LIMITS", [tmp_path / "memory.max"])
    assert BacklogFolder.of("/dev/shm", "any", "rank-0").room(taken=30_000) == 70_000


def test_a_lease_is_watched_anew_after_an_outage(monkeypatch):
    now, is_away = 0, False

    def read():
        if is_away:
            raise errors.StorageError("away")
        return "the same heartbeat"

    monkeypatch.setattr(lease, "time", type("Clock", (), {"monotonic": staticmethod(lambda: now)}))
    watcher = lease.LeaseWatcher(Holder.current()._replace(pid_space="elsewhere"), 30, read)
    assert watcher.poll() is None
    now, is_away = 10, True
    with pytest.raises(errors.StorageError):
        watcher.poll()
    now, is_away = 100, False
    assert watcher.poll() is None
    now = 131
    assert watcher.poll() is False
