"""What is stored in a log is read back as it was written, by this release and by older ones."""

import math
import random

import pytest

from determined_lite import core, errors, open_run
from determined_lite._internal.record.log import codec
from determined_lite._internal.record.log.append_log import SNAPSHOT_EVERY, Log
from determined_lite._internal.record.log.run_state import Commit
from determined_lite._internal.record.log.snapshot import SnapshotEncoder
from determined_lite._internal.record.run_log import RunLog
from determined_lite._internal.storage.stores.filesystem import FilesystemStore
from tests.record.test_log import Words
from tests.support.training import make_run, resumed_step, save

LOOKS_LIKE_NAN = {"$float": "nan"}


@pytest.mark.parametrize(
    "call",
    [
        lambda ctx: ctx.train.set_metadata(LOOKS_LIKE_NAN),
        lambda ctx: ctx.train.set_metadata({"deep": [LOOKS_LIKE_NAN]}),
        lambda ctx: ctx.train.report_validation_metrics(1, {"loss": LOOKS_LIKE_NAN}),
        lambda ctx: save(ctx, 2, note=LOOKS_LIKE_NAN),
    ],
)
def test_a_value_that_would_be_read_back_as_another_is_refused(folder_storage, call):
    with core.init(checkpoint_storage=folder_storage, run="job") as ctx:
        save(ctx, 1)
        with pytest.raises(ValueError, match="Use another key"):
            call(ctx)
        ctx.train.set_metadata({"$float": "no number", "real": math.inf})
    assert resumed_step(folder_storage) == 1
    assert open_run("job", folder_storage).metadata == {"$float": "no number", "real": math.inf}


def test_an_entry_that_the_replay_would_refuse_is_not_stored(folder_storage):
    make_run(folder_storage, [1])
    log = RunLog(FilesystemStore(folder_storage), "job")
    with pytest.raises(ValueError, match="was not stored"):
        log.update_about(lambda about: {"hparams": "no dict"})
    assert RunLog(FilesystemStore(folder_storage), "job").length == log.length
    assert resumed_step(folder_storage) == 1


def test_only_a_log_with_a_newer_type_of_entry_asks_for_an_upgrade(tmp_path, monkeypatch):
    store = FilesystemStore(tmp_path)
    with monkeypatch.context() as next_release:
        newer = codec.NEWEST_FORMAT + 1
        next_release.setattr(codec, "NEWEST_FORMAT", newer)
        for name, first in (("usual", "old"), ("novel", "new")):
            log = Log(store, name, Words, formats={"new": newer})
            for kind in (first, *["old"] * SNAPSHOT_EVERY):
                log.append(lambda _, kind=kind: {"type": kind, "word": kind})
    assert Log(store, "usual", Words).length == SNAPSHOT_EVERY + 1
    with pytest.raises(errors.NewerFormat, match="Upgrade"):
        Log(store, "novel", Words)


def test_a_paged_snapshot_is_the_plain_one():
    chance, encoder = random.Random(0), SnapshotEncoder()
    commits = []
    for length in range(40):
        commits += [
            Commit(f"id-{length}-{n}", 1, n, n, n, "state", 1, 0.0, {"loss": math.nan}) for n in range(20)
        ]
        index = chance.randrange(len(commits))
        commits[index : index + 1] = chance.choice([[], [commits[index]._replace(pins=("pin",))]])
        state = {"about": {"a": 1}, "checkpoints": commits, "empty": []}
        assert encoder.encode(length, state) == codec.encode({"length": length, "state": state})
