"""What `det-lite run` and `det-lite launch slurm` do with an experiment file."""

import io
import json
import sys
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from determined_lite._internal.launch import run_experiment
from determined_lite._internal.launch.job import DEFAULT_GRACE
from determined_lite._internal.record.runs import hparams
from determined_lite._internal.search import names, retention
from determined_lite._internal.search.experiment import Experiment
from determined_lite._internal.search.log.state import ExperimentState
from determined_lite.cli import _text, _trials

_ERRORS_SHOWN = 10


def run(
    path: str,
    overrides: Sequence[str],
    *,
    storage: str | None,
    workers: int,
    grace: float | None,
    hang_timeout: float | None,
    environment: Mapping[str, str],
    as_determined: bool | None,
    as_json: bool,
) -> int:
    """Returns the exit code."""

    def display(experiment: Experiment) -> AbstractContextManager[run_experiment.Watch]:
        lines = _trials.Lines(experiment, shows_tails=as_json or experiment.state.plan.trials > 1)
        if as_json or experiment.state.plan.trials == 1 or not sys.stdout.isatty():
            return nullcontext(lines)
        return _trials.live_table(experiment, lines)

    experiment, code = run_experiment.run_experiment(
        run_experiment.load(path, overrides),
        display,
        storage=storage,
        workers=workers,
        grace=DEFAULT_GRACE if grace is None else grace,
        hang_timeout=hang_timeout,
        environment=environment,
        as_determined=as_determined,
        may_echo=not as_json,
    )
    result = _result(experiment)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    is_held = any(trial.worker for trial in experiment.state.open.values())
    print(json.dumps(_finite(result)) if as_json else "\n".join(_describe(result, is_held=is_held)))
    return code


def _result(experiment: Experiment) -> dict[str, Any]:
    state, best = experiment.state, None
    if state.leaders and not state.faults:
        leader = state.leaders[0]
        run = names.run_name(experiment.name, leader.number)
        best = {
            "trial": leader.number,
            "run": run,
            "value": leader.best,
            "hparams": hparams.for_record(experiment.file.space.hparams(leader.point)),
            # Looked up again, because it may have been deleted since the end.
            "checkpoint": retention.best_checkpoint(experiment.store, run, state.plan)
            if state.is_over
            else None,
        }
    return {
        "experiment": experiment.name,
        "storage": experiment.store.url,
        "state": "completed" if state.finish else "failed" if state.has_failed else "unfinished",
        "trials": state.ended,
        "metric": state.plan.metric,
        "best": best,
        "deleted_checkpoints": (state.finish or {}).get("deleted", 0),
        "errors": _errors(state),
        "warnings": [text for kind, text in state.warnings.items() if kind not in state.faults],
    }


def _errors(state: ExperimentState) -> list[str]:
    found = list(state.faults.values())
    for trial, outcome, text in state.errors:
        if outcome != "failed":
            found.append(f"The entrypoint of trial {trial.number} failed: {text}")
        elif not state.faults:
            found.append(f"Trial {trial.number} failed: {text}")
    if state.has_only_nan:
        found.append(
            f"Every trial's {state.plan.metric} was NaN or infinite. Mend the script or the ranges, and "
            "choose another name, as with --config name=NEW."
        )
    return found


def _finite(value: Any) -> Any:
    """Replace NaN and infinity with None, since JSON lacks them."""
    return json.loads(json.dumps(value), parse_constant=lambda name: None)


def _describe(result: dict[str, Any], *, is_held: bool) -> list[str]:
    name, metric, best = _trials.shown(result["experiment"]), _trials.shown(result["metric"]), result["best"]
    counts = _trials.counts(result["trials"])
    lines = [f"Warning: {text}" for text in result["warnings"]]
    lines += [f"Error: {_trials.shown(text)}" for text in result["errors"][-_ERRORS_SHOWN:]]
    if result["state"] == "failed":
        lines.append(f"Experiment {name} failed: {counts}. Fix the cause, and run this again.")
        if best and result["trials"]["failed"]:
            lines[-1] += " If some hparams cannot work, have the script raise InvalidHP for them."
    elif result["state"] == "unfinished":
        rest = "Other workers are running its trials." if is_held else "Run this again to continue."
        lines.append(f"Experiment {name} is unfinished: {counts}. {rest}")
    else:
        lines.append(f"Experiment {name} completed: {counts}.")
        if count := result["deleted_checkpoints"]:
            lines[-1] += f" It deleted {_text.counted(count, 'checkpoint')} that no rule keeps."
    if best is None:
        return (
            [*lines, f"No trial has reported a number for {metric}."]
            if result["state"] == "completed"
            else lines
        )
    lines.append(f"Best trial: {best['trial']} (run {best['run']}), with {metric} {best['value']:.6g}")
    lines.append(f"Best hparams: {json.dumps(best['hparams'])}")
    if checkpoint := best["checkpoint"]:
        facts = {"step": checkpoint["steps_completed"], metric: checkpoint["value"]}
        known = ", ".join(
            f"{key} {_trials.shown(value)}" for key, value in facts.items() if value is not None
        )
        lines.append(f"Best checkpoint: {checkpoint['uuid']}" + (f" ({known})" if known else ""))
    elif result["state"] == "completed":
        lines.append("That trial has no checkpoint.")
    return lines
