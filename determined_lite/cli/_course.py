"""`det-lite rewind` and `det-lite continue`."""

import dataclasses
import logging
from collections.abc import Sequence
from typing import Annotated

import typer

from determined_lite._internal.checkpoint.names import SHORT_ID
from determined_lite._internal.hooks import attached
from determined_lite._internal.launch.job import DEFAULT_GRACE, DEFAULT_MAX_RESTARTS
from determined_lite._internal.launch.supervisor.run import run_job
from determined_lite._internal.maintenance import rewind as rewinding
from determined_lite._internal.record.log.run_state import Commit
from determined_lite._internal.record.trackers import TITLES
from determined_lite._internal.storage.locate import open_store
from determined_lite.cli import _naming, _options, _text

logger = logging.getLogger(__name__)

_STEPS_LISTED = 8


def rewind(
    checkpoint: Annotated[
        str,
        typer.Argument(metavar="RUN@STEP", help="The checkpoint, by any of its names.", show_default=False),
    ],
    storage: _options.Storage = None,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Rewind without asking.")] = False,
) -> None:
    """Make an earlier checkpoint the point from which a run continues.

    Later checkpoints and metrics are set aside. Nothing is erased, so a rewind to a later step undoes it.
    """
    plan = rewinding.plan_rewind(open_store(storage), checkpoint)
    run, target = plan.log.name, plan.target
    lines = [f"Run {run} will continue from checkpoint {target.uuid}, at step {target.step}."]
    for title, commits in (("Set aside", plan.set_aside), ("Brought back", plan.brought_back)):
        lines += [f"{title}: {_listed(commits)}."] if commits else []
    _text.write(map(_text.plain, lines))
    if not (yes or _text.is_confirmed("Rewind?")):
        logger.info("Nothing was changed. --yes rewinds without asking.")
        raise typer.Exit(1)
    rewinding.rewind(plan)
    undo = f" To undo this: det-lite rewind {plan.set_aside[-1].uuid[:SHORT_ID]}" if plan.set_aside else ""
    _text.write([f"Rewound. The run's command now continues it from there.{undo}"])
    for tracker in sorted(plan.log.state.about.get("trackers", {}).keys() & TITLES.keys()):
        _text.write([f"{TITLES[tracker]} keeps all values. The next attempt marks the run there as rewound."])


def _listed(commits: Sequence[Commit]) -> str:
    steps = [str(commit.step) for commit in commits]
    shown = steps if len(steps) <= _STEPS_LISTED else [steps[0], "...", steps[-1]]
    return f"{_text.counted(len(commits), 'checkpoint')}, at step {', '.join(shown)}"


def continue_run(
    run: _naming.Run,
    command: _options.Command = None,
    config: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY=VALUE", help="Change an hparam, or searcher.max_length. Repeatable."),
    ] = None,
    name: Annotated[
        str | None, typer.Option("--run", metavar="NAME", help="Continue as a fork of this name.")
    ] = None,
    storage: _options.Storage = None,
    nproc_per_node: _options.NprocPerNode = None,
    nodes: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="How many machines. Slurm's by default.")
    ] = None,
    max_restarts: _options.MaxRestarts = None,
    grace: _options.Grace = None,
    hang_timeout: _options.HangTimeout = None,
    as_determined: Annotated[
        bool | None,
        typer.Option(
            "--as-determined/--no-as-determined",
            help="In the job, `import determined` gives determined_lite. Default: as in the run.",
            show_default=False,
        ),
    ] = None,
    hook: _options.Hooks = None,
    offline: _options.Offline = False,
) -> None:
    """Train a run or a search's trial further, with its stored command and hparams.

    A trial continues as a fork, so that its search's result stays as it was. So does RUN@STEP. A command
    after -- takes the place of the stored one. The exit codes are those of `det-lite run`.
    """
    from determined_lite._internal.launch.continuing import (
        after_startup_hook,
        plan_continuation,
        ranks_per_node,
    )

    job, ranks = plan_continuation(open_store(storage), run, config or (), command or (), name)
    job = dataclasses.replace(
        job,
        nproc_per_node=nproc_per_node or ranks_per_node(job.command, ranks, nodes),
        environment={**job.environment, **attached.environment(hook, offline=offline)},
        as_determined=job.as_determined if as_determined is None else as_determined,
        max_restarts=DEFAULT_MAX_RESTARTS if max_restarts is None else max_restarts,
        grace=DEFAULT_GRACE if grace is None else grace,
        hang_timeout=hang_timeout,
    )
    raise typer.Exit(run_job(after_startup_hook(job, nodes), nodes=nodes))
