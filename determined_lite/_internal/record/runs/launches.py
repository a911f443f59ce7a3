"""Which run a launch command means, when nobody has named one."""

import os
import pathlib
import re
from collections.abc import Container, Sequence
from typing import Any, NamedTuple

from determined_lite._internal.record import layout
from determined_lite._internal.record.holder import Holder
from determined_lite._internal.record.log.run_state import RunState
from determined_lite._internal.record.run_log import RunLog
from determined_lite._internal.record.runs import heartbeat
from determined_lite._internal.record.runs.hparams import differences
from determined_lite._internal.record.runs.identity import Identity
from determined_lite._internal.storage.store import ObjectStore

_PYTHON = re.compile(r"(python|pypy)[\d.]*t?")
_PYTHON_OPTIONS_WITH_VALUES = ("-W", "-X")


class Choice(NamedTuple):
    name: str
    is_new: bool = False
    requeued: bool = False  # this job held the run before the scheduler restarted it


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
    *,
    hparams: dict[str, Any] | None = None,
    fresh: bool = False,
    taken: Container[str] = (),
) -> Choice:
    """Choose this job's own run, else the command's latest unfinished run, else a new one.

    This writes nothing. Without `hparams`, which only the script knows, the result is a prediction.
    """
    _, prefix, new_prefix = launch.name_prefixes({})
    names = [name for name in store.list_names(layout.RUNS) if name.startswith(prefix)]
    names.sort(key=_serial, reverse=True)
    states = [(name, RunLog(store, name).state) for name in names if name not in taken]
    own = [(name, state) for name, state in states if state.attempts and _was_launched_by(state, launch)]
    own.sort(key=lambda item: item[1].attempts[-1].started, reverse=True)

    me = Holder.current()
    requeued = [name for name, state in own if me.is_restart_of(Holder.stored(state.attempts[-1].holder))]
    if requeued:
        return Choice(requeued[-1], requeued=True)
    for name, state in [] if fresh else own:
        if state.completed or changed_files(state):
            continue
        if hparams is None and seems_live(store, name, state):
            continue  # The script itself finds out for certain, when it tries to claim the run.
        if hparams is None or not differences(state.about["hparams"], hparams):
            return Choice(name)
    used = [_serial(name) for name, state in states if state.attempts]
    serial = max([*used, *(_serial(name) for name in names if name in taken)], default=0) + 1
    return Choice(f"{new_prefix}{serial}", is_new=True)


def changed_files(state: RunState) -> list[str]:
    return sorted({path for identity in _identities(state) for path in identity.changed_files()})


def near_match(store: ObjectStore, launch: Identity, besides: str) -> str | None:
    """Return the command's latest run if it is unfinished and has checkpoints, so the caller can warn."""
    _, prefix, _ = launch.name_prefixes({})
    names = [name for name in store.list_names(layout.RUNS) if name.startswith(prefix) and name != besides]
    if not names:
        return None
    name = max(names, key=_serial)
    state = RunLog(store, name).state
    return name if state.checkpoints and not state.completed and _was_launched_by(state, launch) else None


def script_stem(launch: Identity) -> str:
    return re.sub(r"[^A-Za-z0-9_-]", "_", pathlib.PurePath(launch.script).stem)[:40] or "job"


def _was_launched_by(state: RunState, launch: Identity) -> bool:
    return any(identity.same_command(launch) for identity in _identities(state))


def _identities(state: RunState) -> list[Identity]:
    return [Identity(**fields) for key in ("launch", "identity") if (fields := state.about.get(key))]


def seems_live(store: ObjectStore, name: str, state: RunState) -> bool:
    last = state.attempts[-1]
    return not last.end and not heartbeat.seems_lost(last, heartbeat.read_heartbeat(store, name, last.number))


def _serial(name: str) -> int:
    tail = name.rpartition("-")[2]
    return int(tail) if tail.isdecimal() else 0
