"""Letting hooks watch any backend."""

import contextlib
from collections.abc import Sequence
from typing import Any, cast

from determined_lite import errors
from determined_lite._internal.backends.base import (
    Backend,
    CheckpointRegistry,
    PendingCheckpoint,
    SearcherBackend,
)
from determined_lite._internal.hooks.dispatch import Dispatch
from determined_lite._internal.record.log.run_state import open_log
from determined_lite._internal.record.runs import hparams
from determined_lite._internal.storage.transfer import FileEntry


def open_dispatch(backend: Backend) -> Dispatch:
    info = backend.info
    # Under a master, the log holds nothing but what hooks must remember between attempts.
    log = backend.log or open_log(backend.store, info.run_name)
    return Dispatch(info.run_name, info.attempt, hparams.for_record(backend.hparams), log)


def resume_point(backend: Backend) -> tuple[str | None, int | None]:
    """The id and the step of the checkpoint that this attempt is expected to continue from."""
    if backend.log is not None:
        base = backend.log.state.attempts[backend.info.attempt - 1].base
        return (base.uuid, base.step) if base else (None, None)
    for uuid in (*backend.registry.resume_points("state").own, *backend.registry.resume_points("files").own):
        with contextlib.suppress(errors.Error):
            return uuid, backend.registry.metadata(uuid).get("steps_completed")
    return None, None


def watched(backend: Backend, dispatch: Dispatch) -> Backend:
    return backend._replace(
        registry=cast(CheckpointRegistry, _WatchedLedger(backend.registry, dispatch)),
        searcher=cast(SearcherBackend, _WatchedDecisions(backend.searcher, dispatch)),
    )


class _Watched:
    def __init__(self, inner: Any, dispatch: Dispatch) -> None:
        self._inner = inner
        self._dispatch = dispatch

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)


class _WatchedLedger(_Watched):
    def commit(self, draft: PendingCheckpoint, files: Sequence[FileEntry]) -> None:
        self._inner.commit(draft, files)
        self._dispatch.checkpoint(draft.uuid, draft.metadata)


class _WatchedDecisions(_Watched):
    def report_operation_progress(self, done: float, length: int) -> None:
        self._inner.report_operation_progress(done, length)
        self._dispatch.progress(min(max(done / length, 0.0), 1.0))
