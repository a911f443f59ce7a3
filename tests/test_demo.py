import pathlib
import re
import shlex

import pytest

from determined_lite import list_runs
from tests.support.processes import Job

DEMO = pathlib.Path(__file__).parents[1] / "examples" / "demo.py"


@pytest.mark.slow
def test_the_demo_ends_with_identical_weights(tmp_path):
    with Job(tmp_path, DEMO, env={"TMPDIR": tmp_path}) as job:
        assert job.wait(timeout=280) == 0, job.output
    first, second = re.findall(r"[1-9][\d,]+ weights, SHA-256 \w+", job.output)
    assert first == second and "preempted, lost, completed" in job.output
    program, command, option, storage = shlex.split(job.output.splitlines()[-1])
    assert pathlib.Path(program).exists() and (command, option) == ("ui", "--storage")
    assert [run.name for run in list_runs(storage)] == ["uninterrupted", "interrupted"]
