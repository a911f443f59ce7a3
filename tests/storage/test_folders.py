"""The filesystem store's own hazards, and local folders on their way into a checkpoint."""

import concurrent.futures
import errno
import itertools
import os
import pathlib
import resource
import sys
import tracemalloc

import pytest

from determined_lite import errors
from determined_lite._internal.storage import transfer
from determined_lite._internal.storage.stores.filesystem import FilesystemStore
from tests.storage.trees import TREE, read_tree, write_tree


@pytest.fixture
def no_hard_links(monkeypatch):
    def refuse(*_):
        raise OSError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(os, "link", refuse)


def test_one_creator_wins_without_hard_links(tmp_path, no_hard_links):
    store = FilesystemStore(tmp_path)
    with concurrent.futures.ThreadPoolExecutor(6) as pool:
        for key in map("log/{}".format, range(60)):
            won = [*pool.map(store.create, [key] * 6, [b"%d" % i for i in range(6)])]
            assert won.count(True) == 1
            assert store.get(key) == b"%d" % won.index(True)
    assert len(os.listdir(tmp_path / "log")) == 60


def create_and_die_at(store, step):
    """Whether a child that dies before its `step`th call into the operating system got to the end."""
    pid = os.fork()
    if pid == 0:
        calls = itertools.count()

        def die(_, event, function):
            if event == "c_call" and function.__module__ == "posix" and function.__name__ != "fspath":  # noqa: SIM102
                if next(calls) == step:
                    os._exit(1)

        try:
            sys.setprofile(die)
            store.create("log/1", b"first" * 5000)
            sys.setprofile(None)
        finally:
            os._exit(0)
    return os.waitpid(pid, 0)[1] == 0


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("links", [True, False])
@pytest.mark.slow
def test_a_crash_anywhere_in_create_leaves_all_or_nothing(tmp_path, request, links):
    if not links:
        request.getfixturevalue("no_hard_links")
    outcomes = set()
    for step in itertools.count():
        store = FilesystemStore(tmp_path / str(step))
        finished = create_and_die_at(store, step)
        listed = dict(store.list("log"))
        assert listed in ({}, {"log/1": 25000})
        won = store.create("log/1", b"second")
        assert not (won and listed)
        assert store.get("log/1") == (b"second" if won else b"first" * 5000)
        store.delete("log/1")
        assert store.create("log/1", b"third")
        outcomes.add(won)
        if finished:
            break
    assert outcomes == {True, False}


def test_scan_follows_links_and_takes_odd_names(tmp_path):
    write_tree(tmp_path / "outside", {"data/x": b"x"})
    names = ["line\nbreak", "back\\slash", "..dots", " ", "n" * 255]
    names += [os.fsdecode(b"\xff")] * (sys.platform == "linux")
    source = write_tree(tmp_path / "source", dict.fromkeys(names, b"odd"))
    (source / "one").symlink_to("../outside/data")
    (source / "two").symlink_to("../outside/data")
    store = FilesystemStore(tmp_path / "store")
    entries = transfer.upload(store, "c", transfer.scan(source))
    transfer.download(store, "c", entries, tmp_path / "back")
    linked = {"one/": None, "one/x": b"x", "two/": None, "two/x": b"x"}
    assert read_tree(tmp_path / "back") == {**dict.fromkeys(names, b"odd"), **linked}


@pytest.mark.parametrize(
    ("make", "complaint"),
    [
        (lambda path: path.symlink_to("gone"), "link to gone, which cannot be followed"),
        (lambda path: path.symlink_to("bad"), "link to bad, which cannot be followed"),
        (lambda path: path.symlink_to(".."), "cycle"),
        (os.mkfifo, "pipe, socket or device"),
        (lambda path: path.mkdir(0), "Permission denied"),
    ],
)
def test_scan_refuses_what_it_cannot_store_unless_left_out(unprivileged, make, complaint):
    write_tree(unprivileged, {"sub/good": b"1"})
    make(unprivileged / "sub/bad")
    with pytest.raises(errors.StorageError, match=f"sub/bad.*{complaint}"):
        transfer.scan(unprivileged)
    assert [*transfer.scan(unprivileged, lambda path: "bad" not in path)] == ["sub/", "sub/good"]


def test_scan_needs_a_folder(tmp_path):
    (tmp_path / "file").touch()
    for name, complaint in [("file", "is not a folder"), ("missing", "No such file")]:
        with pytest.raises(errors.StorageError, match=complaint):
            transfer.scan(tmp_path / name)


def test_links_become_copies_and_their_targets_stay_as_they_are(tmp_path):
    outside = write_tree(tmp_path / "outside", {"file": b"old", "data/x": b"old"})
    (outside / "data/inner").symlink_to("../file")
    folder = write_tree(tmp_path / "checkpoint", {})
    (folder / "soft").symlink_to(outside / "file")
    (folder / "data").symlink_to(outside / "data")
    (folder / "hard").hardlink_to(outside / "file")
    transfer.replace_links(folder)
    assert (outside / "data/inner").is_symlink()
    write_tree(outside, {"file": b"new", "data/x": b"new"})
    assert read_tree(folder) == {
        "data/": None,
        **dict.fromkeys(["soft", "hard", "data/x", "data/inner"], b"old"),
    }


def test_sealing_and_uploading_sync_every_file_and_folder(tmp_path, monkeypatch):
    synced, fsync = set(), os.fsync
    monkeypatch.setattr(
        os, "fsync", lambda descriptor: (synced.add(os.fstat(descriptor).st_ino), fsync(descriptor))
    )
    in_place = write_tree(tmp_path / "store/in_place", TREE)
    entries = transfer.sync_and_describe(in_place, TREE)
    assert synced == {path.stat().st_ino for path in [in_place.parent, in_place, *in_place.rglob("*")]}
    synced.clear()
    uploaded = tmp_path / "store/uploaded"
    assert sorted(
        transfer.upload(FilesystemStore(in_place.parent), "uploaded", transfer.scan(in_place))
    ) == sorted(entries)
    assert synced == {path.stat().st_ino for path in [uploaded.parent, uploaded, *uploaded.rglob("*")]}


def test_a_full_disk_is_named_and_leaves_no_half_file(tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    store = FilesystemStore(tmp_path)
    store.put("c/a", b"old")
    monkeypatch.setattr(os, "fsync", full)
    for write in (lambda: store.put("c/a", b"new"), lambda: transfer.upload(store, "c", {"a": [b"new"]})):
        with pytest.raises(errors.StorageError, match=r"c/a: No space left.*free some space"):
            write()
    assert read_tree(tmp_path / "c") == {"a": b"old"}


def test_a_write_that_stops_midway_leaves_nothing(tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (8 << 20, limits[1]))
    try:
        with pytest.raises(errors.StorageError, match="file size limit"):
            transfer.upload(FilesystemStore(tmp_path), "c", {"big": [bytes(9 << 20)]})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert read_tree(tmp_path / "c") == {}


@pytest.mark.parametrize("locked", ["c", "c/a"])
def test_unreadable_storage_is_not_taken_for_damage(unprivileged, locked):
    store = FilesystemStore(unprivileged)
    entries = transfer.upload(store, "c", {"a": [b"1"]})
    (unprivileged / locked).chmod(0)
    with pytest.raises(errors.StorageError, match="Permission denied"):
        transfer.verify(store, "c", entries)


def test_read_only_folders_can_be_deleted(unprivileged):
    write_tree(unprivileged, {"c/sub/a": b"1"})
    (unprivileged / "c/sub").chmod(0o555)
    FilesystemStore(unprivileged).delete_tree("c")
    assert read_tree(unprivileged) == {}


def test_sizes_are_checked_before_any_file_is_read(tmp_path, monkeypatch):
    store = FilesystemStore(tmp_path)
    entries = transfer.upload(store, "c", {"big": [b"12345"], "short": [b"12"]})
    store.put("c/short", b"1")
    monkeypatch.setattr(pathlib.Path, "open", None)
    with pytest.raises(errors.CheckpointCorrupt, match=r"short .* 1 bytes, not 2"):
        transfer.verify(store, "c", entries)


def test_large_files_need_little_memory(tmp_path):
    store, data = FilesystemStore(tmp_path), bytes(40 << 20)
    tracemalloc.start()
    try:
        entries = transfer.upload(store, "c", {"big": [data]})
        assert transfer.sync_and_describe(tmp_path / "c", ["big"]) == entries
        transfer.download(store, "c", entries, tmp_path / "back")
        assert tracemalloc.get_traced_memory()[1] < 8 << 20
    finally:
        tracemalloc.stop()
