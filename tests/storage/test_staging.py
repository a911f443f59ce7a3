"""What a killed process staged is swept, and nothing else is."""

import errno
import fcntl
import os
import pathlib
import signal
import threading
from unittest import mock

import pytest

from determined_lite import errors
from determined_lite._internal.storage import staging as storage_staging
from tests.support.processes import Job, run_script, wait_until, write_script

STAGES = """
    from determined_lite._internal.storage import staging

    folder = staging.make_folder(None)
    (folder / "weights").write_text("weeks of work")
    print(folder, "is staged")
    input()
"""


def stage_once():
    storage_staging.discard(storage_staging.make_folder(None))


def abandoned():
    """A folder as its maker's death leaves it."""
    folder = storage_staging.make_folder(None)
    (folder / "weights").write_text("weeks of work")
    storage_staging._unlock(folder)
    return folder


def test_a_folder_is_swept_once_its_process_is_dead_and_no_sooner(staging, tmp_path):
    own = storage_staging.make_folder(None)
    with Job(tmp_path, write_script(tmp_path / "stage.py", STAGES)) as job:
        job.wait_for("is staged")
        folder = pathlib.Path(job.output.split()[0])
        job.send(signal.SIGSTOP)
        stage_once()
        assert own.is_dir() and (folder / "weights").exists()
        job.send(signal.SIGKILL)
        job.wait()
    stage_once()
    assert own.is_dir() and not folder.exists()
    storage_staging.discard(own)
    assert os.listdir(staging) == []


@pytest.mark.parametrize("failure", [errors.NoDirectStorageAccess("refused"), KeyboardInterrupt()])
def test_a_copy_that_a_failure_named_is_never_swept(staging, caplog, failure):
    folder = abandoned()  # by another rank, say
    with pytest.raises(type(failure)) as caught, storage_staging.keeping_on_failure(folder):
        raise failure
    assert f"kept in {folder}" in f"{caught.value} {caplog.text}"
    stage_once()
    assert os.listdir(staging) == [folder.name] and (folder / "weights").exists()


def test_a_process_that_has_run_out_of_descriptors_can_keep_a_copy(staging, tmp_path):
    source = """
        import resource
        from determined_lite._internal.storage import staging

        folder = staging.make_folder(None)
        (folder / "weights").write_text("weeks of work")
        with staging.keeping_on_failure(folder):
            resource.setrlimit(resource.RLIMIT_NOFILE, (3, 3))
            (folder / "weights").read_text()
    """
    output = run_script(tmp_path, write_script(tmp_path / "leak.py", source), expect=1)
    stage_once()
    [weights] = staging.glob("*/weights")
    assert f"kept in {weights.parent}" in output


def keep_while_deleting_is_refused(folder):
    with mock.patch.object(pathlib.Path, "unlink", side_effect=PermissionError):
        return storage_staging.keep(folder)


def test_a_copy_is_kept_although_its_lease_cannot_be_deleted(staging):
    folder = abandoned()
    assert keep_while_deleting_is_refused(folder)
    stage_once()
    assert (folder / "weights").read_text() == "weeks of work"


@pytest.mark.parametrize("keep", [storage_staging.keep, keep_while_deleting_is_refused])
def test_a_folder_that_is_kept_as_a_sweep_arrives_stays(staging, monkeypatch, keep):
    folder, flock = abandoned(), fcntl.flock

    def keep_first(descriptor, operation):
        if operation & fcntl.LOCK_EX:
            assert keep(folder)
        flock(descriptor, operation)

    monkeypatch.setattr(fcntl, "flock", keep_first)
    stage_once()
    assert (folder / "weights").exists()


def test_a_folder_that_is_being_swept_is_not_said_to_be_kept(staging, monkeypatch):
    folder, flock, remove_tree, asked, kept = abandoned(), fcntl.flock, storage_staging.remove_tree, [], []
    keeper = threading.Thread(target=lambda: kept.append(storage_staging.keep(folder)))

    def remove_late(path):
        if path == folder:
            keeper.start()
            wait_until(lambda: fcntl.LOCK_SH in asked or kept)
        remove_tree(path)

    monkeypatch.setattr(fcntl, "flock", lambda file, how: (asked.append(how), flock(file, how)))
    monkeypatch.setattr(storage_staging, "remove_tree", remove_late)
    stage_once()
    keeper.join()
    assert kept == [False]


@pytest.mark.parametrize("maker", ["another machine", "another user", "no locks"])
def test_a_folder_whose_process_cannot_be_seen_stays(staging, monkeypatch, maker):
    def no_locks(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    with monkeypatch.context() as patch:
        if maker == "another machine":
            patch.setattr(os, "uname", lambda: os.uname_result(["elsewhere"] * 5))
            patch.setattr(pathlib.Path, "read_text", lambda _: "another boot")
        elif maker == "no locks":
            patch.setattr(fcntl, "flock", no_locks)
        folder = abandoned()
    if maker == "another user":
        monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    stage_once()
    assert (folder / "weights").exists()


@pytest.mark.parametrize("on_a_disk", [True, False])
def test_after_a_reboot_only_a_disk_is_swept(staging, monkeypatch, on_a_disk):
    exists = os.path.exists
    monkeypatch.setattr(os.path, "exists", lambda p: on_a_disk if "/sys/dev/" in str(p) else exists(p))
    monkeypatch.setattr(pathlib.Path, "read_text", lambda _: "one boot")
    folder = abandoned()
    monkeypatch.setattr(pathlib.Path, "read_text", lambda _: "the next")
    stage_once()
    assert folder.exists() != on_a_disk


def test_other_files_in_the_same_place_are_left_alone(staging):
    (staging / "det-lite-of-a-supervisor").mkdir()
    (staging / "det-lite-odd").mkdir()
    os.mkfifo(staging / "det-lite-odd.det-lite-lease")
    before = sorted(os.listdir(staging))
    stage_once()
    assert sorted(os.listdir(staging)) == before


def test_a_removal_that_failed_is_finished_later(staging, monkeypatch):
    def busy(_):
        raise OSError(errno.EBUSY, "Device or resource busy")

    with monkeypatch.context() as patch:
        patch.setattr(storage_staging, "remove_tree", busy)
        stage_once()
    assert os.listdir(staging) != []
    stage_once()
    assert os.listdir(staging) == []
