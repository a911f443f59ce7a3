"""Choosing the run that a process belongs to, and beginning a new attempt of it."""

import collections
import contextlib
import dataclasses
import functools
import itertools
import json
import logging
import os
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from determined_lite import errors
from determined_lite._internal.record import ids, layout
from determined_lite._internal.record.holder import Holder
from determined_lite._internal.record.lease import configured_lease
from determined_lite._internal.record.log.entries import Hold
from determined_lite._internal.record.log.run_state import RunState
from determined_lite._internal.record.preparation import probe_exclusive_writes
from determined_lite._internal.record.run_log import RunLog
from determined_lite._internal.record.runs import first_release, heartbeat, lookup, outputs, restarts, sweeps
from determined_lite._internal.record.runs.hparams import Changes, describe, differences
from determined_lite._internal.record.runs.identity import (
    FileDigests,
    Identity,
    has_lost,
    recorded_files,
    stored_identity,
)
from determined_lite._internal.record.runs.index import CommandRuns, serial
from determined_lite._internal.storage.store import ObjectStore
from determined_lite._internal.util import secrets

logger = logging.getLogger(__name__)

RESUME_MODES = ("auto", "must", "never", "take_over")

MOST_CHECKPOINTS = 100_000

# How many logs are opened for a hint: of this command, and of the script's other commands.
_NEAR_MATCHES_EXAMINED = 3

_begun_in_this_process: collections.Counter[tuple[str, str]] = collections.Counter()
_claimed_in_this_process: set[tuple[str, str]] = set()


@dataclasses.dataclass(frozen=True, kw_only=True)
class Request:
    name: str | None
    identity: Identity | None
    launch: Identity | None = None  # of the command that a launcher was given
    hparams: dict[str, Any]  # in the form that the record stores
    choose_base: Callable[[RunState], str | None]  # the checkpoint that the attempt expects to continue from
    resume: str = "auto"
    allow_changed_hparams: bool = False
    about: dict[str, Any] = dataclasses.field(default_factory=dict)  # further facts for RunState.about
    check: Callable[[str, RunLog], None] = lambda name, log: None  # raises to refuse the chosen run
    is_known_exclusive: bool = False  # a search's worker has probed the storage, and found it so


class Claim(NamedTuple):
    name: str
    log: RunLog
    attempt: int
    changed_hparams: Changes


def claim_run(store: ObjectStore, request: Request) -> Claim:
    if request.identity:
        identity = request.identity._replace(call=_begun_in_this_process[_alike(store, request)])
        request = dataclasses.replace(request, identity=identity)
    claimant = _Claimant(store, request)
    claim = claimant.unnamed() if request.name is None else claimant.named(request.name)
    _begun_in_this_process[_alike(store, request)] += 1
    _claimed_in_this_process.add((store.url, claim.name))
    outputs.on_write(functools.partial(_forget_outputs, store, claim.name))
    return claim


def is_for_another_call(store: ObjectStore, request: Request) -> bool:
    """Whether the name was generated for another call of `core.init()`, as in a loop over folds.

    A launcher or `DET_LITE_RUN` gives its name to every call, but a generated name stands for only one.
    """
    name, identity = request.name, request.identity
    if name is None or identity is None or layout.command_prefix(name) is None:
        return False
    if (store.url, name) in _claimed_in_this_process:
        return True
    stored = stored_identity(RunLog(store, name).state)
    if stored is None or not stored._replace(call=identity.call).same_command(identity):
        return False
    return stored.call > _begun_in_this_process[_alike(store, request)]


def _alike(store: ObjectStore, request: Request) -> tuple[str, str]:
    return store.url, json.dumps(request.hparams, sort_keys=True)


def _forget_outputs(store: ObjectStore, name: str) -> None:
    """Take the script's outputs out of the run's identity. This can happen after the attempt has ended."""

    def change(about: dict[str, Any]) -> dict[str, Any]:
        keys = [key for key in ("identity", "launch") if about.get(key)]
        return {key: Identity(**about[key]).without_outputs()._asdict() for key in keys}

    with contextlib.suppress(errors.Error):  # The next start then names the file, and the run to continue.
        lookup.open_for_writing(store, name).update_about(change)


class _Claimant:
    def __init__(self, store: ObjectStore, request: Request) -> None:
        self._store = store
        self._request = request
        self._holder = Holder.current()
        self._lease = configured_lease()
        self._exclusive = request.is_known_exclusive or probe_exclusive_writes(store)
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
        self._check_hparams(name, state)

    def _check_hparams(self, name: str, state: RunState) -> None:
        if (changes := self._changed_hparams(state)) and not self._request.allow_changed_hparams:
            raise errors.HparamsChanged(
                f"Run {name!r} was started with other hparams ({describe(changes)}). Restore them, "
                "choose another name (with warm_start= to begin from one of its checkpoints), or pass "
                "allow_changed_hparams=True."
            )

    def unnamed(self) -> Claim:
        request, identity = self._request, self._request.identity
        if identity is None:
            self._refuse_if_must("a notebook, a test or `python -c` has no script to match")
            return self._begin_new(f"run-{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}-1")

        script, command, exact = identity.name_prefixes(request.hparams)
        fresh = request.resume == "never"
        runs = CommandRuns(
            self._store,
            command,
            first_release.command_prefix(identity, sys.argv),
            exclusive=self._exclusive,
            may_skip=lambda name: fresh or not name.startswith(exact),
        )
        if sweep := sweeps.current_job(runs, (self._store.url, command), fresh=fresh):
            self._request = dataclasses.replace(request, about={**request.about, "sweep": sweep})
        claim = self._continue_restarted(identity, runs)
        if not claim and not fresh:
            claim = self._continue_unfinished(identity, runs) or self._reopen_in_sweep(identity, runs, sweep)
            if not claim:
                self._explain_new_run(identity, runs, script, command)
        runs.save()
        return claim or self._begin_new(runs.next_name(exact))

    def _continue_restarted(self, identity: Identity, runs: CommandRuns) -> Claim | None:
        """Continue the run of a job that the scheduler restarted, even if its code was edited meanwhile."""
        if self._holder.job_start == "0":
            return None

        def is_own(state: RunState) -> bool:
            stored = stored_identity(state)
            if stored and self._changed_hparams(state):  # Calls are counted for each set of hparams.
                stored = stored._replace(call=identity.call)
            return stored is not None and stored.same_command(identity)

        earlier = [log for log in runs.of_earlier_starts(self._holder) if is_own(log.state)]
        log = restarts.own_run(earlier, self._request.hparams, fresh=self._request.resume == "never")
        if log is None:
            return None
        self._check_hparams(log.name, log.state)
        changed = FileDigests().changed(recorded_files(log.state))
        if claim := self._begin(log.name, log):
            restarts.announce_edits(log.name, changed)
        return claim

    def _continue_unfinished(self, identity: Identity, runs: CommandRuns) -> Claim | None:
        logs = runs.unfinished(self._request.hparams, FileDigests())
        return next((claim for log in logs if (claim := self._continue_if_same(identity, log))), None)

    def _continue_if_same(self, identity: Identity, log: RunLog) -> Claim | None:
        while not log.state.completed and not self._differences(identity, log.state):
            if self._request.resume == "must" and not log.state.can_resume:
                break
            if self._is_held(log):
                logger.warning(
                    "Run %r is live in another process, so this one does not continue it.", log.name
                )
                break
            if not log.state.completed and (claim := self._begin(log.name, log)):
                return claim
        return None

    def _reopen_in_sweep(
        self, identity: Identity, runs: CommandRuns, sweep: dict[str, Any] | None
    ) -> Claim | None:
        """Reopen a completed job of an unfinished Hydra sweep, so that it is not trained again."""
        for log in sweeps.completed_runs(runs, sweep) if sweep else ():
            if log.state.can_resume and not self._differences(identity, log.state):
                return self._begin(log.name, log)
        return None

    def _differences(self, identity: Identity, state: RunState) -> list[str]:
        stored = stored_identity(state)
        if stored is None and has_lost(state, "identity"):
            stored = identity  # Its name shows that it is of this command.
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

    def _explain_new_run(self, identity: Identity, runs: CommandRuns, script: str, command: str) -> None:
        own = [run.name for run in runs.summaries if run.may_resume and not run.completed]
        others = [
            name for name in runs.names_in_store if name.startswith(script) and not name.startswith(command)
        ]
        others.sort(key=serial, reverse=True)
        logs = itertools.chain(
            map(runs.open, own[:_NEAR_MATCHES_EXAMINED]), map(self._open, others[:_NEAR_MATCHES_EXAMINED])
        )
        hint = ""
        with contextlib.suppress(*lookup.UNREADABLE):  # This only looks for a hint.
            hint = next((hint for log in logs if (hint := self._near_match(identity, log))), "")
        self._refuse_if_must(f"no unfinished run with a checkpoint matches this command. {hint}")
        if hint:
            logger.warning("Starting a new run. %s", hint)

    def _near_match(self, identity: Identity, log: RunLog) -> str:
        state, stored = log.state, stored_identity(log.state)
        if state.completed or not state.checkpoints or not stored or stored.array_task != identity.array_task:
            return ""
        # Another call of core.init() continues that run by itself.
        if stored.call != identity.call or not (found := self._differences(identity, state)):
            return ""
        allow = " and pass allow_changed_hparams=True" if self._changed_hparams(state) else ""
        return (
            f"Run {log.name!r} is unfinished, but {', and '.join(found)}. "
            f"To continue it, set DET_LITE_RUN={log.name}{allow}."
        )

    def _refuse_if_must(self, cause: str) -> None:
        if self._request.resume == "must":
            raise errors.RunNotFound(
                f'resume="must" found nothing in {self._store.url}: {cause.rstrip(". ")}. '
                'Name the run with run=, or use resume="auto".'
            )

    def _begin_new(self, name: str) -> Claim:
        """Begin a run of this name or, if another process takes it first, of a later serial number."""
        while True:
            log = self._open(name)
            if not log.state.attempts and (claim := self._begin(name, log)):
                return claim
            name = f"{name.rpartition('-')[0]}-{serial(name) + 1}"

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
        changes = self._changed_hparams(log.state) if earlier else {}
        about: dict[str, Any] = {"hparams": request.hparams, "identity": None}
        for key, identity in (("identity", request.identity), ("launch", request.launch)):
            if identity:
                # The script's hparams may show a secret that its launcher could not recognise.
                masked = identity._replace(arguments=secrets.mask_arguments(identity.arguments))
                about[key] = masked.continuing(stored_identity(log.state, key)).without_outputs()._asdict()
        if has_lost(log.state, "identity"):
            about["lost"] = []
        if not earlier:
            about["seed"] = int.from_bytes(os.urandom(4), "big") >> 1
        if request.about.get("trial"):  # Every attempt repeats it, in case the first entry is lost.
            about["trial_id"] = ids.trial_id_in_script(name, log.state.about)

        hold = Hold(holder=self._holder._asdict(), lease=self._lease)
        if not log.begin_attempt(earlier + 1, hold, request.choose_base, {**about, **request.about}):
            return None
        if changes:
            logger.warning("Run %r continues with changed hparams: %s", name, describe(changes))
        return Claim(name, log, earlier + 1, changes)

    def _open(self, name: str) -> RunLog:
        return RunLog(self._store, name, exclusive=self._exclusive)

    def _is_held(self, log: RunLog) -> bool:
        log.check_complete()  # If the `end` entry were missing, we would watch for a whole lease.
        return self._request.resume != "take_over" and heartbeat.is_held(log, self._holder)

    def _was_restarted(self, state: RunState) -> bool:
        return self._holder.is_restart_of(Holder.stored(state.attempts[-1].holder))

    def _changed_hparams(self, state: RunState) -> Changes:
        if state.about.get("imported", {}).get("attempt") == len(state.attempts):
            return {}  # An imported checkpoint's hparams are unknown.
        if has_lost(state, "hparams"):
            return {}
        return differences(state.about["hparams"], self._request.hparams)
