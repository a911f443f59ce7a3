"""Pure rules for what garbage collection may delete. They are applied to plan, and again to delete."""

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from determined_lite._internal.checkpoint import backlog, retention, scores
from determined_lite._internal.checkpoint.delete import PinTest, deletable
from determined_lite._internal.checkpoint.fork import BEST_MODEL_PIN
from determined_lite._internal.checkpoint.resume_point import IGNORED_PIN
from determined_lite._internal.record.evaluators import Evaluator
from determined_lite._internal.record.log.run_state import Commit, RunState

_OWN_PIN = re.compile(f"{IGNORED_PIN.pattern}|{BEST_MODEL_PIN}")
_WARM_START_PIN = re.compile(r"warm start of run (.+)")


class GcOptions(NamedTuple):
    keep: retention.Keep | None = None
    remove: bool = False  # whether to remove each run entirely
    ignore_pins: bool = False  # whether a removal also deletes pinned checkpoints
    take_over: bool = False  # whether a silent collector on another machine is known to be dead
    set_aside: bool = False  # whether to delete what rewinds have set aside


class Garbage(NamedTuple):
    """The ids of a run's checkpoints, grouped by what garbage collection does with them."""

    unwanted: list[str]  # committed; their deletion has yet to be logged
    deleting: list[str]  # their deletion is logged
    orphaned: list[str]  # saves that can never be committed
    doubtful: list[str]  # saves of an attempt that seems lost, which must be abandoned first
    spared: dict[str, list[str]]  # checkpoints that a removal must keep, each with its pins


def garbage(
    state: RunState,
    options: GcOptions,
    *,
    seems_lost: bool,
    is_gone: Callable[[str], bool],
    evaluators: Sequence[Evaluator],
) -> Garbage:
    """`is_gone(name)` says whether that run was removed, so that its warm-start pin no longer counts."""
    is_removal = options.remove or state.removing is not None
    proposed = list(state.checkpoints) if is_removal else expired(state, options.keep, evaluators)
    if options.set_aside and not is_removal:
        proposed += [commit.uuid for commit in state.checkpoints.values() if commit.set_aside]
    unwanted = deletable(state, proposed, is_pinned=pin_test(options, is_removal, is_gone))
    pinned = state.checkpoints.keys() - unwanted if is_removal else set()
    spared = {uuid: binding_pins(state.checkpoints[uuid], is_gone) for uuid in proposed if uuid in pinned}
    orphaned = state.orphaned_saves()
    abandoned = [uuid for uuid in state.abandoned if uuid not in state.checkpoints]
    doubtful = [uuid for uuid in state.intents if uuid not in orphaned] if seems_lost else []
    return Garbage(unwanted, list(state.deleting), orphaned + abandoned, doubtful, spared)


def expired(state: RunState, keep: retention.Keep | None, evaluators: Sequence[Evaluator] = ()) -> list[str]:
    if keep is None or not state.attempts:
        return []
    commits, last = list(state.checkpoints.values()), state.attempts[-1]
    # An attempt may be reading its resume point until it has a checkpoint of its own.
    restoring = not last.end and last.base and not any(commit.attempt == last.number for commit in commits)
    in_use = last.base.uuid if restoring and last.base else None
    unwanted = retention.expendable(keep, commits, scores.lag(state, keep.metric))
    waiting = backlog.backlog(state, retention.ranking_metric(keep), evaluators)
    return [uuid for uuid in unwanted if uuid != in_use and uuid not in waiting.spared]


def pin_test(options: GcOptions, is_removal: bool, is_gone: Callable[[str], bool]) -> PinTest:
    if not is_removal:
        return lambda commit: any(not _has_lapsed(pin, is_gone) for pin in commit.pins)
    return lambda commit: not options.ignore_pins and bool(binding_pins(commit, is_gone))


def binding_pins(commit: Commit, is_gone: Callable[[str], bool]) -> list[str]:
    """Return the pins that protect a checkpoint even when its own run is removed."""
    return [pin for pin in commit.pins if not (_OWN_PIN.fullmatch(pin) or _has_lapsed(pin, is_gone))]


def _has_lapsed(pin: str, is_gone: Callable[[str], bool]) -> bool:
    warm_start = _WARM_START_PIN.fullmatch(pin)
    return bool(warm_start and is_gone(warm_start[1]))
