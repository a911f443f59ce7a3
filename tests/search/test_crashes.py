import pathlib
import re

import pytest

from tests.support.processes import run_script

PROJECT = pathlib.Path(__file__).parents[2]


@pytest.mark.slow
@pytest.mark.parametrize("entry_type", ["restart", "reopen"])
def test_a_crash_at_any_storage_operation_tries_a_search_again_exactly_once(tmp_path, entry_type):
    output = run_script(
        tmp_path, "-m", "tests.search.crashing", tmp_path, entry_type, env={"PYTHONPATH": PROJECT}
    )
    assert int(re.search(r"crashed at (\d+) operations", output)[1]) >= 8
