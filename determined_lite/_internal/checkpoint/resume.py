"""`checkpoint.resume()`: load the newest good `save()` into the script's objects, on all ranks or on none.

Nothing is changed until every rank has verified its files and found that they fit its objects.
"""

import contextlib
import functools
import logging
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from determined_lite import errors
from determined_lite._internal.checkpoint import divided_data
from determined_lite._internal.checkpoint.read import CheckpointReader, StateFiles
from determined_lite._internal.checkpoint.resume_point import ResumePoints
from determined_lite._internal.checkpoint.save import Saver
from determined_lite._internal.ranks.agreement import run_and_allgather, run_on_all
from determined_lite._internal.ranks.group import Group
from determined_lite._internal.record.runs.hparams import Changes
from determined_lite._internal.state import capture, file_format, generators, handlers, tree
from determined_lite._internal.state.file_format import Index
from determined_lite._internal.state.handlers.restore import Restore, listed
from determined_lite._internal.state.loop import Loop
from determined_lite._internal.state.reader import Reader
from determined_lite._internal.state.saved import SavedEntry
from determined_lite._internal.state.training import fields, settings
from determined_lite._internal.state.writer import Previous
from determined_lite._internal.storage.transfer import Original
from determined_lite._internal.util.collector import collector_paused

logger = logging.getLogger(__name__)

_CALL = "checkpoint.resume()"


class Request(NamedTuple):
    targets: dict[str, Any]
    reshard: list[str] | None
    warm: list[str] | None
    is_first: bool  # nothing has been saved or resumed, so the memory for a save's copy is still free


def resume(
    state: Mapping[str, Any],
    reshard: Iterable[str] | None,
    warm: Iterable[str] | None,
    *,
    continues_warm_start: bool,
    points: ResumePoints,
    saver: Saver,
    world: Group,
    hparams: Mapping[str, Any],
    changed_hparams: Changes,
) -> int | None:
    """Return the step that the run continues from, or None if it starts from the beginning.

    With `continues_warm_start`, a warm start is loaded as if it were one of the run's own checkpoints.
    """

    def check_arguments() -> Request:
        saver.wait()
        saver.check_ready()
        targets = handlers.targets(state)
        capture.check(targets)
        saver.loop.begin(targets, hparams)
        saver.weights.begin(targets)
        names = _names("reshard", reshard, targets), _names("warm", warm, targets)
        return Request(targets, *names, is_first=saver.previous is None)

    def apply(loading: Loading) -> None:
        saver.is_partly_loaded = True
        run_and_allgather(world, _CALL, lambda: loading.apply(saver.loop, changed_hparams))
        saver.is_partly_loaded = False

    request = run_on_all(world, _CALL, check_arguments)
    own, warm_start = world.run_on_chief(_CALL, points.for_resume)
    if not own:
        divided_data.check(world, _CALL, request.targets)
    uuid = step = None
    with collector_paused(), contextlib.ExitStack() as stack:
        prepared = functools.partial(_prepared, points.reader, world, request)
        if own:
            uuid, loading = points.first_good(
                own, lambda uuid: stack.enter_context(prepared(uuid, own=True)), world
            )
            apply(loading)
            saver.previous, saver.uploads.original = loading.as_previous()
            step = loading.steps_completed
        elif warm_start is not None and continues_warm_start:
            apply(loading := stack.enter_context(prepared(warm_start, own=True)))
            step = loading.steps_completed
        elif warm_start is not None and request.warm != []:
            apply(stack.enter_context(prepared(warm_start, own=False)))
            if world.rank == 0:
                logger.info("Warm start from %s", warm_start)
        world.run_on_chief(_CALL, lambda: points.note_resumed(uuid))
    return step


@contextlib.contextmanager
def _prepared(
    reader: CheckpointReader, group: Group, request: Request, checkpoint: str, *, own: bool
) -> Iterator["Loading"]:
    """`checkpoint` is an id or, for a warm start, a local folder. Every rank raises if any does."""
    with contextlib.ExitStack() as stack:
        if group.rank == 0:  # The chief's hold covers all ranks, since they load together.
            stack.enter_context(reader.holds.holding(checkpoint))
        files = run_on_all(group, _CALL, lambda: reader.state_files(checkpoint))
        stack.callback(files.close)
        index = group.run_on_chief(_CALL, lambda: _read_index(reader, files, checkpoint, own=own))
        loading = stack.enter_context(contextlib.closing(Loading(files, index, group, request, own=own)))
        run_and_allgather(group, _CALL, loading.prepare)
        yield loading


def _read_index(reader: CheckpointReader, files: StateFiles, checkpoint: str, *, own: bool) -> Index:
    for entry in reader.locate(checkpoint).manifest.files:
        if entry.path == file_format.INDEX_FILE:
            files.check_present([entry.path])
            index = file_format.parse_index(files.read(entry), files.name)
            files.check_present(index.files)
            return index
    if own:
        raise errors.CheckpointCorrupt(f"{file_format.INDEX_FILE} of checkpoint {checkpoint} is missing")
    raise errors.StateMismatch(
        f"{checkpoint} has no {file_format.INDEX_FILE}, so checkpoint.save() did not write it and resume() "
        "cannot load it. Read its files with checkpoint.restore_path()."
    )


class Loading:
    """A checkpoint that has been verified and found to fit, and not applied yet."""

    def __init__(self, files: StateFiles, index: Index, group: Group, request: Request, *, own: bool) -> None:
        self._files, self._reader = files, Reader(files, index)
        self._group, self._request, self._own = group, request, own
        self._same_world = index.world_size == group.size
        # If the number of ranks has changed, every rank loads rank 0's values, as DDP does at its start.
        self._rank = group.rank if self._same_world else 0
        files.may_use_memory = own and self._same_world and request.is_first
        self._restores: list[Restore] = []
        self._generators: dict[str, Any] | None = None

    @property
    def steps_completed(self) -> int:
        return self._reader.index.steps_completed

    def prepare(self) -> None:
        reader = self._reader
        entries = [(self._request.targets[n], SavedEntry(reader, self._rank, n)) for n in self._names()]
        with file_format.parsing(file_format.rank_file(self._rank), reader.name):
            for _, saved in entries:
                fields.check(saved.content)
        self._restores = handlers.prepare(entries, exact=self._own)
        if self._own and self._same_world:
            with file_format.parsing(file_format.rank_file(self._rank), reader.name):
                self._generators = dict(tree.decode(reader.rank(self._rank).generators, lambda *_: None))
                generators.check(self._generators)
        reader.fetch(record for restore in self._restores for record in restore.records())

    def apply(self, loop: Loop, changed_hparams: Changes) -> None:
        changes = loop.keep_hparams(self._restores, changed_hparams)
        for restore in self._restores:
            try:
                restore.apply()
            except Exception as error:
                raise errors.StateMismatch(
                    f"Loading {tree.show((restore.saved.name,))} from checkpoint {self._reader.name} failed "
                    f"with {type(error).__name__}: {error}. The state is now partly loaded and cannot be "
                    "saved. The checkpoint is intact: correct the cause and start again."
                ) from error
        changes += loop.apply_settings(self._restores, changed_hparams, warm=not self._own)
        if self._group.rank == 0 and (line := settings.announcement(changes)):
            logger.warning("%s", line)
        if self._own:
            loop.restore(self._restores)
        # Restore the generators last, because loading an entry may draw random numbers.
        if self._generators is not None:
            generators.restore(self._generators)

    def as_previous(self) -> tuple[Previous | None, Original | None]:
        """Describe this checkpoint so that the next save can copy its unchanged files."""
        if self._generators is None:
            return None, None
        reader, files = self._reader, self._reader.index.files
        return Previous(reader.rank(self._rank).tensors, files), Original(
            reader.name, files, self._files.versions
        )

    def close(self) -> None:
        self._reader.close()

    def _names(self) -> list[str]:
        targets, reshard, warm, _ = self._request
        checkpoint, saved = self._reader.name, self._reader.rank(self._rank).entries
        chosen = warm if not self._own else None if self._same_world else reshard
        if self._own and not self._same_world and reshard is None:
            raise errors.StateMismatch(
                f"Checkpoint {checkpoint} was saved by {self._reader.index.world_size} rank(s), "
                f"and this job has {self._group.size}. Start as many, or name the entries to carry over: "
                f"resume(state, reshard={list(targets)!r}). The run then does not continue bit for bit."
            )
        names = [name for name in targets if chosen is None or name in chosen]
        if missing := [name for name in names if name not in saved and targets[name] is not None]:
            advice = (
                "To add an entry to a run, put it into the state after resume()."
                if self._own
                else "Name the entries that a warm start loads, as in resume(state, warm=['model'])."
            )
            raise errors.StateMismatch(
                f"Checkpoint {checkpoint} has no {listed(missing)}; it holds "
                f"{listed(saved) or 'nothing'}. {advice}"
            )
        if self._own and self._same_world and (forgotten := saved.keys() - targets.keys()):
            raise errors.StateMismatch(
                f"Checkpoint {checkpoint} also holds {listed(forgotten)}, which the state given to "
                "resume() lacks. Pass the same names as to save(). To drop an entry, pass None for it."
            )
        return [name for name in names if targets[name] is not None]


def _names(argument: str, names: Iterable[str] | None, targets: Mapping[str, Any]) -> list[str] | None:
    """Check the names at every start, so that a typo is found before the argument is first needed."""
    if names is None:
        return None
    if isinstance(names, str) or not isinstance(names, Iterable):
        raise TypeError(f"{argument} must be a list of names from the state, as in {argument}=['model'].")
    names = list(names)
    if unknown := [name for name in names if name not in targets]:
        raise ValueError(f"{argument} names {unknown!r}, but the state has only {list(targets)!r}.")
    return names
