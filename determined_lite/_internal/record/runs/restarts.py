"""Which run a job continues after a scheduler or the supervisor has restarted it."""

import logging
from collections.abc import Sequence
from typing import Any

from determined_lite._internal.record.run_log import RunLog
from determined_lite._internal.record.runs.hparams import differences

logger = logging.getLogger(__name__)


def own_run(earlier: Sequence[RunLog], hparams: dict[str, Any], *, fresh: bool) -> RunLog | None:
    """Choose among the runs that the job had before, which are given oldest first.

    A job may make several runs that differ only in hparams. If none has these hparams, they were edited while
    the job waited. The unfinished run is then chosen, so that the claim refuses to mix or abandon it.
    """
    same = [log for log in earlier if not differences(log.state.about["hparams"], hparams)]
    unfinished = [log for log in earlier if log.state.can_resume and not log.state.completed and not fresh]
    return next(iter(same or unfinished), None)


def announce_edits(run: str, changed: Sequence[str]) -> None:
    if changed:
        message = "The scheduler restarted this job, so run %r continues although %s changed."
        logger.warning(message, run, ", ".join(changed))
