import pytest

from docs import build_api
from tests.release import surface

pytestmark = pytest.mark.xdist_group("imports every framework")


def test_nothing_that_was_released_is_gone_or_changed():
    assert sorted(surface.recorded() - surface.current()) == []


def test_what_is_public_is_so_on_purpose():
    assert sorted(surface.current() - surface.recorded()) == [], "run: python -m tests.release.surface"


def test_the_api_reference_says_what_the_docstrings_do():
    assert build_api.PAGE.read_text() == build_api.render(), "run: python docs/build_api.py"
