"""`det-lite copy`."""

import shlex
from typing import Annotated

import typer

from determined_lite import errors
from determined_lite._internal.checkpoint import names
from determined_lite._internal.maintenance.copying import Copier, cancel_run
from determined_lite._internal.maintenance.models import cancel_model, copy_model
from determined_lite._internal.record.preparation import probe_exclusive_writes
from determined_lite._internal.record.runs import lookup
from determined_lite._internal.search import copying, management
from determined_lite._internal.search.experiment_log import ExperimentLog
from determined_lite._internal.storage.locate import open_store
from determined_lite._internal.storage.store import ObjectStore
from determined_lite.cli import _naming, _options, _text


def copy(
    run: _naming.Run,
    destination: Annotated[
        str, typer.Argument(metavar="DESTINATION", help="A folder or a bucket's URL.", show_default=False)
    ],
    storage: _options.Storage = None,
    experiment: Annotated[
        bool, typer.Option("--experiment", help="RUN is an experiment, even if a run has that name too.")
    ] = False,
    model: Annotated[
        bool, typer.Option("--model", help="RUN is a model. Copy it with the runs of its versions.")
    ] = False,
    cancel: Annotated[
        bool, typer.Option("--cancel", help="Remove what an interrupted copy has left in DESTINATION.")
    ] = False,
) -> None:
    """Copy a run, an experiment with its trials, or a model to another storage.

    Everything is verified. Repeat the command to finish an interrupted copy, or to bring a copy up to date.
    """
    source, name = names.split_url(open_store(storage), run)
    target = open_store(destination)
    if experiment and model:
        raise ValueError("Give only one of --experiment and --model.")
    if cancel:
        _cancel(source, target, name, experiment, model)
        return
    if experiment:
        management.check_known(source, name)
    elif not model and not (experiment := _is_only_experiment(source, name)):
        name, _ = names.find_run(source, name)
    flags = ["--experiment"] * experiment + ["--model"] * model
    command = ["det-lite", "copy", *flags, names.url(source, name), target.url]
    copier = Copier(source, target, shlex.join(command))
    if experiment:
        what = f"experiment {name}, with {_text.counted(len(copying.copy_experiment(copier, name)), 'run')}"
    elif model:
        what = f"model {name}, with {_text.counted(len(copy_model(copier, name)), 'run')}"
    else:
        copier.check_run(name)
        probe_exclusive_writes(target)
        copier.copy_run(name)
        what = f"run {name}"
    counts = f"{_text.counted(copier.checkpoints, 'checkpoint')}, {_text.size(copier.sent)} sent"
    _text.write([_text.plain(f"Copied {what} to {target.url}: {counts}.")])
    if copier.damage:
        raise errors.CheckpointCorrupt(
            f"The source has damage, which was copied as it is: {'; '.join(copier.damage)}. "
            "The rest is verified."
        )


def _is_only_experiment(store: ObjectStore, name: str) -> bool:
    if not ExperimentLog(store, name).state.about:
        return False
    try:
        return not (lookup.is_name(name) and names.find_run(store, name, whole=True))
    except errors.RunNotFound:
        return True


def _cancel(source: ObjectStore, target: ObjectStore, name: str, is_experiment: bool, is_model: bool) -> None:
    if is_model:
        is_cancelled = cancel_model(source, target, name)
    else:
        is_run = not is_experiment and lookup.is_name(name) and cancel_run(target, name)
        is_cancelled = is_run or copying.cancel_experiment(target, name)
    if not is_cancelled:
        raise errors.RunNotFound(f"There is no unfinished copy of {name!r} in {target.url}.")
    _text.write([_text.plain(f"Removed the unfinished copy of {name} from {target.url}.")])
