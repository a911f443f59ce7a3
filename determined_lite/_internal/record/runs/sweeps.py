"""Keeps the jobs of a Hydra multirun together, so that a stopped sweep trains no completed job again."""

import math
import sys
from collections.abc import Iterator
from typing import Any

from determined_lite._internal.record.holder import Holder
from determined_lite._internal.record.run_log import RunLog
from determined_lite._internal.record.runs.index import CommandRuns, Summary
from determined_lite._internal.util import hydra_job

# The sweep is chosen at this process's first job, because its later jobs may complete the sweep.
_chosen: dict[tuple[str, str], str] = {}


def current_job(runs: CommandRuns, command: tuple[str, str], *, fresh: bool) -> dict[str, Any] | None:
    """What a run records about its place in a sweep, or None outside a multirun."""
    if not hydra_job.in_multirun():
        return None
    if command not in _chosen:
        _chosen[command] = (not fresh and _unfinished_sweep(runs)) or Holder.current().process_id
    job = hydra_job.running_job()
    return {"id": _chosen[command], "job": job.job.get("num"), "jobs": _count_jobs(job)}


def completed_runs(runs: CommandRuns, job: dict[str, Any]) -> Iterator[RunLog]:
    """Open the runs that this job of the sweep may have completed."""
    for summary in _members(runs, job["id"]):
        if _job(summary) in (None, job["job"]) and (log := runs.open(summary.name)).state.completed:
            yield log


def _unfinished_sweep(runs: CommandRuns) -> str | None:
    """The command's latest sweep, if one of its jobs has not completed or has not begun."""
    sweep = next((summary.sweep for summary in runs.summaries), None)
    if sweep is None:
        return None
    # After an edit a job has a second run, and only the newer one counts.
    latest = {
        summary.name if _job(summary) is None else _job(summary): summary
        for summary in reversed(_members(runs, sweep["id"]))
    }
    reached_its_end = not sweep.get("jobs") or sweep["jobs"] - 1 in latest
    completed = (summary.completed or runs.open(summary.name).state.completed for summary in latest.values())
    return None if reached_its_end and all(completed) else str(sweep["id"])


def _members(runs: CommandRuns, sweep: str) -> list[Summary]:
    return [summary for summary in runs.summaries if summary.sweep and summary.sweep["id"] == sweep]


def _job(summary: Summary) -> int | None:
    return (summary.sweep or {}).get("job")


def _count_jobs(job: Any) -> int | None:
    """The size of the grid, or None if a plugin chooses the jobs as it goes."""
    from hydra.core.global_hydra import GlobalHydra
    from hydra.core.override_parser.overrides_parser import OverridesParser
    from hydra.errors import HydraException
    from omegaconf import OmegaConf

    sweeper: Any = OmegaConf.to_container(job.sweeper)
    if (
        not sweeper.get("_target_", "").endswith(".BasicSweeper")
        or not GlobalHydra.instance().is_initialized()
    ):
        return None
    words = [f"{key}={value}" for key, value in (sweeper.get("params") or {}).items()]
    words += [word for word in sys.argv[1:] if "=" in word and not word.startswith("-")]
    try:
        overrides = OverridesParser.create(GlobalHydra.instance().config_loader()).parse_overrides(words)
        sizes = {
            item.get_key_element(): len([*item.sweep_string_iterator()]) if item.is_sweep_override() else 1
            for item in overrides
        }
    except HydraException:
        return None
    return math.prod(sizes.values())
