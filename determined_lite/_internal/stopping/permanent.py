"""Errors that every restart would meet again, because a person has to change the script or the storage."""

from typing import TypeVar

from determined_lite import errors

_Error = TypeVar("_Error", bound=BaseException)

_KINDS = (
    errors.HparamsChanged,
    errors.MissingExtra,
    errors.NewerFormat,
    errors.RecordCorrupt,
    errors.RunExists,
    errors.RunNotFound,
    errors.StateMismatch,
)


def permanent(error: _Error) -> _Error:
    """Mark an error of a kind that a restart can usually cure."""
    vars(error)["_is_permanent"] = True
    return error


def is_permanent(error: BaseException | None) -> bool:
    return isinstance(error, _KINDS) or hasattr(error, "_is_permanent")
