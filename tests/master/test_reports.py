"""Reports reach the master, in order, whatever the network does."""

import itertools
import json
import logging
import math
import sys
import threading

import pytest

from determined_lite import InvalidHP, core
from determined_lite._internal.backends.master import outbox
from determined_lite.common import api
from determined_lite.testing import FakeMaster
from tests.support.processes import wait_until


def steps(master, group="training"):
    return [row["steps_completed"] for row in master.metrics(group)]


def steps_set_aside(master):
    (kept,) = (master.storage / ".det-lite" / "unsent").iterdir()
    return [json.loads(line)["body"]["metrics"]["stepsCompleted"] for line in kept.read_text().splitlines()]


def store(ctx, metadata):
    with ctx.checkpoint.store_path(metadata) as (path, uuid):
        (path / "weights").write_text("w")
    return uuid


def test_reports_arrive_and_no_thread_is_left(fake_master):
    before = set(threading.enumerate())
    with fake_master.task(), core.init() as ctx:
        assert ctx.train.get_experiment_best_validation() is None
        ctx.train.report_training_metrics(1, {"loss": math.nan, "deep": {"x": [-math.inf]}})
        ctx.train.report_validation_metrics(1, {"loss": 0.25})
        assert ctx.train.get_experiment_best_validation() == 0.25
        ctx.train.set_status("reading https://user:hunter2@example.org/data")
        ctx.train.report_progress(0.5)
        ctx.train.set_metadata({"rows": 5})
        assert ctx.train.get_metadata() == {"rows": 5}
        ctx.alert("title", level="error")
        ctx.experimental.report_task_using_checkpoint("some-id")
        wait_until(lambda: any(r.query.get("timeout_seconds") == "60" for r in fake_master.requests))
    assert fake_master.metrics() == [{"loss": "NaN", "deep": {"x": ["-Infinity"]}, "steps_completed": 1}]
    assert fake_master.status == "reading https://********@example.org/data"
    assert fake_master.progress == 0.5
    assert fake_master.alerts == [{"title": "title", "description": "", "level": "LOG_LEVEL_ERROR"}]
    assert fake_master.sources[0]["checkpointUuid"] == "some-id"
    assert not fake_master.acknowledged
    assert [each for each in set(threading.enumerate()) - before if each.name.startswith("det-lite")] == []


def test_an_absent_master_stalls_nothing_and_loses_nothing(fake_master):
    with fake_master.task(), core.init() as ctx:
        with fake_master.away():
            for step in range(1, 1201):  # more than Determined's queue holds
                ctx.train.report_progress(step / 1200)
                if step % 6 == 0:
                    ctx.train.report_training_metrics(step, {"loss": step})
                assert not ctx.preempt.should_preempt()
            ctx.train.set_status("still training")
            ctx.alert("still here")
            assert fake_master.metrics() == []
        fake_master.preempt()
        wait_until(ctx.preempt.should_preempt)
    assert steps(fake_master) == list(range(6, 1201, 6))
    assert (fake_master.progress, fake_master.status) == (1, "still training")
    assert sum(request.path.endswith("/progress") for request in fake_master.requests) < 200


@pytest.mark.parametrize("status", [None, 429, 500, 502, 503])
@pytest.mark.parametrize("arrives", [False, True])
def test_every_call_is_retried_and_takes_effect_once(tmp_path, status, arrives, caplog):
    with FakeMaster(tmp_path, operations=[2]) as master, master.task():
        for end in ("/start", "/metrics", "/checkpoints", "/ack_preemption", "/completed_operation"):
            master.fail(end, status, arrives=arrives)
        with core.init() as ctx:
            for operation in ctx.searcher.operations():
                ctx.train.report_training_metrics(2, {"loss": 0.5})
                uuid = store(ctx, {"steps_completed": 2})
                operation.report_completed(0.5)
    assert master.metrics() == [{"loss": 0.5, "steps_completed": 2}]
    assert (list(master.checkpoints), master.searcher_metrics, master.acknowledged) == ([uuid], [0.5], True)
    assert [record.message for record in caplog.records if record.levelno >= logging.WARNING] == []


def test_a_master_that_never_answers_is_timed_out(fake_master, monkeypatch):
    monkeypatch.setenv("DET_LITE_MASTER_TIMEOUT", "0.1")
    with fake_master.task(), core.init() as ctx, pytest.MonkeyPatch.context() as patch:
        answer, released, asked = fake_master._run_metadata, threading.Event(), []

        def hang_once(request):
            asked.append(request)
            if len(asked) == 1:
                fake_master._changed.wait_for(released.is_set, 60)
            return answer(request)

        patch.setattr(fake_master, "_run_metadata", hang_once)
        assert ctx.train.get_metadata() == {}
        assert len(asked) > 1
        released.set()


def test_metrics_arrive_before_a_later_checkpoint(fake_master):
    fake_master.fail("/metrics", 503, times=2)
    with fake_master.task(), core.init() as ctx:
        for step in range(1, 21):
            ctx.train.report_training_metrics(step, {"loss": 1})
        ctx.train.report_validation_metrics(20, {"loss": 1})
        ctx.checkpoint.save({"values": [1]}, 20)
    posted = [request.path for request in fake_master.requests if request.method == "POST"]
    assert posted[-24:] == ["/trials/7/metrics"] * 23 + ["/checkpoints"]


def test_reports_that_never_arrive_are_kept_and_fail_the_run(fake_master, impatient):
    fake_master.fail("/metrics", 503, times=math.inf)
    with (
        pytest.raises(api.errors.MasterNotFoundException, match=r"2 report.*DET_LITE_MASTER_RETRY_SECONDS"),
        fake_master.task(),
        core.init() as ctx,
    ):
        ctx.train.report_training_metrics(1, {"loss": 0.5})
        uuid = store(ctx, {"steps_completed": 1})
        ctx.train.report_training_metrics(2, {"loss": 0.25})
    assert list(fake_master.checkpoints) == [uuid]
    (kept,) = (fake_master.storage / ".det-lite" / "unsent").iterdir()
    bodies = [json.loads(line)["body"] for line in kept.read_text().splitlines()]
    assert [body["metrics"]["metrics"]["avgMetrics"]["loss"] for body in bodies] == [0.5, 0.25]


def test_reports_outlast_an_outage_that_is_longer_than_the_retry_limit(fake_master, impatient):
    with fake_master.task(), core.init() as ctx:
        with fake_master.away():
            ctx.train.report_training_metrics(1, {"loss": 0.5})
            with pytest.raises(api.errors.MasterNotFoundException, match=r"cannot be reached.*Gave up"):
                ctx.train.get_metadata()
        wait_until(fake_master.metrics)


@pytest.mark.parametrize("status", [400, 403, 500])
def test_a_refused_report_is_raised_once_and_blocks_no_other(fake_master, monkeypatch, status):
    monkeypatch.setattr(outbox, "_STATUS_500_SECONDS", 0)
    fake_master.fail("/metrics", status)
    with fake_master.task(), core.init() as ctx:
        with fake_master._changed:  # The lock delays the master's answers until both are queued.
            ctx.train.report_training_metrics(1, {"loss": 1})
            ctx.train.report_training_metrics(2, {"loss": 1})
        wait_until(fake_master.metrics)
        with pytest.raises(
            api.errors.BadRequestException, match=f"POST /api/v1/trials/7/metrics with {status}"
        ):
            ctx.preempt.should_preempt()
        ctx.train.report_training_metrics(3, {"loss": 1})
    assert (steps(fake_master), steps_set_aside(fake_master)) == ([2, 3], [1])


def test_a_master_that_fails_every_report_does_not_hold_the_exit(fake_master, impatient, monkeypatch):
    monkeypatch.setattr(outbox, "_STATUS_500_SECONDS", 0.01)
    fake_master.fail("/metrics", 500, times=math.inf)
    with (
        pytest.raises(api.errors.MasterNotFoundException, match="have not reached the master"),
        fake_master.task(),
        core.init() as ctx,
        fake_master._changed,  # The lock delays the master's answers until all are queued.
    ):
        for step in range(200):
            ctx.train.report_training_metrics(step, {"loss": 1})
    assert steps_set_aside(fake_master) == list(range(200))


def test_optional_reports_that_always_fail_delay_the_others_only_once(fake_master, monkeypatch):
    monkeypatch.setattr(outbox, "_STATUS_500_SECONDS", 0.01)
    fake_master.fail("/webhooks/custom", 500, times=math.inf)
    with fake_master.task(), core.init() as ctx:
        for number in range(3):
            ctx.alert(str(number))
        ctx.train.report_training_metrics(1, {"loss": 1})
    tries = [request.body["data"]["title"] for request in fake_master.requests if "webhooks" in request.path]
    assert (tries, steps(fake_master)) == (["0", "0", "1", "2"], [1])


@pytest.mark.parametrize("path_end", ["/metrics", "/ack_preemption"])
def test_a_refusal_after_an_absence_is_not_taken_for_a_duplicate(fake_master, path_end):
    fake_master.fail(path_end, 503)
    fake_master.fail(path_end, 400)
    with fake_master.task(), pytest.raises(api.errors.APIException, match="400"), core.init() as ctx:
        ctx.train.report_training_metrics(1, {"loss": 1})
        ctx.preempt.acknowledge_preemption_signal()


def test_a_signal_in_the_middle_of_a_report_leaves_the_outbox_working(fake_master):
    def interrupt_at(line):
        lines = itertools.count()

        def trace(frame, event, _):
            if frame.f_code is not outbox.Outbox.post.__code__:
                return None
            if frame.f_lineno > reached[0]:  # not again where a `with` block is left
                reached[0] = frame.f_lineno
                if event == "line" and next(lines) == line:
                    raise KeyboardInterrupt
            return trace

        reached = [0]
        return trace

    with fake_master.task(), core.init() as ctx:
        for line in itertools.count():
            tracer = sys.gettrace()
            sys.settrace(interrupt_at(line))
            try:
                ctx.train.report_progress(0)
                break
            except KeyboardInterrupt:
                pass
            finally:
                sys.settrace(tracer)
            ctx.train.set_status(status := f"after line {line}")
            wait_until(lambda: fake_master.status == status)
            ctx._backend.flush()
    assert line > 4


def test_a_report_that_comes_too_late_says_so(fake_master, caplog):
    with fake_master.task(), core.init() as ctx:
        pass
    ctx.alert("finished")
    assert "/webhooks/custom is not sent" in caplog.text


def test_a_step_reported_twice_warns_once(fake_master, caplog):
    with fake_master.task(), core.init() as ctx:
        for loss in (1, 2, 3):
            ctx.train.report_training_metrics(1, {"loss": loss})
    assert fake_master.metrics() == [{"loss": 1, "steps_completed": 1}]
    assert caplog.text.count("keeps the first value") == 1


def test_a_refused_token_is_explained_and_never_shown(fake_master, caplog):
    caplog.set_level(logging.DEBUG)
    token = fake_master.token
    with fake_master.task():
        with pytest.raises(api.errors.UnauthenticatedException) as late, core.init() as ctx:
            shown = repr(ctx.info)
            fake_master.token = "another"
            ctx.train.report_training_metrics(1, {"loss": 1})
            wait_until(ctx.preempt.should_preempt)
        with pytest.raises(api.errors.UnauthenticatedException, match="DET_SESSION_TOKEN") as early:
            core.init()
    assert sum(request.path == "/runs/start" for request in fake_master.requests) == 2
    stored = "".join(path.read_text("latin-1") for path in fake_master.storage.rglob("*") if path.is_file())
    assert token not in f"{shown}{late.value}{early.value}{caplog.text}{stored}"


def test_invalid_hparams_are_reported_and_exit_with_0(fake_master):
    with pytest.raises(SystemExit) as leaving, fake_master.task(), core.init():
        raise InvalidHP("too large")
    assert (leaving.value.code, fake_master.early_exit) == (0, "EXITED_REASON_INVALID_HP")


def test_a_master_up_to_0_37_hands_out_operations(tmp_path):
    config = {"searcher": {"name": "adaptive_asha", "metric": "loss", "max_length": {"records": 8}}}
    with FakeMaster(tmp_path, config=config, operations=[2, 4]) as master, master.task(), core.init() as ctx:
        assert ctx.searcher.get_configured_units() is core.Unit.RECORDS
        for operation in ctx.searcher.operations():
            operation.report_progress(1)
            operation.report_completed(operation.length / 8)
    posts = [(r.path.rpartition("/")[2], r.body) for r in master.requests[1:] if r.method == "POST"]
    assert posts == [  # what the client of 0.37.0 sends
        ("progress", {"progress": 1}),
        ("completed_operation", {"op": {"length": 2}, "searcherMetric": 0.25}),
        ("progress", {"progress": 1}),
        ("completed_operation", {"op": {"length": 4}, "searcherMetric": 0.5}),
        ("ack_preemption", None),
    ]


@pytest.mark.parametrize(
    ("configured", "argument", "length", "unit"),
    [({"batches": 4}, 9, 4, core.Unit.BATCHES), (None, 9, 9, None), (None, None, 1, core.Unit.EPOCHS)],
)
def test_with_a_later_master_the_config_gives_the_length(fake_master, configured, argument, length, unit):
    fake_master.config["searcher"]["max_length"] = configured
    lengths = []
    with fake_master.task(), core.init(max_length=argument) as ctx:
        assert ctx.searcher.get_configured_units() is unit
        for operation in ctx.searcher.operations():
            lengths.append(operation.length)
            operation.report_completed(0.5)
    assert (lengths, fake_master.progress, fake_master.acknowledged) == ([length], 1, False)
