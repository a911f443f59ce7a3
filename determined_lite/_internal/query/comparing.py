"""Runs side by side: one flat row for each, and filters and sorting over those rows."""

import datetime
import json
import operator
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from determined_lite._internal.query.overview import Overview
from determined_lite._internal.record.runs.hparams import differences
from determined_lite._internal.util.spelling import did_you_mean
from determined_lite._internal.util.values import flattened, is_number

_CONDITION = re.compile(r"(.+?)(!=|<=|>=|==|=|<|>)(.*)", re.DOTALL)
_ORDERS: dict[str, Callable[[Any, Any], bool]] = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
_NAMES_LISTED = 20
# A short name means the first of these that any run has.
_PREFIXES = ("", "best.", "hparams.", "validation.", "training.", "trainer.")


def summary(run: Overview) -> dict[str, Any]:
    """One flat row. See `Run.summary()`."""
    row = {
        "name": run.name,
        "display_name": run.display_name,
        "state": run.state,
        "stopped_early": run.stopped_early,
        "experiment": run.experiment,
        "trial": run.trial,
        "tags": ",".join(run.tags),
        "note": run.note,
        "steps_completed": run.steps_completed,
        "progress": run.progress,
        "attempts": run.attempts,
        "checkpoints": run.checkpoints,
        "started": datetime.datetime.fromtimestamp(run.started, datetime.timezone.utc),
        "updated": datetime.datetime.fromtimestamp(run.updated, datetime.timezone.utc),
        "url": run.url,
    }
    best = run.best
    others = {name: it for name, it in run.extremes.items() if name not in best}
    groups = {
        "hparams": flattened(run.hparams),
        "trainer": run.trainer,
        "best": best,
        "min": {name: it.least for name, it in others.items()},
        "max": {name: it.greatest for name, it in others.items()},
        **run.metrics,
    }
    for group, values in groups.items():
        row |= {f"{group}.{name}": value for name, value in values.items()}
    return {_cell(key): _cell(value) for key, value in row.items()}


def _cell(value: Any) -> Any:
    """A table can neither sort nor group by a list, and pandas refuses text that is not valid Unicode."""
    if isinstance(value, list | dict):
        value = json.dumps(value, ensure_ascii=False)
    return value.encode(errors="backslashreplace").decode() if isinstance(value, str) else value


def differing_hparams(runs: Sequence[Overview]) -> list[str]:
    """The dotted names of the hparams that do not have one value in all of these runs."""
    return _differing([flattened(run.hparams) for run in runs])


def differing_trainer_settings(runs: Sequence[Overview]) -> list[str]:
    """Among the runs that have a trainer, and without the settings that only repeat an hparam."""
    runs = [run for run in runs if run.trainer]
    columns = [[flattened(run.hparams).get(name) for run in runs] for name in differing_hparams(runs)]
    found = _differing([run.trainer for run in runs])
    return [name for name in found if [run.trainer.get(name) for run in runs] not in columns]


def _settings(run: Overview) -> dict[str, Any]:
    return {f"trainer.{name}": value for name, value in run.trainer.items()} | flattened(run.hparams)


def _differing(each: Sequence[dict[str, Any]]) -> list[str]:
    changed = {name for hparams in each[1:] for name in differences(each[0], hparams)}
    return [name for name in dict.fromkeys(name for hparams in each for name in hparams) if name in changed]


def select(
    runs: Sequence[Overview],
    *,
    states: Iterable[str] = (),
    tags: Iterable[str] = (),
    hparams: Iterable[str] = (),
) -> list[Overview]:
    """The runs in any of `states` that have all of `tags`, and meet conditions such as "lr<0.01".

    A tag or an hparam that no run has is an error, so that a typo does not look like an empty result.
    """
    states, tags = set(states), list(tags)
    in_use = {tag for run in runs for tag in run.tags}
    if unused := [tag for tag in tags if tag not in in_use]:
        raise _unknown("tag", unused[0], in_use)
    known = {name for run in runs for name in _settings(run)}
    tests = [_condition(text, known) for text in hparams]
    return [
        run
        for run in runs
        if not states or run.state in states or (run.stopped_early and "stopped-early" in states)
        if all(tag in run.tags for tag in tags) and all(test(_settings(run)) for test in tests)
    ]


def _unknown(what: str, name: str, known: Iterable[str]) -> ValueError:
    names = sorted(known)
    listed = ", ".join(map(repr, names[:_NAMES_LISTED])) + ", ..." * (len(names) > _NAMES_LISTED)
    hint = did_you_mean(name, names) or f"They have {listed or 'none'}."
    return ValueError(f"No run has the {what} {name!r}. {hint}")


def _condition(text: str, known: set[str]) -> Callable[[dict[str, Any]], bool]:
    if not (found := _CONDITION.fullmatch(text)):
        raise ValueError(
            f"{text!r} is no condition. Write it as lr=0.01, 'lr<0.01' or 'optimizer.name!=sgd'."
        )
    name, sign, typed = (part.strip() for part in found.groups())
    if name not in known:
        raise _unknown("hparam", name, known)
    wanted = _parsed(typed)
    if sign in _ORDERS:
        if not is_number(wanted):
            raise ValueError(f"{sign} compares numbers, and {typed!r} is none.")
        return lambda hparams: is_number(hparams.get(name)) and _ORDERS[sign](hparams[name], wanted)

    def is_equal(hparams: dict[str, Any]) -> bool:
        if name not in hparams:
            return False
        value = hparams[name]
        return bool(
            value == typed or (value == wanted and isinstance(value, bool) == isinstance(wanted, bool))
        )

    return (lambda hparams: not is_equal(hparams)) if sign == "!=" else is_equal


def _parsed(typed: str) -> Any:
    for parse in (json.loads, float):
        try:
            return parse({"True": "true", "False": "false", "None": "null"}.get(typed, typed))
        except ValueError:
            continue
    return typed


def column(runs: Sequence[Overview], typed: str) -> str:
    """The key in `summary()` that a name means. A metric's name alone means its best value, if it has one."""
    keys = {key for run in runs for key in summary(run)}
    for prefix in _PREFIXES:
        if prefix + typed in keys:
            return prefix + typed
    short = {key.removeprefix(prefix) for key in keys for prefix in _PREFIXES}
    raise _unknown("column", typed, short)


def ranked(runs: Sequence[Overview], key: str, *, reverse: bool = False) -> list[Overview]:
    """Sort by a key of `summary()`: ascending, or for `best.*` best first. Runs without a value come last."""
    if key.startswith("best."):
        extremes = (run.extremes.get(key.removeprefix("best.")) for run in runs)
        directions = {it.smaller_is_better for it in extremes if it} - {None}
        if len(directions) > 1:
            raise ValueError(f"These runs disagree on whether {key} should be small or large. Select fewer.")
        reverse ^= directions == {False}
    pairs = [(summary(run).get(key), run) for run in runs]
    present = [(value, run) for value, run in pairs if value is not None and value == value]
    present.sort(key=lambda pair: _order(pair[0]), reverse=reverse)
    return [run for _, run in present] + [run for value, run in pairs if value is None or value != value]


def _order(value: Any) -> tuple[int, Any]:
    """Numbers come before text. In text, digits count as numbers, so trial-2 comes before trial-10."""
    if isinstance(value, int | float):
        return 0, value
    return 1, [
        (len(it.lstrip("0")), it) if it.isdecimal() else (0, it) for it in re.split(r"(\d+)", str(value))
    ]
