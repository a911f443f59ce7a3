"""Steps of storing or loading a checkpoint that succeed on every rank or fail on every rank."""

from collections.abc import Callable
from typing import Any, TypeVar

from determined_lite import errors
from determined_lite._internal.ranks.group import Group

T = TypeVar("T")

# These keep their type on other ranks, because callers handle them by type.
_SHARED_ERRORS = (
    errors.CheckpointCorrupt,
    errors.StateMismatch,
    errors.NewerFormat,
    errors.StorageError,
    errors.Superseded,
)


def run_and_allgather(group: Group, call: str, work: Callable[[], T]) -> list[T]:
    """Every rank's result of `work`. If it raises on any rank all raise, so none is left waiting.

    `CheckpointCorrupt` is raised first, because all ranks must then fall back to the same older checkpoint.
    """
    try:
        result = work()
    except Exception as error:
        outcomes = group.allgather(call, (None, _for_others(error, group.rank)))
        if not isinstance(error, errors.CheckpointCorrupt):
            _raise_first(outcomes, errors.CheckpointCorrupt)
        raise
    answers = group.allgather(call, (result, None))
    _raise_first(answers, errors.CheckpointCorrupt)
    _raise_first(answers, Exception)
    return [value for value, _ in answers]


def run_on_all(group: Group, call: str, work: Callable[[], T]) -> T:
    """Like `run_and_allgather`, for a result that stays on its own rank."""
    results: list[T] = []
    run_and_allgather(group, call, lambda: results.append(work()))
    return results[0]


def _for_others(error: Exception, rank: int) -> Exception:
    """A replacement for `error`, which may not be picklable."""
    for kind in _SHARED_ERRORS:
        if isinstance(error, kind):
            return kind(f"On rank {rank}: {error}")
    return errors.RankFailed(f"Rank {rank} raised {type(error).__name__}: {error}")


def _raise_first(outcomes: list[tuple[Any, Any]], kind: type[Exception]) -> None:
    for _, error in outcomes:
        if isinstance(error, kind):
            raise error
