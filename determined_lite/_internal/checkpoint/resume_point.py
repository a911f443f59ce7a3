"""Choosing the checkpoint that an attempt continues from.

A script continues in one of two ways. `resume()` loads the newest checkpoint that `save()` made, and
`latest_checkpoint` names the newest of any kind. Both skip damaged checkpoints, and fall back to the warm
start only if the run has no checkpoint. The metric history rolls back to the chosen checkpoint, so the
log must name it. An attempt first logs the choice of `resume()`, and corrects that if the script differs.
"""

import contextlib
import functools
import logging
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

from determined_lite import errors
from determined_lite._internal.checkpoint import lost_manifest, warm_start
from determined_lite._internal.checkpoint.read import CheckpointReader
from determined_lite._internal.ranks.group import Group, Solo
from determined_lite._internal.record.forks import Fork
from determined_lite._internal.record.log.entries import Kind
from determined_lite._internal.record.log.run_state import Commit, RunState
from determined_lite._internal.record.run_log import AttemptLog
from determined_lite._internal.stopping.permanent import permanent

logger = logging.getLogger(__name__)

NOT_RESTORED = "that this script has not restored, so save() would set the run back"

T = TypeVar("T")

# The pin on a checkpoint that an attempt started over without.
IGNORED_PIN = re.compile(r"ignored by attempt (\d+)")


def candidates(state: RunState, kind: Kind | None = None) -> list[Commit]:
    """Return the checkpoints, newest first. Damaged ones are included in case somebody repaired them.

    What an attempt saved after it had started over comes last, until it reaches the step that it ignored.
    """
    commits = [commit for commit in reversed(state.current_checkpoints) if not commit.partial]
    ignored_steps = {
        (int(found[1]), commit.kind): commit.step
        for commit in commits
        for pin in commit.pins
        if (found := IGNORED_PIN.fullmatch(pin))
    }

    def is_behind(commit: Commit) -> bool:
        ignored = ignored_steps.get((commit.attempt, commit.kind))
        return ignored is not None and commit.step is not None and commit.step < ignored

    return sorted((commit for commit in commits if kind in (None, commit.kind)), key=is_behind)


def expected(state: RunState) -> Commit | None:
    """Return the checkpoint that the next attempt will probably continue from, without verifying it."""
    usable = [commit for commit in candidates(state) if commit.usable]
    return next((commit for commit in usable if commit.kind == "state"), usable[0] if usable else None)


def expected_id(state: RunState) -> str | None:
    return commit.uuid if (commit := expected(state)) else None


class Start(NamedTuple):
    uuid: str | None = None
    step: int | None = None


class ResumePoints:
    """Chooses a resume point from a fixed list. Subclasses take the list from a run's log or a master."""

    def __init__(self, reader: CheckpointReader, newest_first: Sequence[str] = ()) -> None:
        self.reader = reader
        self._fixed = list(newest_first)

    def own(self, kind: Kind | None = None) -> list[str]:
        """Return the run's checkpoints in the order in which a resume should try them."""
        return self._fixed

    def start(self) -> Start:
        """Return the checkpoint that this attempt is expected to continue from, without verifying it."""
        for uuid in (*self.own("state"), *self.own("files")):
            with contextlib.suppress(errors.Error):
                return Start(uuid, self.reader.metadata(uuid).get("steps_completed"))
        return Start()

    def for_resume(self) -> tuple[list[str], str | None]:
        """Return the checkpoints that `resume()` should try or, if there are none, the warm start."""
        own = self.own("state")
        return own, None if own else self.reader.warm_start

    def latest(self) -> str | None:
        """The value of `latest_checkpoint`."""
        return self.newest_whole(self.own()) or self.reader.warm_start

    def newest_whole(self, uuids: Sequence[str]) -> str | None:
        return self.first_good(uuids, self.reader.verify)[0] if uuids else None

    def first_good(
        self, uuids: Sequence[str], read: Callable[[str], T], group: Group | None = None
    ) -> tuple[str, T]:
        """Return the first checkpoint that `read` accepts. `read` must fail on all ranks or on none."""
        problems = []

        def read_or_mend(uuid: str) -> T:
            try:
                return read(uuid)
            except (errors.CheckpointCorrupt, errors.CheckpointNotFound):
                if not (group or Solo()).run_on_chief("repairing a checkpoint", lambda: self._mend(uuid)):
                    raise
            return read(uuid)

        for uuid in uuids:
            try:
                return uuid, read_or_mend(uuid)
            except (errors.CheckpointCorrupt, errors.CheckpointNotFound) as error:
                problems.append(error)
                (group or Solo()).run_on_chief(
                    "skipping a checkpoint", functools.partial(self._skip, uuid, error)
                )
        damage = errors.CheckpointCorrupt(
            f"Every checkpoint of this run is damaged ({len(problems)} tried), and it will not silently "
            f"start over. Restore the files in {self.reader.catalog.store.url}, or use a new run name. "
            f"The newest: {problems[0]}"
        )
        raise permanent(damage)

    def note_resumed(self, uuid: str | None) -> None:
        """Record which of the run's checkpoints `resume()` loaded, if any."""

    def note_read(self, uuid: str) -> None:
        """Record that the script restored or downloaded this checkpoint, perhaps to continue from it."""

    def _mend(self, uuid: str) -> bool:
        """Return whether the checkpoint was repaired, and is worth another try."""
        return False

    def _skip(self, uuid: str, error: Exception) -> None:
        logger.warning("CHECKPOINT %s IS DAMAGED, and the one before it is tried instead: %s", uuid, error)


class RunResumePoints(ResumePoints):
    """Chooses a resume point from the run's log on the chief, and logs it as the attempt's base."""

    def __init__(
        self, reader: CheckpointReader, attempt: AttemptLog, on_change: Callable[[], None], *, required: bool
    ) -> None:
        """`on_change` is called when the base changes. `required` is true under `resume="must"`."""
        super().__init__(reader)
        self._attempt = attempt
        self._log = attempt.log
        self._on_change = on_change
        self._required = required
        self._latest = self.own()  # the checkpoints that existed when the attempt began
        self._read: set[str] = set()
        self._resume_was_called = self._is_settled = False

    def own(self, kind: Kind | None = None) -> list[str]:
        with self._log.lock:
            return [commit.uuid for commit in candidates(self._log.state, kind)]

    def start(self) -> Start:
        return Start(base.uuid, base.step) if (base := self._attempt.entry.base) else Start()

    @property
    def is_settled(self) -> bool:
        """Whether the log says for certain which checkpoint this attempt continues from."""
        return self._is_settled or not self._latest

    def note_recovered(self) -> None:
        """Start from the saves that an earlier attempt left on the local disks, now committed."""
        self._latest = self.own()
        self._attempt.set_base(expected_id(self._log.state))

    def latest_unverified(self) -> Start:
        """Return the checkpoint that `latest_checkpoint` will name unless it turns out to be damaged."""
        with self._log.lock:
            usable = (commit for commit in candidates(self._log.state) if commit.usable)
            return next((Start(commit.uuid, commit.step) for commit in usable), Start())

    def describe_start(self) -> str:
        start, latest = self.start(), self.latest_unverified()
        if start.uuid is None:
            return f"starting from {self.reader.warm_start or 'the beginning'}"
        action = "starting" if start.step is None else f"resuming at step {start.step}"
        if latest.uuid in (start.uuid, None):
            return f"{action} from checkpoint {start.uuid}"
        return (
            f"{action} from checkpoint {start.uuid}. latest_checkpoint is the newer {latest.uuid} "
            f"(step {latest.step}), which holds the script's own files"
        )

    def begin_at_copy(self) -> None:
        """Continue from the checkpoints that this attempt has just copied from the parent of its fork."""
        self._latest = self.own()
        self._set_base(expected_id(self._log.state))

    def use_warm_start(self, source: str | None, *, is_pinned: bool) -> None:
        """Pin and use the warm start, unless the run has a checkpoint that `resume()` can load."""
        if self._log.state.current_checkpoints and not self.own():
            logger.warning(
                "RUN %r STARTS OVER: each of its checkpoints has been partly deleted.", self._log.name
            )
        if source is None or self.own("state"):
            return
        self.reader.warm_start = source
        try:
            if not is_pinned:
                self.reader.warm_start = warm_start.pin(self.reader.catalog, source, self._log.name)
        except (errors.CheckpointNotFound, errors.CheckpointCorrupt):
            if not self.own():
                raise

    def for_resume(self) -> tuple[list[str], str | None]:
        own, source = super().for_resume()
        if self._required and not own:
            raise errors.RunNotFound(
                f'resume="must", but run {self._log.name!r} has no checkpoint that save() made, so '
                "resume() would start anew. Read ctx.info.latest_checkpoint with restore_path(), or use "
                'resume="auto".'
            )
        return own, source

    def latest(self) -> str | None:
        newest = self.newest_whole(self._latest)
        if newest is not None and not (self._is_settled or self._resume_was_called):
            self._set_base(newest)  # A script that reads latest_checkpoint will probably restore it.
        return newest or self.reader.warm_start

    def note_resumed(self, uuid: str | None) -> None:
        self._resume_was_called = True
        if uuid is not None:
            self._is_settled = True
            self._set_base(uuid)
        elif not self._is_settled and not self._read and (base := self._attempt.entry.base):
            logger.warning(
                "Run %r starts at step 0 after all: resume() loads only what save() made, and checkpoint %s "
                "(step %s) holds the script's own files.",
                self._log.name,
                base.uuid,
                base.step,
            )
            self._set_base(None)

    def note_read(self, uuid: str) -> None:
        if fork := Fork.of(self._log.state):  # Before core.init(), latest_checkpoint names the original.
            uuid = (fork.copies or {}).get(uuid.rpartition("#")[2], uuid)
        if uuid in self._log.state.checkpoints and not self._is_settled:
            self._read.add(uuid)
            if [uuid] == self._latest[:1]:
                self._set_base(uuid)

    def check_resumed(self) -> None:
        """Raise if `save()` would follow a checkpoint of `save()` that the script has not restored."""
        if self._resume_was_called or self._read:
            return
        # This takes no lock, because a thread that waits for storage may hold the log's.
        earlier = (self._log.state.checkpoints.get(uuid) for uuid in self._latest)
        ignored = next((c for c in earlier if c and c.kind == "state" and c.usable), None)
        if ignored:
            raise errors.Error(
                f"Run {self._log.name!r} has a checkpoint at step {ignored.step} {NOT_RESTORED}. Nothing "
                "was saved. Call ctx.checkpoint.resume() first. To start over, give the run a new name, or "
                'no name and resume="never".'
            )

    def has_ignored_state(self) -> bool:
        """Whether `save()` made a checkpoint of this run, and the script has neither read nor replaced it."""
        return not (self._resume_was_called or self._read or self._is_settled) and bool(self.own("state"))

    def settle(self) -> None:
        """Fix the attempt's base at its first save, by which time the script has restored any checkpoint."""
        if self._is_settled:
            return
        base = self._attempt.entry.base
        if restored := next((uuid for uuid in self.own() if uuid in self._read), None):
            self._set_base(restored)
        elif base is not None and not self._read:
            logger.warning(
                "RUN %r HAS STARTED OVER: the script stores a checkpoint without having restored %s "
                "(step %s). That one is now pinned, and stays the resume point until this attempt reaches "
                "its step. To continue a run, call ctx.checkpoint.resume(), or restore "
                "ctx.info.latest_checkpoint. get_cluster_info() has it only under `det-lite run`.",
                self._log.name,
                base.uuid,
                base.step,
            )
            self._pin_newest()
            self._set_base(None)
        self._is_settled = True

    def _pin_newest(self) -> None:
        with self._log.lock:
            oldest_first = reversed(candidates(self._log.state))
            newest = {commit.kind: commit.uuid for commit in oldest_first if commit.usable}
        for uuid in newest.values():
            with contextlib.suppress(errors.CheckpointNotFound, errors.CheckpointCorrupt):
                self.reader.catalog.pin(uuid, f"ignored by attempt {self._attempt.number}")

    def _mend(self, uuid: str) -> bool:
        return lost_manifest.restore_if_certain(self._log, uuid)

    def _skip(self, uuid: str, error: Exception) -> None:
        super()._skip(uuid, error)
        self._attempt.mark_damaged(uuid)

    def _set_base(self, uuid: str | None) -> None:
        if self._attempt.set_base(uuid):
            self._on_change()
