"""How the library and the supervisor behave in pods, given the variables that a cluster would set."""

import contextlib
import os
import signal
import threading

import pytest

import determined_lite
from determined_lite import core, errors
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


def test_a_replacement_waits_for_a_pod_that_is_still_saving_but_not_for_a_dead_one(
    enter_pod, tmp_path, monkeypatch, caplog
):
    enter_pod("lm-0", INDEXED)
    replacement, log = Holder.current(), RunLog(open_store(tmp_path), "lm")

    def begin_in_another_pod(number):
        hold = {"holder": replacement._replace(pid_space="another")._asdict(), "lease": 600}
        assert log.begin_attempt(number, hold, lambda _: None, {"hparams": {}, "identity": None, "seed": 0})

    def finish_saving():
        wait_until(lambda: "Waiting for process" in caplog.text)
        RunLog(log.store, "lm").end_attempt(1, {"outcome": "preempted", "reason": None})

    begin_in_another_pod(1)
    (saving := threading.Thread(target=finish_saving)).start()
    assert not heartbeat.is_held(log, replacement) and log.state.attempts[0].end
    saving.join()

    begin_in_another_pod(2)
    caplog.clear()
    with monkeypatch.context() as patch:
        patch.setattr("time.time", lambda: log.state.attempts[1].started - 201)
        heartbeat.write_heartbeat(log.store, "lm", 2, {})
    assert not heartbeat.is_held(log, replacement) and not caplog.text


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
