import concurrent.futures
import json
import pathlib
import re

import pytest

from determined_lite import core, errors, list_runs, open_run
from determined_lite._internal.record.log.append_log import Log
from determined_lite._internal.record.run_log import RunLog
from determined_lite._internal.storage import locate
from determined_lite._internal.storage.stores.filesystem import FilesystemStore
from tests.support.training import make_run, restore, resumed_step, save, saved_steps


class Words:
    def __init__(self):
        self.words = []

    def apply(self, entry):
        self.words.append(entry["word"])

    def to_snapshot(self):
        return {"words": self.words}

    def load_snapshot(self, snapshot):
        self.words = snapshot["words"]


def entry_path(root, number):
    return pathlib.Path(root, f".det-lite/runs/job/log/{number:010d}.json")


def test_racing_writers_each_decide_on_the_latest_state(any_storage):
    def count(_):
        log = Log(locate.open_store(any_storage), "counter", Words)
        for _ in range(5):
            log.append(lambda state: {"word": len(state.words)})

    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        list(pool.map(count, range(3)))
    assert Log(locate.open_store(any_storage), "counter", Words).state.words == list(range(15))


@pytest.mark.parametrize("reply", ["collision", "error"])
def test_a_write_whose_reply_is_lost_counts_once(folder_storage, reply):
    class LosesReplies(FilesystemStore):
        def create(self, key, data):
            if super().create(key, data) and reply == "error" and "/log/" in key:
                raise errors.StorageError("the connection was reset")
            return False

    make_run(LosesReplies(folder_storage), [1, 2])
    assert saved_steps(folder_storage) == [1, 2] and len(open_run("job", folder_storage).attempts) == 1


def test_a_store_that_ignores_create_only_puts_gets_a_warning_and_a_weaker_fence(folder_storage, caplog):
    class Careless(FilesystemStore):
        def create(self, key, data):
            self.put(key, data)
            return True

    store = Careless(folder_storage)
    with pytest.raises(errors.Superseded), core.init(checkpoint_storage=store, run="job") as stale:
        make_run(store, [1], resume="take_over")
        save(stale, 2)
    assert "ignores create-only writes" in caplog.text and saved_steps(store) == [1]


@pytest.mark.slow
def test_a_snapshot_gives_the_same_state_as_a_full_replay_and_may_be_damaged(folder_storage):
    for attempt in range(3):
        with core.init(checkpoint_storage=folder_storage, run="job", keep=core.Keep(every=2)) as ctx:
            restore(ctx)
            for step in range(attempt * 8, attempt * 8 + 8):
                save(ctx, step)
                ctx.train.report_validation_metrics(step, {"loss": float("inf")})
    store = FilesystemStore(folder_storage)
    from_snapshot = vars(RunLog(store, "job").state)
    snapshot = store.local_path(".det-lite/runs/job/snapshot.json")
    snapshot.write_bytes(snapshot.read_bytes()[:-9])
    assert vars(RunLog(store, "job").state) == from_snapshot


def test_opening_a_run_of_10000_commits_takes_at_most_100_requests(folder_storage):
    class InMemory(FilesystemStore):
        """Keeps entries in memory, because syncing this many to disk is too slow for a test."""

        def __init__(self):
            super().__init__(folder_storage)
            self.objects, self.requests = {}, 0

        def put(self, key, data):
            self.requests += 1
            self.objects[key] = data

        def create(self, key, data):
            self.requests += 1
            return self.objects.setdefault(key, data) is data

        def get(self, key, start=0, end=None):
            self.requests += 1
            if key not in self.objects:
                raise errors.ObjectNotFound(key)
            return self.objects[key][start:end]

    store = InMemory()
    make_run(store, [])
    log = RunLog(store, "job")
    commit = {"type": "commit", "attempt": 1, "position": 0, "kind": "state", "size": 1, "validation": {}}
    for step in range(10_000):
        log.append(lambda state: {**commit, "uuid": f"id-{step}", "step": step, "steps_completed": step})  # noqa: B023

    store.requests = 0
    assert saved_steps(store) == list(range(10_000)) and store.requests <= 100
    store.requests = 0
    with core.init(checkpoint_storage=store, run="job"):
        assert store.requests <= 100


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: path.write_bytes(path.read_bytes().replace(b'"step":2', b'"step":3')),
        lambda path: path.write_bytes(b""),
        lambda path: path.unlink(),
    ],
    ids=["changed", "empty", "missing"],
)
def test_a_damaged_log_is_an_error_and_never_an_earlier_start(folder_storage, damage, caplog):
    make_run(folder_storage, [1, 2, 3])
    make_run(folder_storage, [1], name="sound")
    [path] = (p for p in entry_path(folder_storage, 0).parent.iterdir() if b'"step":2' in p.read_bytes())
    damage(path)
    (path.parent.with_name("log-copy") / path.name).unlink()
    with pytest.raises(errors.RecordCorrupt, match=re.escape(f"{path} is damaged")):
        resumed_step(folder_storage)
    assert [run.name for run in list_runs(folder_storage)] == ["job", "sound"]
    assert "Run 'job' is read from what is intact" in caplog.text


def test_a_newer_format_is_refused(folder_storage):
    make_run(folder_storage, [1])
    entry_path(folder_storage, 1).write_text(json.dumps({"format": 3, "anything": "else"}))
    with pytest.raises(errors.NewerFormat, match="Upgrade"):
        resumed_step(folder_storage)


def test_storage_that_cannot_be_read_is_never_a_fresh_start_or_a_fallback(folder_storage):
    _, newest = make_run(folder_storage, [1, 2])

    class Refusing(FilesystemStore):
        def get(self, key, start=0, end=None):
            if refused in key:
                raise errors.StorageError("access denied")
            return super().get(key, start, end)

    for refused in ("/log/", newest):  # noqa: B007
        with pytest.raises(errors.StorageError, match="access denied"):
            resumed_step(Refusing(folder_storage))
    assert resumed_step(folder_storage) == 2


def test_the_readers_view(folder_storage, tmp_path):
    with pytest.raises(errors.RunNotFound, match="no run 'job'"):
        open_run("job", folder_storage)
    assert list_runs(tmp_path / "nothing") == [] and not (tmp_path / "nothing").exists()
    [uuid] = make_run(folder_storage, [4], hparams={"lr": 0.1})
    run = open_run("job", folder_storage)
    make_run(folder_storage, [], name="another")
    make_run(folder_storage, [], hparams={"lr": 0.1})

    [checkpoint] = run.checkpoints()
    assert (checkpoint.uuid, checkpoint.metadata) == (uuid, {"steps_completed": 4})
    assert (checkpoint.download(tmp_path / "copy") / "step").read_text() == "4"
    assert [(attempt.number, attempt.resumed_from) for attempt in run.attempts] == [(1, None), (2, uuid)]
    assert [run.name for run in list_runs(folder_storage)] == ["job", "another"]
    with pytest.raises(errors.RunNotFound, match="experiment 'none'"):
        list_runs(folder_storage, experiment="none")


@pytest.mark.parametrize("lost", [range(3, 9), range(4)])
def test_a_long_gap_in_the_log_is_found_too(folder_storage, lost):
    make_run(folder_storage, range(1, 7))
    for number in lost:
        (path := entry_path(folder_storage, number)).unlink()
        (path.parent.with_name("log-copy") / path.name).unlink()
    with pytest.raises(errors.RecordCorrupt, match="is missing, though"):
        resumed_step(folder_storage)
