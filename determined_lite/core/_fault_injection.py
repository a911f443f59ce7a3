"""Runs in the script under `det-lite check-resume`, and interrupts it at a chosen call."""

import contextlib
import os
import pathlib
import signal
from collections.abc import Iterator
from typing import Any

from determined_lite._internal.backends.base import Options
from determined_lite._internal.checkpoint import names
from determined_lite._internal.checkpoint.async_save import SaveHandle
from determined_lite._internal.checkpoint.catalog import Catalog
from determined_lite._internal.checkpoint.files import FileWriter
from determined_lite._internal.checkpoint.warm_start import as_path, locate
from determined_lite._internal.stopping.fault_injection import VARIABLE, FaultInjection
from determined_lite._internal.stopping.interruptions import StopReason
from determined_lite._internal.storage import transfer
from determined_lite._internal.storage.locate import open_store
from determined_lite.core._checkpoint import CheckpointContext
from determined_lite.core._preempt import PreemptContext


def context_types() -> tuple[type[PreemptContext], type[CheckpointContext]]:
    is_checked = os.environ.get(VARIABLE)
    return (
        (_InterruptedPreempt, _InterruptedCheckpoints) if is_checked else (PreemptContext, CheckpointContext)
    )


def confined(options: Options) -> Options:
    """Under check-resume, change the chief's options so that the run uses only the check's storage."""
    if not os.environ.get(VARIABLE):
        return options
    warm_start = options.warm_start and _private_copy(options.warm_start, options.storage)
    fork = options.fork and names.url(*names.split_url(open_store(options.storage), options.fork))
    return options._replace(resume="auto", warm_start=warm_start, fork=fork)


def _private_copy(warm_start: str, storage: Any) -> str:
    """Copy the warm start, because using the original would pin it in the user's own storage."""
    copy = pathlib.Path(FaultInjection.received().folder, "warm-start")
    if copy.exists():
        return str(copy)
    catalog = Catalog(open_store(storage))
    source = locate(catalog, warm_start)
    if source.manifest.run is None and as_path(catalog, warm_start):
        return warm_start
    transfer.download(source.store, source.manifest.uuid, source.manifest.files, copy)
    return str(copy)


class _InterruptedPreempt(PreemptContext):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._injection = FaultInjection.received()
        self._questions = 0

    def should_preempt(self, auto_ack: bool = True) -> bool:
        self._questions += 1
        if self._questions == self._injection.targets.should_preempt:
            self._interruptions.request_stop(StopReason.SUPERVISOR)
        return super().should_preempt(auto_ack)

    def close(self) -> None:
        super().close()
        if self._groups.world.rank == 0:
            self._injection.note_calls("should_preempt", self._questions)


class _InterruptedCheckpoints(CheckpointContext):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._injection = FaultInjection.received()
        self._questions = self._begun = 0

    def is_due(self, seconds: float) -> bool:
        super().is_due(seconds)
        self._questions += 1
        return self._questions == self._injection.targets.is_due

    def save(self, *arguments: Any, **named: Any) -> SaveHandle:
        self._count_checkpoint()
        return super().save(*arguments, **named)

    @contextlib.contextmanager
    def _writing(self, method: str, shard: bool) -> Iterator[FileWriter]:
        self._count_checkpoint()
        with super()._writing(method, shard) as writer:
            yield writer

    def _count_checkpoint(self) -> None:
        if self._groups.world.rank != 0:
            return
        self._begun += 1
        self._injection.note_calls("checkpoint", self._begun)
        if self._begun == self._injection.targets.checkpoint:
            # What the next attempt finds must not depend on how fast the background threads were.
            self.wait()
            self._backend.flush()
            os.kill(os.getpid(), signal.SIGKILL)

    def _finish_saves(self) -> None:
        super()._finish_saves()
        if self._groups.world.rank == 0:
            self._injection.note_calls("is_due", self._questions)
