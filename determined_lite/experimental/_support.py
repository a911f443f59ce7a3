"""What the client's classes share: refusals, Determined's errors, sorting, and a run's config."""

import contextlib
import copy
import datetime
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NoReturn, TypeVar

from determined_lite import errors
from determined_lite._internal.backends.master.errors import NotFoundException
from determined_lite._internal.checkpoint import direction
from determined_lite._internal.record import ids
from determined_lite._internal.record.run_log import RunLog
from determined_lite._internal.search.experiment_log import ExperimentLog
from determined_lite._internal.search.plan import stored_config
from determined_lite._internal.util import secrets
from determined_lite.experimental._enums import OrderBy

T = TypeVar("T")

NO_USERS = "a storage has no users or logins, so leave the call out"
NO_PLACES = "a storage has no workspaces or projects, so use one storage for each"
NO_PACHYDERM = "nothing here uses Pachyderm, so leave the call out"


def master_error(what: str, way_out: str) -> errors.Error:
    return errors.Error(f"{what} needs a Determined master: {way_out}.")


class NeedsMaster:
    """A method of Determined's that only refuses."""

    def __init__(self, way_out: str) -> None:
        self._way_out = way_out

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __call__(self, *arguments: Any, **named: Any) -> NoReturn:
        raise master_error(f"{self._name}()", self._way_out)


@contextlib.contextmanager
def finding() -> Iterator[None]:
    """Raise the error that scripts for Determined catch."""
    try:
        yield
    except (errors.RunNotFound, errors.CheckpointNotFound) as error:
        raise NotFoundException(str(error)) from None


def ordered(items: Iterable[T], key: Callable[[T], Any], order_by: OrderBy | None) -> list[T]:
    """Ties keep their order. What has no value, or NaN, comes last in either direction."""
    keyed = [(key(item), item) for item in items]
    known = [pair for pair in keyed if pair[0] is not None and pair[0] == pair[0]]
    known.sort(key=lambda pair: pair[0], reverse=OrderBy(order_by or OrderBy.ASC) is OrderBy.DESC)
    return [item for _, item in known] + [item for value, item in keyed if value is None or value != value]


def moment(seconds: float) -> datetime.datetime:
    return datetime.datetime.fromtimestamp(seconds, datetime.timezone.utc)


def objective(logs: Iterable[RunLog]) -> tuple[str, bool] | None:
    """The metric that ranks these runs, and whether smaller is better. The default is their one loss."""
    names: set[str] = set()
    for log in logs:
        if configured := log.state.about.get("objective"):
            return configured[0], configured[1]
        names.update(name for commit in log.state.current_checkpoints for name in commit.validation)
    metric = direction.evident_metric(sorted(names - {"batches", "epochs"}))
    smaller_is_better = direction.plain_direction(metric) if metric else None
    return None if metric is None or smaller_is_better is None else (metric, smaller_is_better)


def hparams_of(log: RunLog) -> dict[str, Any]:
    return dict(secrets.mask(copy.deepcopy(log.state.about.get("hparams", {}))))


def config_of(log: RunLog) -> dict[str, Any]:
    """The config of the run's search, or one that describes the run as an experiment with a single trial."""
    about = log.state.about
    if about.get("experiment") and (search := ExperimentLog(log.store, about["experiment"]).state.about):
        return stored_config(search)
    searcher: dict[str, Any] = {"name": "single"}
    if ranking := objective([log]):
        searcher |= {"metric": ranking[0], "smaller_is_better": ranking[1]}
    return {
        "name": about.get("display_name") or ids.experiment_of(log.name, about),
        "description": about.get("note") or "",
        "labels": list(about.get("tags", ())),
        "hyperparameters": hparams_of(log),
        "searcher": searcher,
        "data": {},
        **copy.deepcopy(about.get("unmanaged", {}).get("config", {})),
    }
