"""How the library and the supervisor behave in pods, given the variables that a cluster would set."""

import concurrent.futures
import contextlib
import os
import signal
import threading
import types

import pytest

import determined_lite
from determined_lite import core, errors
from determined_lite._internal.launch.job import Job
from determined_lite._internal.launch.supervisor.capture import Capture
from determined_lite._internal.launch.supervisor.follower import Follower
from determined_lite._internal.launch.supervisor.nodes import Cluster, Peers
from determined_lite._internal.launch.supervisor.supervisor import Supervisor
from determined_lite._internal.record import lease
from determined_lite._internal.record.holder import Holder
from determined_lite._internal.record.run_log import RunLog
from determined_lite._internal.record.runs import heartbeat
from determined_lite._internal.schedulers.job import current_job
from determined_lite._internal.search.experiment import _is_scheduler_restart_of
from determined_lite._internal.storage.locate import open_store
from tests.cli.support import det_lite
from tests.launch.support import PYTHON, start, states
from tests.support.processes import wait_until, write_script
from tests.support.ranks import free_port

IN_POD = {"KUBERNETES_SERVICE_HOST": "127.0.0.1"}
INDEXED = {**IN_POD, "JOB_COMPLETION_INDEX": "0"}
OURS = {**INDEXED, "DET_LITE_JOB_UID": "4f1c"}
KUBEFLOW = {**IN_POD, "PET_NNODES": 2, "PET_MASTER_ADDR": "localhost"}

RANKS = """
    import sys, time
    from determined_lite import core

    with core.init(run="lm", resume="never") as ctx:
        ctx.preempt.should_preempt()
        print("attempt", ctx.info.attempt, "of", ctx.distributed.size, "ranks")
        while not ctx.preempt.should_preempt():
            time.sleep(0.05)
"""

DIVERGES_AND_EXPORTS = """
    import os, time
    from determined_lite import core

    with core.init(run="lm", guard=core.Guard()) as ctx:
        for step in range(ctx.checkpoint.resume({}) + 1, 9):
            loss = float("nan") if step > 3 and ctx.info.attempt == 1 else 1
            ctx.train.report_training_metrics(step, {"loss": loss})
            ctx.checkpoint.save({}, step)
    print("trained in attempt", ctx.info.attempt)
    while ctx.distributed.rank == 0 and not os.path.exists("exported"):
        time.sleep(0.05)
"""


@pytest.fixture
def enter_pod(monkeypatch):
    def enter(host, variables):
        monkeypatch.setattr(os, "uname", lambda: os.uname_result(("Linux", host, "", "", "")))
        for name, value in variables.items():
            monkeypatch.setenv(name, value)

    return enter


@pytest.mark.parametrize(
    ("host", "variables", "name"),
    [
        ("lm-0", OURS, "Kubernetes pod lm-0 of job 4f1c"),
        ("node7", OURS, "Kubernetes pod 0 of job 4f1c"),
        ("set-workers-1-0", INDEXED, "Kubernetes pod set-workers-1-0"),
        ("lm-master-0", {**IN_POD, "PET_NODE_RANK": "0"}, "Kubernetes pod lm-master-0"),
        ("lm-x7k2p", IN_POD, "Kubernetes pod lm-*"),
        ("web-5d8f7c9b64-x7k2p", IN_POD, None),
        ("notebook-0", IN_POD, None),
        ("lm-x7k2p", {"JOB_COMPLETION_INDEX": "0"}, None),
    ],
)
def test_the_pods_of_jobs_are_recognised(enter_pod, host, variables, name):
    enter_pod(host, variables)
    assert getattr(current_job(), "name", None) == name


def test_a_stopped_search_stays_stopped_in_its_job_but_not_in_the_next(enter_pod):
    enter_pod("lr-0", OURS)
    stopped = Holder.current()
    enter_pod("lr-1", {"JOB_COMPLETION_INDEX": "1"})
    assert _is_scheduler_restart_of(stopped)
    enter_pod("lr-0", {**OURS, "DET_LITE_JOB_UID": "9e0d"})
    assert not _is_scheduler_restart_of(stopped)
    enter_pod("lr-0", {"DET_LITE_JOB_UID": ""})  # Applying a manifest again looks like a restart.
    assert not _is_scheduler_restart_of(Holder.current()._replace(pid_space="another"))


@pytest.mark.parametrize(
    ("beats", "its_clock", "end", "is_held", "wait"),
    [
        (range(-5, 60, 5), 0, 60, False, 60),
        ([-100], 0, None, False, 10),
        ([-5], 0, None, False, 25),
        ([-15, *range(10, 999, 25)], 0, None, True, 300),
        (range(-1, 999, 5), -3600, None, True, 300),
    ],
    ids=["saving", "long dead", "just killed", "another job with slow storage", "another job and clock"],
)
def test_a_pod_waits_for_one_of_its_name_and_fences_no_live_one(
    enter_pod, tmp_path, monkeypatch, beats, its_clock, end, is_held, wait
):
    enter_pod("lm-0", INDEXED)
    newcomer, log = Holder.current(), RunLog(open_store(tmp_path), "lm")
    hold = {"holder": newcomer._replace(pid_space="another")._asdict(), "lease": 30}
    assert log.begin_attempt(1, hold, lambda _: None, {"hparams": {}, "identity": None, "seed": 0})
    clock = types.SimpleNamespace(now=0, time=lambda: clock.now, monotonic=lambda: clock.now)

    def sleep(seconds):
        clock.now += seconds
        if end and clock.now >= end:
            RunLog(log.store, "lm").end_attempt(1, {"outcome": "preempted", "reason": None})

    def read_heartbeat(*_):
        return {"time": max(beat for beat in beats if beat <= clock.now) + its_clock}

    clock.sleep = sleep
    monkeypatch.setattr(heartbeat, "time", clock)
    monkeypatch.setattr(lease, "time", clock)
    monkeypatch.setattr(heartbeat, "read_heartbeat", read_heartbeat)
    assert heartbeat.is_held(log, newcomer) == is_held and clock.now == pytest.approx(wait, abs=1)


@pytest.mark.parametrize("job", [INDEXED, {"BEAKER_TASK_ID": "task"}], ids=["Kubernetes", "Beaker"])
@pytest.mark.parametrize(
    ("outcome", "resume", "is_continued"),
    [
        ("preempted", "auto", True),
        ("completed", "auto", False),
        (None, "auto", False),
        ("preempted", "never", False),
    ],
)
def test_a_new_job_continues_a_run_that_seemed_live_only_if_that_is_left_unfinished(
    enter_pod, tmp_path, monkeypatch, job, outcome, resume, is_continued
):
    def end_while_watched(log, _):
        if outcome:
            log.end_attempt(1, {"outcome": outcome, "reason": None})
        return outcome is None

    earlier, later = (f"train__0-4f1c2a-2030010100000{second}" for second in (1, 2))
    log, about = RunLog(open_store(tmp_path), earlier), {"hparams": {}, "identity": None, "seed": 0}
    hold = {"holder": Holder.current()._replace(pid_space="another")._asdict(), "lease": 600}
    assert log.begin_attempt(1, hold, lambda _: None, about)
    monkeypatch.setattr(heartbeat, "is_held", end_while_watched)
    enter_pod("train-0", {**job, "DET_LITE_RUN": later})
    with core.init(checkpoint_storage=tmp_path, resume=resume) as ctx:
        assert ctx.info.run_name == (earlier if is_continued else later)


def test_storage_that_vanishes_with_the_pod_is_refused(enter_pod, tmp_path, monkeypatch):
    monkeypatch.setattr("psutil.disk_partitions", lambda all: [])
    enter_pod("lm-x7k2p", IN_POD)
    with pytest.raises(errors.Error, match=r"default folder .* vanishes with this pod"), core.init():
        pass
    enter_pod("lm-0", OURS)
    with pytest.raises(errors.Error, match="is on no volume"), core.init(checkpoint_storage=tmp_path):
        pass


def test_a_pod_that_begins_after_its_deadline_ends_the_job(enter_pod):
    enter_pod("lm-0", {**OURS, "DET_LITE_DEADLINE": "2020-01-31T18:00:00Z"})
    assert "DET_LITE_DEADLINE had passed" in det_lite("run", "--", "true", expect=78).stderr


def test_the_first_pod_has_stored_its_output_before_another_can_end_the_job(monkeypatch):
    closed, close, dismiss = [], Capture.close, Peers.dismiss
    monkeypatch.setattr(Capture, "close", lambda self: (close(self), closed.append(threading.get_ident())))

    def check_and_dismiss(self, *arguments, **options):
        is_closed = threading.get_ident() in closed
        dismiss(self, *arguments, **options)
        assert is_closed

    monkeypatch.setattr(Peers, "dismiss", check_and_dismiss)
    job, cluster = Job(command=["true"]), Cluster(2, 0, "127.0.0.1", 0)
    peers = Peers(cluster, "secret")
    with concurrent.futures.ThreadPoolExecutor() as pool:
        second = pool.submit(Follower(job, cluster._replace(rank=1, port=peers.port), "secret").run)
        assert (Supervisor(job, peers=peers).run().exit_code, second.result()) == (0, 0)


@pytest.mark.slow
def test_kubeflow_pods_wait_for_replacements_until_the_run_is_stopped(tmp_path):
    script, port = write_script(tmp_path / "train.py", RANKS), free_port()
    with contextlib.ExitStack() as stack:

        def start_pod(rank):
            env = {**KUBEFLOW, "PET_NODE_RANK": rank, "RANK": rank, "WORLD_SIZE": 2}
            return stack.enter_context(
                start(tmp_path, "run", f"--master-port={port}", "--", PYTHON, script, env=env)
            )

        first, second = start_pod(0), start_pod(1)
        second.wait_for("attempt 1 of 2 ranks")
        second.send(signal.SIGKILL)
        first.wait_for("wait for its replacement")
        second = start_pod(1)
        second.wait_for("attempt 2 of 2 ranks")

        second.send(signal.SIGTERM)
        assert second.wait() == 75
        det_lite("stop", "lm", "--storage", tmp_path / "storage")
        assert first.wait() == 130, first.output
    assert states(determined_lite.open_run("lm", tmp_path / "storage")) == ["failed", "preempted"]


@pytest.mark.slow
def test_the_other_pods_outlive_the_first_and_can_be_evicted_while_they_wait(tmp_path):
    words = ["run", f"--master-port={free_port()}", "--", "sh", "-c", "echo start >> starts; exec sleep 600"]
    starts = lambda: (tmp_path / "starts").read_text().count("start")  # noqa: E731
    (tmp_path / "starts").touch()
    with contextlib.ExitStack() as stack:

        def start_pod(rank):
            return stack.enter_context(start(tmp_path, *words, env={**KUBEFLOW, "PET_NODE_RANK": rank}))

        first, second = start_pod(0), start_pod(1)
        wait_until(lambda: starts() == 2, describe=lambda: first.output + second.output)
        first.send(signal.SIGKILL)
        first = start_pod(0)
        wait_until(lambda: starts() == 4, describe=lambda: first.output + second.output)
        first.send(signal.SIGTERM)
        assert first.wait() == 75
        wait_until(lambda: second.output.count("waits for its replacement") == 2)
        second.send(signal.SIGTERM)
        assert second.wait() == 75


@pytest.mark.slow
def test_pods_restart_for_their_guard_and_redo_an_ending_that_an_eviction_cuts_short(tmp_path):
    script = write_script(tmp_path / "train.py", DIVERGES_AND_EXPORTS)
    words = ["run", f"--master-port={free_port()}", "--max-restarts=0", "--", PYTHON, script]
    with contextlib.ExitStack() as stack:

        def start_pod(rank):
            env = {**KUBEFLOW, "PET_NODE_RANK": rank, "RANK": rank, "WORLD_SIZE": 2}
            return stack.enter_context(start(tmp_path, *words, env=env))

        first, second = start_pod(0), start_pod(1)
        first.wait_for("trained in attempt 2")
        second.wait_for("trained in attempt 2")
        second.send(signal.SIGTERM)
        assert second.wait() == 75, first.output
        (tmp_path / "exported").touch()
        assert (start_pod(1).wait(), first.wait()) == (0, 0), first.output
