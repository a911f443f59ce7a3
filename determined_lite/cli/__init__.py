"""The `det-lite` command."""

# Each command's function as "module.function". A module is imported only when its command is needed.
COMMANDS = {
    "run": "_run.run",
    "continue": "_course.continue_run",
    "rewind": "_course.rewind",
    "check-resume": "_check_resume.check_resume",
    "experiment-schema": "_experiment_options.experiment_schema",
    "launch slurm": "_slurm.slurm",
    "launch beaker": "_beaker.beaker",
    "launch kubernetes": "_kubernetes.kubernetes",
    "ui": "_query.ui.ui",
    "runs": "_query.runs.runs",
    "show": "_query.show.show",
    "diff": "_query.diff.diff",
    "annotate": "_query.annotate.annotate",
    "metrics": "_query.metrics.metrics",
    "media": "_query.media.media",
    "logs": "_logs.logs",
    "checkpoints": "_checkpoints.checkpoints",
    "models": "_results.models.models",
    "code": "_results.code.code",
    "copy": "_results.copy.copy",
    "stop": "_stop.stop",
    "gc": "_gc.gc",
    "repair": "_gc.repair",
    "tensorboard": "_tensorboard.tensorboard",
    "sync": "_sync.sync",
    "import": "_import.import_checkpoint",
}

GROUPS = {
    "launch": "Submit a command to a scheduler.",
}


def main() -> None:
    """Run `det-lite` with this process's arguments, and exit."""
    from determined_lite.cli._app import run_app

    run_app(COMMANDS, GROUPS)
