"""One rank's TensorBoard output during one attempt of a run."""

import collections
import contextlib
import enum
import logging
import os
import pathlib
import threading
import time
from collections.abc import Iterable
from typing import NamedTuple

from determined_lite import constants, errors
from determined_lite._internal.record.history import MEDIA, MetricRow
from determined_lite._internal.storage import outages, staging
from determined_lite._internal.storage.store import ObjectStore, check_key
from determined_lite._internal.tensorboard import events, files, media, summary_writers
from determined_lite._internal.tensorboard.files import LocalFile, Mangler, Selector
from determined_lite._internal.tensorboard.metric_writers import by_step, tag_for
from determined_lite._internal.tensorboard.paths import get_rank_aware_path
from determined_lite._internal.tensorboard.sequence import EventSequence, attempt_of
from determined_lite._internal.util import background, secrets
from determined_lite._internal.util.backlog import Backlog

logger = logging.getLogger(__name__)

_TICK = 1.0
_TOP = pathlib.Path()
_UNSENT = f"{files.PRIVATE_PREFIX}unsent"
_LARGEST_STEP = 2**63 - 2

# Resuming after this step hides no points, until a tag is written again at an earlier step.
UNKNOWN_STEP = _LARGEST_STEP


class TensorboardMode(enum.Enum):
    """What reaches TensorBoard.

    Attributes:
        AUTO: Reported scalars and media go into event files, and `get_tensorboard_path()` is kept synced.
        MANUAL: Nothing is written, and only what `upload_tensorboard_files()` selects is stored.
    """

    AUTO = "AUTO"
    MANUAL = "MANUAL"


class _ResumePoint(NamedTuple):
    step: int | None
    reported: frozenset[tuple[str, str]]

    @property
    def first_step(self) -> int:
        return 0 if self.step is None else min(self.step + 1, _LARGEST_STEP)


def bucket_sync_interval(age: float) -> float:
    """Seconds between background syncs. Each adds an object, so the interval grows with the attempt's age."""
    return min(max(age / 20, 5.0), 600.0)


class EventSession:
    """Merges reported metrics and the user's own event files into one sequence for each folder."""

    def __init__(
        self, store: ObjectStore, sync_path: str, *, attempt: int, rank: int, automatic: bool
    ) -> None:
        self._store = store
        self._sync_path = check_key(sync_path)
        self._attempt = attempt
        self._rank = rank
        self._automatic = automatic
        self.shows_reports = True  # Without it, only the script's own files are synced.
        self._pid = os.getpid()
        self._thread = background.Periodic("Syncing TensorBoard files", self._tick, _TICK, rest=0.1)
        self._inbox: collections.deque[MetricRow | _ResumePoint] = collections.deque()
        self._backlog = Backlog(self._thread.wake)
        self._sync_requested = False
        self._ended = False
        self._folder: pathlib.Path | None = None
        self._folder_lock = threading.Lock()

        self._lock = threading.Lock()  # Guards what follows, and is held while storing.
        self._resume = _ResumePoint(None, frozenset())
        self._has_trained = False
        self._baselines: dict[tuple[str, frozenset[str]], MetricRow] = {}
        self._sequences: dict[pathlib.Path, EventSequence] = {}
        self._read_up_to: dict[tuple[int, bytes, pathlib.Path], int] = {}
        self._stored: dict[tuple[pathlib.Path, pathlib.Path], LocalFile] = {}
        self._began = self._last_sync = time.monotonic()

    def start(self) -> None:
        if self._automatic:
            self._thread.start()

    @property
    def path(self) -> pathlib.Path:
        """The local folder for the user's own writers."""
        with self._folder_lock:
            if self._folder is None:
                self._folder = staging.make_folder(self._store.temp_dir)
            return self._folder

    def resume_after(self, step: int | None, reported: frozenset[tuple[str, str]] = frozenset()) -> None:
        """Hide the points beyond `step`. `reported` names the (group, metric) pairs already shown at it."""
        self._inbox.append(_ResumePoint(step, reported))

    def report(self, row: MetricRow) -> None:
        if self._automatic and self.shows_reports:
            self._inbox.append(row)
            self._backlog.pace(len(self._inbox))

    def fill_in(self, rows: Iterable[MetricRow]) -> None:
        """Add rows up to the resume point, whose points the attempt that reported them never stored."""
        if self._automatic:
            with self._lock:
                self._take_inbox()
                for row in rows:
                    self._write_row(row, skip_shown=False)

    def sync(self) -> None:
        """Store everything that was reported or written so far."""
        if os.getpid() == self._pid:
            with self._lock:
                if not self._ended:
                    self._sync()

    def sync_soon(self) -> None:
        self._sync_requested = True
        self._thread.wake()

    def upload(self, selector: Selector | None = None, mangler: Mangler | None = None) -> None:
        """Store the selected files. `selector` gets full paths; `mangler` gets relative ones and the rank."""
        if self._automatic:
            raise RuntimeError(
                "upload_tensorboard_files() needs core.init(tensorboard_mode=TensorboardMode.MANUAL). "
                "In AUTO mode the files are stored without it."
            )
        if self._ended or os.getpid() != self._pid:
            raise RuntimeError(
                "Call upload_tensorboard_files() inside `with core.init()`, in the process that entered it."
            )
        with self._lock:
            self._catch_up()
            self._store_now(self._plan(selector, mangler))

    def close(self) -> None:
        """Store what is left, and remove the local folder. If storing fails, the folder stays."""
        if self._ended or os.getpid() != self._pid:
            return
        self._thread.stop()
        with self._lock:
            try:
                self._sync()
                self._mark_untouched_folders()
                self._store_now([])
            except Exception as error:
                raise errors.StorageError(f"{error}\n{self._keep_locally()}") from error
            finally:
                self._ended = True
            self._remove_folder()

    def discard(self) -> None:
        """End without storing anything more."""
        if self._ended or os.getpid() != self._pid:
            return
        self._ended = True
        self._thread.stop()
        with self._lock:
            self._remove_folder()

    def _tick(self) -> None:
        with self._lock:
            if self._ended:
                return
            self._take_inbox()
            if self._is_due():
                self._sync_requested = False
                try:
                    with outages.not_waiting():  # The backlog moves to the disk between tries.
                        self._store_all(self._plan(), skip_growing=True)
                except Exception:
                    with contextlib.suppress(OSError):
                        self._spill(everything=False)
                    raise

    def _is_due(self) -> bool:
        if self._store.supports_append:
            return True
        now = time.monotonic()
        pause = bucket_sync_interval(now - self._began) / (5 if self._sync_requested else 1)
        return now - self._last_sync >= pause or any(each.has_backlog for each in self._sequences.values())

    def _sync(self) -> None:
        self._catch_up()
        self._store_now(self._plan() if self._automatic else [])

    def _store_now(self, plan: list[tuple[LocalFile, pathlib.Path]]) -> None:
        try:
            files.retry_upload(lambda: self._store_all(plan))
        except Exception as error:
            cause = secrets.mask_text(str(error))
            raise errors.StorageError(
                f"Cannot store TensorBoard files in {self._store.url}: {cause}"
            ) from error

    def _catch_up(self) -> None:
        self._take_inbox()
        if self._folder is not None:
            summary_writers.wait_for_queued_events(self._folder)

    def _take_inbox(self) -> None:
        for _ in range(len(self._inbox)):
            item = self._inbox.popleft()
            if isinstance(item, _ResumePoint):
                self._resume = item
                self._has_trained = False
                for sequence in self._sequences.values():
                    sequence.restart(item.first_step)
            elif abs(item.steps_completed) < _LARGEST_STEP:
                self._add_row(item)

    def _add_row(self, row: MetricRow) -> None:
        group = row.group
        if group == constants.TRAINING and not self._has_trained:
            self._has_trained = True
            if self._resume.step is not None and row.steps_completed < self._resume.step:
                # The script ignored its resume point.
                self._resume = _ResumePoint(row.steps_completed - 1, frozenset())
                if _TOP in self._sequences:
                    self._sequences[_TOP].restart(row.steps_completed)
                for baseline in self._baselines.values():
                    self._write_row(baseline)
        if row.steps_completed == 0 and self._resume.step not in (None, -1, 0, UNKNOWN_STEP):
            # Writing step 0 again would hide the tag's later points. Hold it in case the script starts over.
            self._baselines[group, frozenset(row.metrics)] = row
        else:
            self._write_row(row)

    def _write_row(self, row: MetricRow, *, skip_shown: bool = True) -> None:
        group = row.group
        shown = self._resume.reported if skip_shown and row.steps_completed == self._resume.step else None
        if group == MEDIA:
            media.write(self._sequence(_TOP), row, shown or ())
            return
        for step, metrics in by_step(row.steps_completed, row.metrics, row.batch_metrics):
            values = {
                tag_for(group, name): value
                for name, value in metrics.items()
                if isinstance(value, (float, int)) and not (shown and (group, name) in shown)
            }
            if values:
                self._sequence(_TOP).add(events.scalars(row.time, step, values.items()), step, values)

    def _sequence(self, folder: pathlib.Path) -> EventSequence:
        sequence = self._sequences.get(folder)
        if sequence is None:
            sequence = self._sequences[folder] = EventSequence(
                self._store,
                self._key(folder),
                attempt=self._attempt,
                rank=self._rank,
                first_step=self._resume.first_step,
            )
        return sequence

    def _key(self, relative: pathlib.Path) -> str:
        return (self._sync_path / relative).as_posix()

    def _plan(
        self, selector: Selector | None = None, mangler: Mangler | None = None
    ) -> list[tuple[LocalFile, pathlib.Path]]:
        """Each changed file, and where it goes."""
        if self._folder is None:
            return []
        plan = []
        for file in files.scan(self._folder, selector):
            relative = file.path.relative_to(self._folder)
            target = self._target_for_rank(relative, files.mangle(relative, mangler, self._rank))
            if self._stored.get((file.path, target)) != file:
                plan.append((file, target))
        return plan

    def _target_for_rank(self, relative: pathlib.Path, target: pathlib.Path) -> pathlib.Path:
        moved = target.parent != relative.parent if events.is_event_file(relative) else target != relative
        if self._rank == 0 or moved:
            return target
        # The profiler plugin compares the workers of one folder.
        renamed = get_rank_aware_path(target, self._rank)
        return renamed if renamed != target else f"rank-{self._rank}" / target

    def _store_all(self, plan: list[tuple[LocalFile, pathlib.Path]], *, skip_growing: bool = False) -> None:
        """`skip_growing` leaves out recently changed files that would have to be sent whole."""
        self._last_sync = time.monotonic()
        for sequence in self._sequences.values():
            sequence.store_backlog()
        whole = []
        for file, target in plan:
            with files.unless_removed(file):
                if events.is_event_file(file.path) and self._merge(file, target):
                    self._stored[file.path, target] = file
                elif not (skip_growing and abs(time.time() - file.modified) < 2 * _TICK):
                    whole.append((file, target))
        for sequence in self._sequences.values():
            sequence.store()
        for file, target in whole:
            with files.unless_removed(file):
                self._store.put_file(file.path, self._key(target))
                self._stored[file.path, target] = file

    def _merge(self, file: LocalFile, target: pathlib.Path) -> bool:
        """Add the file's new records to its folder's sequence. False if it is no event file after all."""
        source = (file.inode, events.fingerprint(file.path), target.parent)
        while True:
            chunk = events.read_chunk(file.path, self._read_up_to.get(source, 0), file.size)
            if not chunk.records:
                if chunk.damaged and chunk.end:
                    logger.warning("%s is damaged at byte %d; the rest is not stored.", file.path, chunk.end)
                return bool(chunk.end) or not chunk.damaged
            sequence = self._sequence(target.parent)
            beside_metrics = self._automatic and target.parent == _TOP
            for record in chunk.records:
                event = events.parse(record)
                if event is None:
                    logger.warning("%s holds a damaged record, which is left out.", file.path)
                # A writer's own restart marker would hide the valid points of the other writers.
                elif not (event.file_version or (beside_metrics and event.HasField("session_log"))):
                    tags = (value.tag for value in event.summary.value)
                    sequence.add(events.without_secrets(record), event.step, tags)
            self._read_up_to[source] = chunk.end
            sequence.store_backlog()

    def _mark_untouched_folders(self) -> None:
        """Hide the abandoned points in folders that only earlier attempts wrote to."""
        if self._attempt == 1 or self._rank != 0:
            return
        latest: dict[pathlib.Path, int] = {}
        for stored in self._store.list(self._sync_path):
            path = pathlib.Path(stored.key).relative_to(self._sync_path)
            if (attempt := attempt_of(path.name)) is not None and ".." not in path.parts:
                latest[path.parent] = max(attempt, latest.get(path.parent, 0))
        for folder, attempt in latest.items():
            if attempt < self._attempt:
                self._sequence(folder)

    def _spill(self, *, everything: bool) -> None:
        for folder, sequence in self._sequences.items():
            if everything or sequence.has_backlog:
                sequence.spill(self.path / _UNSENT / folder, everything=everything)

    def _keep_locally(self) -> str:
        lines = []
        try:
            self._spill(everything=True)
        except OSError as error:
            lines.append(f"The latest events could not be kept on this machine either: {error}")
        if self._folder is not None and staging.keep(self._folder):
            lines.append(f"The files are kept in {self._folder}; `tensorboard --logdir` shows them there.")
        return "\n".join(lines) or "No events were waiting to be stored."

    def _remove_folder(self) -> None:
        if self._folder is not None:
            staging.discard(self._folder)
