"""`det-lite run`."""

from typing import Annotated

import typer

from determined_lite._internal.backends.supervision import FORK_VARIABLE
from determined_lite._internal.hooks import attached
from determined_lite._internal.launch.job import DEFAULT_GRACE, DEFAULT_MAX_RESTARTS, Job
from determined_lite._internal.launch.supervisor.run import run_job
from determined_lite.cli import _experiment_options, _options


def run(
    command: _options.Command = None,
    name: _options.RunName = None,
    fork: Annotated[
        str | None,
        typer.Option(
            metavar="RUN@STEP", help="Begin a new run with a copy of this checkpoint and its curves."
        ),
    ] = None,
    storage: _options.Storage = None,
    nproc_per_node: _options.NprocPerNode = None,
    max_restarts: _options.MaxRestarts = None,
    grace: _options.Grace = None,
    hang_timeout: _options.HangTimeout = None,
    nodes: Annotated[
        int | None,
        typer.Option(
            "--nodes", "--nnodes", min=1, metavar="N", help="How many machines. Slurm's by default."
        ),
    ] = None,
    node_rank: Annotated[
        int | None, typer.Option(min=0, metavar="N", help="Without Slurm: this machine's number, from 0.")
    ] = None,
    master_addr: Annotated[
        str | None, typer.Option(metavar="HOST", help="Without Slurm: the address of machine 0.")
    ] = None,
    master_port: Annotated[
        int | None,
        typer.Option(min=1, max=65535, metavar="PORT", help="Where machine 0 listens. Default: 29400."),
    ] = None,
    as_determined: _options.AsDetermined = None,
    hook: _options.Hooks = None,
    offline: _options.Offline = False,
    workers: _experiment_options.Workers = None,
    config: _experiment_options.Config = None,
    as_json: Annotated[bool, typer.Option("--json", help="For an experiment file: print JSON.")] = False,
) -> None:
    """Supervise a training command: stop it gently, restart it after crashes, and keep its output.

    Exits 0 if the run completed, 75 if it was preempted, 130 if it was cancelled, 78 after an error that no
    restart can cure, and otherwise with the failure's code. The same command continues an unfinished run.

    Given an experiment file in place of a command, it runs that search's trials.
    """
    environment = attached.environment(hook, offline=offline)
    if command and _options.is_experiment_file(command):
        from determined_lite.cli import _experiment

        _experiment_options.refuse_for_experiment(
            fork=fork,
            nproc_per_node=nproc_per_node,
            nodes=nodes,
            node_rank=node_rank,
            master_addr=master_addr,
        )
        code = _experiment.run(
            command[0],
            _experiment_options.overrides(config, name, max_restarts),
            storage=storage,
            workers=workers or 1,
            grace=grace,
            hang_timeout=hang_timeout,
            environment=environment,
            as_determined=as_determined,
            as_json=as_json,
        )
        raise typer.Exit(code)
    _experiment_options.refuse_for_command(workers=workers, config=config, json=as_json)
    job = Job(
        command=command or [],
        run=_options.run_named(name, storage),
        environment=environment | ({FORK_VARIABLE: fork} if fork else {}),
        as_determined=bool(as_determined),
        storage=storage,
        nproc_per_node=nproc_per_node,
        max_restarts=DEFAULT_MAX_RESTARTS if max_restarts is None else max_restarts,
        grace=DEFAULT_GRACE if grace is None else grace,
        hang_timeout=hang_timeout,
    )
    raise typer.Exit(
        run_job(job, nodes=nodes, node_rank=node_rank, master_addr=master_addr, master_port=master_port)
    )
