import enum
import importlib
import inspect
import re
import shutil

import pytest

from determined_lite.constants import VERSION
from tests.release import surface

pytestmark = pytest.mark.xdist_group("imports every framework")

CHANGELOG = (surface.PROJECT / "CHANGELOG.md").read_text()


def test_every_line_is_shown_by_the_manual_and_has_that_signature():
    assert sorted(surface.recorded() - surface.current()) == []


def test_all_that_the_manual_shows_has_a_line():
    assert sorted(surface.current() - surface.recorded()) == [], "run: python -m tests.release.surface"


@pytest.mark.skipif(not shutil.which("git"), reason="the earlier versions are in git")
def test_a_line_leaves_only_with_an_upgrade_step():
    assert surface.without_upgrade_step(surface.ever_recorded() - surface.recorded(), CHANGELOG) == []


def test_an_upgrade_step_must_name_what_left():
    changelog = "### New\n- `Keep.best`\n### Upgrade steps\n- Drop `warm` from `resume()`.\n- No `gc --yes`."
    named = ["determined_lite.core.CheckpointContext.resume(warm=None)", "det-lite gc --yes"]
    others = ["det-lite stop --yes", "determined_lite.core.Keep.best", "determined_lite.core.init(0: warm)"]
    assert surface.without_upgrade_step(named + others, changelog) == others


def test_the_changelog_begins_with_this_version():
    assert re.search(r"^## (.*)", CHANGELOG, re.M)[1] == VERSION


def test_the_command_reference_has_every_command_and_option():
    accepted = {name: flags - {"-h", "--help"} for name, flags in surface.options_by_command().items()}
    del accepted["det-lite launch"]
    assert surface.shown_options() == accepted


def test_each_exported_name_is_in_the_api_reference_with_text():
    shown = {name: value for name, value, _ in surface.directives()}
    for package in ("core", "data", "hooks", "launch", "storage", "tensorboard", "testing", "errors"):
        module = importlib.import_module(f"determined_lite.{package}")
        names = (name for name, value in vars(module).items() if not inspect.ismodule(value))
        assert {f"{module.__name__}.{name}" for name in names if name[0] != "_"} - shown.keys() == set()
    for name, value in shown.items():
        assert value.__doc__ or not (inspect.isclass(value) or inspect.isfunction(value)), name
        if isinstance(value, enum.EnumMeta):
            assert set(surface.attributes(value)) == set(value.__members__), name
