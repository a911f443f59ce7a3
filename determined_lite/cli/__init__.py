"""The `det-lite` command."""

# Each command's function as "module.function". A module is imported only when its command is needed.
COMMANDS = {
    "run": "_run.run",
    "launch slurm": "_slurm.slurm",
    "sync": "_sync.sync",
}

GROUPS = {
    "launch": "Submit a command to a scheduler.",
}


def main() -> None:
    """Run `det-lite` with this process's arguments, and exit."""
    from determined_lite.cli._app import run_app

    run_app(COMMANDS, GROUPS)
