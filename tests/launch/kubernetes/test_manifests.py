"""What `--dry-run` prints, and what is refused before anything is submitted."""

import json
import re

import pytest

from tests.cli.support import det_lite
from tests.launch.kubernetes.kubelet import expand

LAUNCH = ("launch", "kubernetes", "--image=lab/train")
BUCKET = "--storage=s3://lab/runs"
TRAIN = ("--", "python", "train.py")
EXPERIMENT = """
entrypoint: python train.py
resources: {slots_per_trial: 2}
hyperparameters:
  eos_token: "</s>"
  max_tokens: 512
searcher: {name: random, metric: loss, max_trials: 8}
"""
KUBECTL = """#!/bin/sh
echo "$*" >> calls
case "$*" in *--filename=-*) given=$(cat);; esac
case "$* $given" in
REFUSED) echo "Error from server (Forbidden)" >&2; exit 1;;
*"get pods"*) echo '{"items": []}';;
*create*) printf %s "$given" | sed 's/"metadata": {/&"uid": "1", "namespace": "lab", /';;
esac
"""


def dry_run(*words):
    return json.loads(det_lite(*LAUNCH, "--dry-run", *words).stdout)["items"]


def name_of(*words):
    return dry_run(*words)[0]["metadata"]["name"]


def pod_of(job):
    return job["spec"]["template"]["spec"]


def test_a_dry_run_has_a_rank_for_each_gpu_and_time_and_memory_for_its_pods():
    job, service = dry_run(
        BUCKET, "--nodes=2", "--gpus=amd.com/gpu:8", "--grace=600", "--as-determined", *TRAIN
    )
    pod, name = pod_of(job), job["metadata"]["name"]
    (container,) = pod["containers"]
    assert {"--nproc-per-node=8", "--as-determined", "--grace=600.0"} < set(container["args"])
    assert container["resources"]["limits"] == {"amd.com/gpu": "8"}
    assert pod["terminationGracePeriodSeconds"] == 630
    assert container["volumeMounts"] == [{"name": "volume-0", "mountPath": "/dev/shm"}]
    assert pod["volumes"] == [{"name": "volume-0", "emptyDir": {"medium": "Memory"}}]
    (secret,) = (variable for variable in container["env"] if variable["name"] == "DET_LITE_JOB_SECRET")
    assert secret["valueFrom"]["secretKeyRef"]["name"].startswith(name)
    assert pod["subdomain"] == service["metadata"]["name"] == name


def test_any_run_name_gives_a_valid_name_of_its_own():
    runs = ["lm", "LM", "l_m", "l.m", "7", "-", "模型", "a" * 39 + "-b", "x" * 200, "x" * 199, "$(HOME)"]
    names = [name_of(BUCKET, f"--run={run}", *TRAIN) for run in runs]
    assert len(set(names)) == len(runs)
    assert all(re.fullmatch("[a-z][a-z0-9-]{,55}[a-z0-9]", name) for name in names), names


def test_launches_share_a_job_if_they_train_the_same_thing():
    name = name_of(BUCKET, *TRAIN)
    assert name_of(BUCKET, "--memory=64G", "--grace=5", *TRAIN) == name
    others = [name_of(BUCKET, it, *TRAIN) for it in ("--env=SEED=2", "--image=other", "--storage=gs://b")]
    assert len({name, *others, name_of(BUCKET, *TRAIN, "--lr=1")}) == 5
    assert name_of(BUCKET, "--run=lm", *TRAIN) == name_of(f"{BUCKET}/", "--run=lm", *TRAIN, "--lr=1")


def test_only_the_option_overrides_the_scripts_storage(monkeypatch):
    monkeypatch.setenv("DET_LITE_STORAGE", "gs://lab")
    (container,) = pod_of(dry_run(*TRAIN)[0])["containers"]
    assert {"name": "DET_LITE_STORAGE", "value": "gs://lab"} in container["env"]
    assert container["args"] == list(TRAIN)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "No storage is set"),
        (["--storage=runs"], "neither a bucket nor on a writable volume"),
        (["--storage=/data2/runs", "--mount=pvc://data:/data"], "neither a bucket"),
        (["--storage=/data/../runs", "--mount=pvc://data:/data"], "neither a bucket"),
        (["--storage=~/runs", "--mount=/data", "--workdir=/data"], "neither a bucket"),
        (["--storage=/dev/shm/runs"], "neither a bucket"),
        (['--storage={"type": "s3", "bucket": "b", "endpoint_url": "http://localhost:9"}'], "cannot reach"),
        (['--storage={"type": "s3", "bucket": "b", "secret_key": "hunter2hunter2"}'], "holds credentials"),
        ([BUCKET, "--env=HF_TOKEN=hunter2hunter2"], "pass --secret HF_TOKEN=SECRET/KEY"),
        ([BUCKET, "--env=DB_PASSWORD=hunter2$hunter2"], "looks like a secret"),
        ([BUCKET, f"--env=AWS_SECRET_ACCESS_KEY=/{'hunter2' * 5}Ab+3"], "looks like a secret"),
        ([BUCKET, "--secret=HF_TOKEN=hunter2hunter2"], "--secret takes NAME=SECRET/KEY"),
        ([BUCKET, "--env=A=1", "--secret=A=b/c"], "both a value and a secret"),
        ([BUCKET, "--env=NOT_SET_HERE"], "is not set"),
        ([BUCKET, "--memory=64"], "a size like 64G"),
        ([BUCKET, "--gpus=h100:8"], "amd.com/gpu:8"),
        ([BUCKET, "--mount=data:/data"], "pvc://CLAIM"),
        ([BUCKET, "--toleration=spot:Never"], "KEY[=VALUE][:EFFECT]"),
        ([BUCKET, "--patch=absent.yaml"], "does not exist"),
        ([BUCKET, "--patch=bin"], "Cannot read bin"),
        ([BUCKET, "--", "python", "train.py", "--api-key=hunter2hunter2"], "looks like a secret"),
        ([BUCKET, "--gpus=2", "--", "torchrun", "train.py"], "leave torchrun out"),
        ([BUCKET, "--", "python", "\udcff"], "not UTF-8"),
    ],
)
def test_a_launch_that_cannot_work_is_refused_before_kubectl_is_called(words, message):
    error = det_lite(*LAUNCH, *words, *([] if "--" in words else TRAIN), expect=2).stderr
    assert message in error and "hunter2" not in error


def test_kubectls_complaint_is_shown():
    assert "kubectl get failed: no cluster here" in det_lite(*LAUNCH, BUCKET, *TRAIN, expect=1).stderr


def test_only_a_dry_run_works_without_kubectl(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "There is no kubectl" in det_lite(*LAUNCH, BUCKET, *TRAIN, expect=1).stderr
    assert dry_run(BUCKET, "--env=TOKEN_FILE=/run/token", "--", "sh", "-c", "train --token $HF_TOKEN")


@pytest.fixture
def refusing(tmp_path):
    """Makes a kubectl that refuses the calls whose words and input match. Returns the file of its calls."""

    def refuse(pattern):
        (tmp_path / "bin/kubectl").write_text(KUBECTL.replace("REFUSED", pattern))
        return tmp_path / "calls"

    return refuse


def test_a_job_whose_secret_is_refused_is_taken_back(refusing):
    calls = refusing("""*'"kind": "Secret"'*""")
    error = det_lite(*LAUNCH, BUCKET, "--nodes=2", *TRAIN, expect=1).stderr
    assert "Forbidden" in error and "--secret DET_LITE_JOB_SECRET=SECRET/KEY" in error
    assert calls.read_text().splitlines()[-1].startswith("delete job")
    own = f"--secret=DET_LITE_JOB_SECRET={name_of(BUCKET, *TRAIN)}-mine/job-secret"
    det_lite(*LAUNCH, BUCKET, "--nodes=2", own, *TRAIN)


def test_following_ends_if_kubectl_keeps_refusing(refusing, monkeypatch):
    monkeypatch.setattr("determined_lite._internal.launch.kubernetes.follow.POLL_SECONDS", 0)
    refusing("*jobs,pods*")
    error = det_lite(*LAUNCH, BUCKET, "--follow", *TRAIN, expect=1).stderr
    assert "goes on, but cannot be followed" in error and error.count("Forbidden") == 2


def test_a_patch_is_one_document(tmp_path):
    (tmp_path / "patch.yaml").write_text("spec: {}\n---\nspec: {}")
    error = det_lite(*LAUNCH, BUCKET, "--patch=patch.yaml", *TRAIN, expect=2).stderr
    assert "line 3: a second document begins" in error and "experiment" not in error


def test_an_experiment_is_a_job_of_workers_that_carry_its_file(tmp_path):
    (tmp_path / "lm").mkdir()
    text = f"{EXPERIMENT}checkpoint_storage: {{type: directory, container_path: runs}}\n"
    (tmp_path / "lm/lr.yaml").write_text(text)
    words = ["lm/lr.yaml", "--workers=3", "--gpus=8", "--workdir=/code", "--config=searcher.metric=$(x)"]
    assert "/code/lm/runs is neither" in det_lite(*LAUNCH, *words, expect=2).stderr

    (job,) = dry_run(*words, "--mount=pvc://code:/code")
    assert job["spec"]["completions"] == 3 and "successPolicy" not in job["spec"]
    assert text in job["spec"]["template"]["metadata"]["annotations"].values()
    arguments = [expand(word, {"x": "expanded"}) for word in pod_of(job)["containers"][0]["args"]]
    assert arguments[:-1] == ["--workers=4", "--config=searcher.metric=$(x)", '--config=name="lm-lr"']


@pytest.mark.parametrize(
    "line",
    [
        "environment: {environment_variables: [HF_TOKEN=hunter2hunter2]}",
        "environment: {registry_auth: {username: me, password: hunter2hunter2}}",
        'checkpoint_storage: {type: s3, bucket: b, "secret_key": "hunter2hunter2"}',
        "data: {password: '#hunter2'}",
        "data:\n  api_key:\n    hunter2hunter2",
        "# python upload.py --api-key hunter2hunter2",
    ],
)
def test_an_experiment_file_with_a_secret_is_refused(tmp_path, line):
    (tmp_path / "lr.yaml").write_text(EXPERIMENT + line)
    error = det_lite(*LAUNCH, BUCKET, "lr.yaml", expect=2).stderr
    assert re.search("lr.yaml, line (8|10) seems to hold a secret", error) and "hunter2" not in error
