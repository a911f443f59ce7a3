"""Lists what garbage collection would delete. It writes nothing."""

import dataclasses
import time
from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any, NamedTuple

from determined_lite import errors
from determined_lite._internal.checkpoint import backlog, delete, retention, scores
from determined_lite._internal.maintenance import gc_rules
from determined_lite._internal.maintenance.gc_rules import Garbage, GcOptions
from determined_lite._internal.record import layout
from determined_lite._internal.record.evaluators import EvaluatorWatch
from determined_lite._internal.record.holder import Holder
from determined_lite._internal.record.log.run_state import RunState
from determined_lite._internal.record.manifest import read_manifest
from determined_lite._internal.record.run_log import RunLog
from determined_lite._internal.record.runs import lookup
from determined_lite._internal.record.runs.heartbeat import read_heartbeat, seems_lost
from determined_lite._internal.storage.store import ObjectStore, UnfinishedWrite
from determined_lite._internal.storage.transfer import links
from determined_lite.constants import RECORD_ROOT

CHECKPOINT = "checkpoint"
HALF_DELETED = "half-deleted checkpoint"
UNFINISHED_SAVE = "unfinished save"
TEMPORARY = "unfinished write"
WHOLE_RUN = "run"


class Item(NamedTuple):
    run: str | None
    kind: str
    id: str  # a checkpoint id, an object key or a run name
    size: int
    step: int | None = None


@dataclasses.dataclass
class RunPlan:
    name: str
    state: RunState  # as it was when the plan was made
    heartbeat: dict[str, Any]  # of the last attempt, if that has not ended
    garbage: Garbage
    items: list[Item]
    temporaries: list[UnfinishedWrite] = dataclasses.field(default_factory=list)

    def ids(self, kind: str) -> list[str]:
        return [item.id for item in self.items if item.kind == kind]


@dataclasses.dataclass
class Plan:
    store: ObjectStore
    options: GcOptions
    runs: list[RunPlan] = dataclasses.field(default_factory=list)
    # temporary files that belong to no run
    shared: list[UnfinishedWrite] = dataclasses.field(default_factory=list)
    notes: list[str] = dataclasses.field(default_factory=list)
    # an error message for each run that could not be read
    unreadable: list[str] = dataclasses.field(default_factory=list)
    made: float = 0.0  # when the plan was made, on the monotonic clock

    @property
    def items(self) -> list[Item]:
        shared = [Item(None, TEMPORARY, write.key, write.size) for write in self.shared]
        return [item for run in self.runs for item in run.items] + shared


def make_plan(store: ObjectStore, names: Sequence[str] | None, options: GcOptions) -> Plan:
    """Make a plan for the runs called `names`, or for the whole storage if that is None."""
    plan = Plan(store, options)
    is_gone = gone_test(store, also=names if names and options.remove else ())

    def survey(name: str) -> RunPlan | None:
        try:
            return _survey_run(plan, name, is_gone)
        except lookup.UNREADABLE as error:
            plan.unreadable.append(f"Run {name!r} is left alone: {error}")
            return None

    found = lookup.for_each(store, survey, lookup.run_names(store) if names is None else names)
    plan.runs = [run for run in found if run]
    _add_temporaries(plan, whole_storage=names is None)
    plan.made = time.monotonic()
    return plan


def gone_test(store: ObjectStore, also: Container[str] = ()) -> Callable[[str], bool]:
    """Return a test for whether a run was removed.

    An unknown run does not count as removed, because it may exist in another storage.
    """

    def is_gone(name: str) -> bool:
        try:
            state = RunLog(store, name).state
        except (*lookup.UNREADABLE, ValueError):
            return False
        return name in also or bool(state.removals and not state.attempts)

    return is_gone


def run_folders(name: str, state: RunState) -> list[str]:
    """Return the folders that a removal deletes besides the checkpoints."""
    about = state.about if state.removing is None else state.removing
    own = [f"{layout.run(name)}/attempts", layout.evaluators(name), layout.media(name)]
    return [*own, lookup.tensorboard_folder(name, about)]


def is_quiet(state: RunState) -> bool:
    """Whether it is certain that no attempt of the run is still writing."""
    last = state.attempts[-1] if state.attempts else None
    return last is None or bool(last.end) or Holder.stored(last.holder).is_running_here() is False


def _survey_run(plan: Plan, name: str, is_gone: Callable[[str], bool]) -> RunPlan:
    store, options = plan.store, plan.options
    log = RunLog(store, name)
    log.check_complete()  # A save whose commit is lost would look unfinished.
    state = log.state
    heartbeat, is_lost = {}, False
    if state.attempts and not (last := state.attempts[-1]).end:
        heartbeat = read_heartbeat(store, name, last.number)
        is_lost = seems_lost(last, heartbeat)
        if options.remove and not is_lost:
            raise errors.RunInUse(f"Run {name!r} is running. End it first, with `det-lite stop --wait`.")
    evaluators = EvaluatorWatch(log).live()
    garbage = gc_rules.garbage(state, options, seems_lost=is_lost, is_gone=is_gone, evaluators=evaluators)

    items = _checkpoint_items(plan, name, log, garbage)
    if (size := _removal_size(plan, name, state, garbage)) is not None:
        items.append(Item(name, WHOLE_RUN, name, size))

    for uuid, pins in garbage.spared.items():
        way_out = (
            "remove its version with `det-lite models remove`"
            if state.checkpoints[uuid].model_versions
            else "unpin it or give --remove --ignore-pins"
        )
        plan.notes.append(
            f"Checkpoint {uuid} of run {name!r} stays, and keeps that name taken, because it is pinned: "
            f"{'; '.join(pins)}. To delete it, {way_out}."
        )
    if options.keep:
        plan.notes += _score_notes(name, state, options.keep)
        if spared := set(retention.expendable(options.keep, state.current_checkpoints)).intersection(
            backlog.backlog(state, retention.ranking_metric(options.keep), evaluators).spared
        ):
            plan.notes.append(f"Run {name!r} keeps these for its evaluator: {', '.join(sorted(spared))}.")
    return RunPlan(name, state, heartbeat, garbage, items)


def _score_notes(name: str, state: RunState, keep: retention.Keep) -> Iterator[str]:
    commits = list(state.checkpoints.values())
    if not (commits and keep.best and keep.metric):
        return
    if retention.lacks_scores(keep, commits):
        yield f"Run {name!r} keeps all its checkpoints: none has the validation metric {keep.metric!r}."
    elif waiting := scores.awaited(commits, keep.metric, scores.lag(state, keep.metric)):
        yield (
            f"Run {name!r} reports {keep.metric!r} late, so these checkpoints stay until they have a value: "
            f"{', '.join(waiting)}."
        )


def _checkpoint_items(plan: Plan, name: str, log: RunLog, garbage: Garbage) -> list[Item]:
    store, state = plan.store, log.state
    commits = [state.checkpoints[uuid] for uuid in garbage.unwanted]
    items = [Item(name, CHECKPOINT, commit.uuid, commit.size, commit.step) for commit in commits]
    items += [Item(name, HALF_DELETED, uuid, sum(_sizes(store, uuid))) for uuid in garbage.deleting]
    for uuid in garbage.orphaned + garbage.doubtful:
        sizes, stage = [*_sizes(store, uuid)], _stage(store, uuid)
        if uuid in state.intents or ((sizes or stage not in (None, "deleted")) and delete.is_own(log, uuid)):
            items.append(Item(name, UNFINISHED_SAVE, uuid, sum(sizes)))
            if sizes and stage == "written":
                plan.notes.append(
                    f"Save {uuid} of run {name!r} was written whole, and only not committed. "
                    "To keep it, copy its folder first."
                )
    owned = lookup.for_each(store, lambda item: delete.is_own(log, item.id), items)
    if foreign := [item.id for item, is_own in zip(items, owned, strict=True) if not is_own]:
        items = [item if is_own else item._replace(size=0) for item, is_own in zip(items, owned, strict=True)]
        plan.notes.append(
            f"The log of run {name!r} names folders that are not its own. They stay, and only the log "
            f"forgets them: {', '.join(foreign)}."
        )
    return _less_shared(store, state, items)


def _less_shared(store: ObjectStore, state: RunState, items: list[Item]) -> list[Item]:
    """A shared file counts for the item that takes its last link, less the copies that the deletion makes."""
    left = links.bytes_left(store, [item.id for item in items if item.size >= links.WORTHWHILE])
    pair = delete.kept_apart(state, without={item.id for item in items})
    copied = links.bytes_in_common(store, *pair) if pair and items else 0
    freed = []
    for item in reversed(items):
        size = max(item.size - left.get(item.id, 0), 0)
        freed.append(item._replace(size=max(size - copied, 0)))
        copied = max(copied - size, 0)
    return freed[::-1]


def _removal_size(plan: Plan, name: str, state: RunState, garbage: Garbage) -> int | None:
    """Return the bytes that removing the run frees, or None if there is no removal to do."""
    store, folders = plan.store, run_folders(name, state)
    if state.attempts:
        wanted = plan.options.remove
    else:
        # A suspended attempt may have continued and written to its run after the removal.
        has_files = bool(state.removals) and any(store.list_names(folders[0]))
        unfinished = state.removing is not None
        wanted = has_files or (unfinished and (not garbage.spared or any(store.list_names(folders[1]))))
    return sum(size for folder in folders for size in _sizes(store, folder)) if wanted else None


def _sizes(store: ObjectStore, prefix: str) -> Iterator[int]:
    yield from (stored.size for stored in store.list(prefix))
    yield from (write.size for write in store.list_unfinished(prefix))
    if store.has_folder(prefix):
        yield 0


def _stage(store: ObjectStore, uuid: str) -> str | None:
    """Return the stage of the checkpoint's manifest, or None if it has no manifest."""
    try:
        manifest = read_manifest(store, uuid)
    except lookup.UNREADABLE:
        return "unreadable"
    return None if manifest is None else manifest.stage


def _add_temporaries(plan: Plan, *, whole_storage: bool) -> None:
    """Add the record's and TensorBoard's temporary files. A checkpoint's are deleted with its folder."""
    homes = {
        folder: run
        for run in plan.runs
        for folder in (layout.run(run.name), run_folders(run.name, run.state)[-1])
    }
    prefixes = [RECORD_ROOT, layout.TENSORBOARDS] if whole_storage else list(homes)
    listings = lookup.for_each(plan.store, lambda prefix: [*plan.store.list_unfinished(prefix)], prefixes)
    quiet = {run.name: is_quiet(run.state) for run in plan.runs}
    all_quiet = all(quiet.values()) and not plan.unreadable
    for write in (write for listing in listings for write in listing):
        parts = write.key.split("/")
        run = homes.get("/".join(parts[:3])) or homes.get("/".join(parts[:6]))
        if run is None:
            if all_quiet and parts[0] == RECORD_ROOT:
                plan.shared.append(write)
            continue
        attempt = int(parts[4]) if parts[3] == "attempts" and parts[4].isdecimal() else None
        is_over = quiet[run.name] or (attempt is not None and attempt < len(run.state.attempts))
        goes_anyway = run.ids(WHOLE_RUN) and (attempt is not None or parts[0] != RECORD_ROOT)
        if is_over and not goes_anyway:
            run.temporaries.append(write)
            run.items.append(Item(run.name, TEMPORARY, write.key, write.size))
