"""Which checkpoints a `Keep` policy lets go. Pure rules; nothing here touches storage."""

import dataclasses
import math
from collections.abc import Sequence

from determined_lite._internal.record.log.run_state import Commit


@dataclasses.dataclass(frozen=True)
class Keep:
    """A retention policy. A checkpoint stays if any rule wants it; the newest and pinned ones always stay.

    Attributes:
        latest: How many of the newest to keep, or None for all. Those made by `save()` are counted
            apart from those made by `store_path()` and `upload()`.
        best: How many of the best by `metric` to keep.
        metric: A validation metric, reported with the checkpoint's `steps_completed`.
        smaller_is_better: The direction of `metric`.
        every: Also keep those whose `steps_completed` is a multiple of this.
    """

    latest: int | None = 2
    best: int = 0
    metric: str | None = None
    smaller_is_better: bool = True
    every: int | None = None

    def __post_init__(self) -> None:
        for name, least, optional in (("latest", 0, True), ("best", 0, False), ("every", 1, True)):
            value = getattr(self, name)
            if not (value is None and optional) and (type(value) is not int or value < least):
                raise ValueError(f"Keep.{name} must be a whole number of {least} or more, not {value!r}")
        if self.metric is not None and not isinstance(self.metric, str):
            raise TypeError(f"Keep.metric must be the name of a validation metric, not {self.metric!r}")
        if self.best and not self.metric:
            raise ValueError(
                "Keep.best needs metric=, the name of the validation metric that ranks checkpoints"
            )


def awaits_scores(keep: Keep, commits: Sequence[Commit]) -> bool:
    """True while no checkpoint has the metric, which may be a misspelling. Nothing is deleted then."""
    return keep.best > 0 and not any(keep.metric in commit.validation for commit in commits)


def rank_by_score(commits: Sequence[Commit], metric: str, smaller_is_better: bool) -> list[Commit]:
    """Best first. The earlier one wins a tie; those with a missing or NaN score come last, newest first."""
    sign = 1 if smaller_is_better else -1
    scores = {commit.uuid: sign * commit.validation.get(metric, math.nan) for commit in commits}
    scored = [commit for commit in commits if not math.isnan(scores[commit.uuid])]
    unscored = [commit for commit in reversed(commits) if math.isnan(scores[commit.uuid])]
    return sorted(scored, key=lambda commit: scores[commit.uuid]) + unscored


def expendable(keep: Keep, commits: Sequence[Commit]) -> list[str]:
    """The ids that `keep` does not want, of one run's checkpoints in commit order."""
    if keep.latest is None or awaits_scores(keep, commits):
        return []
    kept = {commit.uuid for commit in commits if commit.pins}
    for kind in {commit.kind for commit in commits}:
        wanted = max(keep.latest, 1)
        # A damaged one takes no place, and stays until enough good ones are newer than it.
        for commit in reversed(commits):
            if commit.kind == kind and wanted:
                kept.add(commit.uuid)
                wanted -= commit.usable
    if keep.every:
        steps = ((commit.uuid, commit.steps_completed) for commit in commits)
        kept.update(uuid for uuid, step in steps if step is not None and step % keep.every == 0)
    if keep.best and keep.metric:
        ranked = rank_by_score([c for c in commits if not c.damaged], keep.metric, keep.smaller_is_better)
        kept.update(leaders(ranked, keep.best))
    return [commit.uuid for commit in commits if commit.uuid not in kept]


def leaders(ranked: Sequence[Commit], count: int) -> list[str]:
    """The first `count` places. A model exported at the step of a saved state shares its place."""
    places: dict[object, dict[str, str]] = {}
    for commit in ranked:
        place = commit.uuid if commit.steps_completed is None else (commit.attempt, commit.steps_completed)
        if place in places or len(places) < count:
            places.setdefault(place, {}).setdefault(commit.kind, commit.uuid)
    return [uuid for by_kind in places.values() for uuid in by_kind.values()]
