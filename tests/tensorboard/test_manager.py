"""A manager used on its own."""

import threading

import pytest

from determined_lite import errors, tensorboard
from determined_lite._internal.storage.stores.filesystem import FilesystemStore
from determined_lite._internal.tensorboard import events
from tests.support.processes import wait_until
from tests.tensorboard.support import PythonLoaders, UserWriter, points


@pytest.fixture
def local(tmp_path):
    (tmp_path / "local").mkdir()
    return tmp_path / "local"


def manager_on(store, local, **options):
    return tensorboard.TensorboardManager(local, "trial", _store=store, **options)


def records(steps, value=1):
    return b"".join(events.scalars(value, step, [("a", value)]) for step in steps)


def append(path, data):
    with path.open("ab") as file:
        file.write(data)


def joined(folder):
    return b"".join(path.read_bytes() for path in sorted(folder.iterdir()))


def test_the_base_class_points_to_build(local):
    with pytest.raises(TypeError, match=r"tensorboard\.build"):
        tensorboard.TensorboardManager(local, "trial")


def test_a_running_loader_follows_a_growing_file(store, local, root):
    manager = manager_on(store, local)
    live = PythonLoaders(root / "trial")
    with UserWriter(local) as writer:
        [source] = manager.list_tfevents()
        for step in range(1, 21):
            writer.add("a", 1, [step])
            manager.sync()
            assert live.curves() == {"a": points(range(1, step + 1), 1)}
    assert min((root / "trial").iterdir()).name == source.name
    assert joined(root / "trial") == source.read_bytes()


def test_in_a_folder_the_copy_grows_in_place(local, root):
    manager = manager_on(FilesystemStore(root), local)
    (local / "tfevents").touch()
    manager.sync()
    with (root / "trial/tfevents").open("rb") as reader:
        for step in range(3):
            append(local / "tfevents", records([step]))
            manager.sync()
            assert reader.read() == records([step])


def test_each_byte_is_sent_once_in_whole_records(bucket, local, root):
    manager = manager_on(bucket, local)
    data = records(range(200))
    for start in range(0, len(data), 333):
        append(local / "tfevents", data[start : start + 333])
        manager.sync()
        manager.sync()
    manager.close()
    assert bucket.uploaded_bytes == len(data)
    assert joined(root / "trial") == data
    for part in (root / "trial").iterdir():
        assert events.read_chunk(part, 0, len(data)).end == part.stat().st_size > 0


def test_a_later_manager_repeats_no_record(store, local, root):
    for first in (0, 3, 6):
        manager = manager_on(store, local)
        for step in range(first, first + 3):
            append(local / "tfevents", records([step]))
            manager.sync()
    assert joined(root / "trial") == records(range(9))
    assert manager.list_tb_files() == [local / "tfevents"]


@pytest.mark.parametrize("length", [1, 9])
def test_a_replaced_file_replaces_all_its_parts(store, local, root, length):
    manager = manager_on(store, local)
    for step in range(3):
        append(local / "tfevents", records([step]))
        manager.sync()
    (local / "tfevents").write_bytes(records(range(length), 2))
    manager.sync()
    assert joined(root / "trial") == records(range(length), 2)


@pytest.mark.parametrize(
    "content", [b"short", b"no event file, whatever its name", records([1]) + b"\1" * 40]
)
def test_what_is_no_record_is_stored_too(store, local, root, content):
    (local / "tfevents").write_bytes(content)
    manager_on(store, local).sync()
    assert joined(root / "trial") == content


@pytest.mark.parametrize("failure", ["refused", "reply lost"])
def test_a_retried_part_is_the_same_part(bucket, local, root, failure):
    manager = manager_on(bucket, local)
    for step in range(3):
        append(local / "tfevents", records([step]))
        bucket.failure = failure
        with pytest.raises(errors.StorageError):
            manager.sync()
    bucket.failure = None
    manager.sync()
    assert joined(root / "trial") == records(range(3))
    assert len(set(bucket.uploads)) == len(dict(bucket.uploads))


def test_a_started_manager_retries_by_itself_and_never_skips_the_last_sync(
    bucket, local, root, caplog, monkeypatch
):
    monkeypatch.setattr("determined_lite._internal.tensorboard.manager._RETRY_PAUSE", 0.01)
    before = set(threading.enumerate())
    bucket.failure = "refused"
    with manager_on(bucket, local) as manager:
        (local / "a").write_text("a")
        manager.sync()
        wait_until(lambda: "refused" in caplog.text)
        bucket.failure = None
        wait_until(lambda: bucket.uploads)
        (local / "b").write_text("b")
    assert joined(root / "trial") == b"ab"
    assert set(threading.enumerate()) <= before


def test_a_failed_last_sync_raises(bucket, local):
    (local / "a").touch()
    bucket.failure = "refused"
    with pytest.raises(errors.StorageError), manager_on(bucket, local):
        pass
    assert (local / "a").exists()


@pytest.mark.parametrize("sync_on_close", [False, True])
def test_closing_finishes_what_was_asked_and_keeps_mangled_names(bucket, local, sync_on_close):
    (local / "a").touch()
    (local / "b").touch()
    with manager_on(bucket, local, sync_on_close=sync_on_close) as manager:
        manager.sync(lambda path: path == local / "a", lambda path, rank: str(rank) / path, rank=3)
    assert bucket.uploads == [("trial/3/a", 0), ("trial/b", 0)][: 1 + sync_on_close]


def test_a_file_that_vanishes_is_no_failure(bucket, local):
    (local / "a").touch()
    (local / "b").touch()
    (local / "dangling").symlink_to("nowhere")
    manager_on(bucket, local).sync(lambda path: path.name == "b" or not path.unlink())
    assert bucket.uploads == [("trial/b", 0)]
