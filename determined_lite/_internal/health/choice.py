"""Pure rules: which checkpoints a run can go back to, and which batches it then skips."""

from collections.abc import Mapping, Sequence

from determined_lite._internal.health.monitor import Drawn, History, Trip
from determined_lite._internal.record.log.run_state import Commit, RunState

# A loss is computed before its step's update, so the last normal report may have done the harm already.
_REPORTS_BACK = 2
_WIDENING = 4  # Each further try skips this many times as much, before and after.


def kept_for_recovery(commits: Sequence[Commit]) -> set[str]:
    """The ids that retention must keep: the newest healthy checkpoint, and those that `target` may choose."""
    kept = set()
    for kind in {commit.kind for commit in commits}:
        own = [commit for commit in commits if commit.kind == kind and not commit.set_aside]
        healthy = [commit for commit in own if commit.usable and not commit.unhealthy]
        good_step = own[-1].good_step if own else None
        limits = [None] if good_step is None else [None, good_step + 1, good_step]
        found = [*healthy[-1:], *(_newest_before(healthy, limit) for limit in limits)]
        kept |= {commit.uuid for commit in found if commit}
    return kept


def target(state: RunState, trip: Trip, *, is_first_try: bool) -> Commit | None:
    """The checkpoint to go back to, or None for the run's beginning."""
    commits = [commit for commit in state.current_checkpoints if commit.usable]
    kind = "state" if any(commit.kind == "state" for commit in commits) else "files"
    healthy = [commit for commit in commits if commit.kind == kind and not commit.unhealthy]
    limits = [trip.step]
    if trip.history and trip.history["marks"]:
        # Weights can be ruined and still finite. Only a later normal report shows that they are not.
        good_step = trip.history["marks"][-1][0]
        if not is_first_try:
            limits = [good_step, good_step + 1, trip.step]
        elif trip.is_spike or kind == "files":
            limits = [good_step + 1, trip.step]
    return next(filter(None, (_newest_before(healthy, limit, trip.step) for limit in limits)), None)


def _newest_before(healthy: Sequence[Commit], *limits: int | None) -> Commit | None:
    def fits(commit: Commit) -> bool:
        # A checkpoint's own step may count epochs, while reports count batches.
        place = max(commit.step or 0, commit.good_step or 0)
        return not commit.suspect and all(limit is None or place < limit for limit in limits)

    return next(filter(fits, reversed(healthy)), None)


def tries_before(state: RunState, trip: Trip) -> int:
    """How often in a row the run has gone back, without getting past the place where it had diverged."""
    safe = target(state, trip, is_first_try=True)
    if not state.rewinds or not (last := state.rewinds[-1].divergence) or last["gave_up"]:
        return 0  # A person has rewound the run, or has started it again.
    return 0 if safe and max(safe.step or 0, safe.good_step or 0) > last["reached"] else last["tries"]


def batches_to_skip(
    history: History, at_target: Drawn, tries: int, skipped: Mapping[str, Sequence[Sequence[int]]]
) -> dict[str, list[int]]:
    """For each loader, the first batch to skip and the one after the last.

    `tries` counts from 1, and `skipped` has the ranges of earlier tries.
    """
    factor, marks = _WIDENING ** (tries - 1), history["marks"]

    def drawn_at(name: str, reports_back: int) -> int:
        at_report = marks[-reports_back][1].get(name, 0) if len(marks) >= reports_back else 0
        return max(at_report, at_target.get(name, 0))

    skips = {}
    for name, end in history["drawn"].items():
        if (first := drawn_at(name, _REPORTS_BACK * factor)) < end:
            suspects, earlier = range(drawn_at(name, _REPORTS_BACK), end), skipped.get(name, ())
            trained_on = sum(not any(start <= batch < stop for start, stop in earlier) for batch in suspects)
            skips[name] = [first, end + (factor - 1) * trained_on]
    return skips
