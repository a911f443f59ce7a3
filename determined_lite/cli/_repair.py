"""`det-lite repair`."""

import logging
from typing import Annotated

import typer

from determined_lite import errors
from determined_lite._internal.maintenance import repair as repairs
from determined_lite._internal.record.damage.remains import Remains
from determined_lite._internal.record.log.files import LogFiles
from determined_lite._internal.search import management, names
from determined_lite._internal.search.salvage import salvage
from determined_lite._internal.search.state import ExperimentState
from determined_lite._internal.storage.locate import open_store
from determined_lite._internal.storage.store import ObjectStore
from determined_lite.cli import _naming, _options, _text

logger = logging.getLogger(__name__)


def repair(
    run: Annotated[
        str | None,
        typer.Argument(
            metavar="RUN", help="A run's whole name.", autocompletion=_naming.complete_run, show_default=False
        ),
    ] = None,
    storage: _options.Storage = None,
    experiment: Annotated[
        str | None, typer.Option("--experiment", metavar="NAME", help="Repair this experiment's own log.")
    ] = None,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Repair without asking.")] = False,
    as_json: _options.Json = False,
) -> None:
    """Rebuild a damaged run's record from what is intact.

    It prints its plan and asks first. It sets damaged files aside, and deletes nothing.
    """
    if (run is None) == (experiment is None):
        raise ValueError("Give either a run's name or --experiment.")
    store = open_store(storage)
    plan = repairs.plan_run(store, run or "") if experiment is None else _plan_experiment(store, experiment)
    if not as_json:
        rows = [(step.key, step.action) for step in plan.steps]
        table = _text.table(("FILE", "PLAN"), rows) if rows else ["There is nothing to repair."]
        _text.write([*table, *map(_text.plain, plan.notes)])
    is_repaired = bool(plan.steps) and (yes or (not as_json and _text.is_confirmed("Repair?")))
    if is_repaired:
        plan.carry_out()
    if as_json:
        steps = [{"file": step.key, "action": step.action} for step in plan.steps]
        _text.write_json({"plan": steps, "notes": plan.notes, "repaired": is_repaired})
    elif is_repaired:
        _text.write([_text.plain(f"Repaired. Any damaged files are kept in {store.url}/{plan.files.aside}.")])
    if plan.steps and not is_repaired:
        logger.info("Nothing was changed. --yes repairs without asking.")
        raise typer.Exit(1)


def _plan_experiment(store: ObjectStore, name: str) -> repairs.Plan:
    remains = Remains(LogFiles(store, names.prefix(name)), ExperimentState)
    if not remains.length:
        raise management.unknown(store, name)
    state, guesses = salvage(remains)

    def refuse_if_live() -> None:
        if workers := management.live_workers(store, name, state):
            raise errors.RunInUse(
                f"Experiment {name!r} is running in {workers[0]}. End it, and then repair it."
            )

    plan = repairs.Plan(remains.files, refuse_if_live)
    plan.mend_log(remains, state, guesses)
    for heartbeat in store.list(names.workers_folder(name)):
        if heartbeat.key.endswith(".json"):
            plan.move_aside_if_damaged(heartbeat.key)
    return plan
