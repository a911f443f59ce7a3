"""What the guard does with a run's record: it reads a checkpoint's history, and logs the way back."""

import contextlib
from typing import cast

from determined_lite import errors
from determined_lite._internal.checkpoint.read import CheckpointReader
from determined_lite._internal.health import choice
from determined_lite._internal.health.guard import Guard
from determined_lite._internal.health.monitor import History, Trip
from determined_lite._internal.record.forks import Fork
from determined_lite._internal.record.log import codec
from determined_lite._internal.record.log.entries import Divergence
from determined_lite._internal.record.run_log import AttemptLog
from determined_lite._internal.stopping.permanent import permanent
from determined_lite.constants import GUARD_FILE


def read_history(reader: CheckpointReader, uuid: str | None) -> History | None:
    """None if the checkpoint was saved with no guard. A resume finds other damage by itself."""
    with contextlib.suppress(errors.CheckpointCorrupt, errors.CheckpointNotFound):
        for entry in reader.locate(uuid).manifest.files if uuid else ():
            if entry.path == GUARD_FILE:
                with contextlib.closing(reader.state_files(cast(str, uuid))) as files:
                    return cast(History, codec.decode(bytes(files.read(entry))))
    return None


def go_back(
    attempt: AttemptLog, reader: CheckpointReader, guard: Guard, trip: Trip, reached: int
) -> errors.Diverged:
    """Rewind the run and record the skips, in one entry. Return the error that ends the attempt."""
    with attempt.log.lock:
        tries = choice.tries_before(attempt.log.state, trip) + 1
        target = choice.target(attempt.log.state, trip, is_first_try=tries == 1)
    if target is None and (fork := Fork.of(attempt.log.state)):  # Step 0 would discard what it began with.
        return permanent(
            errors.Diverged(
                f"{trip.cause}. The run is a fork of {fork.run}@{fork.step}, and has no healthy checkpoint "
                "to go back to. Fork an earlier one."
            )
        )
    uuid, gave_up, skips = target and target.uuid, tries > guard.retries, {}
    if trip.history and not gave_up:
        at_target = history["drawn"] if (history := read_history(reader, uuid)) else {}
        earlier = attempt.log.state.about.get("skips", {})
        skips = choice.batches_to_skip(trip.history, at_target, tries, earlier)
    divergence = Divergence(reached=reached, tries=tries, gave_up=gave_up, skips=skips)
    attempt.rewind(uuid, trip.cause, divergence)

    place = f"its checkpoint of step {target.step}" if target else "its beginning"
    if gave_up:
        return permanent(
            errors.Diverged(
                f"{trip.cause}. The guard gives up after {guard.retries} retries, and the run is back at "
                f"{place}. Remove the cause, such as too high a learning rate, and start it again."
            )
        )
    skipped = " and ".join(f"batches {first + 1} to {end} of {name}" for name, (first, end) in skips.items())
    return errors.Diverged(
        f"{trip.cause}. The run's next attempt goes back to {place}, and skips {skipped or 'no batches'} "
        f"(retry {tries} of {guard.retries})."
    )
