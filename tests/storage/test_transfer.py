"""Uploading and downloading checkpoints, on every store."""

import array
import contextlib
import os
import pty
import random
import subprocess
import sys
import threading

import pytest
import xxhash
from hypothesis import given, settings, strategies as st

from determined_lite import errors
from determined_lite._internal.storage import parallel, transfer
from determined_lite._internal.storage.locate import open_store
from determined_lite._internal.storage.stores.parts import MemoryContent, UncachedContent, split
from determined_lite._internal.storage.transfer import FileEntry
from tests.storage.trees import TREE, read_tree, write_tree
from tests.support.processes import run_script, write_script

LARGE = random.Random(0).randbytes((10 << 20) + 7)


@pytest.fixture
def store(any_storage):
    return open_store(any_storage)


def test_a_folder_comes_back_the_same(store, tmp_path, small_parts):
    tree = {**TREE, "large": LARGE}
    threads = {*threading.enumerate()}
    sources = transfer.scan(write_tree(tmp_path / "source", tree))
    entries = transfer.upload(store, "c", sources)
    assert entries == [transfer.describe(path, source) for path, source in sources.items()]
    assert FileEntry("large", len(LARGE), xxhash.xxh3_128_hexdigest(LARGE)) in entries
    transfer.verify(store, "c", entries)
    files = [entry for entry in entries if entry.digest]
    assert [*map(bytes, transfer.read_all_verified(store, "c", files))] == [tree[it.path] for it in files]
    transfer.download(store, "c", entries, tmp_path / "checked")
    transfer.download(store, "c", transfer.list_files(store, "c"), tmp_path / "listed")
    assert read_tree(tmp_path / "checked") == read_tree(tmp_path / "listed") == tree
    assert {*threading.enumerate()} <= threads


def test_buffers_of_any_shape_make_one_file(store, small_parts):
    numbers = array.array("d", range(1000))
    pieces = [b"head", b"", memoryview(numbers), memoryview(bytearray(LARGE)), b"tail"]
    entries = transfer.upload(store, "c", {"tensors": pieces, "none": []})
    whole = b"".join(pieces)
    assert entries[0] == FileEntry("tensors", len(whole), xxhash.xxh3_128_hexdigest(whole))
    assert (store.get("c/tensors"), store.get("c/none")) == (whole, b"")


@settings(derandomize=True, deadline=None, database=None, max_examples=60)
@given(st.lists(st.binary(max_size=6), max_size=6), st.integers(1, 9))
def test_parts_of_buffers_are_views_that_cover_them(pieces, part_size):
    content, whole = MemoryContent(pieces), b"".join(pieces)
    for start, end in split(content.size, part_size):
        views = content.read(start, end)
        assert b"".join(views) == whole[start:end]
        assert all(any(view.obj is piece for piece in pieces) for view in views)


def test_a_file_is_read_past_the_page_cache_at_any_offset(tmp_path):
    content = UncachedContent(write_tree(tmp_path, {"file": LARGE}) / "file")
    assert b"".join(content.chunks()) == LARGE
    for start, end in [(0, 0), (1, 2), (4095, 8193), (4096, 8192), (len(LARGE) - 9, len(LARGE))]:
        assert b"".join(content.read(start, end)) == LARGE[start:end]
    os.truncate(tmp_path / "file", 5000)
    with pytest.raises(errors.StorageError, match="shrank"):
        content.read(4096, 8192)


def test_damage_is_named_and_never_takes_the_final_name(store, tmp_path, monkeypatch):
    monkeypatch.setattr("determined_lite._internal.storage.transfer.downloads.RANGE_SIZE", 4)
    entries = transfer.upload(store, "c", {"bad": [b"0123456789"]})
    target = write_tree(tmp_path / "target", {"bad": b"mine"})
    for damaged in (b"0123406789", b"01234", b"", b"0123456789!", None):
        store.delete("c/bad")
        if damaged is not None:
            store.put("c/bad", damaged)
        complaint = f"bad of checkpoint c {'is missing' if damaged is None else 'differs'}"
        with pytest.raises(errors.CheckpointCorrupt, match=complaint):
            transfer.verify(store, "c", entries)
        with pytest.raises(errors.CheckpointCorrupt, match=complaint):
            transfer.download(store, "c", entries, target)
        with pytest.raises(errors.CheckpointCorrupt, match=complaint):
            transfer.read_all_verified(store, "c", entries)
        assert read_tree(target) == {"bad": b"mine"}


def test_nothing_is_written_outside_the_target(store, tmp_path):
    entries = transfer.upload(store, "c", {"file": [b"new"], "sub/file": [b"new"]})
    outside = write_tree(tmp_path / "outside", {"file": b"mine"})
    target = write_tree(tmp_path / "target", {})
    for path in ("../outside/file", str(outside / "file"), "sub/../../outside/new/"):
        with pytest.raises(errors.CheckpointCorrupt, match="not a path inside"):
            transfer.download(store, "c", [*entries, FileEntry(path, 3, None)], target)
    assert read_tree(target) == {}
    (target / "file").symlink_to(outside / "file")
    (target / "sub").symlink_to(outside)
    with pytest.raises(errors.StorageError, match="link that leads out"):
        transfer.download(store, "c", entries, target)
    transfer.download(store, "c", entries[:1], target)
    assert read_tree(outside) == {"file": b"mine"}


def names_with_parts(store):
    """What the client library shows of uploads that are under way."""
    if store.scheme == "s3":
        names = [item["Key"] for item in store.client.list_multipart_uploads(Bucket=store.bucket)["Uploads"]]
    elif store.scheme == "gs":
        names = [blob.name for blob in store.client.list_blobs(store.bucket)]
    else:
        names = [blob.name for blob in store.client.list_blobs(store.prefix, include=["uncommittedblobs"])]
    return [name for name in names if name.startswith(store.prefix)]


def test_deleting_a_tree_takes_abandoned_parts(bucket_storage):
    store = open_store(bucket_storage)
    abandoned, neighbour = store.begin_upload("c1/big"), store.begin_upload("c10/big")
    for upload in (abandoned, neighbour):
        upload.put_part(0, [b"part"])
    assert [*store.list("c1")] == [*store.list_names("c1")] == []
    assert len(names_with_parts(store)) == 2
    store.delete_tree("c1")
    assert [name.split("/")[1] for name in names_with_parts(store)] == ["c10"]
    neighbour.complete(1)
    assert store.get("c10/big") == b"part"


def test_gcs_leaves_no_parts_behind(gcs_storage, small_parts):
    store = open_store(gcs_storage)
    transfer.upload(store, "c", {"large": [LARGE]})
    assert [blob.name for blob in store.client.list_blobs(store.bucket, prefix=store.prefix)] == [
        f"{store.prefix}/c/large"
    ]


@pytest.mark.parametrize(
    "any_storage", ["moto", pytest.param("minio", marks=pytest.mark.services)], indirect=True
)
def test_s3_copies_large_objects_in_parts(store, monkeypatch):
    monkeypatch.setattr("determined_lite._internal.storage.stores.s3.COPY_PART_SIZE", 5 << 20)
    store.put("large", LARGE)
    store.copy("large", "copy")
    assert store.get("copy") == LARGE
    assert store.client.head_object(Bucket=store.bucket, Key=store.name_of("copy"))["ETag"].endswith('-3"')


def test_a_name_that_a_bucket_cannot_hold_is_refused(bucket_storage):
    with pytest.raises(errors.StorageError, match="not UTF-8"):
        transfer.upload(open_store(bucket_storage), "c", {os.fsdecode(b"\xff"): [b"1"]})


def test_tasks_overlap_as_far_as_the_memory_budget_allows():
    running, seen, lock, together = set(), [], threading.Lock(), threading.Barrier(3)

    def work():
        with lock:
            running.add(threading.get_ident())
            seen.append(len(running))
        together.wait(60)
        with lock:
            running.remove(threading.get_ident())

    parallel.run_all([parallel.Task(work, parallel.MEMORY_BUDGET // 3)] * 30, 16)
    assert (len(seen), max(seen)) == (30, 3)


def test_transfers_work_when_no_thread_can_start(moto_storage, small_parts, monkeypatch):
    def refuse(_):
        raise RuntimeError("can't create new thread at interpreter shutdown")

    store = open_store(moto_storage)
    monkeypatch.setattr(threading.Thread, "start", refuse)
    transfer.verify(store, "c", transfer.upload(store, "c", {"large": [LARGE], "small": [b"1"]}))
    assert store.get("c/large") == LARGE


def test_a_background_thread_can_upload_while_the_interpreter_exits(store, any_storage, tmp_path):
    script = """
        import pathlib, sys, threading
        from determined_lite._internal.storage import locate, transfer

        def save():
            threading.main_thread().join()
            transfer.upload(store, "c", {"a": [b"1"], "b": [b"2"]})
            store.put_file(pathlib.Path(sys.argv[0]), "c/script")

        store = locate.open_store(sys.argv[1])
        threading.Thread(target=save).start()
    """
    output = run_script(tmp_path, write_script(tmp_path / "save.py", script), any_storage)
    assert sorted(store.list_names("c")) == ["a", "b", "script"], output


def test_only_the_main_thread_at_a_terminal_gets_a_bar(tmp_path):
    script = """
        import sys, threading, time
        from determined_lite._internal.storage import parallel
        from determined_lite._internal.storage.transfer import progress as bars

        def transfer(name, expects_bar):
            def work():
                time.sleep(0.2)
                while expects_bar and progress._bar is None:
                    time.sleep(0.01)

            progress = bars.Progress(name, 10)
            progress.run([parallel.Task(work)], 1)

        bars._QUIET_SECONDS = 0
        threading.Thread(target=transfer, args=["Background", False]).start()
        transfer("Foreground [/x]", sys.stderr.isatty())
    """
    command = [sys.executable, write_script(tmp_path / "bar.py", script)]
    ours, theirs = pty.openpty()
    env = {**os.environ, "TERM": "xterm", "COLUMNS": "120"}
    piped = subprocess.Popen(command, stderr=subprocess.PIPE, env=env)
    with piped, subprocess.Popen(command, stderr=theirs, env=env), open(ours, "rb", 0) as terminal:
        os.close(theirs)
        shown = b""
        with contextlib.suppress(OSError):
            while chunk := terminal.read(4096):
                shown += chunk
        assert piped.stderr.read() == b""
    assert b"Foreground [/x]" in shown
    assert b"Background" not in shown
