"""Which run a launch command means, when nobody has named one."""

import os
import pathlib
import re
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from determined_lite._internal.record import layout
from determined_lite._internal.record.holder import Holder
from determined_lite._internal.record.log.run_state import RunState
from determined_lite._internal.record.run_log import RunLog
from determined_lite._internal.record.runs import heartbeat, restarts
from determined_lite._internal.record.runs.hparams import differences
from determined_lite._internal.record.runs.identity import (
    FileDigests,
    Identity,
    has_lost,
    recorded_files,
    stored_identity,
)
from determined_lite._internal.record.runs.index import CommandRuns, serial
from determined_lite._internal.storage.store import ObjectStore

_PYTHON = re.compile(r"(python|pypy)[\d.]*t?")
_PYTHON_OPTIONS_WITH_VALUES = ("-W", "-X")


class Choice(NamedTuple):
    name: str
    is_new: bool = False
    requeued: bool = False  # this job held the run before the scheduler restarted it
    changed: Sequence[str] = ()  # the files that were edited before that restart
    near_match: str | None = None  # an unfinished run of the command, which a new run leaves behind


def is_python(word: str) -> bool:
    return _PYTHON.fullmatch(os.path.basename(word)) is not None


def launch_identity(command: Sequence[str], folder: str) -> Identity:
    """Identify a command.

    `python script.py` gets the script's own identity, so that a launcher can continue a run that was started
    by hand.
    """
    program, *arguments = command
    if is_python(program):
        rest = list(arguments)
        while len(rest) > 1 and rest[0].startswith("-") and rest[0] not in ("-m", "-c"):
            del rest[: 2 if rest[0] in _PYTHON_OPTIONS_WITH_VALUES else 1]
        if rest[:1] == ["-m"]:
            del rest[0]
        if rest and not rest[0].startswith("-"):
            program, *arguments = rest
    return Identity.of_command(os.path.abspath(os.path.join(folder, program)), arguments)


def choose_run(
    store: ObjectStore,
    launch: Identity,
    earlier_prefix: str | None,
    *,
    hparams: dict[str, Any] | None = None,
    fresh: bool = False,
    taken: Collection[str] = (),
) -> Choice:
    """Choose this job's own run, else the command's latest unfinished run, else a new one.

    Without `hparams`, which only the script knows, the result is a prediction, and nothing is written.
    """
    _, prefix, new_prefix = launch.name_prefixes({})
    runs, files = CommandRuns(store, prefix, earlier_prefix), FileDigests()

    def is_own(log: RunLog) -> bool:
        identities = (stored_identity(log.state, key) for key in ("launch", "identity"))
        is_same = any(stored and stored.same_command(launch) for stored in identities)
        return log.name not in taken and (is_same or has_lost(log.state, "identity"))

    def can_continue(log: RunLog) -> bool:
        if not is_own(log) or files.changed(recorded_files(log.state)):
            return False
        if hparams is None:  # The script itself finds out for certain whether the run is live.
            return not seems_live(store, log.name, log.state)
        return not differences(log.state.about["hparams"], hparams)

    earlier = [log for log in runs.of_earlier_starts(Holder.current()) if is_own(log)]
    own = next(iter(earlier), None) if hparams is None else restarts.own_run(earlier, hparams, fresh=fresh)
    if own:
        choice = Choice(own.name, requeued=True, changed=files.changed(recorded_files(own.state)))
    elif not fresh and (log := next(filter(can_continue, runs.unfinished(hparams, files)), None)):
        choice = Choice(log.name)
    else:
        number = max(map(serial, [*runs.names, *taken]), default=0) + 1
        choice = Choice(
            f"{new_prefix}{number}", is_new=True, near_match=None if fresh else runs.left_unfinished()
        )
    if hparams is not None:
        runs.save()
    return choice


def run_of_task(store: ObjectStore, name: str, hparams: dict[str, Any] | None) -> str:
    """The run of a Beaker task or a Kubernetes Job that was launched under `name`.

    If the launcher could not look into this storage, the task looks for its command's unfinished run itself.
    """
    job, prefix = Holder.current().job, name.rpartition("-")[0]
    if job is None or not layout.is_task_name(name) or RunLog(store, name).state.attempts:
        return name
    if any(note.startswith(f"{name}.") for note in store.list_names(layout.submitted(prefix))):
        return name
    runs, files = CommandRuns(store, prefix), FileDigests()
    own = (run.name for run in runs.summaries if Holder.stored(run.holder or {}).job == job)

    def is_free(log: RunLog) -> bool:
        if not seems_live(store, log.name, log.state):
            return True
        # A task that was killed a moment ago still seems live, so the script itself finds out for certain.
        is_held = hparams is None or heartbeat.is_held(log, Holder.current())
        return not is_held and not log.state.completed  # It may have completed while it was watched.

    free = (
        log.name
        for log in runs.unfinished(hparams, files)
        if not files.changed(recorded_files(log.state)) and is_free(log)
    )
    chosen = next(own, None) or next(free, name)
    if hparams is not None:
        runs.save()
    return chosen


def script_stem(launch: Identity) -> str:
    return re.sub(r"[^A-Za-z0-9_-]", "_", pathlib.PurePath(launch.script).stem)[:40] or "job"


def seems_live(store: ObjectStore, name: str, state: RunState) -> bool:
    last = state.attempts[-1]
    return not last.end and not heartbeat.seems_lost(last, heartbeat.read_heartbeat(store, name, last.number))
