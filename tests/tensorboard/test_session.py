"""What one attempt stores, at what cost, and what happens when storage fails."""

import math
import pathlib
import shutil
import threading

import pytest
from boto3.exceptions import S3UploadFailedError

from determined_lite import errors
from determined_lite._internal.storage.stores.filesystem import FilesystemStore
from determined_lite._internal.tensorboard import events
from determined_lite._internal.tensorboard.session import _UNSENT, EventSession, bucket_sync_interval
from tests.support.processes import run_script, wait_until, write_script
from tests.tensorboard.support import UserWriter, curves, points, row


def begin(store, rank=0, automatic=True):
    return EventSession(store, "trial", attempt=1, rank=rank, automatic=automatic)


def stored_files(root):
    return {path.relative_to(root / "trial").as_posix(): path for path in root.rglob("*") if path.is_file()}


def test_scalars_get_determineds_tags(store, root):
    session = begin(store)
    session.report(
        row(4, {"loss": 9, "rate": 0.5, "text": "a", "list": [1]}, batches=[{"loss": 1}, {"loss": 2}])
    )
    session.report(row(4, {"loss": 3, "val_error": 4, "validity": True, "none": None}, "validation"))
    session.report(row(4, {"loss": 5}, "test"))
    session.close()
    assert curves(root / "trial") == {
        "Determined/loss": [(2, 1), (3, 2)],
        "Determined/rate": [(4, 0.5)],
        "Determined/val_loss": [(4, 3)],
        "Determined/val_error": [(4, 4)],
        "Determined/validity": [(4, 1)],
        "Determined/test/loss": [(4, 5)],
    }


def test_extreme_values_and_names_cost_no_other_point(store, root):
    session = begin(store)
    session.report(row(2**70, {"a": 1}))
    session.report(row(1, {"nan": math.nan, "big": 1e300, "low": -(10**400), "é\udc80": 1}))
    session.close()
    shown = curves(root / "trial")
    assert math.isnan(shown.pop("Determined/nan")[0][1])
    assert shown == {
        "Determined/big": [(1, math.inf)],
        "Determined/low": [(1, -math.inf)],
        "Determined/é\\udc80": [(1, 1)],
    }


def test_the_thread_stores_unasked_and_ends_with_the_session(root):
    before = set(threading.enumerate())
    session = begin(FilesystemStore(root))
    session.start()
    folder = session.path
    session.report(row(1, {"a": 1}))
    session.sync_soon()
    wait_until(lambda: any(b"Determined/a" in path.read_bytes() for path in root.glob("trial/*")))
    session.report(row(2, {"a": 1}))
    session.close()
    assert curves(root / "trial") == {"Determined/a": [(1, 1), (2, 1)]}
    assert set(threading.enumerate()) <= before
    assert not folder.exists()


def test_a_long_run_sends_each_byte_once_and_nothing_when_idle(bucket, root, temporary_folder):
    session = begin(bucket)
    (session.path / "notes.txt").write_text("unchanged")
    with UserWriter(session.path) as writer:
        for step in range(1, 10_001):
            session.report(row(step, {"loss": 1}))
            if step % 100 == 0:
                writer.add("mine", 1, [step])
                session.sync()
    count = len(bucket.uploads)
    session.sync()
    session.close()
    assert len(bucket.uploads) == count == 101
    assert bucket.uploaded_bytes == sum(path.stat().st_size for path in stored_files(root).values())
    assert bucket.uploaded_bytes < 1.01 * 10_100 * len(events.scalars(1, 9999, [("Determined/loss", 1)]))
    assert not list(temporary_folder.iterdir())


def test_background_syncs_add_few_objects_over_weeks():
    age = count = 0
    while age < 28 * 24 * 3600:
        age += bucket_sync_interval(age)
        count += 1
    assert count < 4200


def test_a_folder_gets_one_file_for_an_attempt_and_recovers_from_its_deletion(root):
    session = begin(FilesystemStore(root))
    for step in range(20):
        session.report(row(step, {"a": 1}))
        session.sync()
    assert len(stored_files(root)) == 1
    shutil.rmtree(root)
    for step in (20, 21):
        session.report(row(step, {"a": 1}))
        session.sync()
    session.close()
    assert curves(root / "trial") == {"Determined/a": [(20, 1), (21, 1)]}


@pytest.mark.parametrize("failure", ["refused", "reply lost"])
def test_a_failed_sync_is_made_up_for(bucket, root, failure):
    session = begin(bucket)
    with UserWriter(session.path) as writer:
        for step in range(1, 7):
            session.report(row(step, {"a": 1}))
            writer.add("mine", 1, [step])
            bucket.failure = failure if step in (2, 3, 6) else None
            if bucket.failure:
                with pytest.raises(errors.StorageError):
                    session.sync()
            else:
                session.sync()
    bucket.failure = None
    session.close()
    assert curves(root / "trial") == dict.fromkeys(["Determined/a", "mine"], points(range(1, 7), 1))
    assert len(set(bucket.uploads)) == len(dict(bucket.uploads)), "an object was swapped for a longer one"


def test_during_an_outage_the_backlog_waits_on_disk(bucket, root, monkeypatch):
    monkeypatch.setattr(events, "CHUNK_SIZE", 1000)
    bucket.failure = "refused"
    session = begin(bucket)
    for step in range(200):
        session.report(row(step, {"a": 1}))
    session.start()
    session.sync_soon()
    wait_until(lambda: len(list(session.path.rglob("*tfevents*"))) >= 8)
    bucket.failure = None
    wait_until(lambda: not list(session.path.rglob("*tfevents*")))
    session.close()
    assert curves(root / "trial") == {"Determined/a": points(range(200), 1)}


def test_a_failed_last_sync_says_where_the_files_are(bucket, temporary_folder):
    session = begin(bucket)
    session.start()
    session.report(row(1, {"a": 1}))
    (session.path / "trace.json").write_text("{}")
    bucket.failure = "refused"
    with pytest.raises(errors.StorageError, match="refused") as caught:
        session.close()
    assert str(session.path) in str(caught.value)
    assert list(temporary_folder.iterdir()) == [session.path], "with a lease it would be swept"
    assert (session.path / "trace.json").exists()
    [event_file] = session.path.rglob("*tfevents*")
    assert curves(event_file.parent) == {"Determined/a": [(1, 1)]}


def test_files_are_kept_even_if_the_latest_events_find_no_room_beside_them(bucket, temporary_folder):
    session = begin(bucket)
    session.report(row(1, {"a": 1}))
    (session.path / _UNSENT).write_text("in the way")
    bucket.failure = "refused"
    with pytest.raises(errors.StorageError, match="could not be kept") as caught:
        session.close()
    assert list(temporary_folder.iterdir()) == [session.path], "with a lease it would be swept"
    assert f"kept in {session.path}" in str(caught.value)


def test_the_last_sync_outlasts_a_failure_that_the_store_does_not_retry(bucket, root):
    failures = [S3UploadFailedError("SlowDown")]
    put_file = bucket.put_file

    def flaky_put_file(path, key):
        if failures:
            raise failures.pop()
        put_file(path, key)

    bucket.put_file = flaky_put_file
    session = begin(bucket)
    (session.path / "notes.txt").write_text("kept")
    session.close()
    assert not failures and (root / "trial/notes.txt").read_text() == "kept"


def test_a_discarded_session_stores_nothing_more(bucket):
    session = begin(bucket)
    session.start()
    session.report(row(1, {"a": 1}))
    folder = session.path
    session.discard()
    session.sync()
    session.close()
    assert bucket.uploads == []
    assert not folder.exists()


def test_ranks_do_not_collide(store, root):
    for rank in (0, 1):
        session = begin(store, rank)
        (session.path / "notes.txt").write_text(str(rank))
        (session.path / "host.17.pt.trace.json").write_text(str(rank))
        with UserWriter(session.path) as writer:
            writer.add("mine", rank, [1, 2])
        session.close()
    assert {
        name: path.read_text() for name, path in stored_files(root).items() if "tfevents" not in name
    } == {
        "notes.txt": "0",
        "rank-1/notes.txt": "1",
        "host.17.pt.trace.json": "0",
        "host#1.17.pt.trace.json": "1",
    }
    assert curves(root / "trial") == {"mine": points([1, 2], 0)}
    assert curves(root / "trial/rank-1") == {"mine": points([1, 2], 1)}


def test_unfinished_and_damaged_records_cost_no_other_point(store, root, caplog):
    one, two, three = (events.scalars(1, step, [("mine", 1)]) for step in (1, 2, 3))
    session = begin(store)
    (session.path / "tfevents-notes.txt").write_text("These are no events at all.")
    with (session.path / "events.out.tfevents.1").open("wb", buffering=0) as file:
        for piece in (one[:5], one[5:20], one[20:], two[:-1] + bytes([two[-1] ^ 1]), three, b"\0" * 50):
            file.write(piece)
            session.sync()
    session.report(row(4, {"a": 1}))
    session.close()
    assert curves(root / "trial") == {"mine": [(1, 1), (3, 1)], "Determined/a": [(4, 1)]}
    assert (root / "trial/tfevents-notes.txt").read_text() == "These are no events at all."
    assert caplog.text.count("damaged") == 2


def test_a_renamed_event_file_is_not_stored_twice(store, root):
    session = begin(store)
    path = session.path / "events.out.tfevents.1"
    path.write_bytes(events.scalars(1, 1, [("mine", 1)]))
    session.sync()
    path.rename(session.path / "events.out.tfevents.2")
    session.sync()
    path.write_bytes(events.scalars(2, 2, [("mine", 1)]))
    session.sync()
    path.write_bytes(events.scalars(3, 3, [("mine", 1)]) + events.scalars(3, 4, [("mine", 1)]))
    session.close()
    assert curves(root / "trial") == {"mine": points([1, 2, 3, 4], 1)}


def test_manual_mode_stores_only_what_is_asked_for(store, root):
    session = begin(store, rank=2, automatic=False)
    session.start()
    session.report(row(1, {"a": 1}))
    for name in ("wanted.txt", "unwanted.txt"):
        (session.path / name).write_text(name)
    with UserWriter(session.path) as writer:
        session.sync()
        assert not root.exists()
        for step in (1, 2):
            writer.add("mine", 1, [step])
            session.upload(
                lambda path: path != session.path / "unwanted.txt", lambda path, rank: f"r{rank}" / path
            )
        writer.add("mine", 1, [3])
    session.close()
    assert [name for name in stored_files(root) if "tfevents" not in name] == ["r2/wanted.txt"]
    assert curves(root / "trial/r2") == {"mine": [(1, 1), (2, 1)]}
    assert curves(root / "trial") == {}


@pytest.mark.parametrize("target", ["../elsewhere", "/absolute", ""])
def test_a_mangler_cannot_leave_the_trials_folder(bucket, target):
    session = begin(bucket, automatic=False)
    for name in "ab":
        (session.path / name).touch()
    with pytest.raises(ValueError, match="mangler"):
        session.upload(None, lambda path, _: pathlib.Path(target) if path.name == "b" else path)
    session.close()
    assert bucket.uploads == []


def test_upload_needs_manual_mode_and_an_open_session(bucket):
    with pytest.raises(RuntimeError, match="MANUAL"):
        begin(bucket).upload(None, None)
    session = begin(bucket, automatic=False)
    session.close()
    with pytest.raises(RuntimeError, match="inside"):
        session.upload(None, None)


def test_manners_in_the_users_process(tmp_path, root):
    script = write_script(
        tmp_path / "job.py",
        """
        import os, random, sys, tempfile
        from determined_lite._internal.record.history import MetricRow
        from determined_lite._internal.storage.stores.filesystem import FilesystemStore
        from determined_lite._internal.tensorboard.session import EventSession

        tempfile.tempdir = "no-such-folder"
        state = random.getstate()
        session = EventSession(FilesystemStore(sys.argv[1]), "trial", attempt=1, rank=0, automatic=True)
        session.report(MetricRow("training", 1, 0.0, {"a": 1}, None))
        assert not {"tensorboard", "google.protobuf", "boto3", "google_crc32c"} & set(sys.modules)
        if os.fork() == 0:
            session.sync()
            session.close()
            os._exit(0)
        assert os.wait()[1] == 0 and not os.path.exists(sys.argv[1])
        session.close()
        assert not {"torch", "tensorflow", "numpy"} & set(sys.modules)
        assert random.getstate() == state
        """,
    )
    run_script(tmp_path, script, root)
    assert curves(root / "trial") == {"Determined/a": [(1, 1)]}
