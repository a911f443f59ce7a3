"""The entries of an experiment's log. `search/experiment_log.py` writes them, and `state.py` replays them."""

from typing import Any, Literal, TypedDict

from determined_lite._internal.search.searchers.space import Point

# Whether the script reads its "hparams", and reports the "metric" and the "time_metric". A check that has
# passed has None, and one that has failed has the message.
Checks = dict[str, str | None]


class Plan(TypedDict):
    """The experiment begins, or its config changes in a way that is allowed."""

    type: Literal["plan"]
    plan: dict[str, Any]
    about: dict[str, Any]


class Retry(TypedDict):
    """The search begins again, and its trials continue their runs."""

    type: Literal["retry"]


class Restart(TypedDict):
    """The search begins again, and new runs take the place of its trials."""

    type: Literal["restart"]


class Reopen(TypedDict):
    """The trials that ended with an error wait for a worker again."""

    type: Literal["reopen"]


class Create(TypedDict):
    type: Literal["create"]
    trial: int
    bracket: int
    point: Point
    worker: dict[str, Any]


class Claim(TypedDict):
    """A worker takes a trial that was released, or whose worker has died."""

    type: Literal["claim"]
    trial: int
    worker: dict[str, Any]


class Release(TypedDict):
    type: Literal["release"]
    trial: int


class Best(TypedDict):
    type: Literal["best"]
    trial: int
    best: float | None


class Rung(TypedDict):
    type: Literal["rung"]
    trial: int
    value: float | None
    best: float | None
    stopped_at: int | None  # None if the trial goes on


class ScriptWarning(TypedDict):
    """A warning about the script, for the workers to show."""

    type: Literal["warning"]
    kind: str
    text: str


class End(TypedDict):
    type: Literal["end"]
    trial: int
    outcome: str
    checks: Checks
    error: str | None


class Finish(TypedDict):
    """Every trial has ended, and retention has been applied."""

    type: Literal["finish"]
    finish: dict[str, Any]


class Stop(TypedDict):
    type: Literal["stop"]
    holders: list[dict[str, Any]]


class Remove(TypedDict):
    type: Literal["remove"]


AnotherTry = Retry | Restart | Reopen
TrialChange = Create | Claim | Release | Best | Rung | End
ExperimentEntry = Plan | AnotherTry | TrialChange | ScriptWarning | Finish | Stop | Remove

# The format that introduced each type of entry, where that is not the first.
FORMATS = {"restart": 2, "reopen": 2}
