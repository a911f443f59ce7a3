import os
import signal
import threading
import time
import types

import numpy as np
import pytest

import determined_lite as det
from determined_lite import core, errors, hooks, testing
from determined_lite._internal.checkpoint.registry import RunRegistry
from determined_lite._internal.hooks import attached
from determined_lite._internal.hooks.mailbox import Mailbox
from tests.hooks.support import Recorder, about, restore, save, with_long_timeout
from tests.support.processes import wait_until
from tests.support.ranks import Ranks


def test_a_hook_hears_everything_in_order_on_its_own_thread(init):
    class Threads(hooks.Hook):
        def on_start(self, start):
            self.thread = threading.current_thread()

    heard, threads = with_long_timeout(Recorder()), Threads()
    before = set(threading.enumerate())
    with init(hooks=[heard, threads], hparams={"lr": 0.1, "api_key": "hunter2"}) as ctx:
        ctx.train.report_training_metrics(1, {"loss": np.float32(0.5)})
        ctx.train.report_progress(0.5, epoch=1, tokens=np.int64(4096))
        uuid = save(ctx, 1)
        ctx.alert("Spike", "see https://me:hunter2@host/x", "warn")

    assert " ".join(kind for kind, _ in heard.events) == "start metrics progress epoch checkpoint alert end"
    assert not heard.of("start")[0].resumed
    assert heard.of("metrics")[0][1:] == ("training", 1, {"loss": 0.5})
    assert heard.of("checkpoint")[0][1:] == (uuid, 1, {"steps_completed": 1})
    assert heard.of("alert")[0][1:] == ("Spike", "see https://********@host/x", "warn")
    [end] = heard.of("end")
    assert (end.outcome, end.error, end.at[1:]) == ("completed", None, (1, 0.5, 1, 4096))
    assert (heard.run.name, heard.run.attempt) == ("lm", 1)
    assert heard.run.hparams == {"lr": 0.1, "api_key": "********"}
    assert threads.thread is not threading.current_thread()
    assert set(threading.enumerate()) <= before


def test_a_resumed_attempt_says_so_and_repeats_no_epoch(init):
    heard = with_long_timeout(Recorder())
    with pytest.raises(KeyError), init(hooks=[heard]) as ctx:
        for epoch in (0, 0.5, 1, 1.5, 2.25):
            ctx.train.report_progress(0.1, epoch=epoch)
        uuid = save(ctx, 100)
        raise KeyError("gone")
    [end] = heard.of("end")
    assert (end.outcome, end.reason, type(end.error)) == ("failed", "KeyError: 'gone'", KeyError)
    assert 'raise KeyError("gone")' in end.traceback

    with init(hooks=[heard]) as ctx:
        for epoch in (2.5, 3):
            ctx.train.report_progress(0.1, epoch=epoch)
    start = heard.of("start")[1]
    assert (start.resumed, start.checkpoint, start.at.steps_completed) == (True, uuid, 100)
    assert [at.epoch for at in heard.of("epoch")] == [1, 2.25, 3]


def test_background_saves_and_searcher_progress_are_heard(init):
    heard = with_long_timeout(Recorder())
    with init(hooks=[heard], max_length={"batches": 8}) as ctx:
        for operation in ctx.searcher.operations():
            operation.report_progress(2)
            operation.report_completed(0.0)
        handle = ctx.checkpoint.save({"counts": [1, 2]}, 8)
    assert [at.progress for at in heard.of("progress")] == [0.25]
    assert [checkpoint.uuid for checkpoint in heard.of("checkpoint")] == [handle.uuid]
    assert heard.events[-1][0] == "end"


def test_a_checkpoint_that_is_not_committed_is_not_announced(init, monkeypatch):
    def refuse(*_):
        raise errors.StorageError("the bucket is away")

    heard = with_long_timeout(Recorder())
    monkeypatch.setattr(RunRegistry, "register", refuse)
    with pytest.raises(errors.StorageError), init(hooks=[heard]) as ctx:
        save(ctx, 1)
    assert [kind for kind, _ in heard.events] == ["start", "end"]


def test_hooks_that_hang_raise_or_meddle_harm_nothing(init, storage, caplog, monkeypatch):
    release = threading.Event()

    class Hanging(Recorder):
        exit_timeout = 0.2

        def on_start(self, start):
            release.wait()

    class Raising(hooks.Hook):
        def on_metrics(self, report):
            report.metrics["sizes"].clear()
            raise SystemExit("https://me:hunter2@tracker/")

    monkeypatch.setattr("determined_lite._internal.hooks.mailbox._MAX_ROUTINE_EVENTS", 5)
    heard, hanging = with_long_timeout(Recorder()), Hanging()
    with init(hooks=[hanging, with_long_timeout(Raising()), heard]) as ctx:
        assert not ctx.preempt.should_preempt()
        for step in range(1, 9):
            ctx.train.report_training_metrics(step, {"sizes": [step]})
            if step % 2 == 0:
                ctx.alert("wakes every hook")
                wait_until(lambda: len(heard.of("metrics")) == step)  # noqa: B023
        os.kill(os.getpid(), signal.SIGTERM)
        wait_until(ctx.preempt.should_preempt)
        uuid = save(ctx, 8)
    release.set()

    run = det.open_run("lm", storage)
    assert (run.state, run.checkpoints()[-1].uuid) == ("preempted", uuid)
    assert [row["sizes"] for row in run.metrics()] == [[step] for step in range(1, 9)]
    assert [report.metrics for report in heard.of("metrics")] == [{"sizes": [step]} for step in range(1, 9)]
    assert heard.of("end")[0].outcome == "preempted"
    assert caplog.text.count("Raising.on_metrics() raised") == 1
    assert "hunter2" not in caplog.text
    assert "Hanging hook cannot keep up" in caplog.text
    assert "Hanging hook did not finish within 0.2 s" in caplog.text
    wait_until(lambda: hanging.of("end"))


def test_a_slow_hook_skips_its_backlog_to_hear_the_end(init, caplog):
    class Slow(Recorder):
        exit_timeout = 1

        def on_metrics(self, report):
            time.sleep(0.05)

    slow = Slow()
    with init(hooks=[slow]) as ctx:
        for step in range(2000):
            ctx.train.report_training_metrics(step, {"loss": 1.0})
    wait_until(lambda: slow.of("end"), timeout=20)
    assert "Slow hook" in caplog.text


def test_one_slow_call_does_not_cost_a_quick_hook_its_backlog(monkeypatch):
    clock, called, release = [0], threading.Event(), threading.Event()

    class Delayed(Recorder):
        exit_timeout = 100

        def on_start(self, start):
            called.set()
            release.wait()

    monkeypatch.setattr(
        "determined_lite._internal.hooks.mailbox.time", types.SimpleNamespace(monotonic=lambda: clock[0])
    )
    hook, at = Delayed(), hooks.Position(0)
    mailbox = Mailbox(hook)
    mailbox.post("on_start", hooks.Start(at, None))
    called.wait()
    mailbox.post("on_alert", hooks.Alert(at, "NaN", None, "error"))
    mailbox.post_end(hooks.End(at, "failed"))
    clock[0] = 60
    release.set()
    mailbox.wait()
    assert [kind for kind, _ in hook.events] == ["alert", "end"]


def test_links_reach_other_hooks_and_the_record(init, storage, monkeypatch):
    class Publisher(hooks.Hook):
        def attach(self):
            self.run.publish("Dashboard", "https://dash/1?token=hunter2")

    monkeypatch.setenv("SLURM_JOB_ID", "77")
    heard = Recorder()
    with init(hooks=[heard, Publisher()]) as ctx:
        save(ctx, 1)
    assert heard.run.links == {
        "Slurm job": (None, "77"),
        "Dashboard": ("https://dash/1?token=********", None),
    }
    assert about(storage)["links"] == {"Dashboard": {"url": "https://dash/1?token=********", "id": None}}


def test_a_configuration_error_leaves_no_run(init, storage):
    with pytest.raises(ValueError, match="SLACK_WEBHOOK_URL"):
        init(hooks=[hooks.Slack()])
    for wrong, words in [([hooks.Slack], "the class Slack"), (["slack"], "a str"), (Recorder(), "a list")]:
        with pytest.raises(TypeError, match=words):
            init(hooks=wrong)
    assert det.list_runs(storage) == []


def test_an_error_from_attach_ends_the_attempt_cleanly(init, storage):
    class Unwilling(hooks.Hook):
        def attach(self):
            raise ValueError("not with this run")

    heard, before = with_long_timeout(Recorder()), set(threading.enumerate())
    with pytest.raises(ValueError, match="not with this run"):
        init(hooks=[heard, Unwilling()])
    assert set(threading.enumerate()) <= before
    assert heard.of("end")[0].outcome == det.open_run("lm", storage).state == "failed"
    with init() as ctx:
        assert restore(ctx) == 0


@pytest.mark.parametrize("wrong", [{"epoch": -1}, {"epoch": float("nan")}, {"epoch": "1"}, {"tokens": 1.5}])
def test_bad_epochs_and_tokens_are_refused(init, wrong):
    with init() as ctx, pytest.raises((TypeError, ValueError), match=next(iter(wrong))):
        ctx.train.report_progress(0.5, **wrong)


def test_launchers_attach_hooks_unless_the_script_has_its_own(init, slack, monkeypatch):
    for name, value in attached.environment(["slack:name=from the launcher,enabled=true"]).items():
        monkeypatch.setenv(name, value)
    with init():
        pass
    with init(hooks=[hooks.Slack("from the script")]):
        pass
    assert [message.split("`")[1] for message in slack.messages] == ["from the launcher", "from the script"]

    monkeypatch.setenv("DET_LITE_HOOKS", "none")
    with init(hooks=[hooks.Slack()]):
        pass
    assert len(slack.messages) == 2


@pytest.mark.parametrize(
    ("wrong", "words"),
    [
        (["slak"], "Did you mean 'slack'"),
        (["wandb:projekt=x"], "Did you mean 'project'"),
        (["wandb:lm"], "NAME:key=value"),
        (["slack:webhook_url=https://h/x"], "SLACK_WEBHOOK_URL"),
        (["beaker:update_interval=often"], "update_interval"),
        ({"slack": {"notifications": "some"}}, "end_only"),
        ({"comet": ["x"]}, "mapping"),
        ({"wandb": {"project": 7}}, "project"),
    ],
)
def test_a_launcher_refuses_a_wrong_hook(wrong, words):
    with pytest.raises(ValueError, match=words):
        attached.environment(wrong)


def test_hooks_work_alike_under_a_master(tmp_path):
    heard = with_long_timeout(Recorder())
    with testing.FakeMaster(tmp_path) as master:
        with pytest.raises(KeyError), master.task(), core.init(hooks=[heard]) as ctx:
            ctx.train.report_training_metrics(5, {"loss": 1.0})
            ctx.train.report_progress(0.5, epoch=1)
            uuid = save(ctx, 5)
            raise KeyError
        with master.task(), core.init(hooks=[heard]) as ctx:
            ctx.train.report_progress(0.6, epoch=1.2)
    kinds = " ".join(kind for kind, _ in heard.events)
    assert kinds == "start metrics progress epoch checkpoint end start progress end"
    assert [(start.checkpoint, start.at.steps_completed) for start in heard.of("start")] == [
        (None, None),
        (uuid, 5),
    ]
    assert [end.outcome for end in heard.of("end")] == ["failed", "completed"]


class Printing(hooks.Hook):
    def on_end(self, end):
        print(f"heard: {end.outcome}: {end.reason}", flush=True)


def fail_beside_the_chief(rank, chief_is_stuck):
    heard = Recorder()
    with core.init(run="lm", hooks=[Printing(), heard]) as ctx:
        ctx.distributed.allgather(None)
        if rank == 1:
            raise ZeroDivisionError("bad batch")
        if chief_is_stuck:
            wait_until(lambda: heard.of("end"))
        else:
            wait_until(lambda: ctx._interruptions.error)
        raise RuntimeError("Connection closed by peer")


@pytest.mark.parametrize("chief_is_stuck", [False, True])
def test_the_chiefs_hooks_hear_why_another_rank_failed(storage, chief_is_stuck):
    with Ranks(fail_beside_the_chief, 2, chief_is_stuck) as ranks:
        chief, other = ranks.wait()
    assert (
        chief.output.count("heard: failed: RankFailed: Rank 1 failed with ZeroDivisionError: bad batch") == 1
    )
    assert "heard" not in other.output
