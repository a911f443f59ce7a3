import pathlib

import pytest

from tests.support.processes import Job


@pytest.mark.slow
@pytest.mark.parametrize(("operation", "outcomes"), [("rewind", [2, 4]), ("fork", [1, 2])])
def test_a_crash_at_any_storage_operation_is_mended_by_the_same_command(
    storage, tmp_path, operation, outcomes
):
    env = {"PYTHONPATH": pathlib.Path(__file__).parents[2]}
    with Job(tmp_path, "-m", "tests.course.crashing", storage, operation, env=env) as job:
        assert job.wait(timeout=280) == 0, job.output[-3000:]
    assert f"with outcomes {outcomes}" in job.output
