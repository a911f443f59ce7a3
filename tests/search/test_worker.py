"""One worker in this process, so that a test can hold its main thread at a chosen moment."""

import threading

import pytest

from determined_lite import open_run
from determined_lite._internal.launch.devices import Share
from determined_lite._internal.launch.search_worker import SearchWorker
from tests.search.support import begin, worker
from tests.support.processes import wait_until, write_script

FIRST_ATTEMPT_WAITS = """
    import os, pathlib, signal, time
    from determined_lite import core

    with core.init() as ctx:
        if ctx.info.run_name.endswith("-1") and ctx.info.attempt == 1:
            ctx.preempt.should_preempt()
            pathlib.Path("waiting").touch()
            while not (os.path.exists("go") or ctx.preempt.should_preempt()):
                time.sleep(0.02)
            os.kill(os.getpid(), signal.SIGTERM)
            while not ctx.preempt.should_preempt():
                time.sleep(0.02)
        pathlib.Path("go").touch()
"""


def stop_the_trial(folder, experiment):
    (folder / "go").touch()
    wait_until(lambda: not any(each.name.startswith("det-lite: trial") for each in threading.enumerate()))


def take_the_trial_and_give_it_back(folder, experiment):
    wait_until((folder / "waiting").exists)
    experiment.release(experiment.take(worker("other"), gone={experiment.state.open[1].worker["id"]}))


@pytest.mark.parametrize("meanwhile", [stop_the_trial, take_the_trial_and_give_it_back])
def test_a_trial_can_come_free_while_its_worker_looks_away(tmp_path, meanwhile):
    write_script(tmp_path / "train.py", FIRST_ATTEMPT_WAITS)
    searcher = {"name": "random", "max_trials": 2, "max_concurrent_trials": 1}
    experiment = begin(tmp_path, searcher, hyperparameters={}, max_restarts=0)
    seen = []

    def watch(ended):
        if not seen:
            meanwhile(tmp_path, experiment)
        seen.append(ended)

    SearchWorker(experiment, [Share("cpu", {}, [])] * 2, 300, {}, echo=False).run(watch)
    assert [(ended.trial.number, ended.outcome) for ended in seen if ended] == [
        (1, "completed"),
        (2, "completed"),
    ]
    assert len(open_run("exp-trial-1", tmp_path / "store").attempts) == 2
