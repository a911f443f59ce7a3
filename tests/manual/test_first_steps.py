"""Follows the README's example and the tutorial as a reader would."""

import os
import re
import signal

import pytest

import determined_lite
from tests.manual import shell
from tests.manual.pages import README, TUTORIAL, blocks
from tests.support.processes import wait_until

KEYS = {"^C": signal.SIGINT, "^\\": signal.SIGQUIT}
# The tutorial warns that these differ: folders, ids, times, and the step that Ctrl-C happens to meet.
VARIES = r"/home/\S+(?=:)|[0-9a-f-]{36}|[\d.]+s\b|\b11\b|(?<=loss=)0\.997369"


def assert_shows(output, shown):
    position, output = 0, re.sub(" +", " ", output)
    for line in (re.sub(" +", " ", line) for line in shown if line not in ("", "...", *KEYS)):
        pattern = re.compile(r"\S+".join(map(re.escape, re.split(VARIES, line))))
        found = pattern.search(output, position)
        assert found, f"the tutorial shows {line!r}, but the command printed:\n{output}"
        position = found.end()


@pytest.mark.slow
@pytest.mark.slow
def test_the_tutorial(tmp_path):
    (tmp_path / "train.py").write_text(blocks(TUTORIAL, "python")[0].code)
    exports = ""
    for step in re.split(r"^\$ ", "".join(b.code for b in blocks(TUTORIAL, "console")), flags=re.M)[1:]:
        command, *shown = step.splitlines()
        key = next((line for line in shown if line in KEYS), None)
        if command.startswith("export "):
            exports += f"{command}\n"
        elif key is None:
            assert_shows(shell.run(tmp_path, exports + command), shown)
        else:
            # A shell's background job, which the tests may be, ignores SIGQUIT and passes that on.
            before = signal.signal(signal.SIGQUIT, signal.SIG_DFL)
            with shell.start(tmp_path, f"{exports}ulimit -c 0; exec {command}") as job:
                signal.signal(signal.SIGQUIT, before)
                job.wait_for(shown[shown.index(key) - 1])
                os.killpg(job.process.pid, KEYS[key])
                assert job.wait() == (130 if key == "^C" else -signal.SIGQUIT), job.output
                assert_shows(job.output, shown)


def test_the_readme_example_stops_on_ctrl_c_and_continues(tmp_path):
    (tmp_path / "train.py").write_text(blocks(README, "python")[0].code)
    train, look = next(b.code for b in blocks(README, "sh") if "train.py" in b.code).splitlines()

    def train_until_ctrl_c(greeting, after_step):
        with shell.start(tmp_path, f"exec {train}") as job:
            job.wait_for(greeting, timeout=120)
            [run] = determined_lite.list_runs(tmp_path / "runs")
            wait_until(lambda: any(each.steps_completed > after_step for each in run.checkpoints()))
            job.send(signal.SIGINT)
            assert job.wait() == 130, job.output
        step = run.checkpoints()[-1].steps_completed
        assert [row["steps_completed"] for row in run.metrics("training")] == list(range(1, step + 1))
        return step

    step = train_until_ctrl_c("starting from the beginning", 0)
    train_until_ctrl_c(f"resuming at step {step} ", step)
    assert "cancelled" in shell.run(tmp_path, look)
