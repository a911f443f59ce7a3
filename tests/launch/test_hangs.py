"""Jobs that hang under the supervisor, and healthy ones that only look so."""

import json

import pytest

from determined_lite import list_runs, open_run
from tests.hooks import fakes
from tests.launch.support import PYTHON, det_lite, start, states, write_ranks_script
from tests.launch.test_ranks import two_machines
from tests.support.processes import wait_until, write_script
from tests.support.servers import free_port

# Each rank counts to 4 steps an attempt. FAULTS holds, for each attempt, a rank and what it runs midway.
TRAIN = """
    import ctypes, itertools, json, os, signal, threading, time
    from determined_lite import core, hooks

    class Printer(hooks.Hook):
        def on_alert(self, alert):
            print(f"alert: {alert.title}: {alert.description}\\n", end="")

        def on_end(self, end):
            print(f"end: {end.reason}\\n", end="")

    def sleep():
        time.sleep(600)

    def hold_the_gil():
        ctypes.PyDLL(None).sleep(600)
        ctypes.PyDLL(None).sleep(600)

    def be_stopped():
        os.kill(os.getpid(), signal.SIGSTOP)
        time.sleep(600)

    def spin():
        while True:
            pass

    def read_a_stuck_loader():
        import torch

        class Stuck(list):
            def __getitem__(self, index):
                sleep()

        next(iter(torch.utils.data.DataLoader(Stuck([0]), num_workers=1)))

    faults, state = json.loads(os.environ["FAULTS"]), {"total": [0]}
    with core.init(hooks=[Printer()], hparams={"api_key": "key-0123456789"}) as ctx:
        threading.current_thread().name = ctx.hparams["api_key"]
        if "GLOO" in os.environ:
            import torch
            torch.distributed.init_process_group("gloo")
        done = ctx.checkpoint.resume(state)
        print(f"began at {done}\\n", end="")
        for step in range(done + 1, done + 5):
            ctx.checkpoint.save(state, step).wait()
            for rank, fault in faults[ctx.info.attempt - 1 :][:1]:
                if (rank, step) == (ctx.distributed.rank, done + 2):
                    exec(fault)
            ctx.preempt.should_preempt()
"""
# This starts much sooner than torchrun.
TWO_RANKS = (
    "sh",
    "-c",
    'export WORLD_SIZE=2; RANK=1 LOCAL_RANK=1 "$0" train.py & RANK=0 "$0" train.py',
    PYTHON,
)


def faults(*cases):
    meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "LOCAL_RANK": 0}
    return {"FAULTS": json.dumps(cases), **meeting}


def supervise(folder, *command, env, timeout=2):
    output = det_lite(folder, "run", "--run=one", f"--hang-timeout={timeout}", "--", *command, env=env)
    return output, open_run("one", folder / "storage")


@pytest.mark.slow
def test_a_hang_stores_the_stacks_tells_the_hooks_and_restarts(tmp_path):
    write_script(tmp_path / "train.py", TRAIN)
    output, run = supervise(tmp_path, *TWO_RANKS, env={**faults((1, "sleep()")), "LOCAL_WORLD_SIZE": 2})
    assert states(run) == ["failed", "completed"]
    assert "began at 2" in output
    (hang,), none = (attempt.hangs for attempt in run.attempts)
    assert (hang.behind, hang.killed, none) == ([1], True, [])
    assert "in should_preempt" in hang.stacks[0] and "in sleep" in hang.stacks[1]
    assert run.attempts[0].reason == f"it hung: {hang.summary}"
    assert f"alert: The job hangs: {hang.summary}\nend: it hung" in output

    shown = det_lite(tmp_path, "show", "one")
    assert "rank 1 is behind" in shown
    assert shown.index("Stacks of rank 1") < shown.index("time.sleep(600)") < shown.index("Stacks of rank 0")
    assert json.loads(det_lite(tmp_path, "show", "one", "--json"))["attempts"][0]["hangs"][0]["behind"] == [1]
    assert not any(b"key-0123" in path.read_bytes() for path in tmp_path.glob("storage/**/hangs/*"))


@pytest.mark.slow
def test_ranks_that_cannot_answer_give_their_stacks_and_the_hooks_are_told_all_the_same(tmp_path):
    write_script(tmp_path / "train.py", TRAIN)
    env = {**faults((0, "hold_the_gil()"), (1, "be_stopped()"), (1, "spin()")), "LOCAL_WORLD_SIZE": 2}
    with fakes.serving(fakes.FakeSlack()) as slack:
        env |= {"SLACK_WEBHOOK_URL": slack.url, "DET_LITE_HOOKS": "slack", "no_proxy": "127.0.0.1"}
        output, run = supervise(tmp_path, *TWO_RANKS, env=env)
    assert states(run) == ["failed"] * 3 + ["completed"]
    gil, stopped, spinning = (attempt.hangs[0] for attempt in run.attempts[:3])
    assert "rank 0 holds the GIL" in gil.summary and "in hold_the_gil" in gil.stacks[0]
    assert "rank 1 is stopped" in stopped.summary and "in be_stopped" in stopped.stacks[1]
    assert spinning.behind == [1] and "in spin" in spinning.stacks[1]
    assert slack.text.count("The job hangs") == slack.text.count("it hung") == 3
    assert "previous attempt" not in slack.text
    assert output.count(f"alert: The previous attempt hung: {gil.summary}") == 1


@pytest.mark.slow
def test_a_stuck_loader_worker_gives_its_stack_too(tmp_path):
    write_ranks_script(tmp_path / "train.py", TRAIN)
    env = {"FAULTS": json.dumps([(0, "read_a_stuck_loader()")])}
    arguments = ("run", "--run=one", "--hang-timeout=3", "--max-restarts=0", "--", PYTHON, "train.py")
    det_lite(tmp_path, *arguments, env=env, expect=124)
    (hang,) = open_run("one", tmp_path / "storage").attempts[0].hangs
    own, _, worker = hang.stacks[0].partition("Forked process")
    assert "in _try_get_data" in own and "in __getitem__" in worker


@pytest.mark.slow
def test_a_mismatched_collective_names_the_rank_on_the_other_machine(tmp_path, monkeypatch):
    write_ranks_script(tmp_path / "train.py", TRAIN)
    monkeypatch.setenv("GLOO", "1")
    monkeypatch.setenv("FAULTS", json.dumps([(0, "torch.distributed.all_reduce(torch.ones(1))")]))
    with two_machines(tmp_path, PYTHON, "train.py", options=["--hang-timeout=4"]) as (first, second):
        assert (first.wait(240), second.wait()) == (0, 0), first.output + second.output
    run = open_run("one", tmp_path / "storage")
    assert states(run) == ["failed", "completed"]
    (hang,) = run.attempts[0].hangs
    assert hang.behind == [1]
    assert "in all_reduce" in hang.stacks[0] and "in should_preempt" in hang.stacks[1]
    assert "key-0123" not in hang.stacks[1]


@pytest.mark.slow
def test_without_the_flag_a_long_silence_is_reported_and_the_job_goes_on(tmp_path):
    write_script(tmp_path / "train.py", TRAIN)
    env = {
        "FAULTS": json.dumps([(0, "input(); ctx.preempt.should_preempt(); input()")]),
        "DET_LITE_HANG_ALERT": 1,
    }
    with start(tmp_path, "run", "--run=one", "--", PYTHON, "train.py", env=env) as job:
        job.wait_for("alert: The job hangs")
        job.release()
        run = open_run("one", tmp_path / "storage")
        wait_until(lambda: any(hang.recovered for hang in run.attempts[0].hangs))
        job.release()
        assert job.wait() == 0
    hang = run.attempts[0].hangs[0]
    assert not hang.killed and "in <module>" in hang.stacks[0]

    env["FAULTS"] = json.dumps([(0, "time.sleep(2)")] * 2)  # The next launch knows that such a silence ends.
    assert "alert" not in det_lite(tmp_path, "run", "--run=one", "--", PYTHON, "train.py", env=env)


HEALTHY = """
    import time
    from determined_lite import core
    from determined_lite._internal.storage import transfer

    def validate():
        for batch in range(50):
            time.sleep(0.1)

    def slowly(*arguments, upload=transfer.upload, **options):
        transfer.upload = upload
        time.sleep(5)
        return upload(*arguments, **options)

    with core.init() as ctx:
        is_chief = ctx.distributed.rank == 0
        ctx.preempt.should_preempt()
        time.sleep(4)  # start-up
        ctx.preempt.should_preempt()
        if not is_chief:
            validate()
        ctx.preempt.should_preempt()
        if is_chief:
            with ctx.checkpoint.store_path():
                time.sleep(4)
            with ctx.allow_silence(60):
                time.sleep(4)
        else:
            transfer.upload = slowly
        ctx.checkpoint.save({"total": [0]}, 1).wait()
    time.sleep(3)
"""


@pytest.mark.slow
def test_start_up_validation_and_saving_are_no_hang(tmp_path):
    write_script(tmp_path / "train.py", HEALTHY)
    _, run = supervise(tmp_path, *TWO_RANKS, env={**faults(), "LOCAL_WORLD_SIZE": 2})
    assert [(attempt.state, attempt.hangs) for attempt in run.attempts] == [("completed", [])]


def test_the_launchers_pass_the_flag_on(tmp_path):
    (tmp_path / "sweep.yaml").write_text("entrypoint: 'true'\nsearcher: {name: single, metric: loss}")
    for what in (["--", "true"], ["sweep.yaml"]):
        script = det_lite(tmp_path, "launch", "slurm", "--dry-run", "--hang-timeout=600", *what)
        assert "--hang-timeout=600" in script
    task = [
        "--cluster=c",
        "--image=i",
        "--pure_docker_mode",
        "--storage=s3://runs/r",
        "--run=one",
        "--",
        "true",
    ]
    assert "--hang-timeout=600" in det_lite(
        tmp_path, "launch", "beaker", "--dry-run", "--hang-timeout=600", *task
    )
    assert "1 second or more" in det_lite(tmp_path, "run", "--hang-timeout=0", "sweep.yaml", expect=2)


MISMATCH = """
    import re
    from determined_lite import core

    with core.init() as ctx:
        if ctx.info.attempt == 1:
            ctx.checkpoint.save({"old": [0]}, 1).wait()
            re.match("(a+)+b", "a" * 99)  # It holds the GIL, right after the first sign of progress.
        ctx.checkpoint.resume({"new": [0]})
"""


@pytest.mark.slow
def test_an_error_that_no_restart_can_cure_counts_on_any_machine(tmp_path):
    script = """
        from determined_lite import core, errors

        with core.init() as ctx:
            if ctx.distributed.rank == 1:
                raise errors.StateMismatch("it does not fit")
    """
    write_script(tmp_path / "train.py", script)
    with two_machines(tmp_path, PYTHON, "train.py") as (first, second):
        assert (first.wait(), second.wait()) == (78, 78), first.output + second.output
    assert "failed: RankFailed: Rank 1 failed with" in first.output
    assert states(open_run("one", tmp_path / "storage")) == ["failed"]


@pytest.mark.slow
@pytest.mark.parametrize("what", [("--run=one", "--", PYTHON, "train.py"), ("sweep.yaml",)])
def test_a_hang_is_restarted_but_an_error_that_no_restart_can_cure_is_not(tmp_path, what):
    write_script(tmp_path / "train.py", MISMATCH)
    experiment = {"entrypoint": [PYTHON, "train.py"], "searcher": {"name": "single", "metric": "loss"}}
    (tmp_path / "sweep.yaml").write_text(json.dumps(experiment))
    det_lite(tmp_path, "run", "--hang-timeout=2", *what, expect=78 if "--" in what else 1)
    (run,) = list_runs(tmp_path / "storage")
    assert [attempt.reason.partition(":")[0] for attempt in run.attempts] == ["it hung", "StateMismatch"]
