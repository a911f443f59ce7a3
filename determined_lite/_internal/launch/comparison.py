"""What two runs of one script reported and saved, and where they differ."""

import pathlib
from collections.abc import Callable
from typing import NamedTuple

from determined_lite._internal.launch import fingerprints
from determined_lite._internal.launch.fingerprints import Fingerprints
from determined_lite._internal.record import history
from determined_lite._internal.record.log.run_state import AttemptEntry, Commit
from determined_lite._internal.record.run_log import RunLog
from determined_lite._internal.storage.locate import open_store

_ABSENT = fingerprints.Fingerprint("", "nothing")

Ignored = Callable[[str], bool]


class Difference(NamedTuple):
    key: str
    step: int | None
    expected: str | None  # None for a tensor or another long value
    found: str | None


class Saved(NamedTuple):
    commit: Commit
    folder: pathlib.Path

    def fingerprints(self) -> Fingerprints:
        read = fingerprints.of_state if self.commit.kind == "state" else fingerprints.of_files
        return read(self.folder)


class Trace(NamedTuple):
    """A finished run."""

    attempts: list[AttemptEntry]
    metrics: dict[tuple[int, str], fingerprints.Fingerprint]  # by step and name
    checkpoints: dict[object, Saved]  # by step, kind and file names, to match across runs; oldest first
    started_over: bool  # an attempt ignored the checkpoint that it was offered

    @classmethod
    def read(cls, folder: pathlib.Path, run: str) -> "Trace":
        store = open_store(folder)
        state = RunLog(store, run).state
        metrics = {}
        for _, _, row in history.read_history(store, run, state.attempts):
            if not (history.is_profiler_row(row) or row.group == history.MEDIA):
                batches = {"batch_metrics": row.batch_metrics} if row.batch_metrics else {}
                for name, value in {**row.metrics, **batches}.items():
                    metrics[row.steps_completed, f"{row.group}/{name}"] = fingerprints.of_value(value)
        checkpoints: dict[object, Saved] = {}
        for commit in state.checkpoints.values():
            # A script may export a model at the step at which it saves its state.
            files = (folder / commit.uuid).iterdir() if commit.kind == "files" else ()
            identity = (commit.step, commit.kind, frozenset(file.name for file in files))
            checkpoints.pop(identity, None)
            checkpoints[identity] = Saved(commit, folder / commit.uuid)
        # Retention never deletes a checkpoint that the script ignored, so it is still listed.
        first = min((commit.attempt for commit in state.checkpoints.values()), default=len(state.attempts))
        started_over = any(entry.base is None for entry in state.attempts[first:])
        return cls(state.attempts, metrics, checkpoints, started_over)

    @property
    def last_step(self) -> int:
        steps = [step for step, _ in self.metrics] + [s.commit.step or 0 for s in self.checkpoints.values()]
        return max(steps, default=0)


class Comparison(NamedTuple):
    metrics: list[Difference]  # the first difference of each metric
    first_checkpoint: list[Difference]  # empty if no checkpoint before the final ones differs
    final_checkpoint: list[Difference]
    last_steps: tuple[int, int] | None  # expected and found, if they differ
    compared_metrics: int
    compared_checkpoints: int

    @property
    def state_differs(self) -> bool:
        return bool(self.first_checkpoint or self.final_checkpoint or self.last_steps)

    @property
    def differs(self) -> bool:
        return bool(self.metrics) or self.state_differs

    @property
    def first_step(self) -> int | None:
        differences = (*self.metrics, *self.first_checkpoint, *self.final_checkpoint)
        return min((item.step for item in differences if item.step is not None), default=None)


def compare(expected: Trace, found: Trace, ignored: Ignored) -> Comparison:
    """`found` may have more metrics and checkpoints: scripts validate and save when they are stopped."""
    metrics: dict[str, Difference] = {}
    wanted = sorted(key for key in expected.metrics if not ignored(key[1]))
    for step, name in wanted:
        ours, theirs = expected.metrics[step, name], found.metrics.get((step, name), _ABSENT)
        if ours != theirs:
            metrics.setdefault(name, Difference(name, step, ours.shown, theirs.shown))

    pairs = [(saved, found.checkpoints.get(key)) for key, saved in expected.checkpoints.items()]
    final_step = pairs[-1][0].commit.step if pairs else None
    final = [pair for pair in pairs if pair[0].commit.step == final_step]
    earlier = [(ours, theirs) for ours, theirs in pairs if theirs and ours.commit.step != final_step]
    # A stop after the last regular checkpoint saves a later one, and retention may keep only that.
    if any((saved.commit.step or 0) > (final_step or 0) for saved in found.checkpoints.values()):
        final = [(ours, theirs) for ours, theirs in final if theirs]
    first: list[Difference] = next(filter(None, (_differences(*pair, ignored) for pair in earlier)), [])
    # Without regular reports or saves, the last recorded step can be that of a stop.
    ends = (expected.last_step, found.last_step)
    stops = {entry.base.step for entry in found.attempts if entry.base}
    ends_alike = ends[0] == ends[1] or (ends[1] > ends[0] and ends[1] in stops)
    return Comparison(
        list(metrics.values()),
        first,
        [difference for pair in final for difference in _differences(*pair, ignored)],
        None if ends_alike else ends,
        len(wanted),
        len(earlier) + len(final),
    )


def _differences(expected: Saved, found: Saved | None, ignored: Ignored) -> list[Difference]:
    step = expected.commit.step
    if found is None:
        return [Difference("the checkpoint", step, "saved", "nothing")]
    ours, theirs = expected.fingerprints(), found.fingerprints()
    pairs = {key: (ours.get(key, _ABSENT), theirs.get(key, _ABSENT)) for key in ours | theirs}
    return [
        Difference(key, step, mine.shown, other.shown)
        for key, (mine, other) in pairs.items()
        if mine != other and not ignored(key)
    ]
