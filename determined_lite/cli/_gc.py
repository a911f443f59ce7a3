"""`det-lite gc` and `det-lite repair`, which both show a plan and ask before they change a run."""

import logging
from collections.abc import Sequence
from typing import Annotated

import typer

from determined_lite import errors
from determined_lite._internal.checkpoint import direction
from determined_lite._internal.checkpoint.names import find_run, split_url
from determined_lite._internal.checkpoint.retention import Keep
from determined_lite._internal.maintenance import gc_plan
from determined_lite._internal.maintenance.gc import carry_out
from determined_lite._internal.maintenance.gc_plan import Item
from determined_lite._internal.maintenance.gc_rules import GcOptions
from determined_lite._internal.maintenance.models import plan_model
from determined_lite._internal.maintenance.repair import plan_run
from determined_lite._internal.record.log.run_state import RunState
from determined_lite._internal.search import management
from determined_lite._internal.search.salvage import plan_experiment
from determined_lite._internal.storage.locate import open_store
from determined_lite._internal.storage.store import ObjectStore
from determined_lite.cli import _naming, _options, _text

logger = logging.getLogger(__name__)


def gc(
    runs: _naming.Runs = None,
    storage: _options.Storage = None,
    experiment: _naming.Experiment = None,
    keep_latest: Annotated[
        int | None,
        typer.Option(
            min=1, metavar="N", help="Keep each run's N newest checkpoints. Default with other rules: 1."
        ),
    ] = None,
    keep_best: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Also keep the N best by --metric.")
    ] = None,
    metric: Annotated[
        str | None, typer.Option("--metric", metavar="NAME", help="The validation metric for --keep-best.")
    ] = None,
    larger_is_better: Annotated[
        bool | None,
        typer.Option(
            "--larger-is-better/--smaller-is-better",
            help="The direction of --metric. It is needed unless that is plainly a loss.",
            show_default=False,
        ),
    ] = None,
    keep_every: Annotated[
        int | None, typer.Option(min=1, metavar="STEPS", help="Also keep one for every STEPS steps.")
    ] = None,
    set_aside: Annotated[
        bool, typer.Option("--set-aside", help="Delete the checkpoints that rewinds have set aside.")
    ] = False,
    remove: Annotated[
        bool, typer.Option("--remove", help="Remove the named runs, or the experiment, whole.")
    ] = False,
    ignore_pins: Annotated[
        bool,
        typer.Option(
            "--ignore-pins", help="With --remove: delete pinned checkpoints too, except models' versions."
        ),
    ] = False,
    take_over: Annotated[
        bool, typer.Option("--take-over", help="Finish a removal whose gc has died on another machine.")
    ] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print the plan, and stop.")] = False,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Delete without asking.")] = False,
    as_json: _options.Json = False,
) -> None:
    """Free storage: what crashes left, checkpoints by the --keep rules, and whole runs with --remove.

    It covers the named runs, or else all. It prints its plan and asks before it deletes, and is safe beside
    live runs.
    """
    if bool(keep_best) != bool(metric) or (larger_is_better is not None and not metric):
        raise ValueError("--keep-best and --metric go together, and a direction needs both.")
    keep, smaller = None, None if larger_is_better is None else not larger_is_better
    if metric:
        way_out = "Give --larger-is-better or --smaller-is-better."
        smaller = direction.smaller_is_better(metric, smaller, way_out)
    if keep_latest or keep_best or keep_every:
        keep = Keep(keep_latest or 1, keep_best or 0, metric, smaller, keep_every)
    if remove and (keep or not (runs or experiment)):
        raise ValueError("--remove needs the runs' names or --experiment, and takes no --keep rule.")
    if ignore_pins and not remove:
        raise ValueError("--ignore-pins goes with --remove. For retention, unpin the checkpoint.")

    store = open_store(storage)
    if experiment is not None:
        home, experiment = split_url(store, experiment)
        if runs and home is not store:
            raise ValueError(
                f"Experiment {experiment!r} is in another storage, and gc covers one at a time. "
                f"Give --storage {home.url}, or name no runs."
            )
        store = home
    to_remove = _removable_experiment(store, experiment) if remove and experiment is not None else None
    names = _scope(store, runs, experiment, remove=remove, exact=remove or bool((keep or set_aside) and yes))
    plan = gc_plan.make_plan(store, names, GcOptions(keep, remove, ignore_pins, take_over, set_aside))
    if metric:
        end = "smallest" if smaller else "largest"
        plan.notes.append(f"The best checkpoints are those with the {end} {metric}.")
    of_experiment = [Item(None, "experiment", to_remove.name, 0)] if to_remove else []
    items, deleted, problems = of_experiment + plan.items, None, plan.unreadable
    if not as_json:
        _text.write([*_listed(items), *map(_text.plain, plan.notes), _total(store, items)])
    refused = bool(items) and not dry_run and not (yes or (not as_json and _text.is_confirmed("Delete?")))
    if items and not dry_run and not refused:
        if to_remove:
            to_remove.remove()  # Remove the experiment first, so that no worker restarts a removed trial.
        deleted, failures = carry_out(plan)
        deleted, problems = of_experiment + deleted, [*problems, *failures]

    if as_json:
        _text.write_json(
            {
                "plan": [item._asdict() for item in items],
                "size": _size(items),
                "notes": plan.notes,
                "deleted": [item._asdict() for item in deleted or ()],
                "freed": _size(deleted or ()),
                "errors": problems,
            }
        )
    elif deleted is not None:
        left = len(items) - len(deleted)
        why = "" if problems else ", because their runs have changed since the plan was made"
        kept = f" Left {_text.counted(left, 'item')}{why}." if left else ""
        _text.write([f"Freed {_text.size(_size(deleted))}.{kept}"])
    for problem in problems:
        logger.error("error: %s", _text.plain(problem))
    if refused:
        logger.info("Nothing was deleted. --yes deletes without asking.")
    if problems or refused:
        raise typer.Exit(1)


def _removable_experiment(store: ObjectStore, name: str) -> management.StoredExperiment | None:
    """Return the experiment, or None if only its trials are left. Raise if it is running or unknown."""
    experiment = management.StoredExperiment(store, name)
    if workers := experiment.live_workers():
        raise errors.RunInUse(
            f"Experiment {name!r} is running in {workers[0]}. "
            "End it first, with `det-lite stop --wait --experiment`."
        )
    if not (experiment.exists or management.trial_runs(store, name, half_removed=True)):
        raise management.unknown(store, name)
    return experiment if experiment.exists else None


def _scope(
    store: ObjectStore, typed: Sequence[str] | None, experiment: str | None, *, remove: bool, exact: bool
) -> list[str] | None:
    """Return the run names, or None for the whole storage. With `exact`, prefixes are refused."""
    if not typed and experiment is None:
        return None
    names = []
    for word in typed or ():
        name, log = find_run(store, word, half_removed=True)
        if log.store is not store:
            raise ValueError(f"Run {name!r} is in another storage. Give --storage {log.store.url}.")
        if exact and name != split_url(store, word)[1]:
            flags = "--remove takes" if remove else "With --yes, the --keep rules take"
            raise ValueError(f"{flags} only whole names. For {word!r}, did you mean {name!r}?")
        if remove and log.state.about.get("experiment") not in (None, experiment):
            _refuse_open_trial(store, name, log.state)
        names.append(name)
    if experiment is not None and remove:
        names += management.trial_runs(store, experiment, half_removed=True)
    elif experiment is not None:
        names += _naming.trials_of(store, experiment)
    return list(dict.fromkeys(names))


def _refuse_open_trial(store: ObjectStore, name: str, state: RunState) -> None:
    experiment = state.about["experiment"]
    if state.about.get("trial") in management.StoredExperiment(store, experiment).state.open:
        raise errors.RunInUse(
            f"Run {name!r} is an unfinished trial of experiment {experiment!r}, which would start it over. "
            "Remove all of it with --experiment, or free most of the space with --keep-latest 1."
        )


def _size(items: Sequence[Item]) -> int:
    return sum(item.size for item in items)


def _listed(items: Sequence[Item]) -> list[str]:
    rows = [(item.run, item.kind, item.step, _text.size(item.size), item.id) for item in items]
    return _text.table(("RUN", "DELETE", "STEP", "SIZE", "ID"), rows, right=(2, 3)) if rows else []


def _total(store: ObjectStore, items: Sequence[Item]) -> str:
    where = _text.plain(store.url)
    if not items:
        return f"There is nothing to delete in {where}."
    return f"Deleting {_text.counted(len(items), 'item')} would free {_text.size(_size(items))} in {where}."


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
    model: Annotated[
        str | None, typer.Option("--model", metavar="NAME", help="Repair this model's log and pins.")
    ] = None,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Repair without asking.")] = False,
    as_json: _options.Json = False,
) -> None:
    """Rebuild a damaged run's record from what is intact.

    It prints its plan and asks first. It sets damaged files aside, and deletes nothing.
    """
    if [run, experiment, model].count(None) != 2:
        raise ValueError("Give either a run's name or --experiment or --model.")
    store = open_store(storage)
    if experiment is not None:
        plan = plan_experiment(*split_url(store, experiment))
    elif model is not None:
        plan = plan_model(*split_url(store, model))
    else:
        plan = plan_run(store, run or "")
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
        _text.write(
            [
                _text.plain(
                    f"Repaired. Any damaged files are kept in {plan.files.store.url}/{plan.files.aside}."
                )
            ]
        )
    if plan.steps and not is_repaired:
        logger.info("Nothing was changed. --yes repairs without asking.")
        raise typer.Exit(1)
