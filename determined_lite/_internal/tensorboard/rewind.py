"""Makes TensorBoard show a run's curves as they are after a rewind."""

from determined_lite._internal.media.files import with_items
from determined_lite._internal.record import history
from determined_lite._internal.record.run_log import RunLog
from determined_lite._internal.record.runs import lookup
from determined_lite._internal.tensorboard import evaluations, events, media
from determined_lite._internal.tensorboard.metric_writers import by_step, tag_for
from determined_lite._internal.tensorboard.sequence import EventSequence, attempt_of
from determined_lite._internal.tensorboard.session import UNKNOWN_STEP


def redraw(log: RunLog) -> None:
    """Write the surviving metrics again, which replaces each of their curves as a whole.

    A restart marker alone would not do. The default server ignores it, and it cannot bring points back.
    """
    evaluations.draw(log)
    store, state = log.store, log.state
    folder = lookup.tensorboard_folder(log.name, state.about)
    if all(attempt_of(name) is None for name in store.list_names(folder)):
        return
    end = state.attempts[-1].rewound_to
    sequence = EventSequence(
        store,
        folder,
        attempt=len(state.attempts),
        rank=f"rewind-{len(state.rewinds):06d}",
        first_step=UNKNOWN_STEP if end is None or end.step is None else min(end.step + 1, UNKNOWN_STEP),
    )
    rows = (row for _, _, row in history.read_history(store, log.name, state.attempts))
    for row in with_items(store, log.name, rows):
        if history.is_profiler_row(row) or row.steps_completed >= UNKNOWN_STEP:
            continue
        if row.group == history.MEDIA:
            media.write(sequence, row)
            sequence.store_backlog()
            continue
        for step, metrics in by_step(row.steps_completed, row.metrics, row.batch_metrics):
            values = {
                tag_for(row.group, name): it for name, it in metrics.items() if isinstance(it, float | int)
            }
            if values:
                sequence.add(events.scalars(row.time, step, values.items()), step, values)
                sequence.store_backlog()
    sequence.store()
