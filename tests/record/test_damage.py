"""Logs that were edited, cut or copied."""

import pathlib
import shutil

import pytest

from determined_lite import core, errors
from determined_lite._internal.record.run_log import RunLog
from determined_lite._internal.storage.stores.filesystem import FilesystemStore
from tests.chaos import fuzzing
from tests.support.training import make_run, resumed_step, saved_steps


def home(storage, run="job"):
    return pathlib.Path(storage, ".det-lite/runs", run)


def change_entry(storage, entry_type, **fields):
    """Change fields of the last log entry of this type."""
    paths = sorted((home(storage) / "log").iterdir())
    path = [path for path in paths if fuzzing.body_of(path)["type"] == entry_type][-1]
    fuzzing.write_document(path, {**fuzzing.body_of(path), **fields})
    return path


@pytest.mark.parametrize(
    ("entry_type", "fields", "cause"),
    [
        ("commit", {"step": "2"}, "its step is '2'"),
        ("commit", {"attempt": 0}, "the run has no attempt 0"),
        ("attempt", {"holder": {}}, "its holder is {}"),
        ("attempt", {"about": {}}, "it lacks 'hparams'"),
        ("end", {"end": {"outcome": "done", "reason": None}}, "its end is"),
    ],
)
def test_a_wrong_field_is_damage_to_its_file(folder_storage, entry_type, fields, cause):
    make_run(folder_storage, [1, 2])
    path = change_entry(folder_storage, entry_type, **fields)
    with pytest.raises(errors.RecordCorrupt) as raised:
        resumed_step(folder_storage)
    assert f"{path} is damaged: {cause}" in str(raised.value)


def test_a_snapshot_of_another_log_is_ignored_and_one_beyond_the_log_is_refused(folder_storage):
    make_run(folder_storage, range(1, 18))
    make_run(folder_storage, range(101, 118), name="other")
    shutil.copy(home(folder_storage, "other") / "snapshot.json", home(folder_storage))
    assert saved_steps(folder_storage) == list(range(1, 18))

    for path in sorted((home(folder_storage, "other") / "log").iterdir())[20:]:
        path.unlink()
        (path.parent.with_name("log-copy") / path.name).unlink()
    with pytest.raises(errors.RecordCorrupt, match=r"missing, though snapshot\.json"):
        resumed_step(folder_storage, "other")


def test_a_copied_log_deletes_nothing_of_the_original(folder_storage, caplog):
    make_run(folder_storage, [1, 2, 3], name="original")
    shutil.copytree(home(folder_storage, "original"), home(folder_storage))
    make_run(folder_storage, [4], keep=core.Keep(latest=1))
    assert saved_steps(folder_storage) == [4] and "not this run's checkpoint" in caplog.text
    assert resumed_step(folder_storage, "original") == 3


def test_an_intent_cannot_have_an_unknown_folder_swept(folder_storage):
    make_run(folder_storage, [1])
    dataset = pathlib.Path(folder_storage, "dataset")
    dataset.mkdir()
    (dataset / "rows").write_text("precious")
    change_entry(folder_storage, "intent", uuid="dataset")
    assert resumed_step(folder_storage) == 1
    assert (dataset / "rows").exists() and not RunLog(FilesystemStore(folder_storage), "job").state.intents
