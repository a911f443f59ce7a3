"""Dataclasses, named tuples and enums come back as the script's own classes."""

import dataclasses
import enum
import functools
import json
import sys
import types
from typing import Any, NamedTuple

import numpy
import pytest

from determined_lite import errors
from determined_lite._internal.launch import fingerprints
from tests.state.support import resume, save


class Phase(enum.Enum):
    WARMUP = len
    MAIN = sum


class Parts(enum.IntFlag):
    HEAD = 1
    BODY = 2


class Score(NamedTuple):
    step: int
    losses: Any


@dataclasses.dataclass(frozen=True, slots=True)
class Key:
    name: str


@dataclasses.dataclass
class Progress:
    step: int = 0
    phase: Phase = Phase.WARMUP
    best: Score | None = None
    history: list = dataclasses.field(default_factory=list)

    def __post_init__(self):
        self.step *= 2
        self.undeclared = 0

    @functools.cached_property
    def label(self):
        return f"step {self.step}"


def format_of(storage, uuid):
    return json.loads((storage / uuid / "state.json").read_text())["format"]


def test_a_dataclass_is_refilled_in_place_without_running_its_code(tmp_path):
    saved = Progress(3, Phase.MAIN, Score(2, [0.5]), [Key("a"), Parts.HEAD | Parts.BODY, Parts(0)])
    saved.undeclared = {Key("b"): {Phase.MAIN}, Score(1, None): 2}
    save(tmp_path, {"progress": saved})
    loaded = Progress()
    history, _ = loaded.history, loaded.label
    resume(tmp_path, {"progress": loaded})
    assert repr(vars(loaded)) == repr(vars(saved))
    assert loaded.history is history and loaded.phase is Phase.MAIN and loaded.label == "step 6"


def test_arrays_and_lists_inside_instances_are_filled_in_place(tmp_path):
    def build(n):
        return {Phase.MAIN: Score(n, numpy.full(2, n)), "inner": Progress(n, history=[Score(n, [n])])}

    save(tmp_path, {"values": build(5)})
    values = build(0)
    array, inner, losses = values[Phase.MAIN].losses, values["inner"], values["inner"].history[0].losses
    resume(tmp_path, {"values": values})
    assert repr(values) == repr(build(5))
    assert (array.tolist(), inner.step, losses) == ([5, 5], 10, [5])


def test_the_state_supplies_a_class_that_no_module_has(tmp_path):
    def build(steps):
        @dataclasses.dataclass
        class Local:
            step: int

        return {"first": Local(0)}, [Local(step) for step in steps]

    save(tmp_path, dict(zip("ab", build([1, 2]), strict=True)))
    with pytest.raises(errors.StateMismatch, match=r"Local at state\['a'\]\['first'\].*no such class"):
        resume(tmp_path, {"a": {}, "b": []})
    first, later = build([])
    resume(tmp_path, {"a": first, "b": later})
    assert later == [type(first["first"])(1), type(first["first"])(2)]


def test_nothing_that_a_checkpoint_names_is_imported(tmp_path, monkeypatch):
    (tmp_path / "elsewhere.py").write_text("raise SystemExit('imported')")
    monkeypatch.syspath_prepend(tmp_path)
    save(tmp_path / "runs", {"values": [enum.Enum("Color", "RED", module="elsewhere").RED]})
    with pytest.raises(errors.StateMismatch, match=r"elsewhere\.Color"):
        resume(tmp_path / "runs", {"values": []})
    assert "elsewhere" not in sys.modules

    module = types.ModuleType("elsewhere")
    module.Color = type("Color", (), {})
    monkeypatch.setitem(sys.modules, "elsewhere", module)
    with pytest.raises(errors.StateMismatch, match="no such class"):
        resume(tmp_path / "runs", {"values": []})


@pytest.mark.parametrize(
    ("saved", "live", "message"),
    [
        (Key("a"), dataclasses.make_dataclass("Key", ["title"])("b"), r"\['name'\].*has \['title'\]"),
        (Score(1, 2), NamedTuple("Score", [("step", int)])(0), "was saved with the fields"),
        (Phase.MAIN, enum.Enum("Phase", "WARMUP").WARMUP, "no member 'MAIN'"),
    ],
)
def test_a_changed_class_is_refused_before_anything_changes(tmp_path, saved, live, message):
    save(tmp_path, {"steps": [1], "values": [saved]})
    state = {"steps": [0], "values": [live]}
    with pytest.raises(errors.StateMismatch, match=message):
        resume(tmp_path, state)
    assert state == {"steps": [0], "values": [live]}


def test_only_a_save_with_an_instance_has_format_2(tmp_path):
    values = [{"a": (1, numpy.ones(2))}, {Phase.MAIN: 1}, {"a": Score(1, 2)}]
    assert [
        format_of(tmp_path, save(tmp_path, {"a": each}, run=f"r{n}")) for n, each in enumerate(values)
    ] == [
        1,
        2,
        2,
    ]


def test_check_resume_names_the_field_that_differs(tmp_path):
    first, second = (
        fingerprints.of_state(
            tmp_path / save(tmp_path, {"p": Progress(1, phase, history=[{Key("a")}])}, run=phase.name)
        )
        for phase in Phase
    )
    assert [name for name in first if first[name] != second[name]] == ["state['p']['phase']"]
