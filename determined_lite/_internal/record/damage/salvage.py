"""Replays a run's log across lost entries, and fills them in from the run's manifests and metrics.

Readers use the result in memory, and `det-lite repair` stores it. In doubt, a checkpoint is kept.
"""

import contextlib
import logging
from collections.abc import Callable, Mapping
from typing import Any

from determined_lite import errors
from determined_lite._internal.record import layout
from determined_lite._internal.record.damage.evidence import UNKNOWN, Evidence
from determined_lite._internal.record.damage.remains import Remains
from determined_lite._internal.record.log import codec, shapes
from determined_lite._internal.record.log.append_log import Entry
from determined_lite._internal.record.log.files import LogFiles
from determined_lite._internal.record.log.run_state import AttemptEntry, RunState
from determined_lite._internal.record.manifest import is_recovered_id
from determined_lite._internal.record.run_log import RunLog
from determined_lite._internal.storage.store import ObjectStore

logger = logging.getLogger(__name__)

# A lost entry may have pinned any checkpoint before it.
REPAIR_PIN = "kept by a repair"


class Salvage:
    """`guesses` says what was worked out from other files. Without any, `state` is exact."""

    def __init__(self, store: ObjectStore, run: str, *, whole: bool = True) -> None:
        """With `whole`, the manifests are searched for checkpoints even if no entry seems to be lost."""
        self._evidence = Evidence(store, run)
        self.remains = Remains(LogFiles(store, layout.run(run)), RunState, whole=whole)
        self.state = self.remains.state
        self.guesses: list[str] = []
        self._has_lost = False
        self._entries = {n: entry for n, entry in self.remains.entries.items() if n >= self.remains.start}
        # The saves whose fate the log still tells.
        self._decided = {*self.state.checkpoints, *self.state.abandoned, *self.state.deleting}
        for entry in self._entries.values():
            if _is_well_formed(entry) and entry["type"] in ("commit", "abandon", "delete", "purged"):
                self._decided.update(entry.get("uuids") or [entry.get("uuid", "")])
        for number in range(self.remains.start, self.remains.length):
            if number in self._entries and not self._replay(number):
                self.remains.reject(number)
                self._decided.discard(str(self._entries.pop(number).get("uuid")))
            if number not in self._entries:
                self._has_lost = True
                if number + 1 in self._entries or number + 1 == self.remains.length:
                    self._fill_gap(number)
        self._find_lost_tail(whole)
        if self._has_lost:
            self._finish()

    def _replay(self, number: int) -> bool:
        entry = self._entries[number]
        if self._has_lost and _is_well_formed(entry):
            entry = self._prepare_for(entry, number)
        try:
            with codec.interpreting(self.remains.files.store, self.remains.files.entry(number)):
                self.state.check(entry)
        except errors.RecordCorrupt:
            return False
        self.state.apply(entry)
        if self._has_lost and entry["type"] in ("delete", "abandon"):
            self._keep_removal(entry)
        return True

    def _keep_removal(self, entry: Entry) -> None:
        """A replay ignores the removal of a save whose own entries are lost, and its files would stay."""
        removals = self.state.deleting if entry["type"] == "delete" else self.state.abandoned
        removals += [uuid for uuid in entry["uuids"] if uuid not in removals]

    def _prepare_for(self, entry: Entry, number: int) -> Entry:
        """Add what the entry shows to have come before it."""
        state, kind = self.state, entry["type"]
        if kind in ("clearing", "removed") and state.attempts:
            state.apply({"type": "remove", "about": {}})
        if kind == "attempt":
            self._add_attempts(self._number_of_attempt(number) - 1)
            entry = {**entry, "about": {**self._lost_about(entry["about"]), **entry["about"]}}
        elif entry.get("attempt", 0) <= max(self._evidence.attempts, len(state.attempts) + 1):
            self._add_attempts(entry.get("attempt", 0))
        if kind == "rewind" and entry["uuid"] not in state.checkpoints and entry["uuid"] in self._unlogged():
            self._add_checkpoint(entry["uuid"])
        if kind in ("attempt", "base") and entry["base"] not in (None, *state.checkpoints):
            if self._evidence.stage(entry["base"]) == "written" and state.attempts:
                self._add_checkpoint(entry["base"])
            else:
                return self._with_deleted_base(entry)
        return entry

    def _with_deleted_base(self, entry: Entry) -> Entry:
        """Keep the attempt's place in the metric history, although its checkpoint is not known."""
        attempts = self.state.attempts
        if entry["type"] == "attempt":
            self.state.apply({**entry, "base": None})
        number = entry.get("attempt", len(attempts))
        if 1 <= number <= len(attempts):
            attempts[number - 1] = attempts[number - 1]._replace(base=self._guess_attempt(number).base)
        return {**entry, "type": "about", "about": {}}

    def _number_of_attempt(self, number: int) -> int:
        """An `attempt` entry has no number, but the entries after it have."""
        while (entry := self._entries.get(number := number + 1)) and entry["type"] != "attempt":
            if _is_well_formed(entry) and "attempt" in entry:
                return min(int(entry["attempt"]), self._evidence.attempts + 1)
        return 0

    def _lost_about(self, known: Mapping[str, Any]) -> dict[str, Any]:
        about, lost = {**self.state.about, **known}, {}
        if "hparams" not in about:
            found = (
                self._evidence.provenance(n).get("hparams") for n in range(self._evidence.attempts, 0, -1)
            )
            hparams = next((hparams for hparams in found if isinstance(hparams, dict)), None)
            lost = {"hparams": hparams or {}, "lost": ["identity", *["hparams"] * (hparams is None)]}
            self.guesses.append(
                "The hparams are lost, and the next start sets them."
                if hparams is None
                else "The hparams are taken from the provenance. Edits to the code since then go unseen."
            )
        if "seed" not in about:
            self.guesses.append("The run's seed is lost. It is now 0. Saved generators resume as before.")
            return {**lost, "seed": 0}
        return lost

    def _guess_attempt(self, number: int) -> AttemptEntry:
        attempt = self._evidence.attempt(number)
        if number > 1 and not self._evidence.has_trained(number):
            # It reported nothing, so it changes nothing in the history.
            newest = [commit.point for commit in self.state.checkpoints.values() if commit.attempt < number]
            return attempt._replace(base=newest[-1] if newest else self.state.attempts[number - 2].base)
        return attempt

    def _add_attempts(self, count: int) -> None:
        while (number := len(self.state.attempts) + 1) <= count:
            self.state.about.update(self._lost_about({}))
            self._add_unlogged_checkpoints(lambda uuid: self._saver(uuid, count) == number - 1)
            self.state.attempts.append(self._guess_attempt(number))
            self.guesses.append(f"Attempt {number} is rebuilt from its files.")

    def _fill_gap(self, number: int) -> None:
        """Add the checkpoints that were committed in the lost entries up to `number`."""
        later = (self._entries[n] for n in range(number + 1, self.remains.length) if n in self._entries)
        following = next((e for e in later if e["type"] == "commit" and _is_well_formed(e)), None)
        count = following["attempt"] if following else max(self._evidence.attempts, len(self.state.attempts))
        limit = following["step"] if following else None

        def is_in_gap(uuid: str) -> bool:
            step = self._evidence.step(uuid)
            is_earlier = uuid in self.state.intents or limit is None or step is None or step <= limit
            return is_earlier and self._saver(uuid, count) <= len(self.state.attempts)

        self._add_unlogged_checkpoints(is_in_gap)
        self._correct_base()
        for uuid in self.state.checkpoints:
            self._pin(uuid)
        # A save whose manifest cannot be read may have been committed, so it must not be swept.
        for uuid in [uuid for uuid in self.state.intents if uuid not in self._decided]:
            if self._evidence.stage(uuid) is None:
                del self.state.intents[uuid]

    def _correct_base(self) -> None:
        """A lost entry may have moved the last attempt's resume point. Its first report shows that."""
        if len(self.state.attempts) < 2:
            return
        attempt = self.state.attempts[-1]
        if (first := self._evidence.first_step(attempt.number)) is None:
            return
        found = self._evidence.attempt(attempt.number).base
        logged_step, found_step = ((base and base.step) or 0 for base in (attempt.base, found))
        if first < logged_step or found_step > logged_step:
            self.state.attempts[-1] = attempt._replace(base=found)
            self.guesses.append(f"Attempt {attempt.number} continued from step {found_step}, by its metrics.")

    def _find_lost_tail(self, whole: bool) -> None:
        """Nothing in the log shows that its last entries are lost, but the run's other files can."""
        state = self.state
        attempts = 0 if state.removals else self._evidence.attempts
        if not (whole or self._has_lost or attempts > len(state.attempts)) or state.removals > len(
            state.attempts
        ):
            return
        unlogged = [uuid for uuid in self._unlogged() if uuid not in state.intents]
        if unlogged or attempts > len(state.attempts):
            self._has_lost = True
            self._add_attempts(max(attempts, 1))
            self._fill_gap(self.remains.length)

    def _unlogged(self) -> list[str]:
        evidence = self._evidence
        uuids = [uuid for uuid in evidence.manifests if uuid not in self._decided and evidence.is_whole(uuid)]
        return sorted(uuids, key=lambda uuid: evidence.step(uuid) or 0)

    def _add_unlogged_checkpoints(self, belongs: Callable[[str], bool]) -> None:
        for uuid in self._unlogged() if self.state.attempts else ():
            if belongs(uuid):
                self._add_checkpoint(uuid)

    def _saver(self, uuid: str, attempts: int) -> int:
        step, uploader = self._evidence.step(uuid), self.state.intents.get(uuid)
        if uploader and is_recovered_id(uuid):
            return self._evidence.reporter(step, uploader - 1) or max(uploader - 1, 1)
        return uploader or self._evidence.reporter(step, attempts) or max(len(self.state.attempts), 1)

    def _add_checkpoint(self, uuid: str) -> None:
        commit = self._evidence.commit(uuid, self._saver(uuid, len(self.state.attempts)))
        commits, place = list(self.state.checkpoints.values()), (commit.attempt, commit.step or 0)
        later = (at for at, other in enumerate(commits) if (other.attempt, other.step or 0) > place)
        commits.insert(next(later, len(commits)), commit)
        self.state.checkpoints = {each.uuid: each for each in commits}
        self.state.intents.pop(uuid, None)
        self._decided.add(uuid)
        self._pin(uuid)
        self.guesses.append(f"Checkpoint {uuid} (step {commit.step}) is recovered from its manifest.")

    def _pin(self, uuid: str) -> None:
        commit = self.state.checkpoints[uuid]
        if REPAIR_PIN not in commit.pins:
            self.state.checkpoints[uuid] = commit._replace(pins=(*commit.pins, REPAIR_PIN))

    def _finish(self) -> None:
        state = self.state
        if state.attempts:
            state.about.update(self._lost_about({}))
        for uuid in [uuid for uuid in state.checkpoints if self._evidence.stage(uuid) == "deleted"]:
            del state.checkpoints[uuid]
        for uuid in self._evidence.manifests.keys() - self._decided:
            if state.attempts and self._evidence.stage(uuid) == "writing":  # Its `intent` entry is lost.
                state.intents.setdefault(uuid, len(state.attempts))
        points = {(commit.attempt, commit.step): commit.point for commit in state.checkpoints.values()}
        for index, attempt in enumerate(state.attempts):
            if (base := attempt.base) and base.uuid == UNKNOWN:
                state.attempts[index] = attempt._replace(base=points.get((base.attempt, base.step), base))
        self.guesses.append(
            "Lost entries may have held pins, metadata, outcomes or a rewind. Earlier checkpoints are pinned."
        )


def _is_well_formed(entry: Entry) -> bool:
    try:
        shapes.check_entry(entry)
    except (ValueError, TypeError):
        return False
    return True


class _SalvagedLog(RunLog):
    """It can be read, and raises the damage at any write."""

    def __init__(self, store: ObjectStore, name: str, damage: errors.RecordCorrupt) -> None:
        self._damage = damage
        super().__init__(store, name)

    def _open(self, new_state: Callable[[], RunState]) -> None:
        salvage = Salvage(self.store, self.name, whole=False)
        self.state, self.length = salvage.state, salvage.remains.length

    def refresh(self) -> None:
        with contextlib.suppress(errors.RecordCorrupt):
            super().refresh()

    def append(self, propose: Callable[[RunState], Mapping[str, Any] | None]) -> bool:
        raise self._damage


def read_log(store: ObjectStore, run: str, *, listed: bool = True) -> RunLog:
    """Open a run's log for reading. If it is damaged, say so, and return what is intact.

    Without `listed`, it saves two requests, and may miss an entry that is lost together with its copy.
    """
    try:
        log = RunLog(store, run)
        if listed and log.length:
            log.check_complete()
    except errors.RecordCorrupt as damage:
        log = _SalvagedLog(store, run, damage)
        if not (log.state.attempts or log.state.removals):
            raise
        logger.warning("Run %r is read from what is intact. %s", run, damage)
    return log
