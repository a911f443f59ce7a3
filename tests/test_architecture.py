"""The rules of the source tree that import-linter cannot check."""

import ast
import collections
import pathlib
import re
import typing

import pytest

import determined_lite
from determined_lite._internal.record.log import entries as run_entries
from determined_lite._internal.schedulers import torchrun
from determined_lite._internal.schedulers.job import VARIABLE_PREFIXES
from determined_lite._internal.search.log import entries as experiment_entries

ROOT = pathlib.Path(determined_lite.__file__).parent
SOURCES = {path.relative_to(ROOT): ast.parse(path.read_bytes()) for path in sorted(ROOT.rglob("*.py"))}
PREFIXES = "|".join((*VARIABLE_PREFIXES, *torchrun.VARIABLE_PREFIXES))
VARIABLE = re.compile(rf"\b({PREFIXES}|({'|'.join(torchrun.VARIABLE_NAMES)})\b)")
# These put variables into a child's environment, its arguments or a job's description.
VARIABLE_WRITERS = {
    *(f"_internal/launch/{name}.py" for name in ("beaker_submit", "slurm_script", "trial_job")),
    "launch/torch_distributed.py",
    "testing/_ranks.py",
}


def nodes(kind):
    return [
        (path, node) for path, tree in SOURCES.items() for node in ast.walk(tree) if isinstance(node, kind)
    ]


def package(parts):
    return parts[: 2 if parts[:1] == ("_internal",) else 1]


def test_no_package_imports_the_underscored_modules_or_names_of_another():
    found = []
    for path, node in nodes(ast.ImportFrom | ast.Import):
        for alias in node.names:
            top, *parts = f"{getattr(node, 'module', '')}.{alias.name}".lstrip(".").split(".")
            is_private = any(
                part.startswith("_") and part != "_internal" and part[:2] != "__" for part in parts
            )
            is_own = package(tuple(parts)) == package(path.parts) or path.parts == ("__init__.py",)
            if top == ROOT.name and is_private and not is_own:
                found.append(f"{path}: {'.'.join(parts)}")
    assert found == []


def entry_types(module):
    fields = [getattr(value, "__annotations__", {}) for value in vars(module).values()]
    return {typing.get_args(field["type"])[0] for field in fields if "type" in field}


def test_only_the_logs_of_runs_experiments_and_models_make_entries():
    types = entry_types(run_entries) | entry_types(experiment_entries)
    writers = {
        str(path)
        for path, node in nodes(ast.Dict)
        for key, value in zip(node.keys, node.values, strict=True)
        if getattr(key, "value", None) == "type" and getattr(value, "value", None) in types
    }
    writers |= {
        str(path)
        for path, node in nodes(ast.Call)
        if any(word.arg == "type" and getattr(word.value, "value", None) in types for word in node.keywords)
    }
    writers.discard("_internal/record/damage/salvage.py")  # It replays lost entries, and stores none.
    logs = ("record/run_log.py", "search/experiment_log.py", "record/models/model_log.py")
    assert writers == {f"_internal/{path}" for path in logs}


def test_every_folder_has_fewer_than_25_files():
    sizes = collections.Counter(path.parent for path in SOURCES)
    assert {str(folder): size for folder, size in sizes.items() if size >= 25} == {}


def is_lookup(node):
    match node:
        case ast.Subscript(ctx=ast.Load()) | ast.Compare():
            return True
        case ast.Call(func=ast.Attribute(attr=name) | ast.Name(id=name)):
            return name in ("get", "getenv", "pop", "startswith")
    return False


def scheduler_reads(source, may_write=False):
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
        for path in ROOT.rglob("*.py")
        if not (name := path.relative_to(ROOT).as_posix()).startswith("_internal/schedulers/")
        if (strings := scheduler_reads(path.read_text(), may_write=name in VARIABLE_WRITERS))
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
        ('os.environ.get("RANK")', True, False),
        ('"TORCHELASTIC_RUN_ID" in os.environ', True, False),
        ('PORT = "MASTER_PORT"', False, False),
        ('os.environ.get("DET_LITE_SLOW_RANK_WARNING")', False, True),
        ('added = {"WORLD_SIZE": 2}', True, True),
        ('added["SLURM_PROCID"] = "0"', True, True),
        ('ValueError("Set BEAKER_TOKEN first.")', False, True),
    ],
)
def test_the_check_tells_reads_from_writes_and_messages(source, may_write, allowed):
    assert (scheduler_reads(source, may_write) == []) == allowed
