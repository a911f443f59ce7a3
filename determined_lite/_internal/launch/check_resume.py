"""`det-lite check-resume`: running a command with and without interruptions, and comparing the results."""

import contextlib
import dataclasses
import functools
import logging
import math
import os
import pathlib
import re
import shutil
from collections.abc import Sequence
from typing import Literal, NamedTuple

from determined_lite._internal.checkpoint.resume_point import NOT_RESTORED
from determined_lite._internal.hooks import attached
from determined_lite._internal.launch.comparison import Comparison, Trace, compare
from determined_lite._internal.launch.job import Job, Result
from determined_lite._internal.launch.supervisor.supervisor import Supervisor
from determined_lite._internal.stopping.fault_injection import Calls, FaultInjection
from determined_lite._internal.stopping.interruptions import StopReason

logger = logging.getLogger(__name__)

RUN = "check-resume"
_STARTED_OVER = "the script started over. Call checkpoint.resume(), or restore info.latest_checkpoint"

Verdict = Literal["exact", "inexact", "nondeterministic", "inconclusive"]


class Finding(NamedTuple):
    """How one run compares with the uninterrupted run."""

    name: str  # uninterrupted, repeated, graceful or hard
    verdict: Verdict
    problem: str | None = None  # why there is no comparison, or why it does not count
    comparison: Comparison | None = None
    resumed_from: Sequence[int | None] = ()  # the steps
    output: str = ""  # the end of the output, after a failure


class Report(NamedTuple):
    verdict: Verdict
    findings: list[Finding]
    left_out: list[str]  # metrics that differ between uninterrupted runs whose checkpoints agree


class Cancelled(Exception):
    """The check itself was asked to stop."""


class _Aborted(Exception):
    def __init__(self, finding: Finding) -> None:
        self.finding = finding


class _FinishedRun(NamedTuple):
    trace: Trace
    calls: Calls  # of the last attempt


class ResumeCheck:
    """Each run gets its own storage under `folder`, and the same name and seed."""

    def __init__(
        self,
        job: Job,
        folder: pathlib.Path,
        *,
        stop_at: Sequence[int] = (),
        ignore: Sequence[str] = (),
        keep_runs: bool = False,
    ) -> None:
        environment = {
            **job.environment,
            **attached.environment(None, offline=True),
            attached.VARIABLE: "none",
            "DET_LITE_DEADLINE": "off",
            "DET_LITE_SPOT_NOTICES": "off",
            # In a task of a Determined cluster the script would otherwise report to the master.
            "DET_MASTER": "",
            "DET_LITE_INFO_DIR": str(folder / "no-cluster"),
        }
        self._job = dataclasses.replace(job, run=RUN, seed=0, max_restarts=0, environment=environment)
        self._folder = folder
        self._stop_at = sorted(set(stop_at))
        # Keys are full of brackets, so only * is special.
        self._patterns = [re.compile(".*".join(map(re.escape, text.split("*")))) for text in ignore]
        self._keep_runs = keep_runs
        self._left_out: list[str] = []
        self._supervisor: Supervisor | None = None
        self._is_cancelled = False

    def request_stop(self, reason: StopReason) -> None:
        """Make `run` raise `Cancelled`. A signal handler may call this."""
        self._is_cancelled = True
        if self._supervisor:
            self._supervisor.request_stop(reason)

    def run(self) -> Report:
        try:
            findings = self._findings()
        except _Aborted as aborted:
            findings = [aborted.finding]
        verdicts = {finding.verdict for finding in findings}
        by_priority: list[Verdict] = ["nondeterministic", "inexact", "exact", "inconclusive"]
        return Report(next(each for each in by_priority if each in verdicts), findings, self._left_out)

    @functools.cached_property
    def _reference(self) -> _FinishedRun:
        return self._run_scenario("uninterrupted", [])

    @functools.cached_property
    def _repetition(self) -> Finding | None:
        """A finding if a second uninterrupted run also differs. It runs only after a difference is seen."""
        comparison = self._compare(self._run_scenario("repeated", []).trace)
        self._discard("repeated")
        names = [difference.key for difference in comparison.metrics]
        if not comparison.differs:
            return None
        # If the checkpoints agree, a metric that varies is probably a timing.
        ends_alike = comparison.compared_checkpoints and not comparison.state_differs
        if ends_alike and not any(name.lower().endswith("loss") for name in names):
            self._left_out = names
            return None
        return Finding("repeated", "nondeterministic", comparison=comparison)

    def _findings(self) -> list[Finding]:
        calls = self._reference.calls
        if self._stop_at and self._stop_at[-1] >= calls.should_preempt:
            raise ValueError(
                f"--stop-at {self._stop_at[-1]} leaves nothing to resume: the script calls should_preempt() "
                f"{calls.should_preempt} times. Give a smaller number."
            )
        stops = self._stop_at or stop_points(calls.should_preempt)
        graceful = [Calls(should_preempt=now - then) for then, now in zip([0, *stops], stops, strict=False)]
        findings = []
        for name, targets, why_not in (
            ("graceful", graceful, "the script calls should_preempt() less than twice"),
            ("hard", _kill_targets(calls, stops), "the script never makes a second checkpoint"),
        ):
            findings.append(
                self._check_scenario(name, targets) if targets else Finding(name, "inconclusive", why_not)
            )
        return findings

    def _check_scenario(self, name: str, targets: list[Calls]) -> Finding:
        try:
            trace = self._run_scenario(name, targets).trace
        except _Aborted as aborted:
            return aborted.finding
        steps = [entry.base.step for entry in trace.attempts[1:] if entry.base]
        finding = Finding(name, "exact", resumed_from=steps)
        if trace.started_over:  # The results would match, but the saved work was lost.
            return finding._replace(verdict="inexact", problem=_STARTED_OVER)
        comparison, left_out = self._compare(trace), self._left_out
        if comparison.differs and (repetition := self._repetition):
            raise _Aborted(repetition)
        if left_out != self._left_out:
            comparison = self._compare(trace)
        self._discard(name)
        if comparison.differs:
            return finding._replace(verdict="inexact", comparison=comparison)
        if not steps:
            problem = "the script left no checkpoint to resume from. Save when should_preempt() is true"
            return finding._replace(verdict="inconclusive", problem=problem)
        end = self._reference.trace.last_step
        if not any(step is None or step < end for step in steps):
            return finding._replace(verdict="inconclusive", problem="nothing followed the resume point")
        if not comparison.compared_metrics and not comparison.compared_checkpoints:
            return finding._replace(verdict="inconclusive", problem="there is nothing to compare")
        return finding._replace(comparison=comparison)

    def _compare(self, trace: Trace) -> Comparison:
        def ignored(key: str) -> bool:
            return key in self._left_out or any(pattern.search(key) for pattern in self._patterns)

        return compare(self._reference.trace, trace, ignored)

    def _run_scenario(self, name: str, interruptions: list[Calls]) -> _FinishedRun:
        """Run the command once for each interruption, and once more to its end."""
        attempts = [*interruptions, Calls()]
        for number, targets in enumerate(attempts, 1):
            logger.info(
                "%s run, attempt %d of %d: %s", name.capitalize(), number, len(attempts), _describe(targets)
            )
            result, calls = self._attempt(name, targets)
            if result.outcome == "completed" and result.run is None:
                raise _Aborted(Finding(name, "inconclusive", "the command never called core.init()"))
            killed = targets.checkpoint and calls.checkpoint == targets.checkpoint
            stopped = result.outcome == "preempted" and 0 < targets.should_preempt <= calls.should_preempt
            if result.outcome == "completed":
                break
            if not killed and not stopped:
                if NOT_RESTORED in (result.reason or ""):
                    raise _Aborted(Finding(name, "inexact", _STARTED_OVER))
                doing = "after resuming" if number > 1 else "before any resume"
                verdict: Verdict = "inexact" if interruptions else "inconclusive"
                problem = f"the command {result.outcome} {doing}: {result.reason}"
                raise _Aborted(Finding(name, verdict, problem, output=result.tail))
        return _FinishedRun(Trace.read(self._folder / name, RUN), calls)

    def _attempt(self, name: str, targets: Calls) -> tuple[Result, Calls]:
        injection = FaultInjection(str(self._folder), targets)
        environment = {**self._job.environment, **injection.to_environment()}
        job = dataclasses.replace(self._job, storage=os.fspath(self._folder / name), environment=environment)
        self._supervisor = Supervisor(job)
        if not self._is_cancelled:
            result = self._supervisor.run()
        if self._is_cancelled:
            raise Cancelled
        return result, injection.take_calls()

    def _discard(self, name: str) -> None:
        if not self._keep_runs:
            with contextlib.suppress(OSError):
                shutil.rmtree(self._folder / name)


def stop_points(calls: int) -> list[int]:
    """Near one and two thirds, with no common divisor, so that one falls inside an epoch of any length."""
    first, second = max(calls // 3, 1), max(2 * calls // 3, 1)
    while math.gcd(first, second) > 1:
        second += 1
    return sorted({point for point in (first, second) if point < calls})


def _kill_targets(calls: Calls, stops: list[int]) -> list[Calls]:
    """Kill just before a checkpoint, which loses the most work, but after one to resume from."""
    if calls.checkpoint > 1:
        return [Calls(checkpoint=calls.checkpoint // 2 + 1)]
    if calls.checkpoint and calls.is_due > 1:
        return [Calls(is_due=calls.is_due // 2, checkpoint=2)]
    if calls.checkpoint and stops:
        return [Calls(should_preempt=stops[0]), Calls(checkpoint=1)]
    return []


def _describe(targets: Calls) -> str:
    if targets.checkpoint:
        return f"killed as it begins checkpoint {targets.checkpoint}"
    return (
        f"stopped at call {targets.should_preempt} of should_preempt()"
        if targets.should_preempt
        else "to the end"
    )
