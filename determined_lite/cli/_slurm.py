"""`det-lite launch slurm`."""

import sys
from typing import Annotated, Any

import typer

from determined_lite._internal.hooks import attached
from determined_lite._internal.hooks.trackers import sync
from determined_lite._internal.launch import slurm_submit
from determined_lite._internal.launch.slurm_script import Resources
from determined_lite._internal.stopping.exit_code import EXIT_CANCELLED
from determined_lite._internal.storage.locate import open_store
from determined_lite.cli import _experiment_options, _options


def slurm(
    command: _options.Command = None,
    name: _options.RunName = None,
    storage: _options.Storage = None,
    partition: Annotated[str | None, typer.Option("--partition", "-p", metavar="NAME")] = None,
    account: Annotated[str | None, typer.Option("--account", "-A", metavar="NAME")] = None,
    nodes: Annotated[int, typer.Option("--nodes", "-N", min=1, metavar="N")] = 1,
    gpus: Annotated[
        str | None,
        typer.Option(
            "--gpus", "--gpus-per-node", metavar="[TYPE:]N", help="For each node; each gets a rank."
        ),
    ] = None,
    cpus: Annotated[
        int | None, typer.Option("--cpus", "--cpus-per-task", "-c", min=1, metavar="N", help="For each node.")
    ] = None,
    memory: Annotated[
        str | None, typer.Option("--memory", "--mem", metavar="SIZE", help="For each node, like 64G.")
    ] = None,
    time: Annotated[
        str | None, typer.Option("--time", "-t", metavar="LIMIT", help="Minutes, or like 12:00:00.")
    ] = None,
    array: Annotated[
        str | None, typer.Option(metavar="TASKS", help="Like 0-9%2. Each task is a run of its own.")
    ] = None,
    job_name: Annotated[str | None, typer.Option("--job-name", "-J", metavar="NAME")] = None,
    setup: Annotated[
        list[str] | None, typer.Option(metavar="LINE", help="A shell line to run first. Repeatable.")
    ] = None,
    sbatch: Annotated[
        list[str] | None,
        typer.Option(
            metavar="OPTION", help="Any other sbatch option, as in --sbatch=--qos=long. Repeatable."
        ),
    ] = None,
    log_dir: Annotated[
        str, typer.Option(metavar="FOLDER", help="Each job gets a folder in it.")
    ] = "slurm-logs",
    nproc_per_node: _options.NprocPerNode = None,
    max_restarts: _options.MaxRestarts = None,
    grace: _options.Grace = None,
    hang_timeout: _options.HangTimeout = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print the script, and submit nothing.")] = False,
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Stream the log. Ctrl-C leaves the job running.")
    ] = False,
    as_determined: _options.AsDetermined = None,
    hook: _options.Hooks = None,
    offline: _options.Offline = False,
    workers: _experiment_options.Workers = None,
    config: _experiment_options.Config = None,
) -> None:
    """Submit a command to Slurm. On preemption or near its time limit it saves, requeues and continues."""
    resources: dict[str, Any] = {
        "partition": partition,
        "account": account,
        "nodes": nodes,
        "gpus": gpus,
        "cpus": cpus,
        "memory": memory,
        "time": time,
        "array": array,
        "job_name": job_name,
        "setup": setup or (),
        "sbatch": sbatch or (),
        "log_dir": log_dir,
    }
    environment = attached.environment(hook, offline=offline)
    if command and _options.is_experiment_file(command):
        from determined_lite._internal.launch.run_experiment import submit_experiment

        _experiment_options.refuse_for_experiment(nproc_per_node=nproc_per_node)
        submitted = submit_experiment(
            command[0],
            _experiment_options.overrides(config, name, max_restarts),
            Resources(**resources),
            storage=storage,
            workers=workers or 1,
            grace=grace,
            hang_timeout=hang_timeout,
            environment=environment,
            as_determined=as_determined,
            dry_run=dry_run,
        )
        if offline:
            from determined_lite._internal.search.loading import load_experiment

            _show_sync_command(load_experiment(command[0], config or ()).open_store(storage).url)
        return _show(submitted, follow)
    _experiment_options.refuse_for_command(workers=workers, config=config)
    job = slurm_submit.slurm(
        command or [],
        run=name if dry_run else _options.run_named(name, storage),
        environment=environment,
        storage=storage,
        nproc_per_node=nproc_per_node,
        max_restarts=max_restarts,
        grace=grace,
        hang_timeout=hang_timeout,
        as_determined=bool(as_determined),
        dry_run=dry_run,
        **resources,
    )
    if offline:
        _show_sync_command(storage and open_store(storage).url)
    _show(job, follow)


def _show_sync_command(storage: str | None) -> None:
    print(f"To upload to W&B and Comet, run here: {sync.command(storage, watch=True)}", file=sys.stderr)


def _show(job: slurm_submit.SlurmJob, follow: bool) -> None:
    if job.id is None:
        print(job.script, end="")
        return
    try:
        for label, value in (("Job", job.id), ("Run", job.run), ("Log", job.log)):
            if value:
                print(f"{label}: {value}", flush=True)
        if not follow:
            return
        state = job.follow()
    except KeyboardInterrupt:
        print(f"\nJob {job.id} goes on. To end it: scancel {job.id}", file=sys.stderr)
        raise typer.Exit(EXIT_CANCELLED) from None
    print(f"Job {job.id} has ended" + (f": {state}" if state else "."), file=sys.stderr)
    raise typer.Exit(0 if state in ("COMPLETED", None) else 1)
