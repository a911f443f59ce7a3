"""What `det-lite show` prints for a search."""

import collections

from determined_lite._internal.query import comparing
from determined_lite._internal.query.experiments import Experiment
from determined_lite._internal.query.overview import overviews
from determined_lite._internal.record.ids import id_of
from determined_lite._internal.storage.store import ObjectStore
from determined_lite._internal.util.values import flattened
from determined_lite.cli import _text
from determined_lite.cli._query import runs

_TRIALS_SHOWN = 20


def show_experiment(store: ObjectStore, name: str, *, as_json: bool) -> None:
    experiment = Experiment(store, name)
    metric, best, checkpoint = experiment.metric, experiment.best, experiment.best_checkpoint
    counted = {run.name for run in experiment.trials()}
    trials = [run for run in overviews(store, name) if run.name in counted]
    trials = comparing.ranked(trials, key := f"best.{metric}")
    winner = best and {
        "run": best.name,
        "value": experiment.best_value,
        "hparams": best.hparams,
        "checkpoint": checkpoint and {"uuid": checkpoint.uuid, "steps_completed": checkpoint.steps_completed},
    }
    if as_json:
        facts = {"experiment": name, "url": experiment.url, "state": experiment.state, "metric": metric}
        described = [runs.described(run) for run in trials]
        _text.write_json(
            {
                **facts,
                "experiment_id": id_of(name),
                "config": experiment.config,
                "best": winner,
                "trials": described,
            }
        )
        return
    states = collections.Counter(map(runs.shown_state, trials))
    pairs = [
        ("Experiment", name),
        ("Id", id_of(name)),
        ("URL", experiment.url),
        ("State", experiment.state),
        ("Searcher", experiment.config.get("searcher", {}).get("name")),
        ("Trials", ", ".join(f"{count} {state}" for state, count in states.items()) or "none"),
        (
            "Best trial",
            f"{best.name}, with {metric} {_text.shown(experiment.best_value)}" if best else "none",
        ),
    ]
    if checkpoint:
        pairs.append(("Best checkpoint", f"{checkpoint.uuid} (step {checkpoint.steps_completed})"))
    lines = _text.table((), pairs)
    if best and best.hparams:
        lines += [
            "",
            "Best hparams",
            *(f"  {line}" for line in _text.table((), flattened(best.hparams).items())),
        ]
    if trials:
        columns = runs.default_columns(trials, key)
        lines += ["", *runs.table(trials[:_TRIALS_SHOWN], columns, with_latest=False)]
    if len(trials) > _TRIALS_SHOWN:
        lines.append(f"`det-lite runs --experiment NAME` lists all {len(trials)} trials.")
    _text.write(lines)
