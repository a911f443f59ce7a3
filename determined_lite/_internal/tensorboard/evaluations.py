"""Draws the scores that evaluators gave to a run's checkpoints.

They go to a folder of their own, because TensorBoard follows only one writer in each folder.
"""

from determined_lite._internal.record import evaluations
from determined_lite._internal.record.run_log import RunLog
from determined_lite._internal.record.runs import lookup
from determined_lite._internal.tensorboard import events
from determined_lite._internal.tensorboard.metric_writers import tag_for

_PREFIX = "events.out.tfevents.log-"


def draw(log: RunLog) -> None:
    """Replace the curves as a whole, since scores come in any order and can be rolled back.

    A file is named after the length of the log that it shows, so the newest wins if several processes draw.
    """
    with log.lock:
        if not log.state.evaluations:
            return
        rows, name = evaluations.rows(log.state), f"{_PREFIX}{log.length:010d}"
        folder = f"{lookup.tensorboard_folder(log.name, log.state.about)}/evaluators"
    records = [events.header(), events.restart_marker(0)]
    for row in rows:
        values = ((tag_for(row.group, metric), value) for metric, value in row.metrics.items())
        records.append(events.scalars(row.time, row.steps_completed, values))
    # The same log gives the same points, and a running TensorBoard would not notice a swapped file.
    log.store.create(f"{folder}/{name}", b"".join(records))
    for other in list(log.store.list_names(folder)):
        if other.startswith(_PREFIX) and other < name:
            log.store.delete(f"{folder}/{other}")
