"""Any file of the record is damaged in any way. Readers, starts, `gc` and `repair` must then lose nothing."""

import contextlib
import itertools
import json
import pathlib
import random
import shutil
import subprocess
import sys
import uuid

import numpy as np
import pytest
import typer

from determined_lite import core, errors, list_runs, open_run
from determined_lite._internal.maintenance import gc, gc_plan
from determined_lite._internal.maintenance.gc_rules import GcOptions
from determined_lite._internal.maintenance.repair import plan_run
from determined_lite._internal.record import history, layout, output
from determined_lite._internal.record.manifest import read_manifest, write_manifest
from determined_lite._internal.record.run_log import RunLog
from determined_lite._internal.search import management, names
from determined_lite._internal.storage.locate import open_store
from determined_lite._internal.storage.stores.filesystem import FilesystemStore
from determined_lite.cli import _gc
from determined_lite.cli._query import show
from tests.search.support import begin
from tests.search.test_searchers import all_hparams
from tests.support.training import files_under, make_run, resumed_step, saved_steps

HOME = ".det-lite/runs/job"
FORMAT_1 = pathlib.Path(__file__).parents[1] / "release/format-1/storage"
LAST = 9
CURVE = [{"loss": 1 / step, "steps_completed": step} for step in range(1, LAST + 1)]

DAMAGE = {
    "truncated": lambda data, draw: data[: draw.randrange(1, len(data) - 1)],
    "empty": lambda data, draw: b"",
    "flipped": lambda data, draw: data[: (at := draw.randrange(12, len(data)))] + b"\xff" + data[at + 1 :],
    "zero-filled": lambda data, draw: bytes(len(data)),
    "missing": lambda data, draw: None,
}
FILES = {
    "entry": f"{HOME}/log/*",
    "copy": f"{HOME}/log-copy/*",
    "snapshot": f"{HOME}/snapshot.json",
    "manifest": ".det-lite/manifests/*",
    "metrics": f"{HOME}/attempts/*/metrics/*",
    "provenance": f"{HOME}/attempts/*/provenance.json",
    "heartbeat": f"{HOME}/attempts/*/heartbeat.json",
}


def harm(path, kind, draw):
    """Return the damaged bytes, or None if the file is gone."""
    data = DAMAGE[kind](path.read_bytes(), draw)
    path.unlink() if data is None else path.write_bytes(data)
    return data


def train(storage, until, *, unsaved=0):
    """Continue the run, and return the step from which it resumed."""
    state = {"w": np.zeros(1)}
    with core.init(checkpoint_storage=storage, run="job", hparams={"lr": 1}, keep=core.Keep(3)) as ctx:
        done = ctx.checkpoint.resume(state)
        assert state["w"][0] == done
        for step in range(done + 1, until + 1):
            ctx.train.report_training_metrics(step, {"loss": 1 / step})
            state["w"][0] = step
            ctx.checkpoint.save(state, step)
        for step in range(until + 1, until + unsaved + 1):
            ctx.train.report_training_metrics(step, {"loss": -1})
    return done


@pytest.fixture(autouse=True)
def short_lease(monkeypatch):
    """An attempt whose end is lost is watched for one lease."""
    monkeypatch.setenv("DET_LITE_LEASE_SECONDS", "0.2")


@pytest.fixture(scope="module")
def sample(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sample")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(history, "_CHUNK_BYTES", 1)
        patch.setenv("DET_LITE_LEASE_SECONDS", "0.05")
        for until in (4, 7, LAST):
            train(folder, until, unsaved=2 * (until < LAST))
    (folder / HOME / "attempts/3/heartbeat.json").write_bytes(history.codec.encode({"time": 1.0}))
    return folder


@pytest.fixture
def fresh(sample, tmp_path):
    def copy(source=sample):
        shutil.rmtree(tmp_path / "storage", ignore_errors=True)
        return shutil.copytree(source, tmp_path / "storage", copy_function=shutil.copyfile)

    return copy


def repair(storage, run="job"):
    plan = plan_run(open_store(storage), run)
    plan.carry_out()
    assert not plan_run(open_store(storage), run).steps
    return plan


def collect(storage):
    gc.carry_out(gc_plan.make_plan(open_store(storage), None, GcOptions()))


def lose(storage, numbers, home=HOME):
    for number, folder in itertools.product(numbers, ("log", "log-copy")):
        (storage / home / folder / f"{number:010d}.json").unlink(missing_ok=True)


@pytest.mark.parametrize("file", FILES)
def test_one_damaged_file_needs_no_person_and_loses_no_step(fresh, caplog, file):
    draw = random.Random(file)
    for kind, repairs_first in zip(DAMAGE, itertools.cycle(draw.sample([True, False], 2))):
        storage = fresh()
        path = draw.choice(sorted(storage.glob(FILES[file])))
        if file == "manifest":
            path = path.with_stem(open_run("job", storage).checkpoints()[-1].uuid)
        damaged = harm(path, kind, draw)

        caplog.clear()
        rows = open_run("job", storage).metrics()
        assert rows == CURVE or (file == "metrics" and "are missing" in caplog.text)
        assert len(rows) >= LAST - 3 and all(row in CURVE for row in rows)
        show.show("job", str(storage))
        collect(storage)
        if repairs_first:
            repair(storage)
        assert train(storage, LAST) == LAST
        assert damaged is None or not repairs_first or damaged in files_under(storage).values()


def test_an_unfinished_save_whose_intent_is_lost_is_still_removed(fresh):
    storage = fresh()
    store, unfinished = open_store(storage), str(uuid.uuid4())
    model = read_manifest(store, open_run("job", storage).checkpoints()[-1].uuid)
    write_manifest(store, model._replace(uuid=unfinished, stage="writing", files=[]))
    store.put(f"{unfinished}/rank-0.json", b"half")
    lose(storage, [3])
    (storage / HOME / "snapshot.json").unlink()
    repair(storage)
    collect(storage)
    assert not (storage / unfinished).exists() and saved_steps(storage)[-3:] == [7, 8, 9]


@pytest.mark.parametrize("ending", ["delete", "abandon"])
def test_a_logged_removal_is_finished_although_the_saves_own_entries_are_lost(fresh, ending):
    storage = fresh()
    store, doomed = open_store(storage), str(uuid.uuid4())
    log = RunLog(store, "job")
    first, model = log.length, [*log.state.checkpoints.values()][-1]
    write_manifest(store, read_manifest(store, model.uuid)._replace(uuid=doomed))
    shutil.copytree(storage / model.uuid, storage / doomed)
    log.append(lambda _: {"type": "intent", "attempt": model.attempt, "uuid": doomed})
    if ending == "delete":
        fields = {name: getattr(model, name) for name in model._fields if name not in model._field_defaults}
        log.append(lambda _: {**fields, "type": "commit", "uuid": doomed})
    log.append(lambda _: {"type": ending, "uuids": [doomed]})
    lose(storage, range(first, log.length - 1))
    (storage / HOME / "snapshot.json").unlink()
    repair(storage)
    collect(storage)
    assert not (storage / doomed).exists() and saved_steps(storage) == [7, 8, 9]


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.slow
def test_entries_lost_with_their_copies_never_set_the_run_back(fresh, caplog, seed):
    draw = random.Random(seed)
    for _ in range(12):
        storage = fresh()
        length = len([*storage.glob(FILES["entry"])])
        first = draw.choice([0, draw.randrange(length)])
        end = draw.choice([first + 1, draw.randint(first + 1, length), length])
        for number, folder in itertools.product(range(first, end), ("log", "log-copy")):
            harm(storage / HOME / folder / f"{number:010d}.json", draw.choice([*DAMAGE]), draw)
        if draw.random() < 0.7:
            (storage / HOME / "snapshot.json").unlink()
        if end == length and not (storage / HOME / f"log/{first:010d}.json").exists():
            (storage / HOME / f"log-copy/{first:010d}.json").write_bytes(b"")  # Something must show the loss.

        collect(storage)
        case = first, end
        assert saved_steps(storage)[-3:] == [7, 8, 9], case
        assert open_run("job", storage).metrics() == CURVE, case
        try:
            assert train(storage, LAST) == LAST, case
        except errors.RecordCorrupt as error:
            assert f"det-lite repair job --storage {storage}" in str(error)
        repair(storage)
        (storage / HOME / "snapshot.json").unlink(missing_ok=True)
        caplog.clear()
        assert train(storage, LAST) == LAST and "damaged" not in caplog.text, case
        assert open_run("job", storage).metrics() == CURVE, case


@pytest.mark.parametrize("lost", [range(3), range(5, 9), range(20, 99), range(30, 99)])
def test_a_start_restores_missing_entries_from_their_copies(fresh, caplog, lost):
    storage = fresh()
    (storage / HOME / "snapshot.json").unlink()
    whole = files_under(storage / HOME / "log")
    for number in lost:
        (storage / HOME / f"log/{number:010d}.json").unlink(missing_ok=True)
    assert train(storage, LAST) == LAST and "Repaired" in caplog.text
    assert whole.items() <= files_under(storage / HOME / "log").items()


@pytest.mark.parametrize("gone", [["log"], ["log", "log-copy"], ["log", "log-copy", "attempts"]])
@pytest.mark.parametrize("any_storage", ["folder", "moto"], indirect=True)
def test_a_run_whose_log_is_gone_is_not_taken_for_a_new_one(any_storage, gone, caplog):
    make_run(any_storage, [1, 2], hparams={"lr": 1})
    store = open_store(any_storage)
    for folder in gone:
        store.delete_tree(f"{HOME}/{folder}")
    if "attempts" not in gone:
        with pytest.raises(errors.RecordCorrupt, match="det-lite repair job"):
            resumed_step(any_storage)
        assert [run.hparams for run in list_runs(any_storage)] == [{"lr": 1}] and "is intact" in caplog.text
    collect(any_storage)
    repair(any_storage)
    make_run(any_storage, [3], hparams={"lr": 1})
    assert saved_steps(any_storage) == [1, 2, 3]
    with pytest.raises(errors.HparamsChanged):
        make_run(any_storage, [], hparams={"lr": 2})


@pytest.mark.parametrize("launcher", [[], ["-m", "determined_lite", "run", "--", sys.executable]])
def test_an_unnamed_run_whose_log_is_gone_is_continued_after_its_repair(tmp_path, launcher):
    storage, script = tmp_path / "storage", tmp_path / "train.py"
    script.write_text(
        "from determined_lite import core\n"
        f"with core.init(checkpoint_storage={str(storage)!r}) as ctx:\n"
        "    print('step', step := ctx.checkpoint.resume({'n': [0]}))\n"
        "    ctx.checkpoint.save({'n': [0]}, step + 1)\n"
        "    assert step\n"
    )

    def start(*launcher):
        return subprocess.run(
            [sys.executable, *launcher, script], capture_output=True, text=True, cwd=tmp_path
        )

    start(*(launcher and [*launcher[:3], "--max-restarts", "0", *launcher[3:]]))
    [home] = (storage / ".det-lite/runs").iterdir()
    (index := storage / ".det-lite/index" / layout.command_prefix(home.name)).mkdir(
        parents=True, exist_ok=True
    )
    (index / "summaries.json").write_bytes(bytes(40))
    shutil.rmtree(home / "log")
    shutil.rmtree(home / "log-copy")
    assert f"det-lite repair {home.name}" in (refused := start(*launcher)).stderr + refused.stdout
    repair(storage, home.name)
    assert "step 1" in start(*launcher).stdout and len(list_runs(storage)) == 1


@pytest.mark.slow
def test_a_repair_can_be_killed_at_any_write_and_run_again(fresh):
    class Killed(BaseException):
        pass

    class Dying(FilesystemStore):
        def put(self, key, data):
            self.write(super().put, key, data)

        def create(self, key, data):
            return self.write(super().create, key, data)

        def delete(self, key):
            self.write(super().delete, key)

        def write(self, call, *arguments):
            if next(writes) == fatal:
                raise Killed
            return call(*arguments)

    for fatal in itertools.count():
        storage, writes, draw = fresh(), itertools.count(), random.Random(0)
        newest = open_run("job", storage).checkpoints()[0].uuid
        lose(storage, [0])
        paths = ["snapshot.json", "log/0000000002.json", "log-copy/0000000002.json", "log/0000000009.json"]
        damaged = [harm(storage / HOME / path, "truncated", draw) for path in paths]
        damaged.append(harm(storage / f".det-lite/manifests/{newest}.json", "flipped", draw))
        with contextlib.suppress(Killed):
            plan_run(Dying(storage), "job").carry_out()
        assert saved_steps(storage) == [7, 8, 9]
        repair(storage)
        assert set(damaged) <= set(files_under(storage / HOME / "damaged").values())
        assert train(storage, LAST) == LAST and open_run("job", storage).metrics() == CURVE
        if next(writes) <= fatal:
            break
    assert fatal > 10


def test_the_command_shows_its_plan_and_refuses_a_live_run(folder_storage, monkeypatch, capsys):
    monkeypatch.setenv("DET_LITE_LEASE_SECONDS", "3")
    entry = pathlib.Path(folder_storage, HOME, "log/0000000000.json")
    with core.init(checkpoint_storage=folder_storage, run="job"):
        entry.write_bytes(b"")
        with pytest.raises(typer.Exit):
            _gc.repair("job", folder_storage)
        assert "restore it from its copy" in capsys.readouterr().out
        with pytest.raises(errors.RunInUse):
            _gc.repair("job", folder_storage, yes=True)
        assert entry.read_bytes() == b""
    capsys.readouterr()
    _gc.repair("job", folder_storage, yes=True, as_json=True)
    assert json.loads(capsys.readouterr().out)["repaired"] and entry.read_bytes()
    with pytest.raises(errors.RunNotFound):
        _gc.repair("other", folder_storage)


@pytest.mark.slow
def test_each_entry_of_a_first_release_run_can_be_lost(fresh):
    def facts(storage):
        run = open_run("train", storage)
        return [each.uuid for each in run.checkpoints()], run.metrics(), run.hparams

    for lost in [*([number] for number in range(20)), range(20), range(10), range(10, 20)]:
        storage = fresh(FORMAT_1)
        lose(storage, lost, ".det-lite/runs/train")
        collect(storage)
        assert facts(storage) == facts(FORMAT_1), lost
        repair(storage, "train")
        assert facts(storage) == facts(FORMAT_1), lost


@pytest.mark.parametrize("from_end", [1, 9])
def test_a_start_goes_on_where_the_snapshot_covers_a_lost_entry(fresh, caplog, from_end):
    storage = fresh()
    lose(storage, [json.loads((storage / HOME / "snapshot.json").read_text())["body"]["length"] - from_end])
    assert train(storage, LAST) == LAST and "The snapshot covers it" in caplog.text
    assert not repair(storage).notes and not any(
        each.pinned for each in open_run("job", storage).checkpoints()
    )


def test_a_file_checkpoint_gets_its_manifest_back_from_the_command(folder_storage):
    [uuid] = make_run(folder_storage, [1])
    open_store(folder_storage).put(f".det-lite/manifests/{uuid}.json", b"")
    with pytest.raises(errors.CheckpointCorrupt, match="det-lite repair job"):
        resumed_step(folder_storage)
    assert "not verified" in repair(folder_storage).notes[0]
    assert resumed_step(folder_storage) == 1


@pytest.mark.parametrize("kind", ["truncated", "empty", "zero-filled", "missing"])
def test_output_goes_on_after_a_damaged_chunk(fresh, caplog, kind):
    store, buffer = open_store(storage := fresh()), output.OutputBuffer()
    buffer.add(b"a" * output.CHUNK + b"b" * output.CHUNK + b"end")
    output.OutputWriter(store, "job", 1, 0).close(buffer)
    harm(storage / HOME / "attempts/1/output/0/00000000.txt", kind, random.Random(0))
    text = b"".join(output.OutputReader(store, "job", 1).read())
    assert text.lstrip(b"a") == b"b" * output.CHUNK + b"end" and "00000000.txt is damaged" in caplog.text
    assert "00000000.txt" in repair(storage).notes[0]


@pytest.mark.parametrize("kind", DAMAGE)
@pytest.mark.parametrize("name", ["00000000.txt", "00000001.txt"])
def test_any_change_to_stored_output_is_named(tmp_path, caplog, name, kind):
    store, buffer = open_store(tmp_path), output.OutputBuffer()
    buffer.add(b"a" * (output.CHUNK + 100))
    output.OutputWriter(store, "job", 1, 0).close(buffer)
    assert output.damaged_chunks(store, "job", 1, 0) == []
    harm(tmp_path / (key := f"{HOME}/attempts/1/output/0/{name}"), kind, random.Random(0))
    assert b"".join(output.OutputReader(store, "job", 1).read()) and f"{key} is damaged" in caplog.text
    assert output.damaged_chunks(store, "job", 1, 0) == [key]


@pytest.mark.parametrize("folders", [["log"], ["log", "log-copy"]])
def test_a_search_goes_on_after_damage_to_its_log(tmp_path, folders):
    searcher, draw = {"name": "random", "max_trials": 3}, random.Random(0)
    for number, kind in enumerate(DAMAGE, 1):
        (folder := tmp_path / kind).mkdir()
        all_hparams(experiment := begin(folder, searcher))
        store = experiment.store
        for name in folders:
            harm(store.local_path(f"{names.prefix('exp')}/{name}/{number:010d}.json"), kind, draw)
        if len(folders) > 1:
            with pytest.raises(errors.RecordCorrupt, match="det-lite repair --experiment exp"):
                begin(folder, searcher)
            with contextlib.suppress(errors.RunInUse):  # A trial whose end is lost is held by this process.
                _gc.repair(None, store.url, "exp", yes=True)
                assert begin(folder, searcher).state.created == 3
        else:
            assert begin(folder, searcher).state.is_over
            assert management.StoredExperiment(store, "exp").state.ended["completed"] == 3


def test_a_healthy_start_reads_one_copy_and_writes_one(fresh):
    class Counting(FilesystemStore):
        def get(self, key, start=0, end=None):
            requests.append(key)
            return super().get(key, start, end)

        def put(self, key, data):
            requests.append(key)
            super().put(key, data)

    requests = []
    with core.init(checkpoint_storage=Counting(fresh()), run="job", hparams={"lr": 1}):
        assert len([key for key in requests if "/log-copy/" in key]) == 2
