import os
import signal
import sys
import threading

import pytest

from determined_lite import core, errors, open_run
from determined_lite._internal.record.run_log import RunLog
from determined_lite._internal.storage.stores.filesystem import FilesystemStore
from tests.support.processes import Job, run_script, wait_until, write_script
from tests.support.training import save, saved_steps

LOOP = """
    from determined_lite import core

    with core.init(run="job") as ctx:
        for step in range(1, 100):
            ctx.train.report_training_metrics(step, {"loss": 1.0})
            if step == 2:
                print("in a step")
                input()
            if ctx.preempt.should_preempt():
                with ctx.checkpoint.store_path({"steps_completed": step}):
                    print("in a save")
                    input()
                break
    print("after the block")
"""


@pytest.fixture
def launch(folder_storage, tmp_path):
    def start(source, **env):
        script = write_script(tmp_path / "train.py", source)
        return Job(tmp_path, script, env={"DET_LITE_STORAGE": folder_storage, **env})

    return start


@pytest.fixture
def run(folder_storage):
    return lambda: open_run("job", folder_storage)


@pytest.mark.parametrize("signum", [signal.SIGTERM, signal.SIGUSR2, signal.SIGHUP])
def test_signals_in_a_step_and_in_the_save_give_one_save_at_the_boundary(launch, run, folder_storage, signum):
    with launch(LOOP) as job:
        for place in ("in a step", "in a save"):
            job.wait_for(place)
            job.send(signum)
            job.send(signum)
            job.release()
        assert job.wait() == 75 and "after the block" in job.output, job.output
    assert run().state == "preempted" and saved_steps(folder_storage) == [2] and len(run().metrics()) == 2


@pytest.mark.parametrize("presses", [1, 2])
def test_ctrl_c_asks_and_a_second_one_interrupts(launch, run, folder_storage, presses):
    with launch(LOOP) as job:
        job.wait_for("in a step")
        job.send(signal.SIGINT)
        job.wait_for("Press Ctrl-C again")
        job.release()
        job.wait_for("in a save")
        job.send(signal.SIGINT) if presses == 2 else job.release()
        assert job.wait() == (130 if presses == 1 else -signal.SIGINT), job.output
    assert run().state == "cancelled" and saved_steps(folder_storage) == ([2] if presses == 1 else [])


@pytest.mark.parametrize(
    ("signum", "code", "state"),
    [(signal.SIGTERM, 143, "preempted"), (signal.SIGINT, -signal.SIGINT, "cancelled")],
)
def test_a_script_that_never_asks_ends_at_once_with_its_metrics_stored(launch, run, signum, code, state):
    with launch(LOOP.replace("ctx.preempt.should_preempt()", "False")) as job:
        job.wait_for("in a step")
        job.send(signum)
        assert job.wait() == code, job.output
    assert run().state == state and len(run().metrics()) == 2


def test_sigusr1_prints_stacks_and_the_stop_signals_can_be_chosen(launch, run):
    with launch(LOOP, DET_LITE_STOP_SIGNALS="hup") as job:
        job.wait_for("in a step")
        job.send(signal.SIGUSR1)
        job.wait_for('train.py", line')
        job.send(signal.SIGHUP)
        job.release()
        job.wait_for("in a save")
        job.send(signal.SIGTERM)
        assert job.wait() == -signal.SIGTERM
    with launch(LOOP, DET_LITE_STOP_SIGNALS="SIGTERM,SIGKILL") as job:
        assert job.wait() == 1 and "DET_LITE_STOP_SIGNALS names SIGKILL" in job.output


@pytest.mark.parametrize("acknowledge", [False, True])
def test_a_true_answer_leaves_the_run_unfinished(folder_storage, run, acknowledge):
    with core.init(checkpoint_storage=folder_storage, run="job") as ctx:
        assert not ctx.preempt.should_preempt()
        os.kill(os.getpid(), signal.SIGTERM)
        assert ctx.preempt.should_preempt(auto_ack=False)
        if acknowledge:
            ctx.preempt.acknowledge_preemption_signal()
    assert run().state == "preempted"


@pytest.mark.parametrize(
    ("error", "state", "reason"),
    [
        (SystemExit(0), "completed", None),
        (SystemExit(3), "failed", "SystemExit: 3"),
        (OSError("https://me:hunter2@host"), "failed", "OSError: https://********@host"),
    ],
)
def test_how_the_block_is_left_decides_the_outcome(folder_storage, run, error, state, reason):
    with pytest.raises(type(error)), core.init(checkpoint_storage=folder_storage, run="job") as ctx:
        ctx.train.report_training_metrics(1, {"loss": 1.0})
        raise error
    assert (run().state, run().attempts[-1].reason, len(run().metrics())) == (state, reason, 1)


def test_every_exit_step_runs_and_a_failed_one_is_not_hidden_by_sys_exit(folder_storage, run):
    class NoMetrics(FilesystemStore):
        def put(self, key, data):
            if "/metrics/" in key:
                raise errors.StorageError("no room for metrics")
            super().put(key, data)

    handler, threads = signal.getsignal(signal.SIGTERM), threading.enumerate()
    with pytest.raises(errors.StorageError, match="no room for metrics"):
        with core.init(checkpoint_storage=NoMetrics(folder_storage), run="job") as ctx:
            ctx.train.report_training_metrics(1, {"loss": 1.0})
            save(ctx, 1)
            sys.exit()
    assert run().state == "failed" and saved_steps(folder_storage) == [1]
    assert signal.getsignal(signal.SIGTERM) is handler and set(threading.enumerate()) <= set(threads)


def test_a_stop_request_in_the_log_reaches_the_loop(folder_storage, run, monkeypatch):
    monkeypatch.setenv("DET_LITE_LEASE_SECONDS", "0.3")
    with core.init(checkpoint_storage=folder_storage, run="job") as ctx:
        RunLog(FilesystemStore(folder_storage), "job").append(lambda state: {"type": "stop", "attempt": 1})
        wait_until(ctx.preempt.should_preempt)
    assert run().state == "cancelled"


def test_off_the_main_thread_it_warns_and_works(folder_storage, caplog):
    def train():
        with core.init(checkpoint_storage=folder_storage, run="job") as ctx:
            assert not ctx.preempt.should_preempt()
            save(ctx, 1)

    thread = threading.Thread(target=train)
    thread.start()
    thread.join()
    assert "not on the main thread" in caplog.text and saved_steps(folder_storage) == [1]


def test_start_and_close_by_hand(folder_storage, run):
    ctx = core.init(checkpoint_storage=folder_storage, run="job")
    with pytest.raises(RuntimeError, match="started"):
        ctx.preempt.should_preempt()
    ctx.start()
    assert not ctx.preempt.should_preempt()
    ctx.close()
    ctx.close()
    assert run().state == "completed"


def test_a_context_that_is_never_closed_still_stores_its_metrics(launch, run):
    source = """
        from determined_lite import core

        core.init(run="job").train.report_training_metrics(1, {"loss": 1.0})
        1 / 0
    """
    with launch(source) as job:
        assert job.wait() == 1
    assert run().attempts[-1].reason == "ZeroDivisionError: division by zero" and len(run().metrics()) == 1


def test_a_script_that_forgets_to_close_is_told_that_its_run_failed(launch, run):
    with launch("from determined_lite import core; core.init(run='job')") as job:
        assert job.wait() == 0
    assert "counts as failed" in job.output and run().state == "failed"


def test_forked_children_end_nothing_and_can_be_terminated(launch, run):
    source = """
        import multiprocessing, os, sys, time
        from determined_lite import core, open_run

        with core.init(run="job") as ctx:
            ctx.preempt.should_preempt()
            with ctx.checkpoint.store_path({"steps_completed": 1}) as (path, _):
                (path / "weights").write_text("w")
                if os.fork() == 0:
                    try:
                        ctx.train.report_training_metrics(1, {"loss": 1.0})
                    except RuntimeError as error:
                        sys.exit(str(error))
                os.wait()
                assert (path / "weights").exists()
            assert open_run("job").state == "running"

            forking = multiprocessing.get_context("fork")
            ready = forking.Event()
            child = forking.Process(target=lambda: (ready.set(), time.sleep(600)))
            child.start()
            ready.wait()
            child.terminate()
            child.join()
            assert child.exitcode == -15 and not ctx.preempt.should_preempt()
    """
    with launch(source) as job:
        assert job.wait() == 0 and "A forked child cannot report" in job.output, job.output
    assert run().state == "completed" and len(run().checkpoints()) == 1 and run().metrics() == []


def test_a_run_leaves_the_process_as_it_found_it(tmp_path):
    script = write_script(
        tmp_path / "train.py",
        """
        import random, signal, sys, threading

        generator = random.getstate()
        from determined_lite import core

        heavy = {"boto3", "google.cloud", "numpy", "pydantic", "requests", "rich", "tensorboard", "torch"}
        assert not heavy & set(sys.modules), heavy & set(sys.modules)
        signal.signal(signal.SIGTERM, print)
        for _ in range(2):
            with core.init(checkpoint_storage="runs") as ctx:
                ctx.train.report_training_metrics(1, {"loss": 1.0})
                with ctx.checkpoint.store_path():
                    pass
                assert ctx.distributed.allgather("a") == ["a"] and ctx.distributed.size == 1
            assert signal.getsignal(signal.SIGTERM) is print and threading.active_count() == 1
        assert random.getstate() == generator and not {"torch", "tensorflow"} & set(sys.modules)
        """,
    )
    assert len(run_script(tmp_path, script).splitlines()) == 2


def test_a_signal_before_the_first_should_preempt_waits_for_a_commit_in_progress(folder_storage, run):
    class Signalled(FilesystemStore):
        def put(self, key, data):
            if b'"written"' in data:
                signal.raise_signal(signal.SIGTERM)
            super().put(key, data)

    with pytest.raises(SystemExit) as leaving:
        with core.init(checkpoint_storage=Signalled(folder_storage), run="job") as ctx:
            save(ctx, 1)
            pytest.fail("the script went on")
    assert (leaving.value.code, run().state, saved_steps(folder_storage)) == (143, "preempted", [1])


def test_an_exit_that_python_drops_is_raised_again_but_a_handler_may_still_save(folder_storage):
    with pytest.raises(SystemExit), core.init(checkpoint_storage=folder_storage, run="job") as ctx:
        try:
            signal.raise_signal(signal.SIGTERM)
        except SystemExit:
            save(ctx, 1)
        save(ctx, 2)
    assert saved_steps(folder_storage) == [1]


def test_a_script_that_never_asks_keeps_its_own_handler(launch, run, folder_storage):
    source = """
        import signal
        from determined_lite import core

        heard = []
        signal.signal(signal.SIGTERM, lambda *_: heard.append(True))
        with core.init(run="job") as ctx:
            signal.raise_signal(signal.SIGTERM)
            with ctx.checkpoint.store_path({"steps_completed": len(heard)}):
                pass
    """
    with launch(source) as job:
        assert job.wait() == 75, job.output
    assert run().state == "preempted" and saved_steps(folder_storage) == [1]


def test_a_signal_after_the_last_should_preempt_applies_to_the_next_context_only(folder_storage):
    answers = []
    for number in range(3):
        with core.init(checkpoint_storage=folder_storage) as ctx:
            answers.append(ctx.preempt.should_preempt())
            if number == 0:
                signal.raise_signal(signal.SIGTERM)
    assert answers == [False, True, False]
