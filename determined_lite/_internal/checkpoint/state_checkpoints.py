"""`checkpoint.save` and `checkpoint.resume`."""

import contextlib
import functools
import gc
import logging
import operator
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from determined_lite import errors
from determined_lite._internal.backends.base import CheckpointRegistry, PendingCheckpoint
from determined_lite._internal.checkpoint import resume, save
from determined_lite._internal.checkpoint.resume import Loading, Request
from determined_lite._internal.checkpoint.save import AsyncSave
from determined_lite._internal.checkpoint.save_handle import SaveHandle
from determined_lite._internal.ranks.agreement import run_and_allgather, run_on_all
from determined_lite._internal.ranks.process_groups import ProcessGroups
from determined_lite._internal.state import capture, kinds
from determined_lite._internal.state.staging import Staging
from determined_lite._internal.state.writer import Previous
from determined_lite._internal.storage.store import ObjectStore

logger = logging.getLogger(__name__)


class StateCheckpoints:
    """Every method is for the training thread. `save` and `resume` are collective."""

    def __init__(
        self,
        store: ObjectStore,
        registry: CheckpointRegistry,
        groups: ProcessGroups,
        *,
        changed_hparams: Mapping[str, tuple[Any, Any]],
        on_saved: Callable[[float], None],
        on_resumed: Callable[[int | None], None],
    ) -> None:
        self._store, self._registry, self._groups = store, registry, groups
        self._changed_hparams = changed_hparams
        self._on_saved, self._on_resumed = on_saved, on_resumed
        self._pid = os.getpid()
        self._staging = Staging()
        self._flight: AsyncSave | None = None
        self._previous: Previous | None = None
        self._partly_loaded = False
        self._closed = False

    def save(
        self, state: Mapping[str, Any], steps_completed: int, metadata: Mapping[str, Any] | None = None
    ) -> SaveHandle:
        self._check_usable("save")
        started = time.monotonic()
        taken: list[tuple[PendingCheckpoint, capture.Snapshot]] = []

        def take() -> tuple[str, int]:
            self.wait()
            if self._partly_loaded:
                raise errors.StateMismatch(
                    "resume() failed after it had begun to change the state, so the state mixes old and new "
                    "values and is not saved. Correct the cause and start again."
                )
            draft = self._registry.draft("state", _with_step(metadata, steps_completed))
            find_frozen = self._previous is None and self._store.local_root is None
            with _collector_paused():
                taken.append((draft, capture.capture(state, self._staging, find_frozen=find_frozen)))
            return draft.uuid, draft.metadata["steps_completed"]

        uuids, steps = zip(*run_and_allgather(self._groups.world, "checkpoint.save()", take), strict=True)
        if len(set(steps)) > 1:
            raise errors.CollectiveMismatch(
                f"The ranks called checkpoint.save() with different steps_completed: {list(steps)}. "
                "Save at the same step on every rank; checkpoint.is_due() gives all the same answer."
            )
        draft, snapshot = taken[0]
        draft = draft._replace(uuid=uuids[0])

        def store() -> None:
            self._previous = save.store_snapshot(
                self._store, self._registry, self._groups.background, draft, snapshot, self._previous
            )
            self._on_saved(time.monotonic() - started)

        self._flight = AsyncSave(store)
        self._flight.start()
        return SaveHandle(draft.uuid, functools.partial(self._wait_for, self._flight))

    def resume(
        self,
        state: Mapping[str, Any],
        *,
        reshard: Iterable[str] | None = None,
        warm: Iterable[str] | None = None,
    ) -> int:
        self._check_usable("resume")
        world, call = self._groups.world, resume.CALL

        def check_arguments() -> Request:
            self.wait()
            targets = kinds.targets(state)
            return Request(targets, _names("reshard", reshard, targets), _names("warm", warm, targets))

        request = run_on_all(world, call, check_arguments)
        if world.rank == 0:
            _warn_of_detached_states(state)
        points = world.run_on_chief(call, lambda: self._registry.resume_points("state"))
        step = None
        if points.own:
            with _collector_paused():
                step = self._resume_newest_good(points.own, request)
        elif points.warm_start is not None:
            with _collector_paused(), contextlib.ExitStack() as stack:
                self._apply(self._prepare(stack, points.warm_start, request, own=False))
            if world.rank == 0:
                logger.info("Warm start from %s", points.warm_start)
        self._on_resumed(step)
        return step or 0

    def wait(self) -> None:
        if self._flight is not None and os.getpid() == self._pid:
            self._flight.finish()
            self.raise_pending()

    def raise_pending(self) -> None:
        flight = self._flight
        if (
            flight is not None
            and flight.error is not None
            and not flight.reported
            and os.getpid() == self._pid
        ):
            flight.reported = True
            raise flight.error

    def close(self) -> None:
        if os.getpid() != self._pid:
            return
        self._closed = True
        if self._flight is not None:
            self._flight.finish()
        self._staging.release()
        self._previous = None
        self.raise_pending()

    def _wait_for(self, flight: AsyncSave) -> None:
        self._check_process("wait for a save")
        flight.finish()
        if flight.error is not None:
            flight.reported = True
            raise flight.error

    def _resume_newest_good(self, uuids: Iterable[str], request: Request) -> int:
        world, call = self._groups.world, resume.CALL
        damage = []
        for uuid in uuids:
            with contextlib.ExitStack() as stack:
                try:
                    loading = self._prepare(stack, uuid, request, own=True)
                except (errors.CheckpointCorrupt, errors.CheckpointNotFound) as error:
                    damage.append(str(error))
                    world.run_on_chief(call, functools.partial(self._registry.note_damaged, uuid, error))
                    continue
                self._apply(loading)
                self._previous = loading.as_previous()
                world.run_on_chief(call, functools.partial(self._registry.note_restored, uuid, resumed=True))
                return loading.steps_completed
        raise errors.CheckpointCorrupt(
            f"Every checkpoint of this run in {self._store.url} is damaged: {'; '.join(damage[:3])}"
            f"{'; ...' if len(damage) > 3 else ''}. Restore the files, or start a run under a new name."
        )

    def _prepare(
        self, stack: contextlib.ExitStack, checkpoint: str, request: Request, *, own: bool
    ) -> Loading:
        world = self._groups.world
        return resume.prepare(stack, self._store, self._registry, world, checkpoint, request, own=own)

    def _apply(self, loading: Loading) -> None:
        def apply() -> None:
            loading.warn_of_overwrites(self._changed_hparams)
            loading.apply()

        self._partly_loaded = True
        run_and_allgather(self._groups.world, resume.CALL, apply)
        self._partly_loaded = False

    def _check_usable(self, action: str) -> None:
        self._check_process(action)
        if self._closed:
            raise RuntimeError(f"Cannot {action} after the `with core.init()` block has ended.")

    def _check_process(self, action: str) -> None:
        if os.getpid() != self._pid:
            raise RuntimeError(f"A forked process cannot {action}. Do that where core.init() was called.")


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """A few short-lived objects for each tensor would set off slow, full garbage collections."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _with_step(metadata: Mapping[str, Any] | None, steps_completed: Any) -> dict[str, Any]:
    try:
        step = operator.index(steps_completed)
    except TypeError:
        step = None
    if step is None or isinstance(steps_completed, bool):
        raise TypeError(f"steps_completed must be an integer, not {steps_completed!r}")
    if step < 0:
        raise ValueError(f"steps_completed must not be negative, and is {step}")
    if metadata is None:
        metadata = {}
    if not isinstance(metadata, Mapping):
        raise TypeError(f"metadata must be a mapping, not {type(metadata).__name__}")
    if metadata.get("steps_completed", step) != step:
        raise ValueError(
            f"steps_completed is {step}, but metadata says {metadata['steps_completed']!r}. Remove that."
        )
    return {**metadata, "steps_completed": step}


def _warn_of_detached_states(state: Mapping[str, Any]) -> None:
    """No error, because the script may load the refilled dict itself."""
    for name, value in state.items():
        if kinds.is_detached_state(value):
            logger.warning(
                "state[%r] looks like the result of a state_dict() call. resume() refills that dict, and "
                "DOES NOT RESTORE the optimizer or scheduler. Put the object itself in the state.",
                name,
            )


def _names(argument: str, names: Iterable[str] | None, targets: Mapping[str, Any]) -> list[str] | None:
    """Checked at every start, so that a slip does not wait for the day when the argument matters."""
    if names is None:
        return None
    if isinstance(names, str) or not isinstance(names, Iterable):
        raise TypeError(f"{argument} must be a list of names from the state, as in {argument}=['model'].")
    names = list(names)
    if unknown := [name for name in names if name not in targets]:
        raise ValueError(f"{argument} names {unknown!r}, but the state has only {list(targets)!r}.")
    return names
