"""Only `_internal/schedulers/` reads a scheduler's variables or calls scontrol. `launch/` may set them."""

import ast
import pathlib
import re

import pytest

import determined_lite
from determined_lite._internal.schedulers.job import VARIABLE_PREFIXES

PACKAGE = pathlib.Path(determined_lite.__file__).parent
VARIABLE = re.compile(rf"\b({'|'.join(VARIABLE_PREFIXES)})")
# These put variables into a child's environment or a job's description.
WRITERS = {f"_internal/launch/{name}.py" for name in ("beaker_submit", "slurm_script", "trial_job")}


def is_lookup(node):
    match node:
        case ast.Subscript(ctx=ast.Load()) | ast.Compare():
            return True
        case ast.Call(func=ast.Attribute(attr=name) | ast.Name(id=name)):
            return name in ("get", "getenv", "pop", "startswith")
    return False


def violations(source, may_write=False):
    """The offending strings. A string with a space is a message or a script, and may name anything."""
    found = []
    for parent in ast.walk(ast.parse(source)):
        for node in ast.iter_child_nodes(parent):
            if isinstance(node, ast.Constant) and isinstance(node.value, str | bytes):
                text = node.value if isinstance(node.value, str) else node.value.decode("latin-1")
                is_variable = " " not in text and VARIABLE.search(text)
                if text == "scontrol" or (is_variable and (not may_write or is_lookup(parent))):
                    found.append(text)
    return found


def test_only_the_schedulers_package_reads_scheduler_variables():
    found = {
        name: strings
        for path in PACKAGE.rglob("*.py")
        if not (name := path.relative_to(PACKAGE).as_posix()).startswith("_internal/schedulers/")
        if (strings := violations(path.read_text(), may_write=name in WRITERS))
    }
    assert found == {}


@pytest.mark.parametrize(
    ("source", "may_write", "allowed"),
    [
        ('NAMES = ("SLURM_JOB_ID",)', False, False),
        ('os.environ.get("BEAKER_TASK_ID")', True, False),
        ('os.environ["SLURMD_NODENAME"]', True, False),
        ('b"SLURM_JOB_ID=" in block', True, False),
        ('run(["scontrol", "requeue"])', True, False),
        ('added["SLURM_PROCID"] = "0"', True, True),
        ('ValueError("Set BEAKER_TOKEN first.")', False, True),
    ],
)
def test_the_check_tells_reads_from_writes_and_messages(source, may_write, allowed):
    assert (violations(source, may_write) == []) == allowed
