"""Launches against a real control plane, whose pods are local processes. Needs root."""

import base64
import contextlib
import json
import os
import re
import signal
import subprocess

import pytest

import determined_lite
from tests.cli.support import COMMAND, det_lite, script
from tests.launch.support import DDP_EXAMPLE, quick_import, states
from tests.manual.pages import DOCS, blocks
from tests.support.processes import Job, write_script

pytestmark = [pytest.mark.services, pytest.mark.xdist_group("kubernetes"), pytest.mark.timeout(600)]

# A pod that waited for this lease would outlast its test.
LONG_LEASE = "--env=DET_LITE_LEASE_SECONDS=900"

# The example, held back until it is evicted. To save imports, its ranks then make the unbroken run too.
DDP_TWICE = f"""
    {quick_import("torch._dynamo")}
    import itertools, sys, time
    sys.path.append(sys.argv[1])
    import ddp
    from determined_lite import core

    asked = itertools.count(1)

    def wait_for_eviction(self, ask=core.PreemptContext.should_preempt):
        answer = ask(self)
        if next(asked) == 7 and ctx.info.attempt == 1:
            print("training")
            while not (answer := answer or ask(self)):
                time.sleep(0.05)
        return answer

    core.PreemptContext.should_preempt = wait_for_eviction
    ddp.distributed.init_process_group("gloo")
    for run in ("DDP", "unbroken"):
        with core.init(run=run, hparams=dict(steps=40, lr=0.01, seed=0)) as ctx:
            ddp.train(ctx, ddp.torch.device("cpu"))
            if ctx.preempt.should_preempt():
                break
    ddp.distributed.destroy_process_group()
"""

PATCH = """
metadata: {labels: {team: 7}}
spec:
  activeDeadlineSeconds: 86400
  template:
    spec:
      containers:
      - name: main
        env: [{name: NCCL_IB_DISABLE, value: 0}]
        volumeMounts: [{name: lab, mountPath: /lab}]
      volumes:
      - {name: lab, nfs: {server: files.invalid, path: /lab}}
      - {name: key, secret: {secretName: ssh, defaultMode: 0400}}
"""


@pytest.fixture
def options(tmp_path):
    own = [f"--mount={tmp_path}", f"--workdir={tmp_path}", "--storage=runs", "--env=GLOO_SOCKET_IFNAME=lo"]
    return ["launch", "kubernetes", "--image=this-machine", *own]


@pytest.fixture
def follow(tmp_path, options):
    """Launch in a process of its own. Returns that, and the name of the Job."""
    with contextlib.ExitStack() as stack:

        def start(*words):
            launcher = stack.enter_context(Job(tmp_path, *options, "--follow", *words, command=COMMAND))
            launcher.wait_for("Namespace: default")
            return launcher, job_name(launcher.output)

        yield start


def job_name(output):
    return re.search(r"^Job: (.*)", output, re.MULTILINE)[1]


def test_ddp_on_two_pods_goes_through_an_eviction_to_the_weights_of_an_unbroken_run(
    cluster, follow, tmp_path
):
    command = ["python", write_script(tmp_path / "twice.py", DDP_TWICE), DDP_EXAMPLE.parent]
    strict = ["--retries=0", "--max-restarts=0", LONG_LEASE]
    launcher, job = follow("--nodes=2", *strict, "--", *command)
    pod = cluster.pod_that_says(job, "training", index=1)
    launcher.wait_for("[1] training")
    cluster.evict(pod)

    assert launcher.wait(250) == 0, launcher.output
    assert launcher.output.count("Run DDP, attempt 1,") == 1, "no line is repeated after a cut stream"
    # The Job's end can delete the first pod, and with it the lines that a cut stream has missed.
    output = "".join(cluster.outputs(job).values())
    evicted, unbroken = re.findall(r"final weights: (\w+)", output)
    assert evicted == unbroken and "resuming at step 7" in output
    assert states(determined_lite.open_run("DDP", tmp_path / "runs")) == ["preempted", "completed"]
    assert states(determined_lite.open_run("unbroken", tmp_path / "runs")) == ["completed"]
    indexes = sorted(pod.split("-")[-2] for pod in cluster.outputs(job))
    assert indexes == ["0", "1", "1"], "the first pod keeps its place"


def test_a_killed_pod_continues_at_once_and_a_stopped_job_only_when_it_is_launched_again(
    cluster, follow, options, tmp_path
):
    words = ["--retries=0", LONG_LEASE, "--", "python", script(tmp_path), "--hold=15", "--on-stop=hang-once"]
    launcher, job = follow(*words)
    pod = cluster.pod_that_says(job, "holding")
    again = det_lite(*options, *words)
    assert job_name(again.stdout) == job and "has been submitted before" in again.stderr

    with cluster.cordoned():
        cluster.evict(pod, gracePeriodSeconds=1)
        assert cluster.exit_code(pod) == 137
        (run,) = json.loads(det_lite("runs", "--json", "--storage=runs").stdout)
        det_lite("stop", run["name"], "--storage=runs")
    assert launcher.wait() == 130 and f"Job {job} was stopped." in launcher.output
    assert "attempt 2 begins after 10" in launcher.output
    assert len(cluster.outputs(job)) == 2

    (tmp_path / "go").touch()
    last = det_lite(*options, "--follow", *words)
    assert "attempt 3 begins" in last.stdout and "Replacing the earlier Job" in last.stderr
    assert states(determined_lite.open_run(run["name"], tmp_path / "runs")) == [
        "lost",
        "cancelled",
        "completed",
    ]


def test_arguments_stay_text_a_secret_arrives_and_a_permanent_error_ends_the_job(cluster, options, tmp_path):
    cluster.kubectl("create", "secret", "generic", "hub", "--from-literal=token=kept-by-the-cluster")
    source = """
        import json, os, sys
        json.dump([sys.argv[1:], os.environ["NOTE"], os.environ["HF_TOKEN"]], open("got.json", "w"))
        sys.exit(78)
    """
    words = ["$(NOTE)", "$$(HF_TOKEN)", "$$", "a$", "$HOME", "", "--", "two\nlines", "é"]
    variables = ["--env=NOTE=$(DET_LITE_JOB_UID)", "--secret=HF_TOKEN=hub/token"]
    command = ["python", write_script(tmp_path / "echo.py", source), *words]
    result = det_lite(*options, *variables, "--follow", "--", *command, expect=78)

    got = json.loads((tmp_path / "got.json").read_text())
    assert got == [words, "$(DET_LITE_JOB_UID)", "kept-by-the-cluster"]
    assert len(cluster.outputs(job_name(result.stdout))) == 1 and "matching FailJob rule" in result.stderr
    assert "kept-by-the-cluster" not in cluster.kubectl("get", "jobs,pods,services", "--output=json")


def test_a_pod_that_keeps_failing_is_replaced_as_often_as_asked(cluster, options):
    words = ["--retries=1", "--max-restarts=0", "--follow", "--", "sh", "-c", "echo crashing; exit 3"]
    result = det_lite(*options, *words, expect=3)
    assert result.stdout.count("crashing\n") == 2 and "exited with code 3" in result.stderr


def test_a_search_outlives_the_deletion_of_a_worker(cluster, follow, tmp_path):
    (tmp_path / "sweeps").mkdir()
    config = {
        "entrypoint": ["python", script(tmp_path / "sweeps").name, "--hold=15"],
        "hyperparameters": {"x": {"type": "categorical", "vals": [3, 1]}},
        "searcher": {"name": "grid", "metric": "loss"},
    }
    (tmp_path / "sweeps/lr.json").write_text(json.dumps(config))
    launcher, job = follow("sweeps/lr.json", "--workers=2", "--retries=0", LONG_LEASE, "--storage", tmp_path)
    (tmp_path / "sweeps/lr.json").unlink()  # The pods have their own copy.

    def held():
        runs = json.loads(det_lite("runs", "--json", "--storage", tmp_path).stdout)
        return len(runs) == 2 and all(run["state"] == "running" for run in runs)

    cluster.wait_until(lambda: (tmp_path / "sweeps/held-1").exists() and held())
    cluster.kubectl("delete", "pod", pod := next(iter(cluster.outputs(job))), "--wait=false")
    assert cluster.exit_code(pod) == 75
    (tmp_path / "sweeps/go").touch()

    assert launcher.wait() == 0, launcher.output
    assert "Experiment sweeps-lr completed" in launcher.output
    assert 'Best hparams: {"x": 1}' in launcher.output


def test_a_plain_job_of_the_users_own_continues_with_the_supervisor_as_process_1(cluster, tmp_path):
    container = {
        "name": "train",
        "image": "this-machine",
        "workingDir": str(tmp_path),
        "command": ["det-lite", "run", "--storage=runs", "--", "python", str(script(tmp_path)), "--hold=15"],
    }
    pod = {"restartPolicy": "Never", "containers": [container]}
    job = {
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": {"name": "own"},
        "spec": {"template": {"spec": pod}},
    }
    cluster.kubectl("create", "--filename=-", given=job)
    cluster.evict(cluster.pod_that_says("own", "holding"))
    cluster.pod_that_says("own", "attempt 2 begins after 15")
    (tmp_path / "go").touch()
    cluster.kubectl("wait", "job/own", "--for=condition=Complete", "--timeout=120s")

    (run,) = json.loads(det_lite("runs", "--json", "--storage=runs").stdout)
    assert "Kubernetes pod own-*" in det_lite("show", run["name"], "--json", "--storage=runs").stdout


def test_the_api_server_takes_every_option_and_one_job_for_a_run(cluster, tmp_path):
    cluster.kubectl("create", "namespace", "lab")
    (tmp_path / "patch.yaml").write_text(PATCH)
    words = [
        *["launch", "kubernetes", "--image=registry.invalid/train:3", "--context=test", "--namespace=lab"],
        *["--nodes=1000", "--gpus=8", "--cpus=0.5", "--memory=1.5g", "--shared-memory=512M", "--queue=gpus"],
        *["--node-selector=gpu.example/kind=h100", "--toleration=spot=true:NoSchedule", "--toleration=gpu"],
        *["--service-account=trainer", "--mount=pvc://data/a:/a", "--mount=pvc://data/b:/b", "--mount=/x:/y"],
        *["--secret=aws", "--secret=HF_TOKEN=hub/token", "--hook=wandb:project=lm", "--patch=patch.yaml"],
        *["--storage=/lab/runs", "--run", "7 Größe_$(X)" * 12],
    ]
    name = job_name(det_lite(*words, "--", "python", "train.py").stdout)
    job, service, secret = cluster.get("jobs,services,secrets", "--namespace=lab")
    pod = job["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    assert job["metadata"]["labels"]["team"] == "7" and job["spec"]["suspend"]
    assert [it["name"] for it in container["env"]][:2] == ["NCCL_IB_DISABLE", "DET_LITE_JOB_UID"]
    assert container["resources"]["limits"] == {"memory": "1536Mi", "nvidia.com/gpu": "8"}
    assert {"secretName": "ssh", "defaultMode": 0o400} in (it.get("secret") for it in pod["volumes"])
    assert service["metadata"]["name"] == name

    again = det_lite(*words, "--", "python", "train.py")
    assert cluster.get("secrets", "--namespace=lab") == [secret], "pods may have read it"
    value = base64.b64decode(secret["data"]["job-secret"]).decode()
    assert len(value) == 48 and value not in json.dumps([job, service, vars(again)])

    refused = det_lite(*words, "--", "python", "train.py", "--lr=1", expect=1).stderr
    assert f"kubectl --context=test --namespace=lab delete job {name}" in refused
    cluster.kubectl("delete", "job", name, "--namespace=lab")
    cluster.wait_until(lambda: not cluster.get("services,secrets", "--namespace=lab"))


def test_the_api_server_takes_the_manuals_patch_and_manifest(cluster, options, tmp_path):
    patch, own = (block.code for block in blocks(DOCS / "guides/clusters/kubernetes.md", "yaml"))
    (tmp_path / "patch.yaml").write_text(patch)
    (tmp_path / "own.yaml").write_text(f"apiVersion: batch/v1\nkind: Job\nmetadata: {{name: own}}\n{own}")
    ours = json.loads(det_lite(*options, "--patch=patch.yaml", "--dry-run", "--", "true").stdout)
    created = cluster.kubectl("create", "--dry-run=server", "-f", "-", "-f", "own.yaml", given=ours)
    assert created.count("created") == 3


def test_the_pods_of_a_dry_run_find_their_secret_after_the_command_that_it_shows(cluster, options):
    cluster.kubectl("create", "namespace", "by-hand")
    printed = det_lite(*options, "--namespace=by-hand", "--nodes=2", "--dry-run", "--", "true")
    note, command = printed.stderr.splitlines()
    assert "the pods will not start until you run" in note
    subprocess.run(command, shell=True, check=True)

    job, _ = json.loads(printed.stdout)["items"]
    wanted = job["spec"]["template"]["spec"]["containers"][0]["env"][-1]["valueFrom"]["secretKeyRef"]
    (secret,) = cluster.get("secrets", "--namespace=by-hand")
    assert secret["metadata"]["name"] == wanted["name"]
    assert len(bytes.fromhex(base64.b64decode(secret["data"][wanted["key"]]).decode())) == 24


def test_following_says_why_nothing_starts_and_ctrl_c_leaves_the_job(cluster, follow):
    launcher, job = follow("--gpus=9", "--", "python", "train.py")
    launcher.wait_for("Insufficient nvidia.com/gpu")
    os.killpg(launcher.process.pid, signal.SIGINT)  # As a terminal does, which reaches kubectl too.
    assert launcher.wait() == 130 and f"delete job {job}" in launcher.output
    assert [it["metadata"]["name"] for it in cluster.get("jobs")] == [job]


@pytest.mark.parametrize(
    ("patch", "code", "message"),
    [
        ("spec: {template: {spec: {containers: [{name: train, tty: true}]}}}", 2, "name it main"),
        (
            "spec: {template: {spec: {priorityClas: high}}}",
            1,
            'unknown field "spec.template.spec.priorityClas"',
        ),
        ("spec: {template: {spec: {containers: [{name: main, env: {A: b}}]}}}", 2, "env must be a list"),
        ("spec: {template: {spec: {containers: [{name: main, args: 3}]}}}", 2, "args must be a list"),
        ("metadata: 3", 2, "metadata must be"),
        ("metadata: {name: mine}", 2, "Use --run"),
        (PATCH.replace("NCCL_IB_DISABLE, value: 0", "HF_TOKEN, value: abcdefgh"), 2, "looks like a secret"),
    ],
    ids=["container", "typo", "mapping", "words", "metadata", "name", "secret"],
)
def test_a_bad_patch_submits_nothing(cluster, options, tmp_path, patch, code, message):
    (tmp_path / "patch.yaml").write_text(patch)
    assert message in det_lite(*options, "--patch=patch.yaml", "--", "true", expect=code).stderr
    assert cluster.get("jobs") == []
