"""What must hold once the job has finished. Each check returns its problems."""

import collections
import json
import logging

from determined_lite import open_run
from determined_lite._internal.record.local_backlog import attempt_id
from determined_lite._internal.storage.store import TEMPORARY_PREFIX
from tests.chaos import job
from tests.tensorboard.support import curves


def weights(harness, fingerprints):
    for rank, expected in enumerate(fingerprints):
        if (harness.folder / f"fingerprint-{rank}").read_text() != expected:
            yield f"rank {rank}'s weights, momentum or generator differ from the undisturbed run's"


def metrics(harness, losses):
    """Check that our reader and TensorBoard show each step once, with the undisturbed run's value."""
    training = list(enumerate(losses, 1))
    validation = [point for point in training if point[0] % job.VALIDATE_EVERY == 0]
    run, copy = open_run(job.RUN, harness.place.url), harness.folder / "tensorboard"
    copy.mkdir()
    for key in harness.place.keys("local/tensorboard"):
        (copy / key.rpartition("/")[2]).write_bytes(harness.place.read(key))
    logging.getLogger("tensorboard").setLevel(logging.ERROR)  # It warns of each restart marker.
    shown = curves(copy)
    for group, tag, expected in (("training", "loss", training), ("validation", "val_loss", validation)):
        # Avoid metrics(group), which merges the rows of a step and so would hide a repeat.
        rows = [row for row in run.metrics(group, all_attempts=True) if not row["abandoned"]]
        found = [(row["steps_completed"], row["loss"]) for row in rows]
        excused = {point for point in expected if (group, point[0]) in harness.lost_rows} - set(found)
        yield from _compare(group, found, [point for point in expected if point not in excused])
        yield from _compare(f"TensorBoard's {tag}", shown.get(f"Determined/{tag}", []), expected)


def _compare(name, found, expected):
    if found != expected:
        counts = collections.Counter(step for step, _ in found)
        missing = [step for step, _ in expected if step not in counts]
        repeated = [step for step, count in counts.items() if count > 1]
        wrong = sorted(step for step, _ in set(found) - set(expected))
        yield f"{name}: missing {missing[:20]}, repeated {repeated[:20]}, wrong {wrong[:20]}"


def log(harness):
    """No replaced attempt committed, and no committed work was done again unless it had been damaged."""
    attempts, safe_step = 0, 0
    harness.remember_entries()
    for number, entry in enumerate(harness.entries):
        key = f"entry {number}"
        attempts += entry["type"] == "attempt"
        if entry["type"] == "damaged" and entry["uuid"] not in harness.flipped:
            yield f"{key}: a checkpoint that nobody harmed is damaged"
        if entry["type"] == "commit" and (writer := entry.get("by", entry["attempt"])) != attempts:
            yield f"{key}: attempt {writer} committed after attempt {attempts} had begun"
        if entry["type"] == "commit" and entry["kind"] == "state":
            if entry["step"] <= safe_step:
                yield f"{key}: step {entry['step']} was trained again after step {safe_step} was saved"
            safe_step = safe_step if entry["uuid"] in harness.flipped else entry["step"]


def leftovers(harness):
    """Check that storage holds only the record, the event files and the checkpoints that retention keeps."""
    kept = open_run(job.RUN, harness.place.url).checkpoints()
    unpinned = [each for each in kept if not each.pinned]  # A repair pins what it finds.
    if len(unpinned) > 2 * (job.KEEP.latest + job.KEEP.best):
        yield f"retention left {len(unpinned)} checkpoints"
    expected = set()
    for checkpoint in kept:
        manifest = f".det-lite/manifests/{checkpoint.uuid}.json"
        files = json.loads(harness.place.read(manifest))["body"]["files"]
        expected |= {manifest, *(f"{checkpoint.uuid}/{path}" for path, _, _ in files)}
        if checkpoint.uuid not in harness.flipped:
            checkpoint.download(harness.folder / "downloads" / checkpoint.uuid)
    for key in sorted(set(harness.place.keys()) - expected):
        is_stray = TEMPORARY_PREFIX in key or not key.startswith((".det-lite/", "local/tensorboard/"))
        if is_stray or ("/manifests/" in key and b'"stage":"deleted"' not in harness.place.read(key)):
            yield f"left over: {key}"
    # An attempt that a repair has rebuilt has another id, so its folders stay until they are a week old.
    for attempt in harness.state.attempts:
        pattern = f"det-lite-backlog-{attempt_id(harness.log.store, job.RUN, attempt)}-*"
        yield from (f"left over: {path}" for path in harness.staging.glob(pattern))
    yield from (f"left over: an unfinished upload of {key}" for key in harness.place.unfinished_uploads())
