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
from determined_lite._internal.storage import staging
from determined_lite._internal.storage.staging import Machine
from tests.support.processes import Job, run_script, wait_until, write_script

STAGES = """
    from determined_lite._internal.storage import staging

    folder = staging.make_folder(None)
    (folder / "weights").write_text("weeks of work")
    print(folder, "is staged")
    input()
"""


def stage_once(machine=None):
    staging.discard(staging.make_folder(None, machine))


def abandoned(machine=None):
    """A folder whose process has died."""
    folder = staging.make_folder(None, machine)
    (folder / "weights").write_text("weeks of work")
    staging._unlock(folder)
    return folder


def test_a_folder_is_swept_once_its_process_is_dead_and_no_sooner(staging_root, tmp_path):
    own = staging.make_folder(None)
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
    staging.discard(own)
    assert os.listdir(staging_root) == []


@pytest.mark.parametrize("failure", [errors.NoDirectStorageAccess("refused"), KeyboardInterrupt()])
def test_a_copy_that_a_failure_named_is_never_swept(staging_root, caplog, failure):
    folder = abandoned()  # by another rank, say
    with pytest.raises(type(failure)) as caught, staging.keeping_on_failure(folder):
        raise failure
    assert f"kept in {folder}" in f"{caught.value} {caplog.text}"
    stage_once()
    assert os.listdir(staging_root) == [folder.name] and (folder / "weights").exists()


def test_a_process_that_has_run_out_of_descriptors_can_keep_a_copy(staging_root, tmp_path):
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
    [weights] = staging_root.glob("*/weights")
    assert f"kept in {weights.parent}" in output


def keep_while_deleting_is_refused(folder):
    with mock.patch.object(pathlib.Path, "unlink", side_effect=PermissionError):
        return staging.keep(folder)


def test_a_copy_is_kept_although_its_lease_cannot_be_deleted(staging_root):
    folder = abandoned()
    assert keep_while_deleting_is_refused(folder)
    stage_once()
    assert (folder / "weights").read_text() == "weeks of work"


@pytest.mark.parametrize("keep", [staging.keep, keep_while_deleting_is_refused])
def test_a_folder_that_is_kept_as_a_sweep_arrives_stays(staging_root, monkeypatch, keep):
    folder, flock = abandoned(), fcntl.flock

    def keep_first(descriptor, operation):
        if operation & fcntl.LOCK_EX:
            assert keep(folder)
        flock(descriptor, operation)

    monkeypatch.setattr(fcntl, "flock", keep_first)
    stage_once()
    assert (folder / "weights").exists()


def test_a_folder_that_is_being_swept_is_not_said_to_be_kept(staging_root, monkeypatch):
    folder, flock, remove_tree, asked, kept = abandoned(), fcntl.flock, staging.remove_tree, [], []
    keeper = threading.Thread(target=lambda: kept.append(staging.keep(folder)))

    def remove_late(path):
        if path == folder:
            keeper.start()
            wait_until(lambda: fcntl.LOCK_SH in asked or kept)
        remove_tree(path)

    monkeypatch.setattr(fcntl, "flock", lambda file, how: (asked.append(how), flock(file, how)))
    monkeypatch.setattr(staging, "remove_tree", remove_late)
    stage_once()
    keeper.join()
    assert kept == [False]


@pytest.mark.parametrize("other", [{"host": "elsewhere", "boot_id": "another"}, {"user": os.geteuid() + 1}])
def test_another_machine_or_user_leaves_a_folder_alone(staging_root, other):
    folder = abandoned()
    stage_once(Machine.current()._replace(**other))
    assert (folder / "weights").exists()
    stage_once()
    assert not folder.exists()


def test_a_folder_that_was_made_without_locks_stays(staging_root):
    with mock.patch.object(fcntl, "flock", side_effect=OSError(errno.ENOSYS, "Function not implemented")):
        folder = abandoned()
    stage_once()
    assert (folder / "weights").exists()


@pytest.mark.parametrize("on_a_disk", [True, False])
def test_after_a_reboot_only_a_disk_is_swept(staging_root, tmp_path, on_a_disk):
    machine, device = Machine.current()._replace(block_devices=tmp_path), staging_root.stat().st_dev
    if on_a_disk:
        (tmp_path / f"{os.major(device)}:{os.minor(device)}").touch()
    folder = abandoned(machine)
    stage_once(machine._replace(boot_id="the next"))
    assert folder.exists() != on_a_disk


def test_other_files_in_the_same_place_are_left_alone(staging_root):
    (staging_root / "det-lite-of-a-supervisor").mkdir()
    (staging_root / "det-lite-odd").mkdir()
    os.mkfifo(staging_root / "det-lite-odd.det-lite-lease")
    before = sorted(os.listdir(staging_root))
    stage_once()
    assert sorted(os.listdir(staging_root)) == before


def test_a_removal_that_failed_is_finished_later(staging_root, monkeypatch):
    def busy(_):
        raise OSError(errno.EBUSY, "Device or resource busy")

    with monkeypatch.context() as patch:
        patch.setattr(staging, "remove_tree", busy)
        stage_once()
    assert os.listdir(staging_root) != []
    stage_once()
    assert os.listdir(staging_root) == []
