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


def check_kill_and_resume(server, folder, command, *, ranks, kill_at, stop_at, last):
    """Kill a script, preempt it, and let it finish. Returns its run and that of an undisturbed twin."""
    plain, rough = folder / "plain", folder / "rough"
    expected = weights(server.run(plain, *command, ranks=ranks))

    server.run(rough, *command, ranks=ranks, signal_at=(kill_at, signal.SIGKILL), expect=KILLED)
    assert 0 < steps(only_run(rough))[-1] < kill_at
    output = server.run(rough, *command, ranks=ranks, signal_at=(stop_at, signal.SIGTERM))
    assert "final weights" not in output
    assert only_run(rough).state == "preempted"
    assert steps(only_run(rough))[-1] in (stop_at, stop_at + 1)
    assert weights(server.run(rough, *command, ranks=ranks)) == expected

    run = only_run(rough)
    assert (run.state, len(run.attempts), steps(run)[-1]) == ("completed", 3, last)
    assert list(series(run, "loss")) == list(range(1, last + 1))
    assert series(run, "loss") == series(only_run(plain), "loss")
    return run, only_run(plain)
