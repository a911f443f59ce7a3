"""The exceptions that determined_lite raises on purpose."""


class Error(Exception):
    """The base class of this library's exceptions. The message names the cause, and what to do."""


class InvalidHP(Error):
    """Raise this inside `core.init()` to reject the trial's hyperparameters. The process exits 0."""

    def __init__(self, msg: str = "...") -> None:
        if not isinstance(msg, str):
            raise TypeError(f"InvalidHP takes a string message, not {type(msg).__name__}")
        super().__init__(msg)


class MissingExtra(Error, ImportError):
    """A feature needs an optional dependency that is not installed."""


class StorageError(Error, OSError):
    """Storage could not be read or written."""


class ObjectNotFound(StorageError):
    """Storage answered, and holds nothing under this key."""


class NoDirectStorageAccess(StorageError):
    """The storage cannot be reached with the credentials at hand."""


class CheckpointNotFound(Error):
    """No committed checkpoint has this id."""


class CheckpointCorrupt(Error):
    """A checkpoint's files differ from those that were committed."""


class StateMismatch(Error, ValueError):
    """A checkpoint does not fit the objects that it should be loaded into, or would mix two states."""


class RecordCorrupt(Error):
    """A log entry, manifest or metric chunk is damaged."""


class NewerFormat(Error):
    """The storage was written by a newer release."""


class RunNotFound(Error):
    """No run matches, and one was required."""


class RunExists(Error):
    """`resume="never"` was given a name that is in use."""


class RunInUse(Error):
    """Another live process holds the run."""


class HparamsChanged(Error, ValueError):
    """A named run was started again, or a job was restarted, with other hyperparameters."""


class Superseded(Error):
    """A newer attempt has taken over the run, so this process may no longer write to it."""


class Diverged(Error):
    """The run's `Guard` has tripped. The message says where the next attempt goes back to."""


class RankFailed(Error, RuntimeError):
    """Another rank raised, died or left."""


class CollectiveMismatch(Error, RuntimeError):
    """Ranks made different calls where they had to make the same one."""


class InvalidExperimentException(Error):
    """Code that was written for Determined raises this for a wrong use of its API."""


class InternalException(Error):
    """Code that was written for Determined raises this for what should never happen."""
