"""Plans the repair of a run's record. Each step keeps what it replaces, and can be killed and repeated."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from determined_lite import errors
from determined_lite._internal.checkpoint import lost_manifest
from determined_lite._internal.record import history, layout, output
from determined_lite._internal.record.damage.remains import Remains
from determined_lite._internal.record.damage.salvage import Salvage
from determined_lite._internal.record.holder import Holder
from determined_lite._internal.record.lease import LeaseWatcher
from determined_lite._internal.record.log import checks, codec, shapes
from determined_lite._internal.record.log.files import LogFiles
from determined_lite._internal.record.log.run_state import RunState
from determined_lite._internal.record.models.model_log import ModelLog, model_names
from determined_lite._internal.record.runs import heartbeat, lookup
from determined_lite._internal.storage.store import ObjectStore


class Step(NamedTuple):
    key: str
    action: str
    carry_out: Callable[[], None]


@dataclasses.dataclass
class Plan:
    files: LogFiles
    refuse_if_live: Callable[[], None]
    steps: list[Step] = dataclasses.field(default_factory=list)
    notes: list[str] = dataclasses.field(default_factory=list)  # what is guessed, or cannot be brought back

    def carry_out(self) -> None:
        self.refuse_if_live()
        for step in self.steps:
            step.carry_out()

    def replace(self, key: str, action: str, content: Callable[[], bytes]) -> None:
        self.steps.append(Step(key, action, lambda: self.files.replace(key, content())))

    def move_aside(self, key: str) -> None:
        def move() -> None:
            self.files.set_aside(key)
            self.files.store.delete(key)

        self.steps.append(Step(key, "set it aside", move))

    def move_aside_if_damaged(self, key: str, shape: checks.Shape | None = None) -> None:
        try:
            codec.read(self.files.store, key, shape)
        except errors.RecordCorrupt:
            self.move_aside(key)

    def mend_log(self, remains: Remains[Any], state: Any, guesses: list[str]) -> None:
        self.notes += guesses
        if remains.has_bad_snapshot:
            self.move_aside(self.files.snapshot)
        for key, twin in sorted(remains.restorable.items()):
            self.replace(key, "restore it from its copy", functools.partial(self.files.store.get, twin))
        if remains.lost or guesses:
            first = self.files.entry(min(remains.lost, default=remains.length))
            more = f" and {len(remains.lost) - 1} more" if len(remains.lost) > 1 else ""
            source = "the other files" if guesses else "the snapshot"
            rebuild = functools.partial(remains.rebuild, state, is_guessed=bool(guesses))
            self.steps.append(Step(first, f"rebuild the log without it{more}, from {source}", rebuild))


def plan_run(store: ObjectStore, run: str) -> Plan:
    """Examine every file of the run's record. This writes nothing."""
    salvage = Salvage(store, run)
    state = salvage.state
    if not (salvage.remains.length or state.attempts):
        raise errors.RunNotFound(f"There is no run {run!r} in {store.url}. Give its whole name.")
    plan = Plan(salvage.remains.files, functools.partial(_refuse_if_live, store, run, state))
    if (prefix := layout.command_prefix(run)) is not None:
        _examine_index(plan, prefix, is_outdated=bool(salvage.guesses))
    plan.mend_log(salvage.remains, state, salvage.guesses)
    _examine_manifests(plan, run, state)
    _examine_model_pins(plan, run, state)
    for attempt in state.attempts:
        _examine_attempt(plan, run, state, attempt.number)
    return plan


def _refuse_if_live(store: ObjectStore, run: str, state: RunState) -> None:
    if not state.attempts or (last := state.attempts[-1]).end:
        return
    read = functools.partial(heartbeat.read_heartbeat, store, run, last.number)
    holder = Holder.stored(last.holder)
    if not heartbeat.seems_lost(last, read()) and LeaseWatcher(holder, last.lease, read).wait():
        raise errors.RunInUse(f"Run {run!r} is running on {holder.host}. End it, and then repair it.")


def _examine_index(plan: Plan, prefix: str, *, is_outdated: bool) -> None:
    key = f"{layout.index(prefix)}/summaries.json"
    if is_outdated and "summaries.json" in plan.files.store.list_names(layout.index(prefix)):
        plan.move_aside(key)
    else:
        plan.move_aside_if_damaged(key)


def _examine_manifests(plan: Plan, run: str, state: RunState) -> None:
    store, commits = plan.files.store, list(state.checkpoints.values())
    lost = lookup.for_each(store, lambda commit: lost_manifest.is_lost(store, commit.uuid), commits)
    for commit in (commit for commit, is_lost in zip(commits, lost, strict=True) if is_lost):
        title = f"Checkpoint {commit.uuid} (step {commit.step})"
        if (manifest := lost_manifest.rebuilt(store, run, commit)) is None:
            plan.notes.append(
                f"{title} has lost its manifest, and its files have changed. A resume skips it."
            )
            continue
        content = functools.partial(codec.encode, manifest._asdict())
        plan.replace(layout.manifest(commit.uuid), "rebuild it from the checkpoint's files", content)
        if commit.kind != "state":
            plan.notes.append(
                f"{title} has its full size, but its checksums are lost, so it is not verified."
            )


def _examine_model_pins(plan: Plan, run: str, state: RunState) -> None:
    """A lost entry may have held the pin of a model's version."""
    store = plan.files.store
    for name in model_names(store):
        try:
            model = ModelLog(store, name)
        except lookup.UNREADABLE as error:
            plan.notes.append(f"The pins of model {name!r} are not checked: {error}")
            continue
        for number, version in model.state.versions.items():
            commit = state.checkpoints.get(version["uuid"])
            if commit and f"{name}:{number}" not in commit.model_versions:
                pin = functools.partial(model.pin, number, run, commit.uuid)
                plan.steps.append(Step(plan.files.prefix, f"pin {name}:{number} again", pin))


def _examine_attempt(plan: Plan, run: str, state: RunState, number: int) -> None:
    store, folder = plan.files.store, layout.attempt(run, number)
    plan.move_aside_if_damaged(f"{folder}/heartbeat.json", shapes.HEARTBEAT)
    plan.move_aside_if_damaged(f"{folder}/provenance.json", shapes.PROVENANCE)
    for hang in store.list(f"{folder}/hangs"):
        if hang.key.endswith(".json"):
            plan.move_aside_if_damaged(hang.key)
    promised = history.promised_rows(state.attempts, state.checkpoints.values(), number)
    for hole in history.holes(store, run, number, promised):
        plan.notes.append(f"{hole.rows} cannot be brought back.")
        if hole.is_unreadable:
            plan.replace(hole.key, "set it aside", functools.partial(codec.encode, {"rows": []}))
    for node in output.output_nodes(store, run, number):
        for key in output.damaged_chunks(store, run, number, node):
            plan.notes.append(f"Some of the output in {key} cannot be brought back.")
