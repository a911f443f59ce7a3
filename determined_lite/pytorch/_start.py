"""Finds the checkpoint that `fit()` starts from, and whether training continues from it or begins anew."""

import logging
import os
from typing import NamedTuple

from determined_lite import core
from determined_lite._internal.checkpoint import warm_start
from determined_lite._internal.state import file_format
from determined_lite.pytorch import _contents

logger = logging.getLogger(__name__)

_CALL = "Trainer.fit()"


class Start(NamedTuple):
    checkpoint: str | None = None
    batches: int = 0
    # These are for a checkpoint that `resume()` does not load: a warm start, or one that Determined wrote.
    contents: _contents.Contents | None = None
    validated_at: int | None = None


class _Choice(NamedTuple):
    checkpoint: str | None = None
    origin: str = "run"  # or "warm_start", or "latest_checkpoint"
    step: int | None = None  # only for a checkpoint that `resume()` continues from


def find_start(run: core.Context, latest_checkpoint: str | None) -> Start:
    """All ranks call this."""
    given = None if latest_checkpoint is None else os.fspath(latest_checkpoint)
    choice = _Choice(*run._groups.world.run_on_chief(_CALL, lambda: _choose(run, given)))
    start = _read(run, choice)
    if choice.origin == "latest_checkpoint" and run.distributed.rank == 0:  # init() could not announce it.
        logger.warning("Training starts from checkpoint %s, at batch %d.", start.checkpoint, start.batches)
    return start


def _read(run: core.Context, choice: _Choice) -> Start:
    checkpoint, origin, step = choice
    if origin != "run":
        run._backend.registry.reader.warm_start = checkpoint
    if checkpoint is None or step is not None:
        return Start(checkpoint, step or 0)
    with run.checkpoint.restore_path(
        checkpoint, selector=lambda path: not path.startswith("code/")
    ) as folder:
        contents, counters = _contents.read_contents(folder), _contents.read_counters(folder)
    if origin == "run" and not counters:
        counters = {"batches_trained": run.checkpoint.get_metadata(checkpoint).get("steps_completed") or 0}
    if origin == "run" or (origin == "latest_checkpoint" and _is_same_trial(run, counters.get("trial_id"))):
        return Start(checkpoint, counters["batches_trained"], contents, counters.get("last_val"))
    return Start(checkpoint, 0, contents)


def _choose(run: core.Context, given: str | None) -> _Choice:
    points = run._backend.registry.resume_points
    reader = points.reader
    if own := points.own("state"):
        uuid, step = points.start()
        if given in own[1:]:
            logger.warning(
                "The run continues from its newest checkpoint, not %s. To go back, use `det-lite rewind`.",
                given,
            )
        return _Choice(uuid or own[0], step=step or 0)
    latest = run.info.latest_checkpoint
    if latest is not None and latest != reader.warm_start:
        return _Choice(latest)
    if given is None or given == latest:
        return _Choice(latest, "warm_start")
    reader.warm_start = source = warm_start.pin(reader.catalog, given, run.info.run_name)
    manifest = reader.locate(source).manifest
    is_ours = {file_format.INDEX_FILE, file_format.rank_file(0)} <= {file.path for file in manifest.files}
    continues = is_ours and not run.info.trial._config
    return _Choice(source, "latest_checkpoint", manifest.metadata["steps_completed"] if continues else None)


def _is_same_trial(run: core.Context, trial_id: int | None) -> bool:
    """Determined numbers a trial 0 if it runs outside a cluster."""
    if run.info.master_url:
        return trial_id == run.info.trial.trial_id
    return trial_id == 0 and not run.info.trial._config
