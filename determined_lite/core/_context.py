"""`Context`: the sub-contexts of one attempt, and the order in which it ends."""

import atexit
import contextlib
import copy
import functools
import logging
import os
import sys
from collections.abc import Callable
from types import TracebackType
from typing import Any

from determined_lite import errors
from determined_lite._internal.backends.base import Backend, Options
from determined_lite._internal.backends.supervision import (
    LaunchConfig,
    is_supervised_rank,
    note_error,
    note_secrets,
)
from determined_lite._internal.hooks.dispatch import Dispatch
from determined_lite._internal.record.provenance import ProvenanceWriter
from determined_lite._internal.record.runs.hparams import for_record
from determined_lite._internal.stopping import exit_code, progress
from determined_lite._internal.stopping.interruptions import Ending, Interruptions, StopReason
from determined_lite._internal.stopping.signals import SignalExit, outlast_sigterm
from determined_lite.core import _fault_injection
from determined_lite.core._checkpoint import CheckpointContext
from determined_lite.core._distributed import DistributedContext
from determined_lite.core._experimental import ExperimentalCoreContext
from determined_lite.core._guard import GuardContext
from determined_lite.core._preempt import PreemptContext, PreemptMode
from determined_lite.core._profiler import ProfilerContext
from determined_lite.core._searcher import SearcherContext
from determined_lite.core._train import EarlyExitReason, TrainContext

logger = logging.getLogger(__name__)

_ALERT_LEVELS = ("debug", "info", "warn", "error")
_DIVERGED = max(StopReason) + 1


class Context:
    """What `core.init()` returns. Use it in a `with` block, or call `start()` and `close()`.

    Attributes:
        checkpoint: Saves and restores checkpoints.
        train: Reports metrics and progress.
        preempt: Says when the job should stop.
        distributed: This process's rank, and collectives.
        searcher: Says how long to train.
        profiler: Reports the machine's load.
        experimental: Links the run to a checkpoint that it evaluates.
        info: The run's name, the attempt, the latest checkpoint and the rest of `ClusterInfo`.
    """

    def __init__(
        self,
        backend: Backend,
        options: Options,
        distributed: DistributedContext,
        preempt_mode: PreemptMode,
        interruptions: Interruptions,
    ) -> None:
        self._backend = backend
        self._groups = groups = distributed._groups
        self._interruptions = interruptions
        self._pid = os.getpid()
        self._started = self._closed = self._stops_together = False
        self.info = backend.info
        self.distributed = distributed
        preempt_type, checkpoint_type = _fault_injection.context_types()
        self.preempt: PreemptContext = preempt_type(
            groups, preempt_mode, interruptions, backend.acknowledge_stop
        )
        self.profiler = ProfilerContext(backend, distributed.local_rank, self._check)
        self.experimental = ExperimentalCoreContext(backend.reports)
        self._hooks: Dispatch | None = None
        self._provenance: ProvenanceWriter | None = None
        self._publisher: progress.Publisher | None = None
        self._guard = GuardContext(options.guard, backend, groups, interruptions)
        hparams = for_record(backend.hparams)  # On every rank, since a search or a master may add secrets.
        note_secrets()
        if distributed.rank == 0:
            self._begin_as_chief(options, hparams)
        self.train = TrainContext(
            backend.reports,
            backend.events,
            distributed.rank,
            self._check,
            self._hooks,
            groups,
            bool(self.info.master_url),
            backend.registry.monitor,
        )
        self.checkpoint: CheckpointContext = checkpoint_type(
            backend, groups, interruptions, self._check_open, self.preempt._note_save
        )
        self.checkpoint._on_resumed = self._guard.note_resumed
        self.searcher = SearcherContext(
            backend.searcher, groups.world, self.preempt._is_stopping, self._hooks
        )
        if backend.store.outages:
            backend.store.outages.job_end = self.preempt._job_end
        groups.on_failure(self._note_rank_failure)
        if supervisor := LaunchConfig.received():
            self._publisher = progress.Publisher(
                supervisor.folder, supervisor.least_silence, distributed.rank, self._note_hang
            )
            self._publisher.start()
        atexit.register(self._close_at_exit)

    def _begin_as_chief(self, options: Options, hparams: dict[str, Any]) -> None:
        """Start the provenance writer and the hooks."""
        backend, info = self._backend, self.info
        try:
            self._provenance = ProvenanceWriter(
                backend.store, info.run_name, info.attempt, hparams, self.distributed.size
            )
            self._guard.start()
            if options.hooks:
                self._hooks = Dispatch(
                    info.run_name, info.attempt, copy.deepcopy(hparams), backend.open_log()
                )
                self._hooks.attach(options.hooks, *backend.registry.resume_points.start())
                backend.on_commit(self._hooks.checkpoint)
        except BaseException as error:
            note_error(error)
            self._groups.abort(error)
            self._end(self._ending(error), [])
            raise

    def _note_rank_failure(self, error: Exception) -> None:
        self._interruptions.fail(error)
        if self._hooks is not None and not self._closed:
            self._hooks.rank_failed(error)

    def _note_hang(self, alert: progress.HangAlert) -> None:
        if self._hooks is not None:
            self._hooks.hang(alert)

    @property
    def hparams(self) -> dict[str, Any]:
        """The `hparams` of `core.init()` as nested dicts, with a search's or master's values merged in."""
        self._backend.note_hparams_read()
        return self._backend.hparams

    def alert(self, title: str | None = None, description: str | None = None, level: str = "info") -> None:
        """Tell whoever watches the run. `level` is debug, info, warn or error.

        Example:
            ```python
            ctx.alert("Loss spike", f"The loss is {loss} at step {step}.", level="warn")
            ```
        """
        if level not in _ALERT_LEVELS:
            raise ValueError(f"level must be one of {', '.join(_ALERT_LEVELS)}, not {level!r}")
        self._backend.reports.alert(title, description, level)
        if self._hooks is not None and os.getpid() == self._pid:
            self._hooks.alert(title, description, level)

    def allow_silence(self, seconds: float) -> contextlib.AbstractContextManager[None]:
        """Within this block, waiting for up to `seconds` is no hang. One rank's call covers all ranks.

        Example:
            ```python
            with ctx.allow_silence(2 * 3600):
                validate()
            ```
        """
        if not seconds >= 0:
            raise ValueError(f"allow_silence() takes a number of seconds that is 0 or more, not {seconds!r}")
        return progress.allowing_silence(seconds)

    def _check(self) -> None:
        self._check_open()
        self._interruptions.raise_pending()

    def _check_open(self) -> None:
        if self._closed:
            raise RuntimeError("This context is closed. Make the call inside the `with core.init()` block.")
        if os.getpid() != self._pid:
            raise RuntimeError(
                "A forked child cannot report or store anything. Send its results to the process that "
                "called core.init()."
            )
        self.preempt._refresh()

    def start(self) -> None:
        """Begin to handle signals and to sync TensorBoard files."""
        if self._closed:
            raise RuntimeError("This context is closed. Call core.init() again for a new attempt.")
        if not self._started:
            self._started = True
            self._backend.events.start()
            self.preempt.start()

    def __enter__(self) -> "Context":
        self.start()
        return self

    def __exit__(
        self,
        exc_type: type[BaseException] | None,
        exc_val: BaseException | None,
        exc_tb: TracebackType | None,
    ) -> None:
        self.close(exc_type, exc_val, exc_tb)

    def close(
        self,
        exc_type: type[BaseException] | None = None,
        exc_val: BaseException | None = None,
        exc_tb: TracebackType | None = None,
    ) -> None:
        """Finish saves, store the metrics and record the outcome. Pass any exception that ends the run."""
        if self._closed or os.getpid() != self._pid:
            return
        error = exc_val or (exc_type() if exc_type else None)
        note_error(error)
        is_orderly = not _is_failure(error) and not isinstance(error, SignalExit)
        self.preempt._begin_leaving(is_orderly, has_master=bool(self.info.master_url))
        self._closed = True
        atexit.unregister(self._close_at_exit)
        failures = self._run_exit_steps(error)
        if _is_failure(error) and self._interruptions.reason == StopReason.SIGNAL:
            exit_code.exit_sooner()
        if self._guard.error:  # The process must not exit with 0, even if the script catches the error.
            exit_code.note_outcome(self._run_key, "failed", None)
        elif not failures:
            self._note_stop(error)

        # Raise our first failure only if the script did not fail, so that its own exception is not hidden.
        ours = failures.pop(0) if failures and not _is_failure(error) else None
        for failure in failures:
            if type(failure) is not type(ours or error):
                logger.error("While ending the run: %s: %s", type(failure).__name__, failure)
        if ours is not None:
            raise ours
        if isinstance(error, errors.InvalidHP):
            logger.warning("The script rejected its hyperparameters: %s", error)
            sys.exit(0)

    def _note_stop(self, error: BaseException | None) -> None:
        """Let the exit code say whether a stop left the run unfinished."""
        outcome = self._ending(error).outcome
        # A master was told of the stop, and expects 0. So does the supervisor's torchrun.
        if outcome == "failed" or self.info.master_url or is_supervised_rank():
            return
        if exit_code.note_outcome(self._run_key, outcome, error) and self._stops_together:
            # torchrun answers the first rank's exit code by sending the others SIGTERM.
            outlast_sigterm()

    @property
    def _run_key(self) -> tuple[str, str]:
        return self._backend.store.url, self.info.run_name

    def _run_exit_steps(self, error: BaseException | None) -> list[BaseException]:
        failures: list[BaseException] = []
        attempt = functools.partial(self._attempt, failures)
        backend = self._backend
        if self._hooks is not None:
            self._hooks.expect_end()
        attempt(self.profiler.off)
        attempt(self.train._media.close)
        attempt(self.checkpoint._finish_saves)
        if self._ending(error).outcome == "completed" and not isinstance(error, errors.InvalidHP):
            attempt(self._guard.note_end)
        self._settle_guard(error, failures)
        if failures or not self._is_clean_exit(error):
            attempt(lambda: self._groups.abort(failures[0] if failures else error or SystemExit()))
        attempt(backend.flush)
        if not failures and self._is_clean_exit(error):
            attempt(lambda: self._wait_for_other_ranks(error, failures))
        if collector := self.train._collector:
            attempt(lambda: collector.close(is_complete=not failures and self._is_clean_exit(error)))
            if collector.has_reported:
                attempt(backend.flush)
        if isinstance(error, errors.InvalidHP):
            attempt(lambda: self.train.report_early_exit(EarlyExitReason.INVALID_HP))
        ending = self._ending(failures[0] if failures and not _is_failure(error) else error)
        self._end(ending, failures)
        return failures

    def _settle_guard(self, error: BaseException | None, failures: list[BaseException]) -> None:
        if diverged := self._guard.error:
            if diverged is not error:
                failures.insert(0, diverged)
            self._attempt(failures, lambda: self._guard.settle(self.alert))

    def _end(self, ending: Ending, failures: list[BaseException]) -> None:
        attempt = functools.partial(self._attempt, failures)
        backend, hooks = self._backend, self._hooks
        superseded = isinstance(self._interruptions.error, errors.Superseded)
        attempt(backend.events.discard if superseded else backend.events.close)
        earlier = len(failures)
        attempt(lambda: backend.end(ending))
        if hooks is not None:
            unrecorded = len(failures) > earlier and ending.outcome != "failed"
            attempt(lambda: hooks.end(*(self._ending(failures[-1]) if unrecorded else ending)))
        attempt(lambda: self._groups.on_failure(None))
        if not self._stops_together:
            attempt(self.distributed.close)
        if self._provenance is not None:
            attempt(self._provenance.finish)
        if hooks is not None:
            attempt(hooks.wait)
        if self._stops_together:
            attempt(self._wait_for_chief)
            attempt(self.distributed.close)
        if self._publisher is not None:
            attempt(self._publisher.stop)
        attempt(self.preempt.close)

    def _attempt(self, failures: list[BaseException], step: Callable[[], object]) -> None:
        try:
            step()
        except BaseException as failure:
            failures.append(failure)
            if isinstance(failure, KeyboardInterrupt) and self._backend.store.outages:
                self._backend.store.outages.cancel()  # Otherwise each later step would wait again.

    def _is_clean_exit(self, error: BaseException | None) -> bool:
        if isinstance(error, SystemExit) and not isinstance(error, SignalExit):
            return not error.code or bool(self.preempt._acknowledged)
        return error is None

    def _wait_for_other_ranks(self, error: BaseException | None, failures: list[BaseException]) -> None:
        """Wait for all ranks, and share any acknowledged stop. One stopped rank leaves the run unfinished."""
        vote = _DIVERGED if self._guard.has_told_chief else self.preempt._acknowledged
        if (acknowledged := self._groups.world.maximum("leaving core.init()", vote)) == _DIVERGED:
            # Another rank's last report has tripped the guard. The others wait for the chief's error.
            self._settle_guard(error, failures)
            if failures:
                self._groups.abort(failures[0])
            else:
                self._groups.world.maximum("ending a diverged run", 0)
            return
        self.preempt._acknowledged = StopReason(acknowledged)
        self._stops_together = self._groups.world.size > 1 and self._ending(None).outcome != "completed"

    def _wait_for_chief(self) -> None:
        """A launcher may kill every rank once one exits with 75, so none leaves before the chief is done."""
        with contextlib.suppress(errors.Error):
            self._groups.world.maximum("ending a stopped run", 0)

    def _ending(self, error: BaseException | None) -> Ending:
        if error is None or self._is_clean_exit(error):
            return self.preempt._acknowledged.ending
        if isinstance(error, errors.InvalidHP):
            return Ending("completed", f"InvalidHP: {error}")
        if isinstance(error, SignalExit):
            return Ending("preempted", str(error))
        if isinstance(error, KeyboardInterrupt):
            return StopReason.INTERRUPT.ending
        return Ending.failed(error)

    def _close_at_exit(self) -> None:
        """Close a context that the script left open. The exit code is unknown, so the run is unfinished."""
        self._close_in_exit_handler(getattr(sys, "last_value", None) or self._unclosed())

    def _close_in_exit_handler(self, error: BaseException | None) -> None:
        try:
            self.close(exc_val=error)
        except Exception:
            exit_code.note_outcome(self._run_key, "failed", None)
            raise

    def _unclosed(self) -> BaseException | None:
        if self.preempt._acknowledged:
            return None
        logger.warning("The run counts as failed, because the script ended without `with` or ctx.close().")
        return RuntimeError("the script ended without ctx.close()")


def _is_failure(error: BaseException | None) -> bool:
    return error is not None and not isinstance(error, SystemExit | errors.InvalidHP)
