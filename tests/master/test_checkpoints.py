"""Checkpoints, resuming and stopping under a master."""

import json
import os
import shutil
import signal
import stat

import pytest

from determined_lite import constants, core, errors, hooks, open_run
from determined_lite.exec import gc_checkpoints
from determined_lite.testing import FakeMaster, Ranks
from tests.support.processes import Job, wait_until, write_script
from tests.support.ranks import run_ranks


def store(ctx, step, text="weights"):
    with ctx.checkpoint.store_path({"steps_completed": step}) as (path, uuid):
        (path / "sub").mkdir()
        (path / "sub" / "optimizer").write_text("moments")
        (path / "weights").write_text(text)
    return uuid


def resumed(**arguments):
    state = {"values": []}
    with core.init(**arguments) as ctx:
        return ctx.checkpoint.resume(state), state["values"]


def save_steps(master, *steps):
    with master.task(), core.init() as ctx:
        return [ctx.checkpoint.save({"values": [step]}, step).uuid for step in steps]


def test_a_preempted_trial_continues_in_its_next_allocation(fake_master):
    def train():
        with fake_master.task(), core.init() as ctx:
            state = {"seen": []}
            for step in range(ctx.checkpoint.resume(state) + 1, 7):
                state["seen"].append(step)
                ctx.train.report_training_metrics(step, {"loss": 1 / step})
                if step == 3:
                    wait_until(ctx.preempt.should_preempt)
                if ctx.preempt.should_preempt() or step == 6:
                    ctx.checkpoint.save(state, step)
                    return ctx.info.attempt, state["seen"]

    fake_master.preempt_at(3)
    assert (train(), fake_master.acknowledged) == ((1, [1, 2, 3]), True)
    assert (train(), fake_master.acknowledged) == ((2, [1, 2, 3, 4, 5, 6]), False)
    assert [row["steps_completed"] for row in fake_master.metrics()] == [1, 2, 3, 4, 5, 6]
    assert list(fake_master.storage.glob("cluster-1/tensorboard/experiment/3/trial/7/*tfevents*"))


def test_a_request_made_before_the_start_is_heard_at_once_and_acknowledged_on_demand(fake_master):
    for acknowledge in (False, True):
        with fake_master.task():
            fake_master.preempt()
            with core.init() as ctx:
                assert ctx.preempt.should_preempt(auto_ack=False)
                if acknowledge:
                    ctx.preempt.acknowledge_preemption_signal()
        assert fake_master.acknowledged is acknowledge


def test_a_signal_leaves_the_trial_resumable(fake_master, tmp_path):
    script = """
        import time
        from determined_lite import core
        with core.init() as ctx:
            while not ctx.preempt.should_preempt():
                print("training")
                time.sleep(0.01)
            ctx.checkpoint.save({"values": [5]}, 5)
    """
    with Job(tmp_path, write_script(tmp_path / "train.py", script), env=fake_master.allocate()) as job:
        job.wait_for("training")
        job.send(signal.SIGTERM)
        assert job.wait() == 0, job.output
    assert fake_master.acknowledged
    with fake_master.task():
        assert resumed() == (5, [5])


def test_resume_passes_over_exports_and_damage_but_never_starts_over(fake_master, caplog):
    first, second = save_steps(fake_master, 1, 2)
    with fake_master.task(), core.init() as ctx:
        store(ctx, 3)
    with fake_master.task():
        assert resumed() == (2, [2])
    (fake_master.storage / second / "state.json").write_text("{}")
    with fake_master.task():
        assert resumed() == (1, [1])
    assert f"CHECKPOINT {second} IS DAMAGED" in caplog.text
    shutil.rmtree(fake_master.storage / first)
    with fake_master.task(), pytest.raises(errors.CheckpointCorrupt, match="Every checkpoint"):
        resumed()


def test_resume_needs_no_manifests_and_no_list_from_the_master(fake_master):
    save_steps(fake_master, 1, 2)
    shutil.rmtree(fake_master.storage / ".det-lite")
    fake_master.fail("/trials/7/checkpoints", 501)
    with fake_master.task():
        assert resumed() == (2, [2])


def test_a_process_restarted_inside_its_container_finds_its_newest_save(fake_master):
    save_steps(fake_master, 1)
    with fake_master.task():
        with core.init() as ctx:
            ctx.checkpoint.save({"values": [2]}, 2)
        assert resumed() == (2, [2])


def test_the_latest_checkpoint_is_the_newest_whole_one(fake_master):
    with fake_master.task(), core.init() as ctx:
        assert ctx.info.latest_checkpoint is None
        first, second = store(ctx, 1), store(ctx, 2)
    for damaged, expected in ((None, second), (second, first), (first, second)):
        if damaged:
            (fake_master.storage / damaged / "weights").write_text("WEIGHTS")
        with fake_master.task(), core.init() as ctx:
            assert ctx.info.latest_checkpoint == expected
            if damaged:
                with pytest.raises(errors.CheckpointCorrupt, match="weights"):
                    ctx.checkpoint.download(damaged, fake_master.folder / "copy")


@pytest.mark.parametrize("source", ["source_checkpoint_uuid", "source_trial_id", "argument"])
def test_a_warm_start_lasts_until_the_first_save(fake_master, tmp_path, source):
    (uuid,) = save_steps(fake_master, 50)
    config = {"checkpoint_storage": fake_master.config["checkpoint_storage"], "searcher": {}}
    arguments = {"warm_start": uuid} if source == "argument" else {}
    if not arguments:
        config["searcher"][source] = uuid if source.endswith("uuid") else 5
    with FakeMaster(tmp_path, config=config) as master:
        with master.task(), pytest.MonkeyPatch.context() as patch:
            if source == "source_trial_id":
                patch.setenv("DET_LATEST_CHECKPOINT", uuid)
            assert resumed(**arguments) == (0, [50])
            with core.init(**arguments) as ctx:
                assert ctx.info.latest_checkpoint == uuid
        save_steps(master, 1)
        with master.task():
            assert resumed(**arguments) == (1, [1])


def test_metadata_comes_from_the_master_and_always_has_a_step(fake_master):
    with fake_master.task(), core.init() as ctx:
        ctx.train.report_training_metrics(4, {"loss": 1})
        with ctx.checkpoint.store_path({"note": "old"}) as (_, uuid):
            pass
        fake_master.checkpoints[uuid]["metadata"]["note"] = "edited"
        assert ctx.checkpoint.get_metadata(uuid) == {"note": "edited", "steps_completed": 4}
        for call in (ctx.checkpoint.get_metadata, ctx.checkpoint.delete):
            with pytest.raises(errors.CheckpointNotFound):
                call("unknown")


def test_deleting_tells_the_master(fake_master):
    first, second = save_steps(fake_master, 1, 2)
    with fake_master.task(), core.init() as ctx:
        ctx.checkpoint.delete(second)
        ctx.checkpoint.delete(second)
        assert ctx.checkpoint.resume({"values": []}) == 1
    assert (fake_master.checkpoints[second]["state"], fake_master.latest_checkpoint) == (
        "STATE_DELETED",
        first,
    )
    assert not (fake_master.storage / second).exists()


def test_a_deletion_that_was_never_reported_to_the_master_is_skipped(fake_master):
    first, second = save_steps(fake_master, 1, 2)
    fake_master.fail("/checkpoints", 403)
    with fake_master.task(), core.init() as ctx, pytest.raises(errors.Error, match="403"):
        ctx.checkpoint.delete(second)
    assert fake_master.latest_checkpoint == second
    with fake_master.task(), core.init() as ctx:
        assert (ctx.info.latest_checkpoint, ctx.checkpoint.resume({"values": []})) == (first, 1)


def test_what_the_clusters_own_gc_removed_is_not_taken_for_damage(fake_master):
    with fake_master.task(), core.init() as ctx:
        uuid = store(ctx, 1)
        shutil.rmtree(fake_master.storage / uuid / "sub")
        left = {"weights": "7", "metadata.json": "26"}
        fake_master.checkpoints[uuid].update(state="STATE_PARTIALLY_DELETED", resources=left)
        with ctx.checkpoint.restore_path(uuid) as path:
            assert (path / "weights").read_text() == "weights"
        fake_master.checkpoints[uuid].update(state="STATE_DELETED", resources={})
        with pytest.raises(errors.CheckpointNotFound, match="deleted by the master"):
            ctx.checkpoint.download(uuid, fake_master.folder / "copy")


def test_a_checkpoint_that_the_master_refuses_stays_in_storage(fake_master, caplog):
    fake_master.fail("/checkpoints", 403)
    with fake_master.task(), core.init() as ctx, pytest.raises(errors.Error, match="403"):
        store(ctx, 1)
    (weights,) = fake_master.storage.glob("*/weights")
    assert f"Checkpoint {weights.parent.name} is whole" in caplog.text


def test_storage_given_to_init_is_used_and_told_to_the_master(fake_master, moto_storage):
    with fake_master.task(), core.init(checkpoint_storage=moto_storage) as ctx:
        ctx.train.report_training_metrics(1, {"loss": 1})
        ctx.checkpoint.save({"values": [1]}, 1)
    assert fake_master.requests[0].body["checkpointStorage"]["type"] == "s3"
    assert [path.name for path in fake_master.storage.iterdir()] == ["cluster-1"]  # TensorBoard's files
    with fake_master.task():
        assert resumed(checkpoint_storage=moto_storage) == (1, [1])


def test_shared_fs_lies_under_the_mount_and_gc_reports_what_it_deleted(fake_master, tmp_path, monkeypatch):
    config = {"type": "shared_fs", "host_path": str(tmp_path / "on-the-host"), "storage_path": "runs"}
    fake_master.config["checkpoint_storage"] = config
    monkeypatch.setattr(constants, "SHARED_FS_CONTAINER_PATH", str(tmp_path / "mount"))
    with fake_master.task(), pytest.raises(errors.StorageError, match="would vanish"):
        core.init()
    (tmp_path / "mount").mkdir()
    with fake_master.task(), core.init() as ctx:
        uuid = store(ctx, 1)
    assert (tmp_path / "mount" / "runs" / uuid / "weights").exists()

    def collect(**files):
        arguments = []
        for flag, value in {"storage-config": config, "delete": [uuid, "never-known"], **files}.items():
            (tmp_path / flag).write_text(json.dumps(value))
            arguments += [f"--{flag}", str(tmp_path / flag)]
        with fake_master.task("CHECKPOINT_GC"):
            gc_checkpoints.main(arguments)
        return fake_master.checkpoints[uuid]["state"], set(fake_master.checkpoints[uuid]["resources"])

    assert collect(globs=["sub"]) == ("STATE_PARTIALLY_DELETED", {"weights", "metadata.json"})
    fake_master.fail("/checkpoints", 403)
    with pytest.raises(SystemExit, match="1"):
        collect()
    assert collect() == ("STATE_DELETED", set())
    assert not (tmp_path / "mount" / "runs" / uuid).exists()


def test_gc_of_tensorboards_alone_sends_nothing(fake_master, tmp_path):
    (config := tmp_path / "storage.json").write_text(json.dumps(fake_master.config["checkpoint_storage"]))
    fake_master.storage.mkdir()
    with fake_master.task("CHECKPOINT_GC"):
        gc_checkpoints.main(["--storage-config", str(config), "--delete-tensorboards", "--experiment-id=3"])
    assert fake_master.requests == []


@pytest.mark.parametrize("root_mode", [None, 0o1777, 0o770])
def test_the_first_user_of_a_shared_folder_shuts_out_no_other(fake_master, root_mode):
    root = fake_master.storage
    if root_mode:
        root.mkdir()
        root.chmod(root_mode)
    (uuid,) = save_steps(fake_master, 1)
    shared = ["", ".det-lite", ".det-lite/manifests", ".det-lite/runs", ".det-lite/trackers/wandb"]
    shared += ["cluster-1", "cluster-1/tensorboard/experiment"]
    assert {stat.S_IMODE((root / key).stat().st_mode) for key in shared} == {root_mode or 0o777}
    (ordinary := fake_master.folder / "ordinary").mkdir()
    assert (root / uuid).stat().st_mode == ordinary.stat().st_mode


def test_a_private_folder_stays_private(fake_master):
    fake_master.storage.mkdir(mode=0o700)
    save_steps(fake_master, 1)
    assert stat.S_IMODE(fake_master.storage.stat().st_mode) == 0o700


def test_the_master_decides_identity_and_retention(fake_master, caplog):
    fake_master.hparams = {"optimizer": {"lr": 0.1}}
    defaults = {"optimizer": {"lr": 1, "beta": 0.9}}
    with fake_master.task(), core.init(run="mine", keep=core.Keep(latest=1), hparams=defaults) as ctx:
        assert ctx.hparams == ctx.info.trial.hparams == {"optimizer": {"lr": 0.1, "beta": 0.9}}
        assert (ctx.info.run_name, ctx.info.trial.trial_seed) == ("trial-7", 42)
        uuids = [store(ctx, step) for step in (1, 2, 3)]
    assert all((fake_master.storage / uuid).exists() for uuid in uuids)
    assert [message.partition("Ignored: ")[2] for message in caplog.messages] == ["run, keep."]


@pytest.mark.parametrize("by_variable", [False, True])
def test_a_trial_refuses_a_fork_instead_of_starting_from_the_beginning(fake_master, by_variable):
    with fake_master.task(), pytest.MonkeyPatch.context() as patch:
        if by_variable:
            patch.setenv("DET_LITE_FORK", "lm@10")
        with pytest.raises(ValueError, match=r"does not work .* Continue Trial"):
            core.init(fork=None if by_variable else "lm@10")
    assert not fake_master.requests


def test_another_kind_of_task_is_preempted_and_keeps_its_own_record(fake_master):
    with fake_master.task("GENERIC"), core.init(run="mine") as ctx:
        assert (ctx.info.task_type, ctx.info.master_url) == ("GENERIC", fake_master.url)
        ctx.train.report_training_metrics(1, {"loss": 1})
        fake_master.preempt()
        wait_until(ctx.preempt.should_preempt)
        uuid = store(ctx, 1)
    assert fake_master.acknowledged
    assert all("/signals/" in request.path for request in fake_master.requests)
    assert open_run("mine").state == "preempted"
    assert os.path.isdir(os.path.join(os.environ["XDG_DATA_HOME"], "determined", uuid))


def test_hooks_receive_a_trials_events(fake_master):
    heard = []

    class Listener(hooks.Hook):
        def on_start(self, start):
            heard.append(("start", start.checkpoint))

        def on_metrics(self, report):
            heard.append(("metrics", report.metrics))

        def on_checkpoint(self, checkpoint):
            heard.append(("checkpoint", checkpoint.uuid))

        def on_end(self, end):
            heard.append(("end", end.outcome))

    (first,) = save_steps(fake_master, 1)
    with fake_master.task(), core.init(hooks=[Listener()]) as ctx:
        ctx.checkpoint.resume({"values": []})
        ctx.train.report_training_metrics(2, {"loss": 1})
        fake_master.preempt()
        wait_until(ctx.preempt.should_preempt)
        second = store(ctx, 2)
    assert heard == [("start", first), ("metrics", {"loss": 1}), ("checkpoint", second), ("end", "preempted")]


def disturb_rank_1(rank, mode, how):
    with core.init(preempt_mode=mode) as ctx:
        asks = rank == 0 or mode is not core.PreemptMode.ChiefOnly
        ctx.distributed.broadcast(asks and ctx.preempt.should_preempt())
        if rank == 1:
            if how == "fails":
                raise ValueError("a bad batch")
            wait_until(lambda: ctx.preempt._signals.graceful)
            os.kill(os.getpid(), signal.SIGTERM)
        wait_until(lambda: ctx.distributed.broadcast(asks and ctx.preempt.should_preempt()))
        ctx.checkpoint.save({"values": [rank]}, 1)


@pytest.mark.parametrize(
    ("mode", "how", "code"),
    [(core.PreemptMode.ChiefOnly, "is signalled", 0), (core.PreemptMode.WorkersAskChief, "fails", 1)],
)
def test_a_workers_signal_is_acknowledged_and_its_failure_is_not(fake_master, mode, how, code):
    with Ranks(disturb_rank_1, 2, mode, how, env=fake_master.allocate(slots=2)) as job:
        assert [outcome.exit_code for outcome in job.wait()] == [code, code], job.output()
    assert (fake_master.acknowledged, len(fake_master.checkpoints)) == (code == 0, 1 - code)


def train_on_ranks(rank, mode):
    with core.init(preempt_mode=mode) as ctx:
        state = {"mine": [rank]}
        step = ctx.checkpoint.resume(state) + 1
        latest = ctx.info.latest_checkpoint
        state["mine"].append(step)
        ctx.train.report_training_metrics(step, {"loss": rank})
        ctx.train.report_metrics("inference", step, {f"rows_{rank}": 10})
        wait_until(ctx.preempt.should_preempt)
        ctx.checkpoint.save(state, step)
        with ctx.checkpoint.store_path({"steps_completed": step}, shard=True) as (path, _):
            (path / f"part-{rank}").write_text("part")
    return state["mine"], latest


def test_ranks_stop_save_and_resume_together(fake_master):
    latest = None
    for step, mode in ((1, core.PreemptMode.WorkersAskChief), (2, core.PreemptMode.WorkersAskMaster)):
        fake_master.preempt_at(step)
        results = run_ranks(train_on_ranks, 2, mode, env=fake_master.allocate(slots=2))
        assert results == [([rank, *range(1, step + 1)], latest) for rank in (0, 1)]
        assert fake_master.acknowledged
        *_, latest = fake_master.checkpoints
    assert set(fake_master.checkpoints[latest]["resources"]) == {"part-0", "part-1", "metadata.json"}
    assert [row["loss"] for row in fake_master.metrics()] == [0, 0]
    assert fake_master.metrics("inference")[1] == {"rows_0": 10, "rows_1": 10, "steps_completed": 2}
    assert sum(request.path.endswith("ack_preemption") for request in fake_master.requests) == 2


def test_the_supervisors_stop_file_is_heard_in_a_task_too(fake_master, tmp_path, monkeypatch):
    monkeypatch.setenv("DET_LITE_STOP_FILE", str(tmp_path / "stop"))
    with fake_master.task(), core.init() as ctx:
        assert not ctx.preempt.should_preempt()
        (tmp_path / "stop").touch()
        wait_until(ctx.preempt.should_preempt)
    assert fake_master.acknowledged
