import contextlib
import os
import random
import signal
import subprocess
import sys

import psutil
import pytest

import determined_lite as det
from determined_lite import errors, hooks
from determined_lite._internal.hooks import attached
from determined_lite._internal.hooks.trackers.sync import upload_pending
from determined_lite._internal.record import trackers
from determined_lite._internal.record.run_log import RunLog
from determined_lite._internal.storage.locate import open_store
from tests.hooks.support import about, restore, save, sync, with_long_timeout
from tests.support.processes import Job, wait_until, write_script

# The first attempt reaches step 6 and saves at 3; the second goes from 4 to 8.
BOTH_ATTEMPTS = [(step, 1.0) for step in range(1, 7)] + [(step, 2.0) for step in range(4, 9)]


def train(ctx):
    for step in range(restore(ctx) + 1, 9):
        ctx.train.report_training_metrics(step, {"loss": float(ctx.info.attempt)})
        if step == 3:
            save(ctx, step)
        if step == 6 and ctx.info.attempt == 1:
            raise ZeroDivisionError
    ctx.train.report_validation_metrics(8, {"loss": 0.5})


def crash_and_resume(init, first, second):
    state = random.getstate()
    with (
        pytest.raises(ZeroDivisionError),
        init(hooks=[with_long_timeout(first)], hparams={"opt": {"lr": 1}}) as ctx,
    ):
        train(ctx)
    with init(
        hooks=[with_long_timeout(second)], hparams={"opt": {"lr": 2}}, allow_changed_hparams=True
    ) as ctx:
        train(ctx)
    assert random.getstate() == state


def losses(wandb, run_id):
    return [(row["steps_completed"], row["loss"]) for row in wandb.history(run_id) if "loss" in row]


def states(results):
    return [(result["attempt"], result["state"]) for result in results]


def test_wandb_online_is_one_run_that_drops_nothing(init, wandb, storage):
    crash_and_resume(init, hooks.WandB("p", "team", mode="online"), hooks.WandB(mode="online"))

    [(run_id, run)] = wandb.runs.items()
    assert (run["project"], run["entity"], run["displayName"]) == ("p", "team", "lm")
    assert losses(wandb, run_id) == BOTH_ATTEMPTS
    assert wandb.history(run_id)[-1]["validation/loss"] == 0.5
    assert wandb.config(run_id)["opt"] == {"lr": 2}
    # What define_metric() sent, by protobuf field: 1 is a name, 2 a pattern, 5 the axis's place from 1.
    defined = wandb.config(run_id)["_wandb"]["m"]
    assert {defined[each["5"] - 1]["1"] for each in defined if each.get("2") == "*"} == {"steps_completed"}
    assert run["exit_codes"] == [1, 0]
    assert about(storage)["links"]["W&B"] == {"url": f"{wandb.address}/team/p/runs/{run_id}", "id": run_id}
    assert trackers.resolve_run(open_store(storage), run_id) == "lm"
    assert sync() == []


@pytest.mark.slow
def test_wandb_offline_is_uploaded_in_order_and_once(init, wandb, storage, tmp_path, monkeypatch, caplog):
    for name, value in attached.environment([], offline=True).items():
        monkeypatch.setenv(name, value)
    crash_and_resume(init, hooks.WandB("p", id="old-run", mode="online"), hooks.WandB())
    assert wandb.runs == {}
    assert f"det-lite sync --storage {storage}" in caplog.text

    wandb.refusing = True
    assert states(sync(expect=1)) == [(1, "failed"), (2, "waiting")]
    wandb.refusing = False
    assert sync("--run", "another") == []

    # The terminal goes away when the first rows have arrived.
    with Job(tmp_path, "-m", "determined_lite", "sync") as job:
        meanwhile = []

        def hang_up():
            wandb.after_history = lambda: None
            os.killpg(job.process.pid, signal.SIGKILL)
            job.wait()
            meanwhile.extend(result.detail for result in upload_pending(open_store(storage)))

        wandb.after_history = hang_up
        wait_until(lambda: len(meanwhile) == 2, describe=lambda: job.output)
    assert meanwhile == ["another det-lite sync is uploading it", "an earlier attempt goes first"]
    wait_until(lambda: states(sync("--run", "old-run")) == [(2, "uploaded")])
    assert sync() == []
    assert losses(wandb, "old-run") == BOTH_ATTEMPTS


@pytest.mark.slow
def test_comet_continues_online_what_began_offline(init, comet, storage, tmp_path):
    elsewhere = tmp_path / "scratch"
    subprocess.run(["git", "init", "-q"], check=True)
    subprocess.run(["git", "remote", "add", "origin", "https://me:made-up@git.invalid/lm"], check=True)
    first = hooks.Comet("p", "team", mode="offline", dir=elsewhere)
    crash_and_resume(init, first, hooks.Comet(mode="online"))
    assert len(list(elsewhere.rglob("*.zip"))) == 1
    assert comet.values("loss") == BOTH_ATTEMPTS[6:]
    assert "made-up" not in repr(comet.requests)

    assert states(sync()) == [(1, "uploaded")]
    assert sync() == []
    assert sorted(comet.values("loss")) == sorted(BOTH_ATTEMPTS)
    assert comet.values("validation/loss") == [(8, 0.5)]
    [(key, made)] = comet.experiments.items()
    assert (made["projectName"], made["teamName"]) == ("p", "team")
    assert about(storage)["links"]["Comet"] == {"url": f"{comet.address}/view/{key}", "id": key}
    assert "'parameterName': 'opt.lr', 'parameterValue': 2" in str(comet.requests)


KILLED = """
    import sys
    from determined_lite import core, hooks

    with core.init(run="lm", hooks=[hooks.WandB(id="abc")]) as ctx:
        for step in range(1, 4):
            ctx.train.report_training_metrics(step, {"loss": 1.0})
        assert not {"wandb", "grpc", "comet_ml"} & set(sys.modules)
        input()
"""


@pytest.mark.parametrize("whole_machine", [False, True])
@pytest.mark.slow
def test_a_killed_attempt_loses_nothing_and_a_live_one_is_left_alone(wandb, storage, tmp_path, whole_machine):
    folder = storage / trackers.place("wandb", "abc") / "1"
    journal = folder / "journal.jsonl"
    watch = ("-m", "determined_lite", "sync", "--watch", "--interval", "0.2")
    with (
        Job(tmp_path, write_script(tmp_path / "train.py", KILLED)) as job,
        Job(tmp_path, *watch, env={"DET_LITE_LEASE_SECONDS": 1 if whole_machine else 60}) as watcher,
    ):
        wait_until(lambda: journal.exists() and "[3, " in journal.read_text(), describe=lambda: job.output)
        watcher.wait_for("lm, attempt 1, to W&B: waiting (it has not ended)")
        if whole_machine:
            wait_until(lambda: list(folder.rglob("*.wandb")))
            for process in psutil.Process(job.process.pid).children(recursive=True):
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
        job.send(signal.SIGKILL)
        job.wait()
        watcher.wait_for("lm, attempt 1, to W&B: uploaded")
        watcher.send(signal.SIGINT)
        watcher.wait()
        assert "Traceback" not in watcher.output
    assert losses(wandb, "abc") == [(1, 1.0), (2, 1.0), (3, 1.0)]
    assert wandb.runs["abc"]["exit_codes"] == [1]


@pytest.mark.parametrize(
    ("signum", "during_finish"), [(signal.SIGTERM, False), (signal.SIGKILL, False), (signal.SIGKILL, True)]
)
def test_the_end_of_wandbs_own_process_costs_no_value(init, wandb, signum, during_finish):
    hook = with_long_timeout(hooks.WandB(id="abc", mode="online"))
    with init(hooks=[hook]) as ctx:
        ctx.train.report_training_metrics(1, {"loss": 1.0})
        wait_until(lambda: "W&B" in hook.run.links and hook.run.links["W&B"].url)
        client = psutil.Process(hook._client._process.pid)
        [service] = client.children()
        client.terminate()  # Slurm signals every process of a job
        if during_finish:
            wandb.on_next_history = lambda: service.send_signal(signum)
        else:
            service.send_signal(signum)
            wait_until(lambda: not service.is_running() or service.status() == psutil.STATUS_ZOMBIE)
        ctx.train.report_training_metrics(2, {"loss": 2.0})
    assert losses(wandb, "abc") == [(1, 1.0), (2, 2.0)]
    assert wandb.runs["abc"]["exit_codes"][-1] == 0


@pytest.mark.slow
def test_what_the_service_refused_can_be_uploaded_later(init, wandb, monkeypatch, caplog):
    wandb.refusing = True
    with init(hooks=[with_long_timeout(hooks.WandB(id="abc", mode="online"))]) as ctx:
        wait_until(lambda: "W&B failed, and training goes on" in caplog.text)
        ctx.train.report_training_metrics(1, {"loss": 1.0})
    assert "det-lite sync" in caplog.text
    wandb.refusing = False
    monkeypatch.setenv("DET_LITE_LEASE_SECONDS", "1e-9")
    assert states(sync()) == [(1, "uploaded")]
    assert losses(wandb, "abc") == [(1, 1.0)]


def test_a_conflicting_id_or_project_is_an_error(init, storage, monkeypatch):
    with init():
        pass
    store = open_store(storage)
    trackers.adopt(RunLog(store, "lm"), "lm", "wandb", "abc", project="p")

    with pytest.raises(ValueError, match="logs to the W&B id 'abc', and cannot change to 'xyz'"):
        init(hooks=[hooks.WandB(id="xyz")])
    with pytest.raises(ValueError, match="project 'p', and cannot change to 'q'"):
        init(hooks=[hooks.WandB("q")])
    monkeypatch.setenv("WANDB_RUN_ID", "abc")
    with pytest.raises(ValueError, match="belongs to run 'lm'"):
        init(run="other", hooks=[hooks.WandB()])
    assert about(storage)["trackers"] == {"wandb": {"id": "abc", "project": "p"}}
    assert [(run.name, run.state) for run in det.list_runs(storage)] == [("lm", "completed")]

    assert [trackers.resolve_run(store, name) for name in ("abc", "xyz", "a b")] == ["lm", "xyz", "a b"]
    with init(run="abc"):
        pass
    assert trackers.resolve_run(store, "abc") == "abc"


@pytest.mark.parametrize(
    ("hook", "words"),
    [
        (lambda: hooks.WandB(id="../x"), "not a W&B id"),
        (lambda: hooks.WandB("a/b"), "refuses the project"),
        (lambda: hooks.WandB(mode="on"), "online, offline, disabled"),
        (lambda: hooks.WandB(mode="online"), "WANDB_API_KEY"),
        (lambda: hooks.Comet(id="short"), "32 to 50"),
        (lambda: hooks.Comet(mode="online"), "COMET_API_KEY"),
    ],
)
def test_configuration_errors_come_before_any_run(init, storage, hook, words):
    with pytest.raises(ValueError, match=words):
        init(hooks=[hook()])
    assert det.list_runs(storage) == []


def test_only_a_disabled_tracker_does_without_its_extra(init, storage, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(errors.MissingExtra, match=r"determined-lite\[wandb\]"):
        init(hooks=[hooks.WandB()])
    monkeypatch.setenv("WANDB_MODE", "disabled")
    with init(hooks=[hooks.WandB(), hooks.Comet(mode="disabled")]) as ctx:
        ctx.train.report_training_metrics(1, {"loss": 1})
    assert "trackers" not in about(storage)
    assert not os.path.exists(storage / ".det-lite/trackers")


@pytest.mark.slow
def test_an_id_that_is_used_again_in_a_new_storage_is_uploaded_again(init, wandb, tmp_path):
    for value, storage in enumerate([tmp_path / "old", tmp_path / "new"]):
        hook = with_long_timeout(hooks.WandB(id="abc", dir=tmp_path / "scratch"))
        with init(hooks=[hook], checkpoint_storage=storage) as ctx:
            ctx.train.report_training_metrics(1, {"loss": value})
        assert states(sync("--storage", storage)) == [(1, "uploaded")]
    assert losses(wandb, "abc") == [(1, 0), (1, 1)]


@pytest.mark.slow
def test_neither_an_outage_at_the_start_nor_a_full_disk_loses_the_attempt(
    init, wandb, storage, monkeypatch, caplog
):
    unsynced, folder = storage / trackers.UNSYNCED, storage / trackers.place("wandb", "abc") / "1"
    unsynced.parent.mkdir(parents=True)
    unsynced.touch()  # in the way of the note that says what to upload
    with init(hooks=[with_long_timeout(hooks.WandB(id="abc"))]) as ctx:
        wait_until(lambda: "WandB.on_start() raised" in caplog.text)
        unsynced.unlink()
        ctx.train.report_training_metrics(1, {"loss": 1.0})
    start, *rest = (folder / "journal.jsonl").read_text().splitlines(keepends=True)
    (folder / "journal.jsonl").write_text("".join([start, '["log", {"ro\n', *rest]))
    (folder / "finished").unlink()
    monkeypatch.setenv("DET_LITE_LEASE_SECONDS", "1e-9")
    assert states(sync()) == [(1, "uploaded")]
    assert losses(wandb, "abc") == [(1, 1.0)]


def test_offline_leaves_a_disabled_wandb_disabled(monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "disabled")
    assert attached.environment([], offline=True).get("WANDB_MODE", "disabled") == "disabled"
