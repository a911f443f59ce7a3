"""Plans the repair of a search's log. Its trials' runs are not touched."""

import copy

from determined_lite import errors
from determined_lite._internal.maintenance.repair import Plan
from determined_lite._internal.record.damage.remains import Remains
from determined_lite._internal.record.log import codec
from determined_lite._internal.record.log.append_log import Entry
from determined_lite._internal.record.log.files import LogFiles
from determined_lite._internal.search import management, names
from determined_lite._internal.search.log.state import ExperimentState
from determined_lite._internal.storage.store import ObjectStore


def plan_experiment(store: ObjectStore, name: str) -> Plan:
    remains = Remains(LogFiles(store, names.prefix(name)), ExperimentState)
    if not remains.length:
        raise management.unknown(store, name)
    state, guesses = _salvage(remains)

    def refuse_if_live() -> None:
        if workers := management.live_workers(store, name, state):
            raise errors.RunInUse(
                f"Experiment {name!r} is running in {workers[0]}. End it, and then repair it."
            )

    plan = Plan(remains.files, refuse_if_live)
    plan.mend_log(remains, state, guesses)
    for heartbeat in store.list(names.workers_folder(name)):
        if heartbeat.key.endswith(".json"):
            plan.move_aside_if_damaged(heartbeat.key)
    return plan


def _salvage(remains: Remains[ExperimentState]) -> tuple[ExperimentState, list[str]]:
    """Return the state, and what had to be guessed.

    A trial whose `end` is lost stays open. The next worker finds its run completed, and ends it again.
    """
    state, guesses = remains.state, []
    for number in range(remains.start, remains.length):
        if (entry := remains.entries.get(number)) is None:
            continue
        trial, before = entry.get("trial"), copy.deepcopy(state)
        try:
            with codec.interpreting(remains.files.store, remains.files.entry(number)):
                given_up = _give_up_trials(state, entry) if remains.uncovered else []
                if trial is None or trial in state.open or entry["type"] == "create":
                    state.check(entry)
                    state.apply(entry)
                guesses += [f"Trial {lost} has lost its hparams, and counts as failed." for lost in given_up]
        except errors.RecordCorrupt:
            state = before
            remains.reject(number)
    if remains.uncovered and not state.about:
        raise errors.RecordCorrupt(
            f"{remains.files.store.url}/{remains.files.prefix} has lost its plan, so it cannot be rebuilt. "
            "Its trials' runs can still be read. Search again under another name, with --config name=NEW."
        )
    if remains.uncovered:
        guesses.append("Lost entries may have held scores, so later trials may be ranked differently.")
    return state, guesses


def _give_up_trials(state: ExperimentState, entry: Entry) -> list[int]:
    """Count as failed the trials that the entry shows to have been created, by entries that are lost."""
    created, given_up = entry.get("trial", 0) - (entry["type"] == "create"), []
    while state.about and state.created < created and sum(state.counted) < state.plan.trials:
        bracket = min(
            range(len(state.counted)), key=lambda at: state.counted[at] / state.plan.brackets[at].trials
        )
        state.created += 1
        state.counted[bracket] += 1
        state.ended["failed"] += 1
        given_up.append(state.created)
    return given_up
