"""Checks the compatibility table against the installed Determined and our own package."""

import contextlib
import enum
import importlib
import importlib.util
import inspect
import pathlib
import re
import typing

import pytest

from determined_lite import core, errors, storage, tensorboard

GUIDE = (pathlib.Path(__file__).parents[2] / "docs/reference/determined.md").read_text()
SECTIONS = {
    ".core": "`core`",
    ".common.storage": "`common.storage`",
    ".tensorboard": "`tensorboard`",
    "": "The top level",
}
MISSING = object()


def rows(heading):
    section = GUIDE.partition(f"## {heading}\n")[2].partition("\n#")[0]
    cells = [line.split("|")[1:-1] for line in section.splitlines() if line.startswith("| `")]
    return [(name, row[1].strip()) for row in cells for name in re.findall("`(.+?)`", row[0])]


def public_names(module):
    for name, value in vars(module).items():
        if inspect.ismodule(value):
            # Count submodules only below the top level, where any import would leave a name behind.
            is_own = "." in module.__name__ and value.__name__ == f"{module.__name__}.{name}"
        else:
            is_alias = typing.get_origin(value) is not None and not hasattr(typing, name)
            is_own = is_alias or getattr(value, "__module__", "determined").startswith("determined")
        if is_own and not name.startswith("_"):
            yield name, value


def parameters(function):
    def shown(default):
        # Where Determined has a selector or mangler that changes nothing, we have None.
        return None if inspect.isfunction(default) else getattr(default, "name", default)

    return [(p.name, p.kind, shown(p.default)) for p in inspect.signature(function).parameters.values()]


def classify(theirs, ours):
    if ours is MISSING:
        return "absent"
    if isinstance(theirs, enum.EnumMeta):
        return "same" if {m.name: m.value for m in theirs} == {m.name: m.value for m in ours} else "other"
    if isinstance(theirs, str):
        return "same" if theirs == ours else "other"
    if not (inspect.isroutine(theirs) or inspect.isclass(theirs)):
        return "same"
    before, after = parameters(theirs), parameters(ours)
    return "same" if before == after else "extended" if accepts_every_call(before, after) else "other"


def accepts_every_call(before, after):
    empty, by_name = inspect.Parameter.empty, {name: default for name, _, default in after}
    if [kind for _, kind, _ in after] == [inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD]:
        return True  # tensorboard.build, which has a test of its own below
    old, new = ([name for name, kind, _ in each if kind is not kind.KEYWORD_ONLY] for each in (before, after))
    return (
        new[: len(old)] == old
        and all(name in by_name and default in (empty, by_name[name]) for name, _, default in before)
        and all(default is not empty or name in [each[0] for each in before] for name, _, default in after)
    )


def member(kind, name):
    return getattr(kind, name, getattr(kind, "__dataclass_fields__", {}).get(name, MISSING))


@pytest.mark.parametrize("path", SECTIONS)
def test_the_table_is_true_and_complete(path):
    theirs, ours = (importlib.import_module(package + path) for package in ("determined", "determined_lite"))
    table = dict(rows(SECTIONS[path]))
    assert len(table) == len(rows(SECTIONS[path]))
    found, listed = {}, {}
    for name, value in public_names(theirs):
        if inspect.ismodule(value):
            with contextlib.suppress(ModuleNotFoundError):
                importlib.import_module(f"{ours.__name__}.{name}")
        counterpart = getattr(ours, name, MISSING)
        found[name], listed[name] = classify(value, counterpart), table.get(name, "same")
        if counterpart is MISSING or not inspect.isclass(value) or issubclass(value, enum.Enum | Exception):
            continue
        for attribute in (each for each in dir(value) if not each.startswith("_")):
            key, inherited = f"{name}.{attribute}", (f"{base.__name__}.{attribute}" for base in value.__mro__)
            found[key] = classify(getattr(value, attribute), member(counterpart, attribute))
            listed[key] = next((table[each] for each in inherited if each in table), "same")
    assert listed == found
    assert table.keys() <= found.keys()


def test_build_takes_determineds_keywords(tmp_path):
    from determined import tensorboard as theirs

    config = {"type": "shared_fs", "host_path": str(tmp_path)}
    values = ["cluster", "1", "2", config, None, False, False]
    manager = tensorboard.build(**dict(zip(inspect.signature(theirs.build).parameters, values, strict=True)))
    assert manager.sync_path == theirs.build(*values).sync_path


def test_the_absent_modules_are_absent_and_the_errors_are_not():
    for module, _ in rows("Absent modules"):
        assert importlib.util.find_spec(f"determined.{module}")
        assert not importlib.util.find_spec(f"determined_lite.{module}")
    theirs, ours = (importlib.import_module(name) for name in ("determined", "determined_lite"))
    named = set(re.findall(r"`(\w+Exception)`", GUIDE))
    assert (
        named
        == {name for name in vars(ours.common.api.errors) if name[0] != "_"}
        <= vars(theirs.common.api.errors).keys()
    )


def test_a_dummy_checkpoint_context_stores_and_verifies(tmp_path):
    checkpoints = core.DummyCheckpointContext(core.DummyDistributedContext(), storage.from_string(tmp_path))
    with checkpoints.store_path({"steps_completed": 1}) as (path, uuid):
        (path / "weights").write_text("1")
    assert checkpoints.get_metadata(uuid) == {"steps_completed": 1}
    (tmp_path / uuid / "weights").write_text("2")
    with pytest.raises(errors.CheckpointCorrupt):
        checkpoints.download(uuid, tmp_path / "copy")


def test_the_other_dummies_log(tmp_path, caplog):
    caplog.set_level("INFO")
    one_rank, train = core.DummyDistributedContext(), core.DummyTrainContext(tmp_path)
    train.report_training_metrics(3, {"loss": 0.5})
    train.report_progress(0.25)
    assert train.get_tensorboard_path() == tmp_path
    with core.DummyPreemptContext(one_rank) as preempt:
        assert not preempt.should_preempt()
    assert next(core.DummySearcherContext(one_rank, 5).operations()).length == 5
    assert next(core.SearcherContextMissing().operations()).length == 1
    core.DummySearcherOperation(4, True).report_progress(3)
    with pytest.raises(RuntimeError, match="only rank 0"):
        core.DummySearcherOperation(4, False).report_completed(0.5)
    with pytest.raises(ValueError, match="sampling_interval"):
        core.DummyProfilerContext().on(0)
    core.DummyExperimentalCoreContext().report_task_using_checkpoint("some-id")
    assert all(text in caplog.text for text in ("step 3: {'loss': 0.5}", "0.25", "0.75", "some-id"))
