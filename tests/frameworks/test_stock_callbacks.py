"""Each case stops a trainer at every step in turn, and then starts the finished run once more."""

import ast
import pathlib

import pytest

pytestmark = pytest.mark.xdist_group("frameworks")


def cases(framework):
    """Read the names from the source, because importing a framework takes seconds."""
    script = pathlib.Path(__file__).with_name(f"{framework}_table.py")
    assignments = [node for node in ast.parse(script.read_text()).body if isinstance(node, ast.Assign)]
    (table,) = [node.value for node in assignments if node.targets[0].id == "CASES"]
    for name in (key.value for key in table.keys):
        yield pytest.param(script, name, id=f"{framework}: {name}")


@pytest.mark.parametrize(("script", "name"), [*cases("lightning"), *cases("transformers")])
@pytest.mark.slow
def test_a_run_that_is_stopped_at_every_step_ends_as_the_plain_trainer_does(server, tmp_path, script, name):
    assert "the results are equal" in server.run(tmp_path, script, name)
