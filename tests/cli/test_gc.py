import collections
import contextlib
import os
import pathlib
import pty
import shutil
import signal

import pytest

from determined_lite import core, errors, list_runs, open_run
from determined_lite._internal.checkpoint.catalog import Catalog
from determined_lite._internal.maintenance import gc, gc_plan
from determined_lite._internal.maintenance.gc_rules import GcOptions
from determined_lite._internal.record import layout
from determined_lite._internal.record.holder import Holder
from determined_lite._internal.record.run_log import RunLog
from determined_lite._internal.record.runs import heartbeat
from determined_lite._internal.storage.locate import open_store
from determined_lite._internal.storage.stores.filesystem import FilesystemStore
from tests.cli.support import as_json, det_lite, training
from tests.support.processes import Job, wait_until, write_script
from tests.support.training import files_under, make_run, restore, resumed_step, save, saved_steps

LATEST = GcOptions(core.Keep(latest=1))
REMOVE = GcOptions(remove=True)


def plan(options, names=("job",)):
    return gc_plan.make_plan(open_store(), names, options)


def folders(storage):
    return {path.name for path in pathlib.Path(storage).iterdir()} - {".det-lite", "local"}


def leave_temporary(storage, folder):
    path = pathlib.Path(storage, folder, ".det-lite-tmp-0123")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("half")
    os.utime(path, (0, 0))
    return path


def freeze(job):
    job.send(signal.SIGSTOP)
    os.waitpid(job.process.pid, os.WUNTRACED)  # Wait until all of its threads have stopped.
    wait_until(lambda: open_run("job").state == "lost")


def test_nothing_is_deleted_without_confirmation(storage):
    ids = make_run(storage, [1, 2, 3, 4, 5])
    det_lite("checkpoints", "pin", ids[0])
    before = files_under(pathlib.Path(storage))
    rules = ["gc", "--keep-latest", 1, "--keep-every", 4]
    size = sum(len(data) for path, data in before.items() if path.startswith((ids[1], ids[2])))

    def answering(answer, **options):
        keyboard, terminal = pty.openpty()
        with open(keyboard, "wb", 0) as keys, open(terminal) as stdin:
            keys.write(answer)
            return det_lite(*rules, stdin=stdin, **options)

    assert f"Deleting 2 items would free {size} B" in det_lite(*rules, "--dry-run", "--yes").stdout
    assert "--yes" in det_lite(*rules, expect=1).stderr
    answering(b"\n", expect=1)
    assert files_under(pathlib.Path(storage)) == before
    assert f"Freed {size} B" in answering(b"y\n").stdout
    assert saved_steps(storage) == [1, 4, 5] and folders(storage) == {ids[0], *ids[3:]}


def test_each_deletion_is_decided_again_and_none_is_added(storage):
    ids = make_run(storage, [1, 2, 3])
    made = plan(LATEST)
    Catalog(open_store()).pin(ids[0], "since")
    make_run(storage, [4])
    assert [item.step for item in gc.carry_out(made).deleted] == [2]
    assert saved_steps(storage) == [1, 3, 4]


def test_a_log_with_lost_entries_is_left_alone(storage):
    ids = make_run(storage, [1, 2, 3, 4, 5])
    for entry in sorted(pathlib.Path(storage, layout.run("job"), "log").iterdir())[6:10]:
        entry.unlink()
        (entry.parent.with_name("log-copy") / entry.name).unlink()
    assert "is missing" in det_lite("gc", "--keep-latest", 1, "--yes", expect=1).stderr
    assert folders(storage) == set(ids)


def test_a_misspelt_metric_deletes_nothing(storage):
    make_run(storage, [1, 2, 3])
    made = plan(GcOptions(core.Keep(latest=1, best=1, metric="los", smaller_is_better=True)))
    assert not made.items and "'los'" in made.notes[0]


def test_a_score_needs_its_direction(storage):
    with core.init(run="job") as ctx:
        for step, accuracy in enumerate([0.1, 0.9, 0.5, 0.6], 1):
            ctx.train.report_validation_metrics(step, {"accuracy": accuracy})
            save(ctx, step)
    rules = ["gc", "--keep-best", 1, "--metric", "accuracy", "--yes"]
    assert "--larger-is-better" in det_lite(*rules, expect=2).stderr
    assert saved_steps(storage) == [1, 2, 3, 4]
    det_lite(*rules, "--smaller-is-better")
    assert saved_steps(storage) == [1, 4]


def test_checkpoints_wait_for_late_scores_and_a_removed_run_pins_nothing(storage):
    first, *_ = make_run(storage, [1, 2, 3, 4, 5, 6])
    make_run(storage, [], "tuned", warm_start=first)
    with core.init(run="job") as ctx:
        for step, loss in enumerate([0.5, 0.1, 0.3], 1):
            ctx.train.report_validation_metrics(step, {"loss": loss})
    options = GcOptions(core.Keep(latest=1, best=1, metric="loss"))
    assert [item.step for item in plan(options).items] == [3] and "late" in plan(options).notes[0]
    gc.carry_out(plan(REMOVE, ["tuned"]))
    gc.carry_out(plan(options))
    assert saved_steps(storage) == [2, 4, 5, 6]


def test_a_killed_run_leaves_nothing_after_gc(storage, tmp_path):
    with training(tmp_path, "--hold-save", 20) as job:
        job.wait_for("saving")
    run = ".det-lite/runs/job"
    places = [f"{run}/log", f"{run}/attempts/1", ".det-lite/manifests", layout.tensorboard("job", "0")]
    temporaries = [leave_temporary(storage, place) for place in places]
    foreign = leave_temporary(storage, "not-ours")

    result = as_json("gc", "--yes")
    kinds = collections.Counter(item["kind"] for item in result["deleted"])
    assert kinds.pop("unfinished write") >= 4  # The kill may have left some of its own.
    assert kinds == {"unfinished save": 1}
    assert not any(path.exists() for path in temporaries) and foreign.exists()
    assert folders(storage) == {open_run("job").checkpoints()[0].uuid, "not-ours"}
    assert not plan(GcOptions(), None).items
    assert resumed_step(storage) == 10


def test_the_plan_points_out_a_save_that_lacks_only_its_commit(storage):
    [uuid] = make_run(storage, [1])
    for entry in sorted(pathlib.Path(storage, layout.run("job"), "log").iterdir())[2:]:
        entry.unlink()
        (entry.parent.with_name("log-copy") / entry.name).unlink()
    end = {"outcome": "failed", "reason": "the commit could not be written"}
    RunLog(open_store(), "job").append(lambda _: {"type": "end", "attempt": 1, "end": end})
    assert f"Save {uuid} of run 'job' was written whole" in det_lite("gc", "--dry-run").stdout


def test_a_live_run_keeps_its_save_its_writes_and_its_name(storage, tmp_path):
    with training(tmp_path, "--hold-save", 30) as job:
        job.wait_for("saving")
        places = [".det-lite/runs/job/log", ".det-lite/runs/job/attempts/1", ".det-lite/manifests"]
        temporaries = [leave_temporary(storage, place) for place in places]
        assert [item["step"] for item in as_json("gc", "--keep-latest", 1, "--yes")["deleted"]] == [10]
        assert "is running" in det_lite("gc", "--remove", "job", "--yes", expect=1).stderr
        job.release()
        assert job.wait() == 0, job.output
    assert all(path.exists() for path in temporaries)
    assert saved_steps(storage) == [20, 30] and resumed_step(storage) == 30


def test_the_save_of_a_frozen_attempt_is_fenced_before_it_is_swept(storage, tmp_path, monkeypatch):
    delete_tree = FilesystemStore.delete_tree

    def checked(store, prefix):
        assert prefix not in RunLog(store, "job").state.intents
        delete_tree(store, prefix)

    monkeypatch.setattr(FilesystemStore, "delete_tree", checked)
    with training(tmp_path, "--hold-save", 20, lease=0.4) as job:
        job.wait_for("saving")
        freeze(job)
        (swept,) = gc.carry_out(plan(GcOptions())).deleted
        assert swept.id not in folders(storage)
        job.send(signal.SIGCONT)
        job.release()
        assert job.wait() == 1 and "`det-lite gc` removed its files" in job.output
    assert resumed_step(storage) == 10

    # Another rank of the old attempt writes even later.
    open_store().put(f"{swept.id}/shard", b"late")
    assert [item.id for item in gc.carry_out(plan(GcOptions())).deleted] == [swept.id]
    assert len(folders(storage)) == 1


@pytest.mark.parametrize("options", [GcOptions(), REMOVE])
def test_an_attempt_that_only_seemed_lost_is_left_alone(storage, tmp_path, options):
    with training(tmp_path, "--hold-save", 20, lease=0.4) as job:
        job.wait_for("saving")
        freeze(job)
        made = plan(options)
        assert made.runs[0].ids(gc_plan.UNFINISHED_SAVE)
        job.send(signal.SIGCONT)
        wait_until(lambda: heartbeat.read_heartbeat(made.store, "job", 1) != made.runs[0].heartbeat)
        assert not [item for item in gc.carry_out(made).deleted if item.kind != gc_plan.TEMPORARY]
        job.release()
        assert job.wait() == 0, job.output
    assert saved_steps(storage) == [10, 20, 30]


@pytest.mark.parametrize(
    "any_storage", ["moto", pytest.param("minio", marks=pytest.mark.services)], indirect=True
)
def test_unfinished_multipart_uploads_are_counted_and_aborted(each_storage):
    make_run(each_storage, [1])
    store = open_store()
    log, uuid = RunLog(store, "job"), "0b0e7d1c-52f4-4c5e-9d55-3f1a2b3c4d5e"
    log.append(lambda state: {"type": "intent", "attempt": 1, "uuid": uuid})
    for _ in ("the crash", "a frozen writer that wakes"):
        store.begin_upload(f"{uuid}/weights").put_part(0, [b"x" * 1000])
        assert [(item.id, item.size) for item in gc.carry_out(plan(GcOptions())).deleted] == [(uuid, 1000)]
        assert not list(store.list_unfinished(uuid))


@pytest.mark.slow
def test_a_removed_run_leaves_only_its_log_and_frees_its_name(each_storage):
    with core.init(run="job", hparams={"lr": 1}) as ctx:
        ctx.train.report_training_metrics(1, {"old": 1})
        uuid = save(ctx, 1)
    make_run(each_storage, [7], "job2")
    assert not gc.carry_out(plan(REMOVE)).errors

    store = open_store()
    for prefix in (uuid, f"{layout.run('job')}/attempts", layout.tensorboard("job", "0")):
        assert not list(store.list(prefix))
    assert [run.name for run in list_runs()] == ["job2"]
    with core.init(run="job", hparams={"lr": 2}, resume="never") as ctx:
        assert (ctx.info.attempt, ctx.info.latest_checkpoint) == (1, None)
    assert open_run("job").metrics() == [] and resumed_step(each_storage, "job2") == 7


def test_a_removal_spares_what_others_have_pinned(storage):
    first, _ = make_run(storage, [1, 2])
    make_run(storage, [], "tuned", warm_start=first)
    assert "warm start of run tuned" in det_lite("gc", "--remove", "job", "--yes").stdout
    assert folders(storage) == {first} and not plan(GcOptions(), None).items
    assert "has been removed" in det_lite("show", "job", expect=1).stderr
    with pytest.raises(errors.RunExists, match="being removed"):
        resumed_step(storage)
    with core.init(run="tuned", warm_start=first) as ctx:
        assert restore(ctx) == 1

    det_lite("gc", "--remove", "job", "--ignore-pins", "--yes")
    assert not folders(storage) and resumed_step(storage) == 0


def test_a_pin_lapses_with_its_run_and_a_late_one_holds(storage):
    first, second = make_run(storage, [1, 2])
    make_run(storage, [], "tuned", warm_start=first)
    made = plan(REMOVE, ["job", "tuned"])
    make_run(storage, [], "late", warm_start=second)
    assert not gc.carry_out(made).errors
    assert folders(storage) == {second}


def test_a_run_that_started_again_since_the_plan_is_not_removed(storage):
    make_run(storage, [1])
    made = plan(REMOVE)
    make_run(storage, [])
    outcome = gc.carry_out(made)
    assert not outcome.deleted and "has changed" in outcome.errors[0]
    assert resumed_step(storage) == 1


def test_a_frozen_attempt_cannot_write_to_a_new_run_of_its_name(storage, tmp_path):
    with training(tmp_path, "--hold-save", 20, lease=0.4) as job:
        job.wait_for("saving")
        freeze(job)
        assert not gc.carry_out(plan(REMOVE)).errors
        with core.init(run="job") as ctx:
            job.send(signal.SIGCONT)
            job.release()
            assert job.wait() == 1 and "it has been removed" in job.output
            uuid = save(ctx, 1)
    assert open_run("job").state == "completed" and saved_steps(storage) == [1]
    gc.carry_out(plan(GcOptions()))
    assert folders(storage) == {uuid}


SLOW_COLLECTOR = """
    from determined_lite import cli
    from determined_lite._internal.storage.stores.filesystem import FilesystemStore

    def delete_tree(store, prefix, at_once=FilesystemStore.delete_tree):
        if prefix.endswith("/attempts"):
            input("about to delete")
        at_once(store, prefix)

    FilesystemStore.delete_tree = delete_tree
    cli.main()
"""


def test_a_name_stays_taken_while_any_collector_may_delete_its_folders(storage, tmp_path):
    make_run(storage, [1])
    command = [write_script(tmp_path / "slow.py", SLOW_COLLECTOR), "gc", "--remove", "job", "--yes"]
    with Job(tmp_path, *command, env={"DET_LITE_LEASE_SECONDS": 0.2}) as slow:
        slow.wait_for("about to delete")
        slow.send(signal.SIGSTOP)
        assert "seems suspended" in det_lite(*command[1:], expect=1).stderr
        with pytest.raises(errors.RunExists, match="being removed"):
            resumed_step(storage)
        slow.send(signal.SIGCONT)
        slow.release()
        assert slow.wait() == 0, slow.output
    assert resumed_step(storage) == 0


def test_a_silent_collector_elsewhere_keeps_the_name_taken_and_a_late_one_spares_the_next_run(storage):
    make_run(storage, [1])
    log = RunLog(open_store(), "job")
    elsewhere = Holder.current()._replace(pid_space="a machine that has died")._asdict()
    log.append(lambda _: {"type": "remove", "about": {}})
    log.append(lambda _: {"type": "clearing", "by": {"holder": elsewhere, "lease": 0.2}})
    late = plan(REMOVE)
    assert "--take-over" in det_lite("gc", "--yes", expect=1).stderr
    with pytest.raises(errors.RunExists, match="being removed"):
        resumed_step(storage)
    det_lite("gc", "--yes", "--take-over")
    with core.init(run="job") as ctx:
        ctx.train.report_training_metrics(1, {"new": 1})
        save(ctx, 1)
    before = files_under(pathlib.Path(storage))
    assert not gc.carry_out(late).errors
    assert files_under(pathlib.Path(storage)) == before


def test_what_a_copied_log_names_is_neither_deleted_nor_counted(storage):
    ids = make_run(storage, [1, 2])
    shutil.copytree(pathlib.Path(storage, layout.run("job")), pathlib.Path(storage, layout.run("copy")))
    result = as_json("gc", "copy", "--keep-latest", 1, "--yes")
    assert result["size"] == result["freed"] == 0 and ids[0] in result["notes"][0]
    assert folders(storage) == set(ids) and saved_steps(storage, "copy") == [2]


class Crash(BaseException):
    pass


class CrashingStore(FilesystemStore):
    def __init__(self, root, writes):
        super().__init__(root)
        self.writes = writes

    def __getattribute__(self, name):
        if name in ("put", "create", "delete", "delete_tree"):
            self.writes -= 1
            if self.writes < 0:
                raise Crash
        return super().__getattribute__(name)


@pytest.mark.slow
@pytest.mark.slow
def test_a_removal_that_crashes_anywhere_is_never_resumed_and_is_finished(tmp_path, monkeypatch):
    for writes in range(100):
        storage = str(tmp_path / str(writes))
        monkeypatch.setenv("DET_LITE_STORAGE", storage)
        make_run(storage, [1, 2])
        store = CrashingStore(storage, writes)
        with contextlib.suppress(Crash):
            gc.carry_out(gc_plan.make_plan(store, ["job"], REMOVE))
            break
        if writes == 0:
            assert resumed_step(storage) == 2
            continue
        if RunLog(open_store(), "job").state.removing is not None:
            with pytest.raises(errors.RunExists):
                resumed_step(storage)
        gc.carry_out(plan(GcOptions(), None))
        assert not folders(storage) and not pathlib.Path(storage, layout.attempt("job", 1)).exists()
        assert resumed_step(storage) == 0
    assert 8 < writes < 99
