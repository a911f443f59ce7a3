"""Running a submitted task's command as Beaker would, with this machine for its container."""

import json
import os
import pathlib
import signal
import sys

import pytest

import determined_lite
from determined_lite import core
from determined_lite._internal.launch import beaker_tasks
from tests.search import support as search
from tests.support.processes import Job, write_script
from tests.support.ranks import NO_DNS

TRAIN = """
    import sys, time
    from determined_lite import core

    with core.init() as ctx:
        state = {"progress": {}}
        if not ctx.checkpoint.resume(state):
            ctx.preempt.should_preempt()
            print("training")
            while not ctx.preempt.should_preempt():
                time.sleep(0.01)
            ctx.checkpoint.save(state, 7)
"""


@pytest.fixture(autouse=True)
def _installed(monkeypatch):
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"])


def start(task, folder, **job_variables):
    variables = {entry["name"]: entry["value"] for entry in task["envVars"]}
    return Job(folder, *task["arguments"], command=task["command"], env={**variables, **job_variables})


@pytest.mark.slow
def test_a_preempted_task_resumes_and_so_does_the_same_launch(fake, launch, shared, tmp_path):
    write_script(pathlib.Path("train.py"), TRAIN)

    def submitted():
        run = launch("--", "python", "train.py").stdout.split()[-1]
        return run, fake.submissions[-1]["spec"]["tasks"][0]

    run, task = submitted()
    with start(task, tmp_path, BEAKER_TASK_ID="task", BEAKER_JOB_ID="job-1") as job:
        job.wait_for("training")
        assert submitted()[0] != run  # It is live.
        job.send(signal.SIGTERM)
        assert job.wait() == 75, job.output
    assert submitted()[0] == run
    assert f"pass --run {run}" in launch("--", "python", "train.py", expect=1).stderr  # It is queued.
    with start(task, tmp_path, BEAKER_TASK_ID="task", BEAKER_JOB_ID="job-2") as job:
        assert job.wait() == 0 and "resuming at step 7" in job.output, job.output
    assert determined_lite.open_run(run, shared / "runs").state == "completed"
    assert submitted()[0] != run


PAUSES = """
    import os, sys, model
    from determined_lite import core

    with core.init(checkpoint_storage=os.environ.get("OWN_STORAGE")) as ctx:
        done = ctx.checkpoint.resume({})
        ctx.checkpoint.save({}, done + 1)
        with open("results.json", "w") as file:
            file.write(str(done))
        print("began at", done)
        ctx.preempt.acknowledge_preemption_signal()
"""


@pytest.mark.parametrize("own_storage", [False, True])
def test_a_launch_continues_through_rewritten_outputs_but_not_edited_modules(
    fake, launch, tmp_path, own_storage
):
    write_script(pathlib.Path("train.py"), PAUSES)
    variables = {"PYTHONDONTWRITEBYTECODE": 1, **({"OWN_STORAGE": tmp_path / "own"} if own_storage else {})}
    for number, (width, step) in enumerate([(1, 0), (1, 1), (2, 0)]):
        pathlib.Path("model.py").write_text(f"WIDTH = {width}")
        launch("--no-supervise", "--", "python", "train.py", "results.json")
        with start(
            fake.submissions[-1]["spec"]["tasks"][0], tmp_path, BEAKER_TASK_ID=number, **variables
        ) as job:
            assert job.wait() == 75 and f"began at {step}" in job.output, job.output


def test_the_launcher_finds_runs_on_a_folder_that_is_mounted_under_another_name(launch, tmp_path):
    (tmp_path / "host").mkdir()
    words = ["--mount", f"{tmp_path}/host:/mounted", "--storage", "/mounted/runs", "--", "python", "train.py"]
    run = launch(*words).stdout.split()[-1]
    with core.init(checkpoint_storage=tmp_path / "host/runs", run=run) as ctx:
        ctx.preempt.acknowledge_preemption_signal()
    assert launch(*words).stdout.split()[-1] == run


def test_a_queued_launch_keeps_its_name_and_a_refused_one_does_not(fake, launch):
    first = launch("--", "python", "train.py").stdout.split()[-1]
    fake.refusal = (400, "no such budget")
    launch("--", "python", "train.py", expect=1)
    fake.refusal = None
    assert (first[-2:], launch("--", "python", "train.py").stdout.split()[-1]) == ("-1", f"{first[:-1]}2")


@pytest.mark.parametrize("supervise", ["--supervise", "--no-supervise"])
def test_words_folder_and_umask_arrive_intact(dry_run, tmp_path, supervise):
    show = "import json, os, sys; print('seen', json.dumps([sys.argv[1:], os.getcwd(), os.umask(0)]))"
    words = ["two words", "", "it's", '"$HOME"', "$(touch x)", "a;b", "*", "line\nbreak", "--help", "é"]
    (task,) = dry_run(supervise, "--", "python", "-c", show, *words)["tasks"]
    with start(task, tmp_path) as job:
        assert job.wait() == 0, job.output
    (line,) = [line for line in job.output.splitlines() if line.startswith("seen")]
    assert json.loads(line[4:]) == [words, os.getcwd(), 0o002]


@pytest.mark.parametrize(
    ("network", "given", "expected"),
    [
        ("ethernet", {}, "|||"),
        ("infiniband", {}, "ib|^=mlx5_bond_0||"),
        ("infiniband", {"NCCL_SOCKET_IFNAME": "eth3"}, "eth3|||"),
        ("tcpxo", {}, "enp0s12||a b|tcpxo"),
    ],
)
def test_nccl_is_given_the_nodes_fast_network(dry_run, tmp_path, monkeypatch, network, given, expected):
    files = {
        "ethernet": ("net/ib0/operstate", "down\n"),
        "infiniband": ("net/ibp24s0/operstate", "up\n"),
        "tcpxo": ("tcpxo/nccl-env-profile.sh", "a=(a b); export NCCL_SOCKET_IFNAME=enp0s12 NCCL_X=${a[*]}"),
    }
    shown = "$NCCL_SOCKET_IFNAME|$NCCL_IB_HCA|$NCCL_X|${LD_LIBRARY_PATH##*/}"
    for name, text in (files[network], ("bin/torchrun", f'#!/bin/sh\necho "{shown}"')):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=os.pathsep)
    monkeypatch.setattr(beaker_tasks, "_NETWORK_DEVICES", tmp_path / "net")
    monkeypatch.setattr(beaker_tasks, "_TCPXO", tmp_path / "tcpxo")
    (task,) = dry_run("--no-supervise", "--nodes=2", "--gpus=8", "--", "python", "train.py")["tasks"]
    with start(task, tmp_path, LD_LIBRARY_PATH="", **given) as job:
        assert (job.wait(), job.output) == (0, f"{expected}\n")


def test_git_trusts_the_checkout(dry_run, tmp_path):
    (task,) = dry_run("--no-supervise", "--", "git", "config", "safe.directory")["tasks"]
    with start(task, tmp_path) as job:
        assert (job.wait(), job.output) == (0, "*\n")


def test_an_image_without_det_lite_says_so(dry_run, tmp_path):
    (task,) = dry_run("--pure_docker_mode", "--storage", "gs://bucket", "--", "python", "train.py")["tasks"]
    with start(task, tmp_path, PATH=tmp_path) as job:
        assert job.wait() == 127 and "--no-supervise" in job.output


@pytest.mark.xdist_group("replicas")  # The two could draw the same port.
@pytest.mark.parametrize("supervise", ["--supervise", "--no-supervise"])
@pytest.mark.slow
def test_replicas_become_the_ranks_of_one_job(dry_run, tmp_path, supervise):
    show = 'echo "rank $RANK of $WORLD_SIZE"'
    (task,) = dry_run(supervise, "--nodes", 2, "--", "sh", "-c", show)["tasks"]
    wiring = ("leaderSelection", "hostNetworking", "propagateFailure", "propagatePreemption")
    assert task["replicas"] == 2 and all(task[name] for name in wiring)
    assert task["synchronizedStartTimeout"] == 300 * 10**9
    leader = {"BEAKER_LEADER_REPLICA_HOSTNAME": "127.0.0.1", **NO_DNS}
    with (
        start(task, tmp_path, BEAKER_REPLICA_RANK=0, **leader) as first,
        start(task, tmp_path, BEAKER_REPLICA_RANK=1, **leader) as second,
    ):
        for rank, job in enumerate((first, second)):
            assert job.wait() == 0 and f"rank {rank} of 2" in job.output, job.output


def test_a_task_can_run_as_determined(dry_run, tmp_path):
    (task,) = dry_run("--as-determined", "--", "python", "-c", "import determined as d; print(d.__name__)")[
        "tasks"
    ]
    with start(task, tmp_path) as job:
        assert job.wait() == 0 and "determined_lite\n" in job.output, job.output


@pytest.mark.slow
def test_an_experiment_file_gets_a_task_for_each_worker(fake, launch, shared, tmp_path):
    script = (
        "import determined as det\nwith det.core.init() as ctx: print(ctx.info.slot_ids, ctx.hparams['x'])"
    )
    search.set_up(pathlib.Path.cwd(), script, {"name": "single"}, checkpoint_storage="own")
    options = ["--workers=2", "--config", "hyperparameters.x=5", "--config=resources.slots_per_trial=3"]
    printed = launch("--cluster", "org/a", "org/b", "experiment.yaml", *options, "--run=named").stdout
    assert "Task task__1: a worker of named" in printed
    first, _ = fake.submissions[-1]["spec"]["tasks"]
    assert first["constraints"]["cluster"] == ["org/a", "org/b"]
    with start(first, tmp_path, CUDA_VISIBLE_DEVICES="") as job:
        assert job.wait() == 0 and "[0, 1, 2] 5" in job.output, job.output
    assert determined_lite.open_run("named-trial-1", "own").state == "completed"
    assert "--gpus 3 or more" in launch("experiment.yaml", *options, "--gpus=2", expect=2).stderr
    assert "would vanish" in launch("experiment.yaml", "--config=checkpoint_storage=/else", expect=2).stderr
