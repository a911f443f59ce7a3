"""`det-lite copy`."""

import pathlib
import shutil

import pytest

from determined_lite import core, errors, open_experiment, open_run
from determined_lite._internal.record.log.copying import LogCopy
from determined_lite._internal.storage.locate import open_store
from determined_lite._internal.storage.stores.filesystem import FilesystemStore
from tests.cli.support import as_json, det_lite, search
from tests.course.support import column, train
from tests.support.processes import Job, wait_until
from tests.support.training import saved_steps


def objects(storage):
    store = open_store(storage)
    uuids = [name.removesuffix(".json") for name in store.list_names(".det-lite/manifests")]
    keys = (key for name in (".det-lite", "local", *uuids) for key, _ in store.list(name))
    return {key: store.get(key) for key in keys if not key.endswith("/") and "/probe-" not in key}


def interrupt_before_the_end(monkeypatch, *arguments):
    def fail(*_):
        raise errors.StorageError("The network is down.")

    with monkeypatch.context() as patch:
        patch.setattr(LogCopy, "publish", fail)
        det_lite("copy", *arguments, expect=1)


def test_a_copy_has_every_file_and_resumes_exactly(storage, any_storage, tmp_path):
    there, back = f"{any_storage}/there", str(tmp_path / "back")
    train(storage, "lm", 4)
    source = open_store(storage)
    source.put(".det-lite/runs/lm/unknown/kind.bin", b"x" * (9 << 20))
    source.put(".det-lite/runs/lm/attempts/1/unknown.bin", b"y")
    original = objects(storage)

    det_lite("copy", "lm", there)
    det_lite("copy", "lm", back, "--storage", there)

    assert objects(storage) == objects(there) == objects(back) == original
    assert " 0 B sent" in det_lite("copy", "lm", there).stdout
    assert train(there, "lm", 6) == train(storage, "lm", 6) == 4
    assert column(there, "lm") == column(storage, "lm")


def test_a_repeated_copy_catches_up_and_mends(storage, tmp_path):
    there, keep = str(tmp_path / "there"), core.Keep(latest=2)
    train(storage, "lm", 4, keep=keep)
    det_lite("copy", "lm", there)
    train(storage, "lm", 6, keep=keep)
    (tmp_path / "there" / open_run("lm", there).checkpoint(4).uuid / "rank-0.json").write_text("damaged")

    det_lite("copy", "lm", there)

    assert saved_steps(there, "lm") == [4, 6]
    assert objects(there) == objects(storage)


def test_a_destination_in_use_is_refused_and_stays_as_it_is(storage, tmp_path):
    other, continued = str(tmp_path / "other"), str(tmp_path / "continued")
    train(storage, "lm", 2)
    train(other, "lm", 2)
    det_lite("copy", "lm", continued)
    train(continued, "lm", 4)

    for destination, message in ((other, "is another one"), (continued, "has changed since it was copied")):
        before = objects(destination)
        assert message in det_lite("copy", "lm", destination, expect=1).stderr
        assert "no unfinished copy" in det_lite("copy", "lm", destination, "--cancel", expect=1).stderr
        assert objects(destination) == before
    assert "both" in det_lite("copy", "lm", storage, expect=2).stderr
    assert "no run 'ml'" in det_lite("copy", "ml", tmp_path / "none", expect=1).stderr
    assert not (tmp_path / "none").exists()


def test_a_run_can_be_moved_away_and_back(storage, tmp_path):
    there = str(tmp_path / "there")
    train(storage, "lm", 2)
    det_lite("copy", "lm", there)
    det_lite("gc", "lm", "--remove", "--yes")
    train(there, "lm", 4)

    det_lite("copy", "lm", storage, "--storage", there)
    det_lite("copy", "lm", tmp_path / "third")

    assert train(storage, "lm", 6) == train(str(tmp_path / "third"), "lm", 6) == train(there, "lm", 6) == 4
    assert column(storage, "lm") == column(there, "lm")


def test_an_unfinished_copy_is_never_taken_for_a_run_or_for_none(storage, tmp_path, monkeypatch):
    there = str(tmp_path / "there")
    train(storage, "lm", 2)
    train(there, "neighbour", 2)
    neighbour = objects(there)
    interrupt_before_the_end(monkeypatch, "lm", there)
    left = objects(there)

    with pytest.raises(errors.RunExists, match=r"unfinished copy.*det-lite copy"):
        train(there, "lm", 4)
    assert "neighbour" in det_lite("runs", "--storage", there).stdout
    for command in (["gc", "--yes"], ["repair", "lm", "--yes"]):
        assert "unfinished copy" in det_lite(*command, "--storage", there, expect=1).stderr
    assert objects(there) == left

    det_lite("copy", "lm", there, "--cancel")
    assert all(b'"deleted"' in data for key, data in objects(there).items() if key not in neighbour)
    assert train(there, "lm", 2) == 0


def test_damage_in_the_source_is_named_and_holds_up_nothing_else(storage, tmp_path):
    train(storage, "lm", 4)
    path = pathlib.Path(storage, open_run("lm").checkpoint(4).uuid, "rank-0.json")
    path.write_bytes(path.read_bytes()[::-1])
    pathlib.Path(storage, ".det-lite/runs/lm/log/0000000001.json").write_text("damaged")

    assert "rank-0.json" in det_lite("copy", "lm", tmp_path / "there", expect=1).stderr
    assert train(str(tmp_path / "there"), "lm", 4) == 2


def test_a_repaired_run_is_copied(storage, tmp_path):
    train(storage, "lm", 4)
    for folder in ("log", "log-copy"):
        pathlib.Path(storage, f".det-lite/runs/lm/{folder}/0000000001.json").unlink()
    det_lite("repair", "lm", "--yes")
    det_lite("copy", "lm", tmp_path / "there")
    assert train(str(tmp_path / "there"), "lm", 6) == 4


def test_a_destination_that_loses_bytes_is_noticed(storage, tmp_path, monkeypatch):
    train(storage, "lm", 2)
    put = FilesystemStore.put
    monkeypatch.setattr(
        FilesystemStore,
        "put",
        lambda store, key, data: put(store, key, data[: -1 if "/metrics/" in key else None]),
    )
    assert "differs from what was sent" in det_lite("copy", "lm", tmp_path / "there", expect=1).stderr


def test_a_run_is_copied_while_it_trains_and_deletes(storage, tmp_path, monkeypatch):
    there, state = str(tmp_path / "there"), {"model": {"step": 0}}
    with core.init(run="lm", keep=core.Keep(latest=1)) as ctx:

        def save():
            state["model"]["step"] += 1
            ctx.checkpoint.save(state, state["model"]["step"])
            ctx.checkpoint.wait()

        def reserve_and_save(*arguments, real=LogCopy.reserve, **options):
            real(*arguments, **options)
            if state["model"]["step"] < 3:
                old = pathlib.Path(storage, open_run("lm").checkpoint("latest").uuid)
                save()
                wait_until(lambda: not old.exists())

        save()
        monkeypatch.setattr(LogCopy, "reserve", reserve_and_save)
        det_lite("copy", "lm", there)
        assert saved_steps(there, "lm") == [3]
        save()
    det_lite("copy", "lm", there)
    assert saved_steps(there, "lm") == [4]


@pytest.mark.slow
def test_a_copy_and_a_trainer_that_race_for_a_name_never_mix(storage, tmp_path, monkeypatch):
    there = str(tmp_path / "there")
    train(storage, "lm", 2)
    det_lite("copy", "lm", there)
    train(storage, "lm", 4)

    def train_and_reserve(*arguments, real=LogCopy.reserve, **options):
        train(there, "lm", 6)
        real(*arguments, **options)

    monkeypatch.setattr(LogCopy, "reserve", train_and_reserve)
    assert "in use" in det_lite("copy", "lm", there, expect=1).stderr
    assert saved_steps(there, "lm") == [2, 4, 6]
    assert len(list(pathlib.Path(there).iterdir())) == 5  # The record, the event files and the checkpoints.


@pytest.mark.slow
def test_a_stopped_experiment_goes_on_in_its_copy(storage, tmp_path, monkeypatch):
    there = str(tmp_path / "there")
    with search(tmp_path, "--steps", 10, "--hold", 5) as worker:
        wait_until((tmp_path / "held-1").exists)
        det_lite("stop", "--experiment", "sweep")
        worker.wait()
    interrupt_before_the_end(monkeypatch, "sweep", there)
    det_lite("copy", "sweep", there, "--cancel")
    interrupt_before_the_end(monkeypatch, "sweep", there)

    assert "with 1 run" in det_lite("copy", "sweep", there).stdout
    shutil.rmtree(storage)
    (tmp_path / "go").touch()
    with search(tmp_path, "--steps", 10, "--hold", 5, env={"DET_LITE_STORAGE": there}) as worker:
        assert worker.wait() == 0, worker.output

    assert "attempt 2 begins after 5" in det_lite("logs", "sweep-trial-1", "--storage", there).stdout
    assert open_experiment("sweep", there).best_value == 0
    det_lite("copy", "sweep", storage, "--storage", there)
    assert len(as_json("runs")) == 2


@pytest.mark.slow
@pytest.mark.parametrize(("operation", "stride"), [("first", 1), ("update", 3)])
def test_a_crash_at_any_storage_operation_is_mended_by_the_same_command(storage, tmp_path, operation, stride):
    env = {"PYTHONPATH": pathlib.Path(__file__).parents[2]}
    with Job(tmp_path, "-m", "tests.results.crashing", storage, operation, stride, env=env) as job:
        assert job.wait(timeout=280) == 0, job.output[-3000:]
