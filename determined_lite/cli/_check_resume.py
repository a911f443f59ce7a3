"""`det-lite check-resume`."""

import contextlib
import json
import pathlib
import tempfile
import textwrap
from collections.abc import Iterator
from typing import Annotated, Any

import typer

from determined_lite._internal.launch.check_resume import Cancelled, Finding, Report, ResumeCheck
from determined_lite._internal.launch.comparison import Comparison, Difference
from determined_lite._internal.launch.job import Job
from determined_lite._internal.stopping.exit_code import EXIT_CANCELLED
from determined_lite._internal.stopping.launcher import stop_on_signals
from determined_lite._internal.util import secrets
from determined_lite.cli import _options

_GRACE = 5.0  # Short, because a cancelled check's checkpoints are not used.
_MOST_KEYS = 8

_EXIT_CODES = {"exact": 0, "inexact": 1, "nondeterministic": 3, "inconclusive": 4}
_CONCLUSIONS = {
    "exact": "The script resumes exactly.",
    "inexact": "The script does not resume exactly.",
    "nondeterministic": "The script is nondeterministic: two uninterrupted runs differ, so its resuming "
    "cannot be judged. Seed its generators, use deterministic kernels, and pass --ignore for timings.",
    "inconclusive": "The script's resuming could not be checked.",
}
_WHERE_TO_LOOK = (
    " Look for what it changes while training and does not save or restore: the optimizer, a scheduler, "
    "the data position, a generator, a running total."
)
_TITLES = {
    "uninterrupted": "Uninterrupted",
    "repeated": "Uninterrupted again",
    "graceful": "Stopped gracefully",
    "hard": "Killed",
}


def check_resume(
    command: _options.Command = None,
    nproc_per_node: _options.NprocPerNode = None,
    as_determined: _options.AsDetermined = None,
    stop_at: Annotated[
        list[int] | None,
        typer.Option(min=1, metavar="N", help="Stop at the Nth call of should_preempt(). Repeatable."),
    ] = None,
    ignore: Annotated[
        list[str] | None,
        typer.Option(
            metavar="TEXT", help="Leave out metrics and keys that contain this; * is a wildcard. Repeatable."
        ),
    ] = None,
    scratch: Annotated[
        pathlib.Path | None,
        typer.Option(metavar="FOLDER", help="Put the runs in a new folder under this one, and keep them."),
    ] = None,
    verbose: Annotated[bool, typer.Option("--verbose", "-v", help="Show the command's output.")] = False,
    as_json: _options.Json = False,
) -> None:
    """Find out whether a training script resumes exactly.

    It runs the command to its end three or four times in scratch storage, so give it a short run.
    Exits 0 if it resumes exactly, 1 if not, 3 if it is nondeterministic, and 4 if it could not be checked.
    """
    if verbose and as_json:
        raise ValueError("--verbose would mix the command's output into the JSON. Leave one of them out.")
    if not all(text.strip("*") for text in ignore or ()):
        raise ValueError("--ignore needs a part of a name. An empty one would leave out everything.")
    job = Job(
        command=command or [],
        nproc_per_node=nproc_per_node,
        as_determined=bool(as_determined),
        grace=_GRACE,
        echo=verbose,
    )
    with _scratch_folder(scratch) as folder:
        check = ResumeCheck(job, folder, stop_at=stop_at or (), ignore=ignore or (), keep_runs=bool(scratch))
        try:
            with stop_on_signals(check.request_stop):
                report = check.run()
        except Cancelled:
            raise typer.Exit(EXIT_CANCELLED) from None
    kept = str(folder) if scratch else None
    print(json.dumps(_described(report, kept), indent=2) if as_json else "\n".join(_lines(report, kept)))
    raise typer.Exit(_EXIT_CODES[report.verdict])


@contextlib.contextmanager
def _scratch_folder(parent: pathlib.Path | None) -> Iterator[pathlib.Path]:
    if parent is None:
        with tempfile.TemporaryDirectory(prefix="check-resume-", ignore_cleanup_errors=True) as folder:
            yield pathlib.Path(folder)
    else:
        parent.mkdir(parents=True, exist_ok=True)
        yield pathlib.Path(tempfile.mkdtemp(prefix="check-resume-", dir=parent.absolute()))


def _lines(report: Report, kept: str | None) -> Iterator[str]:
    for finding in report.findings:
        steps = " and ".join(str(step) for step in finding.resumed_from if step is not None)
        yield f"{_TITLES[finding.name]}{f', resumed from step {steps}' if steps else ''}: {_summary(finding)}"
        if finding.comparison:
            yield from _details(finding.comparison)
        if finding.output.strip():
            yield textwrap.indent(secrets.mask_text(finding.output.rstrip()), "  | ")
    if report.left_out:
        yield f"Left out, because they also vary between uninterrupted runs: {', '.join(report.left_out)}"
    if kept:
        yield f"The runs are in {kept}"
    yield ""
    differs = any(finding.verdict == "inexact" and finding.comparison for finding in report.findings)
    yield _CONCLUSIONS[report.verdict] + (_WHERE_TO_LOOK if differs and report.verdict == "inexact" else "")


def _summary(finding: Finding) -> str:
    comparison = finding.comparison
    if comparison is None:
        return f"{'not checked: ' if finding.verdict == 'inconclusive' else ''}{finding.problem}"
    if not comparison.differs:
        return (
            f"the same in {comparison.compared_metrics} metric value(s) and "
            f"{comparison.compared_checkpoints} checkpoint(s)"
        )
    return "differs" if comparison.first_step is None else f"first differs at step {comparison.first_step}"


def _details(comparison: Comparison) -> Iterator[str]:
    if comparison.last_steps:
        yield f"  It ends at step {comparison.last_steps[1]} instead of {comparison.last_steps[0]}."
    if comparison.metrics:
        yield "  Metrics:"
        yield from _listed(comparison.metrics, with_step=True)
    for title, keys in (
        ("Checkpoint", comparison.first_checkpoint),
        ("Final checkpoint", comparison.final_checkpoint),
    ):
        if keys:
            yield f"  {title}{'' if keys[0].step is None else f' at step {keys[0].step}'}:"
            # List settings and counters first, since they usually explain the tensors that differ.
            yield from _listed(sorted(keys, key=lambda key: key.expected is None), with_step=False)
    if comparison.metrics and comparison.compared_checkpoints and not comparison.state_differs:
        yield "  The checkpoints are the same."


def _listed(differences: list[Difference], *, with_step: bool) -> Iterator[str]:
    for key, step, expected, found in differences[:_MOST_KEYS]:
        values = f": {found} instead of {expected}" if expected and found else ""
        yield f"    {key}{f' at step {step}' if with_step else ''}{values}"
    if len(differences) > _MOST_KEYS:
        yield f"    and {len(differences) - _MOST_KEYS} more, which --json lists"


def _described(report: Report, kept: str | None) -> dict[str, Any]:
    def run(finding: Finding) -> dict[str, Any]:
        comparison = finding.comparison or Comparison([], [], [], None, 0, 0)
        return {
            "name": finding.name,
            "verdict": finding.verdict,
            "problem": finding.problem,
            "output": secrets.mask_text(finding.output),
            "resumed_from": list(finding.resumed_from),
            "first_step": comparison.first_step,
            **comparison._asdict(),
            **{
                name: [difference._asdict() for difference in getattr(comparison, name)]
                for name in ("metrics", "first_checkpoint", "final_checkpoint")
            },
        }

    runs = [run(finding) for finding in report.findings]
    return {"verdict": report.verdict, "runs": runs, "left_out": report.left_out, "folder": kept}
