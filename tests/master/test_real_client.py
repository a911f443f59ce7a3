"""Checks that Determined's client and ours send the same requests in the same scenarios."""

import datetime
import importlib.metadata
import json
import pathlib
import re
import shutil

import pytest

from determined_lite.testing import FakeMaster
from tests.support.processes import Job, wait_until

SCRIPT = pathlib.Path(__file__).with_name("scenarios.py")
SEARCHER = {"name": "single", "metric": "loss", "max_length": {"batches": 4}}
SYSTEM_GROUPS = ("cpu", "memory", "disk", "network")

# Each of these is listed in docs/reference/determined.md.
ONLY_OURS = {
    "resume": [
        ["GET", "/trials/7/searcher/operation", {}, None],
        ["POST", "/trials/7/progress", {}, {"progress": 1.0, "is_raw": True}],
    ]
}

# The generated class that Determined's own client would build each body from.
BODY_TYPES = {
    "POST /runs/start": "v1RunPrepareForReportingRequest",
    "POST /runs/7/metadata": "v1PostRunMetadataRequest",
    "POST /trials/7/metrics": "v1ReportTrialMetricsRequest",
    "POST /trials/7/progress": "v1ReportTrialProgressRequest",
    "POST /trials/7/runner/metadata": "v1TrialRunnerMetadata",
    "POST /trials/7/early_exit": "v1TrialEarlyExit",
    "POST /checkpoints": "v1Checkpoint",
    "PATCH /checkpoints": "v1PatchCheckpointsRequest",
    "POST /webhooks/custom": "v1PostWebhookEventDataRequest",
    "POST /trial-source-info": "v1ReportTrialSourceInfoRequest",
}


def play(package, scenario, master):
    """What the script observed, and the requests that it made."""
    master.requests.clear()
    if scenario == "train":
        master.preempt_at(4)
    environment = {**master.allocate(), "HOME": master.folder, "TMPDIR": master.folder}
    with Job(master.folder, SCRIPT, package, scenario, master.folder, env=environment) as job:
        if scenario == "profile":
            wait_until(lambda: all(map(master.metrics, SYSTEM_GROUPS)), describe=lambda: job.output)
            master.preempt()
        assert job.wait() == 0, job.output
    return json.loads(re.search(r"^OBSERVED (.*)", job.output, re.MULTILINE)[1]), list(master.requests)


def comparable(requests, master):
    """Remove what differs between any two runs: ids, times, folders, and the order of threads."""
    text = json.dumps([request for request in requests if request.query.get("timeout_seconds") != "60"])
    for number, uuid in enumerate(master.checkpoints):
        text = text.replace(uuid, f"checkpoint {number}")
    text = re.sub(
        r'"reportTime": "[^"]+"', '"reportTime": "then"', text.replace(str(master.folder), "folder")
    )
    return sorted(json.loads(text), key=lambda request: request[:2])


def shape(value):
    """A profiler's report without its figures, and without the disks' paths."""
    if isinstance(value, dict):
        return {"/" if key.startswith("/") else key: shape(item) for key, item in value.items()}
    return "number" if isinstance(value, int | float) else type(value).__name__


def assert_bindings_accept(requests):
    from determined.common.api import bindings

    for request in (request for request in requests if request.body is not None):
        body = dict(request.body)
        if request.path.endswith("/progress"):  # the gateway takes either spelling, and the id from the path
            body = {"progress": body.pop("progress"), "isRaw": body.pop("is_raw"), "trialId": 7, **body}
        kind = getattr(bindings, BODY_TYPES[f"{request.method} {request.path}"])
        assert kind.from_json(body).to_json(omit_unset=True) == body
        if when := body.get("reportTime"):
            assert datetime.datetime.fromisoformat(when).utcoffset() == datetime.timedelta(0)


@pytest.fixture
def masters(tmp_path):
    assert importlib.metadata.version("determined") == "0.38.1"
    options = {"hparams": {"lr": 0.1}, "config": {"searcher": SEARCHER, "data": {"rows": 5}}}
    with FakeMaster(tmp_path / "a", **options) as theirs, FakeMaster(tmp_path / "b", **options) as ours:
        theirs.folder.mkdir()
        ours.folder.mkdir()
        yield theirs, ours


@pytest.mark.slow
def test_both_clients_say_the_same(masters):
    theirs, ours = masters
    calls = set()
    for scenario in ("train", "resume", "reject", "collect"):
        they_saw, they_sent = play("determined", scenario, theirs)
        we_saw, we_sent = play("determined_lite", scenario, ours)
        assert we_saw == they_saw, scenario
        sent = comparable(we_sent, ours)
        for extra in ONLY_OURS.get(scenario, []):
            sent.remove(extra)
        assert sent == comparable(they_sent, theirs), scenario
        assert_bindings_accept(we_sent)
        calls |= {f"{request.method} {request.path}" for request in we_sent}
        if scenario == "train":
            assert {request.query.get("timeout_seconds") for request in we_sent} == {None, "0", "60"}
        if scenario == "resume":
            assert_each_resumes_the_others_trial(theirs, ours)
    assert calls >= BODY_TYPES.keys()


def assert_each_resumes_the_others_trial(theirs, ours):
    """Our client reads the info files that Determined wrote, so this tests those too."""
    assert (
        play("determined_lite", "resume", theirs)[0]["files"]
        == play("determined", "resume", ours)[0]["files"]
    )
    shutil.rmtree(ours.folder / "info")


def test_both_profilers_report_the_same_names(masters):
    reports = []
    for package, master in zip(("determined", "determined_lite"), masters, strict=True):
        _, sent = play(package, "profile", master)
        bodies = [request.body for request in sent if request.path.endswith("/metrics")]
        reports.append(
            {body["group"]: shape(body) for body in bodies[::-1] if body["group"] in SYSTEM_GROUPS}
        )
    assert reports[0] == reports[1]
    assert_bindings_accept(sent)
