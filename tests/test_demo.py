import pathlib
import re

import pytest

from tests.support.processes import Job

DEMO = pathlib.Path(__file__).parents[1] / "examples" / "demo.py"


@pytest.mark.slow
def test_the_demo_ends_with_identical_weights(tmp_path):
    with Job(tmp_path, DEMO) as job:
        assert job.wait(timeout=280) == 0, job.output
    first, second = re.findall(r"[1-9][\d,]+ weights, SHA-256 \w+", job.output)
    assert first == second and "preempted, lost, completed" in job.output
