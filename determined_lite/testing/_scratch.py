"""A real run on storage that a test can throw away."""

import contextlib
import os
import pathlib
import unittest.mock
from collections.abc import Callable
from typing import Any

from determined_lite import core
from determined_lite._internal.backends.base import Backend
from determined_lite._internal.query.runs import Run, open_run
from determined_lite._internal.record.history import MetricRow
from determined_lite._internal.stopping.interruptions import StopReason
from determined_lite._internal.util.values import step_count
from determined_lite.constants import TRAINING
from determined_lite.testing import _environment

_RUN_NAME = "test"


class ScratchRun:
    """Inside its `with` block, `core.init()` continues one run in `folder`, wherever the tests are run.

    That holds for code that calls `core.init()` itself, unless it names another run or storage.

    Attributes:
        storage: The folder of the checkpoints and the record.
    """

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.storage = pathlib.Path(folder).absolute()
        self._stack = contextlib.ExitStack()
        self._contexts: list[core.Context] = []
        self._preempt_step: int | None = None
        self._entered = False

    def __enter__(self) -> "ScratchRun":
        variables = {
            "DET_LITE_STORAGE": str(self.storage),
            "DET_LITE_RUN": _RUN_NAME,
            "DET_LITE_INFO_DIR": str(self.storage / ".no-cluster"),
        }
        self._stack.enter_context(_environment.replaced(variables, ambient=True))
        self._stack.enter_context(unittest.mock.patch.object(core.Context, "__init__", self._watching_init()))
        self._entered = True
        return self

    def __exit__(self, *_: object) -> None:
        self._entered = False
        self._stack.close()

    def init(self, **arguments: Any) -> core.Context:
        """End the attempt before, if it is open, and return a started `core.init(**arguments)`."""
        if not self._entered:
            raise RuntimeError("Use a ScratchRun in a `with` block, or through the scratch_run fixture.")
        for earlier in self._contexts:
            earlier.close()
        context = core.init(**arguments)
        context.start()
        return context

    def preempt_at(self, steps_completed: int) -> None:
        """Ask for a stop, once, when metrics are reported for this step or a later one."""
        self._preempt_step = step_count(steps_completed)

    def preempt(self) -> None:
        """Ask the open attempt to stop."""
        self._latest()._interruptions.request_stop(StopReason.SIGNAL)

    @property
    def run(self) -> Run:
        """The record of the latest attempt's run, with all that has been reported and saved so far."""
        if not self._contexts:  # Another process may have made the run.
            return open_run(_RUN_NAME, self.storage)
        context = self._latest()
        if not context._closed:
            context.checkpoint.wait()
            context._backend.flush()
        return open_run(context.info.run_name, context._backend.store)

    def metrics(self, group: str = TRAINING) -> list[dict[str, Any]]:
        """A dict for each step, with its `steps_completed`."""
        return self.run.metrics(group)

    def _latest(self) -> core.Context:
        if not self._contexts:
            raise RuntimeError("core.init() has not been called yet in this process.")
        return self._contexts[-1]

    def _watching_init(self) -> Callable[..., None]:
        original = core.Context.__init__

        def init(context: core.Context, backend: Backend, *others: Any) -> None:
            self._watch_reports(backend)
            original(context, backend, *others)
            self._contexts.append(context)
            self._stack.callback(context.close)

        return init

    def _watch_reports(self, backend: Backend) -> None:
        report = backend.reports.report

        def report_and_watch(row: MetricRow) -> None:
            report(row)
            if self._preempt_step is not None and row.steps_completed >= self._preempt_step:
                self._preempt_step = None
                self.preempt()

        self._stack.enter_context(unittest.mock.patch.object(backend.reports, "report", report_and_watch))
