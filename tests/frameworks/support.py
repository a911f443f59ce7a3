import itertools
import re
import signal

import determined_lite

KILLED = -signal.SIGKILL


def weights(output):
    (found,) = re.findall(r"final weights: (\w+)", output)
    return found


def only_run(folder):
    (run,) = determined_lite.list_runs(folder / "storage")
    return run


def series(run, name, group="training"):
    return {row["steps_completed"]: row[name] for row in run.metrics(group) if name in row}


def steps(run):
    return [checkpoint.steps_completed for checkpoint in run.checkpoints()]


def check_kill_and_resume(server, folder, command, setting, *, kill_at, stop_at, last):
    """Kill a script, preempt it, and let it finish. Returns its run and that of an undisturbed twin."""
    ranks, plain, rough = setting
    # Each start gets a new folder, as on a new machine.
    folders = (folder / str(number) for number in itertools.count())

    def start(storage, **options):
        env = {"DET_LITE_STORAGE": storage}
        output = server.run(next(folders), *command, ranks=ranks, env=env, **options)
        (run,) = determined_lite.list_runs(storage)
        return run, output

    twin, undisturbed = start(plain)
    run, _ = start(rough, signal_at=(kill_at, signal.SIGKILL), expect=KILLED)
    assert 0 < steps(run)[-1] < kill_at
    run, output = start(rough, signal_at=(stop_at, signal.SIGTERM))
    assert "final weights" not in output
    assert run.state == "preempted"
    assert steps(run)[-1] in (stop_at, stop_at + 1)
    run, output = start(rough)
    assert weights(output) == weights(undisturbed)

    assert (run.state, len(run.attempts), steps(run)[-1]) == ("completed", 3, last)
    assert list(series(run, "loss")) == list(range(1, last + 1))
    assert series(run, "loss") == series(twin, "loss")
    return run, twin
