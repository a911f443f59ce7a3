"""The Beaker tasks that work on an experiment file."""

import os
from collections.abc import Sequence

from determined_lite._internal.launch import run_experiment
from determined_lite._internal.launch.beaker_naming import RunNames
from determined_lite._internal.launch.beaker_settings import Settings
from determined_lite._internal.launch.beaker_tasks import Supervision, Task, plan_tasks


def plan_workers(
    path: str, overrides: Sequence[str], settings: Settings, supervision: Supervision, workers: int
) -> tuple[str, list[Task]]:
    """The experiment's name, and `workers` tasks. Each runs as many trials at a time as its GPUs allow."""
    if settings.nodes > 1 or not settings.supervise:
        raise ValueError(
            "Each worker of an experiment is `det-lite run` on one node. Use --workers, and leave out "
            "--nodes and --no-supervise."
        )
    file = run_experiment.load(path, overrides)
    if supervision.storage is None and file.config.checkpoint_storage.location:
        url = file.open_store().url
        if "://" in url:  # The task takes the bucket's settings from the file.
            settings = settings.model_copy(update={"env": {**settings.env, "DET_LITE_STORAGE": url}})
        else:
            supervision = supervision._replace(storage=url)
    supervision = supervision._replace(workers=run_experiment.trials_at_once(file, settings.gpus))
    # A relative path holds wherever the shared folder is mounted.
    words = [*(word for override in overrides for word in ("--config", override)), os.path.relpath(path)]
    settings = settings.model_copy(update={"env": {**settings.env, **run_experiment.ONE_OF_SEVERAL}})
    return file.name, plan_tasks([words] * workers, settings, supervision, RunNames(settings, dry_run=True))
