"""Managers and sessions on every kind of store."""

from determined_lite import tensorboard
from determined_lite._internal.storage import locate
from determined_lite._internal.tensorboard.session import EventSession
from tests.tensorboard.support import UserWriter, curves, points, row

MANAGERS = {
    "directory": tensorboard.DirectoryTensorboardManager,
    "s3": tensorboard.S3TensorboardManager,
    "gcs": tensorboard.GCSTensorboardManager,
    "azure": tensorboard.AzureTensorboardManager,
}


def download(store, prefix, folder):
    folder.mkdir()
    for name in store.list_names(prefix):
        (folder / name).write_bytes(store.get(f"{prefix}/{name}"))
    return folder


def test_a_manager_stores_a_growing_file(any_storage, tmp_path):
    config = {**locate.parse_location(any_storage), "base_path": tmp_path}
    manager = tensorboard.build("c", "1", "1", config)
    assert type(manager) is MANAGERS[config["type"]]
    if config["type"] != "directory":
        assert type(manager.client).__module__.startswith(("botocore", "google.cloud", "azure"))
    with UserWriter(manager.base_path) as writer:
        for step in (1, 2, 3):
            writer.add("a", 1, [step])
            manager.sync()
    (manager.base_path / "empty ü#1.txt").touch()
    manager.close()
    copy = download(locate.open_store(any_storage), "c/tensorboard/experiment/1/trial/1", tmp_path / "copy")
    assert curves(copy) == {"a": points([1, 2, 3], 1)}
    assert (copy / "empty ü#1.txt").read_bytes() == b""


def test_delete_spares_ids_that_begin_the_same(any_storage):
    store = locate.open_store(any_storage)

    def left():
        return {item.key for item in store.list("c") if not item.key.endswith("/")}

    trials = [("1", "1"), ("1", "10"), ("10", "1"), ("11", "1")]
    keys = [f"{tensorboard.get_sync_path('c', *ids)}/events.out.tfevents.1" for ids in trials]
    for key in keys:
        store.put(key, b"events")
    tensorboard.build("c", "1", "1", any_storage).delete()
    assert left() == set(keys[1:])
    for _ in range(2):
        tensorboard.build("c", "1", None, any_storage).delete()
        assert left() == set(keys[2:])


def test_a_resumed_run_shows_each_step_once(any_storage, tmp_path):
    store = locate.open_store(any_storage)
    for attempt, after, last in [(1, None, 15), (2, 10, 20), (3, 18, 18)]:
        session = EventSession(store, "trial", attempt=attempt, rank=0, automatic=True)
        session.resume_after(after)
        for step in range((after or 0) + 1, last + 1):
            session.report(row(step, {"a": attempt}))
            if step % 5 == 0:
                session.sync()
        session.close()
    expected = points(range(1, 11), 1) + points(range(11, 19), 2)
    assert curves(download(store, "trial", tmp_path / "copy")) == {"Determined/a": expected}
