"""What can be wrong with an experiment."""

import difflib
from collections.abc import Iterable

from determined_lite import errors


class BadExperiment(errors.Error, ValueError):
    """An experiment file cannot be run as it is."""


class ExperimentChanged(BadExperiment):
    """An experiment was started again under its name, with another config."""


def suggestion(word: str, choices: Iterable[str]) -> str:
    """A sentence that names the nearest of `choices`, or all of them if none is near."""
    names = list(choices)
    nearest = difflib.get_close_matches(word.lower(), names, n=1, cutoff=0.7)
    return f"Did you mean {nearest[0]!r}?" if nearest else f"Use one of {', '.join(names)}."
