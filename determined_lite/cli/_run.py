"""`det-lite run`."""

from typing import Annotated

import typer

from determined_lite.cli import _options
from determined_lite.launch._job import DEFAULT_GRACE, DEFAULT_MAX_RESTARTS, Job
from determined_lite.launch._run import run_job


def run(
    command: _options.Command = None,
    name: _options.RunName = None,
    storage: _options.Storage = None,
    nproc_per_node: _options.NprocPerNode = None,
    max_restarts: _options.MaxRestarts = None,
    grace: _options.Grace = None,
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
) -> None:
    """Supervise a training command: stop it gently, restart it after crashes, and keep its output.

    Exits 0 if the run completed, 75 if it was preempted, 130 if it was cancelled, and otherwise with the
    failure's code. The same command continues an unfinished run.
    """
    if command and _options.is_experiment_file(command):
        raise ValueError(f"{command[0]} is not a command. Give one after --, such as: -- python train.py")
    job = Job(
        command=command or [],
        run=name,
        storage=storage,
        nproc_per_node=nproc_per_node,
        max_restarts=DEFAULT_MAX_RESTARTS if max_restarts is None else max_restarts,
        grace=DEFAULT_GRACE if grace is None else grace,
    )
    raise typer.Exit(
        run_job(job, nodes=nodes, node_rank=node_rank, master_addr=master_addr, master_port=master_port)
    )
