"""What every ObjectStore promises."""

import concurrent.futures
import functools
import multiprocessing
import os
import pickle
import random

import pytest

from determined_lite import errors
from determined_lite._internal.storage.locate import location_text, open_store
from tests.support.stores import BUCKET

ODD_NAMES = ["a b+c", "100%", "q?x=1&y#z", "ünï✓", "semi;colon,=", "quo'te\"<>", "%2F", "~*[x]"]


@pytest.fixture
def store(any_storage):
    return open_store(any_storage)


def test_put_replaces_and_get_reads_like_a_slice(store):
    store.put("a/b", b"old")
    data = b"01\r\n45\n78\r"
    store.put("a/b", data)
    store.put("a/empty", b"")
    for start, end in [
        (0, None),
        (3, None),
        (2, 5),
        (9, 10),
        (5, 99),
        (10, None),
        (10, 12),
        (40, 50),
        (4, 4),
    ]:
        assert store.get("a/b", start, end) == data[start:end]
    assert store.get("a/empty") == store.get("a/empty", 0, 1) == b""


def test_only_absence_is_not_found(store):
    store.put("a/b", b"x")
    for key in ("nothing", "a", "a/b/c"):
        with pytest.raises(errors.ObjectNotFound):
            store.get(key)
    with pytest.raises(errors.ObjectNotFound):
        store.get("nothing", 3, 3)
    with pytest.raises(errors.ObjectNotFound):
        store.copy("nothing", "copy")
    assert [*store.list("nothing")] == [*store.list_names("nothing")] == [*store.list("a/b")] == []


def test_one_of_several_creators_wins(store):
    with concurrent.futures.ThreadPoolExecutor(6) as pool:
        for key in ("log/1", "log/2", "log/3"):
            won = [*pool.map(store.create, [key] * 6, [b"%d" % i for i in range(6)])]
            assert won.count(True) == 1
            assert store.get(key) == b"%d" % won.index(True)
    store.delete("log/1")
    assert store.create("log/1", b"again")


def test_prefixes_match_whole_segments(store):
    for key in ("p/step1/a", "p/step1/sub/b", "p/step10/a", "p/step1.txt"):
        store.put(key, b"12")
    store.put("p/step1/empty/", b"")
    assert dict(store.list("p/step1")) == {"p/step1/a": 2, "p/step1/sub/b": 2, "p/step1/empty/": 0}
    assert sorted(store.list_names("p/step1")) == ["a", "empty", "sub"]
    assert [*store.list("p/step1/empty")] == [*store.list_names("p/step1/empty")] == []
    for _ in range(2):
        store.delete_tree("p/step1")
    assert sorted(store.list_names("p")) == ["step1.txt", "step10"]


def test_deleting_a_key_takes_that_key_alone(store):
    store.put("d/a", b"1")
    store.put("d/sub/b", b"2")
    for key in ("d/a", "d/a", "d/sub", "d/sub/", "never/there"):
        store.delete(key)
    assert dict(store.list("d")) == {"d/sub/b": 1}


def test_odd_names_survive(store):
    for name in ODD_NAMES:
        store.put(f"odd/{name}", name.encode())
        store.copy(f"odd/{name}", f"copies/{name}")
    assert sorted(store.list_names("odd")) == sorted(ODD_NAMES)
    assert {key: store.get(key) for key, _ in store.list("copies")} == {
        f"copies/{name}": name.encode() for name in ODD_NAMES
    }
    store.delete_tree("odd")
    assert [*store.list("odd")] == []


def test_keys_cannot_leave_the_root(store):
    store.put("kept/a", b"1")
    for key in ("", "/", "..", "../x", "kept/..", "/kept", "kept//a", "."):
        for call in (store.get, store.delete, store.delete_tree, lambda key: store.put(key, b"")):
            with pytest.raises(ValueError, match="inside the storage root"):
                call(key)
    assert store.get("kept/a") == b"1"


@pytest.mark.parametrize(
    ("any_storage", "count"),
    [
        ("gcs", 1005),
        pytest.param("minio", 1005, marks=pytest.mark.services),
        pytest.param("azurite", 25, marks=pytest.mark.services),
    ],
    indirect=["any_storage"],
)
@pytest.mark.slow
def test_more_objects_than_one_reply_holds(store, count, monkeypatch):
    if store.scheme == "az":  # Its pages hold 5,000 unless told otherwise.
        for method in ("list_blobs", "walk_blobs"):
            short_pages = functools.partial(getattr(store.client, method), results_per_page=10)
            monkeypatch.setattr(store.client, method, short_pages)
    names = {f"{i:04}" for i in range(count)}
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        [*pool.map(lambda name: store.put(f"many/{name}", b"x"), names)]
    assert sorted(store.list_names("many")) == sorted(names)
    assert len([*store.list("many")]) == len(names)
    store.delete_tree("many")
    assert [*store.list("many")] == []


def test_no_call_draws_from_the_global_random_generator(store, tmp_path):
    (tmp_path / "file").write_bytes(b"data")
    state = random.getstate()
    store.put_file(tmp_path / "file", "r/file")
    store.create("r/once", b"")
    store.copy("r/file", "r/copy")
    assert store.get("r/copy") == b"data"
    store.delete_tree("r")
    assert random.getstate() == state


def test_an_object_grows_in_place_where_the_store_says_so(store):
    if not store.supports_append:
        with pytest.raises(NotImplementedError):
            store.write_at("r/events", 0, b"one")
        return
    with pytest.raises(errors.ObjectNotFound):
        store.write_at("r/events", 3, b"two")
    store.write_at("r/events", 0, b"one, and more")
    store.write_at("r/events", 3, b"two")
    assert store.get("r/events") == b"onetwo"


def test_it_can_be_opened_again_elsewhere(store, any_storage):
    store.put("k", b"v")
    assert store.url == location_text(store) == any_storage
    assert open_store(store.config).get("k") == pickle.loads(pickle.dumps(store)).get("k") == b"v"


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_parent_and_forked_child_use_it_at_once(store):
    def hammer():
        for i in range(10):
            store.put(f"fork/{os.getpid()}", b"%d %d" % (os.getpid(), i))
            assert store.get(f"fork/{os.getpid()}") == b"%d %d" % (os.getpid(), i)

    hammer()
    child = multiprocessing.get_context("fork").Process(target=hammer)
    child.start()
    hammer()
    child.join()
    assert child.exitcode == 0


def test_a_missing_bucket_is_never_a_missing_object(bucket_storage):
    store = open_store(bucket_storage.replace(BUCKET, "no-such-bucket"))
    for call in (
        lambda: store.get("a"),
        lambda: store.put("a", b"1"),
        lambda: store.create("a", b"1"),
        lambda: [*store.list("a")],
        lambda: [*store.list_names("a")],
        lambda: store.copy("a", "b"),
        lambda: store.delete("a"),
        lambda: store.delete_tree("a"),
    ):
        with pytest.raises(errors.StorageError, match="bucket 'no-such-bucket' does not exist") as caught:
            call()
        assert not isinstance(caught.value, errors.ObjectNotFound)
