"""Choosing the run that a process belongs to, and beginning a new attempt of it."""

import collections
import dataclasses
import json
import logging
import os
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from determined_lite import errors
from determined_lite._internal.record import layout
from determined_lite._internal.record.holder import Holder
from determined_lite._internal.record.lease import configured_lease
from determined_lite._internal.record.log.entries import Hold
from determined_lite._internal.record.log.run_state import RunState
from determined_lite._internal.record.preparation import probe_exclusive_writes
from determined_lite._internal.record.run_log import RunLog
from determined_lite._internal.record.runs import heartbeat, hydra
from determined_lite._internal.record.runs.hparams import Changes, describe, differences
from determined_lite._internal.record.runs.identity import Identity
from determined_lite._internal.storage.store import ObjectStore

logger = logging.getLogger(__name__)

RESUME_MODES = ("auto", "must", "never", "take_over")

MOST_CHECKPOINTS = 100_000

_NEAR_MATCHES_EXAMINED = 20

_begun_in_this_process: collections.Counter[tuple[str, str]] = collections.Counter()


@dataclasses.dataclass(frozen=True, kw_only=True)
class Request:
    name: str | None
    identity: Identity | None
    hparams: dict[str, Any]  # in the form that the record stores
    choose_base: Callable[[RunState], str | None]  # the checkpoint that the attempt expects to continue from
    resume: str = "auto"
    allow_changed_hparams: bool = False
    about: dict[str, Any] = dataclasses.field(default_factory=dict)  # further facts for RunState.about
    check: Callable[[str, RunLog], None] = lambda name, log: None  # raises to refuse the chosen run


class Claim(NamedTuple):
    name: str
    log: RunLog
    attempt: int
    changed_hparams: Changes


def claim_run(store: ObjectStore, request: Request) -> Claim:
    alike = (store.url, json.dumps(request.hparams, sort_keys=True))
    if request.identity:
        identity = request.identity._replace(call=_begun_in_this_process[alike])
        request = dataclasses.replace(request, identity=identity)
    claimant = _Claimant(store, request)
    claim = claimant.unnamed() if request.name is None else claimant.named(request.name)
    _begun_in_this_process[alike] += 1
    return claim


class _Claimant:
    def __init__(self, store: ObjectStore, request: Request) -> None:
        self._store = store
        self._request = request
        self._holder = Holder.current()
        self._lease = configured_lease()
        self._exclusive = probe_exclusive_writes(store)
        if not self._exclusive:
            logger.warning(
                "%s ignores create-only writes, so two processes on one run cannot be kept apart "
                "for certain. Start only one at a time.",
                store.url,
            )

    def named(self, name: str) -> Claim:
        log = self._open(name)
        while True:
            self._check_named(name, log.state)
            if log.state.attempts and self._is_held(log):
                holder = Holder.stored(log.state.attempts[-1].holder)
                raise errors.RunInUse(
                    f"Run {name!r} is live in {holder}. Stop that process, choose another name, or evict it "
                    'with resume="take_over" (or DET_LITE_RESUME=take_over).'
                )
            self._check_named(name, log.state)
            if claim := self._begin(name, log):
                return claim

    def _check_named(self, name: str, state: RunState) -> None:
        request = self._request
        if request.resume == "must" and not state.can_resume:
            lack = "has no checkpoint" if state.attempts else "does not exist"
            raise errors.RunNotFound(
                f'resume="must", but run {name!r} {lack} in {self._store.url}. '
                'Check the name and the storage, or use resume="auto".'
            )
        if not state.attempts:
            return
        if request.resume == "never" and not self._was_restarted(state):
            raise errors.RunExists(
                f'resume="never", but run {name!r} exists in {self._store.url}, and is never erased. '
                'Choose another name, or continue it with resume="auto".'
            )
        if (changes := self._changed_hparams(state)) and not request.allow_changed_hparams:
            raise errors.HparamsChanged(
                f"Run {name!r} was started with other hparams ({describe(changes)}). Restore them, "
                "choose another name (with warm_start= to begin from one of its checkpoints), or pass "
                "allow_changed_hparams=True."
            )

    def unnamed(self) -> Claim:
        request, identity = self._request, self._request.identity
        if identity is None:
            self._refuse_if_must("a notebook, a test or `python -c` has no script to match")
            return self._begin_new(f"run-{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}-", [])

        script, command, exact = identity.name_prefixes(request.hparams)
        names = [name for name in self._store.list_names(layout.RUNS) if name.startswith(script)]
        names.sort(key=_serial, reverse=True)
        of_command = [name for name in names if name.startswith(command)]
        if claim := self._continue_restarted(identity, of_command):
            return claim
        if request.resume != "never":
            alike = [name for name in names if name.startswith(exact)]
            for name, log in self._open_each(alike):
                if claim := self._continue_if_same(identity, name, log):
                    return claim
            if hydra.in_multirun() and (claim := self._reopen_in_sweep(identity, alike, of_command)):
                return claim
            hint = self._near_match(identity, sorted(names, key=lambda name: not name.startswith(command)))
            self._refuse_if_must(f"no unfinished run with a checkpoint matches this command. {hint}")
            if hint:
                logger.warning("Starting a new run. %s", hint)
        return self._begin_new(exact, names)

    def _continue_restarted(self, identity: Identity, names: list[str]) -> Claim | None:
        """Continue the run of a job that the scheduler restarted, even if its files were edited meanwhile."""
        if self._holder.job is None or self._holder.job_start == "0":
            return None
        own = [
            (name, log, stored)
            for name, log in self._open_each(names)
            if (stored := _stored_identity(log.state)) and stored.same_command(identity)
            if self._was_restarted(log.state)
        ]
        # One job may make several runs that differ only in hparams; an edit may change them too.
        matching = [item for item in own if not self._changed_hparams(item[1].state)]
        edited = [item for item in own if not item[1].state.completed and item[2].changed_files()]
        for name, log, stored in reversed(matching or edited):
            changed = stored.changed_files()
            if claim := self._begin(name, log):
                if changed:
                    message = "The scheduler restarted this job, so run %r continues although %s changed."
                    logger.warning(message, name, ", ".join(changed))
                return claim
        return None

    def _continue_if_same(self, identity: Identity, name: str, log: RunLog) -> Claim | None:
        while not log.state.completed and not self._differences(identity, log.state):
            if self._request.resume == "must" and not log.state.can_resume:
                break
            if self._is_held(log):
                logger.warning("Run %r is live in another process, so this one does not continue it.", name)
                break
            if not log.state.completed and (claim := self._begin(name, log)):
                return claim
        return None

    def _reopen_in_sweep(self, identity: Identity, alike: list[str], sweep: list[str]) -> Claim | None:
        """Reopen a completed job of an unfinished Hydra sweep, so that it is not trained again."""
        for name, log in self._open_each(alike):
            state = log.state
            if not state.completed or not state.can_resume or self._differences(identity, state):
                continue
            processes = {Holder.stored(attempt.holder) for attempt in state.attempts}
            for _, other in self._open_each(sweep):
                holders = {Holder.stored(attempt.holder) for attempt in other.state.attempts}
                # Hydra goes on after a failed job, so this process may have just finished the last such one.
                if holders & processes and (not other.state.completed or self._holder in holders):
                    return self._begin(name, log)
        return None

    def _differences(self, identity: Identity, state: RunState) -> list[str]:
        stored = _stored_identity(state)
        if stored is None:
            return ["it was not started by this script"]
        found = [f"{path} changed" for path in stored.changed_files()]
        if stored.call != identity.call:
            found.append("it belongs to another call of core.init() in this script")
        elif not stored.same_command(identity):
            found.append("the command or its working folder differs")
        if changes := self._changed_hparams(state):
            found.append(f"hparams differ ({describe(changes)})")
        return found

    def _near_match(self, identity: Identity, names: list[str]) -> str:
        for name in names[:_NEAR_MATCHES_EXAMINED]:
            try:
                state = self._open(name).state
            except (errors.RecordCorrupt, errors.NewerFormat):
                continue  # This only looks for a hint, so an unreadable run is skipped.
            stored = _stored_identity(state)
            if state.completed or not state.checkpoints or not stored:
                continue
            if stored.array_task == identity.array_task and (found := self._differences(identity, state)):
                allow = " and pass allow_changed_hparams=True" if self._changed_hparams(state) else ""
                return (
                    f"Run {name!r} is unfinished, but {', and '.join(found)}. "
                    f"To continue it, set DET_LITE_RUN={name}{allow}."
                )
        return ""

    def _refuse_if_must(self, cause: str) -> None:
        if self._request.resume == "must":
            raise errors.RunNotFound(
                f'resume="must" found nothing in {self._store.url}: {cause.rstrip(". ")}. '
                'Name the run with run=, or use resume="auto".'
            )

    def _begin_new(self, prefix: str, names: list[str]) -> Claim:
        serial = max((_serial(name) for name in names if name.startswith(prefix)), default=0)
        while True:
            serial += 1
            log = self._open(f"{prefix}{serial}")
            if not log.state.attempts and (claim := self._begin(f"{prefix}{serial}", log)):
                return claim

    def _begin(self, name: str, log: RunLog) -> Claim | None:
        """Append the next attempt, unless somebody else does so first."""
        request = self._request
        earlier = len(log.state.attempts)
        # Enforce the limit at start-up, because refusing a save would lose work.
        if len(log.state.checkpoints) > MOST_CHECKPOINTS:
            raise errors.Error(
                f"Run {name!r} keeps {len(log.state.checkpoints):,} checkpoints, and may start with at most "
                f"{MOST_CHECKPOINTS:,}. Thin them with `det-lite gc`, and pass keep= to core.init()."
            )
        request.check(name, log)
        log.check_complete()
        identity, stored = request.identity, _stored_identity(log.state)
        if identity and stored and stored.same_command(identity):
            identity = identity.with_files(stored.files)
        changes = self._changed_hparams(log.state) if earlier else {}
        about: dict[str, Any] = {
            "hparams": request.hparams,
            "identity": identity and identity._asdict(),
        }
        if not earlier:
            about["seed"] = int.from_bytes(os.urandom(4), "big") >> 1

        hold = Hold(holder=self._holder._asdict(), lease=self._lease)
        if not log.begin_attempt(earlier + 1, hold, request.choose_base, {**about, **request.about}):
            return None
        if changes:
            logger.warning("Run %r continues with changed hparams: %s", name, describe(changes))
        return Claim(name, log, earlier + 1, changes)

    def _open(self, name: str) -> RunLog:
        return RunLog(self._store, name, exclusive=self._exclusive)

    def _open_each(self, names: list[str]) -> Iterator[tuple[str, RunLog]]:
        return ((name, log) for name in names if (log := self._open(name)).state.attempts)

    def _is_held(self, log: RunLog) -> bool:
        log.check_complete()  # If the `end` entry were missing, we would watch for a whole lease.
        return self._request.resume != "take_over" and heartbeat.is_held(log, self._holder)

    def _was_restarted(self, state: RunState) -> bool:
        return self._holder.is_restart_of(Holder.stored(state.attempts[-1].holder))

    def _changed_hparams(self, state: RunState) -> Changes:
        if state.about.get("imported", {}).get("attempt") == len(state.attempts):
            return {}  # An imported checkpoint's hparams are unknown.
        return differences(state.about["hparams"], self._request.hparams)


def _stored_identity(state: RunState) -> Identity | None:
    fields = state.about.get("identity")
    return Identity(**fields) if fields else None


def _serial(name: str) -> int:
    tail = name.rpartition("-")[2]
    return int(tail) if tail.isdecimal() else 0
