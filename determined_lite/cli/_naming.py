"""The arguments that name runs, with their shell completion."""

import collections
import contextlib
from collections.abc import Sequence
from typing import Annotated

import typer

from determined_lite import errors
from determined_lite._internal.checkpoint.names import find_run, split_url, url
from determined_lite._internal.record.run_log import RunLog
from determined_lite._internal.record.runs import lookup
from determined_lite._internal.storage.locate import open_store
from determined_lite._internal.storage.store import ObjectStore

_MOST_CHECKED = 50


def complete_run(ctx: typer.Context, incomplete: str) -> list[str]:
    with contextlib.suppress(errors.Error, ValueError):
        store = open_store(ctx.params.get("storage"))
        names = [name for name in lookup.run_names(store) if name.startswith(incomplete)]
        # Shells expand what they are offered, so names with their special characters are left out.
        names = [name for name in names if all(char.isalnum() or char in "._-+=@,%" for char in name)]
        if len(names) > _MOST_CHECKED:
            return names
        exist = lookup.for_each(store, lambda name: bool(RunLog(store, name).state.attempts), names)
        return [name for name, exists in zip(names, exist, strict=True) if exists]
    return []


Run = Annotated[
    str,
    typer.Argument(
        metavar="RUN",
        help="A run's name, its unique start, or its URL.",
        autocompletion=complete_run,
        show_default=False,
    ),
]
Runs = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="RUN",
        help="Runs' names, their unique starts, or their URLs.",
        autocompletion=complete_run,
        show_default=False,
    ),
]
Experiment = Annotated[
    str | None, typer.Option("--experiment", metavar="NAME", help="The trials of this experiment.")
]


def trials_of(store: ObjectStore, experiment: str) -> list[str]:
    from determined_lite._internal.search import management

    if not (names := management.trial_runs(store, experiment)):
        management.check_known(store, experiment)
        raise errors.RunNotFound(f"No run in {store.url} is a trial of an experiment {experiment!r}.")
    return names


def find_runs(store: ObjectStore, typed: Sequence[str] | None, experiment: str | None) -> dict[str, RunLog]:
    """Each run once, under its name, or under its URL if runs in several storages have that name."""
    places = [(store, name) for name in typed or ()]
    if experiment is not None:
        home, experiment = split_url(store, experiment)
        places += [(home, name) for name in trials_of(home, experiment)]
    if not places:
        raise ValueError("Name at least one run, or give --experiment. `det-lite runs` lists them.")
    found = lookup.for_each(store, lambda place: find_run(*place), places)
    logs = {url(log.store, name): log for name, log in found}
    counts = collections.Counter(log.name for log in logs.values())
    return {log.name if counts[log.name] == 1 else address: log for address, log in logs.items()}
