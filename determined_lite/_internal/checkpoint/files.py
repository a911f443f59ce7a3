"""Storing a checkpoint's files, from one rank or from all of them."""

import contextlib
import errno
import logging
import os
import pathlib
from collections.abc import Callable, Iterator, Mapping, Sequence

from determined_lite import errors
from determined_lite._internal.backends.base import CheckpointRegistry, PendingCheckpoint
from determined_lite._internal.checkpoint import open_files, shards
from determined_lite._internal.checkpoint.registry import checked_metadata
from determined_lite._internal.ranks.agreement import run_and_allgather, run_on_all
from determined_lite._internal.ranks.group import Group, Solo
from determined_lite._internal.ranks.process_groups import ProcessGroups
from determined_lite._internal.stopping.interruptions import Interruptions
from determined_lite._internal.storage import staging, transfer
from determined_lite._internal.storage.store import ObjectStore
from determined_lite._internal.storage.stores import filesystem
from determined_lite._internal.storage.transfer import FileEntry, Selector
from determined_lite.constants import RECORD_ROOT

logger = logging.getLogger(__name__)


class CheckpointWriter:
    """One call of `upload` or `store_path`. An unsharded call is a sharded one by a group of one."""

    def __init__(
        self,
        store: ObjectStore,
        registry: CheckpointRegistry,
        groups: ProcessGroups,
        interruptions: Interruptions,
        method: str,
        shard: bool,
    ) -> None:
        if not shard and groups.world.rank != 0:
            raise RuntimeError(
                f"Rank {groups.world.rank} called checkpoint.{method}(), but only rank 0 may. "
                "To store files from every rank, call it on all of them with shard=True."
            )
        self._pid = os.getpid()
        self._store = store
        self._registry = registry
        self._groups = groups
        self._interruptions = interruptions
        self._call = f"checkpoint.{method}(shard={bool(shard)})"
        self._group: Group = groups.world if shard else Solo()
        self._local: Group = groups.local if shard else Solo()

    def upload(
        self, folder: str | os.PathLike[str] | None, metadata: object, selector: Selector | None
    ) -> str:
        sources = run_on_all(self._group, self._call, lambda: self._scan_upload(folder, selector))
        draft = self._draft(metadata)
        with self._abandoned_on_failure(draft):
            self._begin(draft)
            mine = self._my_share(sources, origin=self._group.rank)
            files = self._gather_files(lambda: transfer.upload(self._store, draft.uuid, mine))
        with self._interruptions.committing():
            self._commit(draft, files)
        return draft.uuid

    def _scan_upload(
        self, folder: str | os.PathLike[str] | None, selector: Selector | None
    ) -> dict[str, pathlib.Path]:
        if folder is None and self._group is self._groups.world:
            return {}
        if folder is None or not os.path.isdir(folder):
            raise FileNotFoundError(f"upload() needs a folder to store, and {folder!r} is not one.")
        sources = transfer.scan(pathlib.Path(os.path.abspath(folder)), selector)
        if self._store.local_path(RECORD_ROOT) in sources.values():
            raise ValueError(
                f"{folder} contains the checkpoint storage, {self._store.url}. Upload another folder, "
                "or leave the storage out with selector=."
            )
        return sources

    @contextlib.contextmanager
    def store_path(self, metadata: object) -> Iterator[tuple[pathlib.Path, str]]:
        draft = self._draft(metadata)
        direct = self._store.local_path(draft.uuid)
        with self._abandoned_on_failure(draft):
            self._begin(draft)
            folder = direct or self._staging_folder()
            with self._being_written(folder):
                yield folder, draft.uuid
        with self._interruptions.committing():
            with staging.keeping_on_failure(folder, until="the run's next start" if direct else ""):
                with contextlib.nullcontext() if direct else self._abandoned_on_failure(draft):
                    # The block may have added to the metadata, and reported metrics.
                    draft = self._draft(metadata)._replace(uuid=draft.uuid)
                    files = self._seal(folder) if direct else self._upload_staged(draft, folder)
                self._commit(draft, files)
            if not direct and self._local.rank == 0:
                staging.discard(folder)

    def _staging_folder(self) -> pathlib.Path:
        """One for each machine, as its ranks would share a folder in a filesystem store."""
        return self._local.run_on_chief(self._call, lambda: staging.make_folder(self._store.temp_dir))

    @contextlib.contextmanager
    def _being_written(self, folder: pathlib.Path) -> Iterator[None]:
        try:
            with filesystem.explained("create", folder):
                filesystem.make_folder(folder)
            yield
            if os.getpid() != self._pid:
                raise RuntimeError("A forked child cannot commit its parent's checkpoint. Exit it sooner.")
            self._group.allgather(self._call, None)
        except BaseException as error:
            if os.getpid() != self._pid:
                raise
            earlier = self._groups.failure
            if self._group.size > 1:
                self._groups.abort(error)  # the others may be anywhere in their blocks, so do not wait
            staging.discard(folder)
            if type(error) is SystemExit:
                logger.warning("sys.exit() inside a store_path block discards its checkpoint. Exit after it.")
            if earlier and isinstance(error, FileNotFoundError):  # the rank that failed removed the folder
                raise errors.RankFailed(str(earlier)) from error
            if type(error) is OSError and error.errno in (errno.ENOSPC, errno.EDQUOT):
                with filesystem.explained("write", error.filename or folder):
                    raise
            raise

    def _seal(self, folder: pathlib.Path) -> list[FileEntry]:
        self._group.run_on_chief(self._call, lambda: transfer.replace_links(folder))
        mine = self._my_share(self._scan_written(folder), origin=0)
        return self._gather_files(lambda: transfer.seal(folder, mine))

    def _upload_staged(self, draft: PendingCheckpoint, folder: pathlib.Path) -> list[FileEntry]:
        mine = self._my_share(self._scan_written(folder), origin=self._groups.machine)
        return self._gather_files(lambda: transfer.upload(self._store, draft.uuid, mine))

    def _scan_written(self, folder: pathlib.Path) -> dict[str, pathlib.Path]:
        def scan() -> dict[str, pathlib.Path]:
            sources = transfer.scan(folder)
            open_files.flush_open_files(sources.values())
            return sources

        return run_on_all(self._group, self._call, scan)

    def _draft(self, metadata: object) -> PendingCheckpoint:
        merged = shards.merge_metadata(
            run_and_allgather(self._group, self._call, lambda: checked_metadata(metadata))
        )
        return self._group.run_on_chief(self._call, lambda: self._registry.draft("files", merged))

    def _begin(self, draft: PendingCheckpoint) -> None:
        self._group.run_on_chief(self._call, lambda: self._registry.begin(draft))

    @contextlib.contextmanager
    def _abandoned_on_failure(self, draft: PendingCheckpoint) -> Iterator[None]:
        try:
            yield
        except BaseException:
            if self._group.rank == 0 and os.getpid() == self._pid:
                self._registry.abandon(draft)
            raise

    def _commit(self, draft: PendingCheckpoint, files: Sequence[FileEntry]) -> None:
        self._group.run_on_chief(self._call, lambda: self._registry.commit(draft, files))

    def _my_share(self, sources: Mapping[str, pathlib.Path], origin: int) -> dict[str, pathlib.Path]:
        """The sources that this rank stores. Ranks of one `origin` see the same file under one path."""
        if self._group.size == 1:
            return dict(sources)
        offers = self._group.allgather(self._call, shards.Offer(origin, list(sources)))
        contested = [path for path in shards.contested_paths(offers) if path in sources]
        described = run_and_allgather(
            self._group, self._call, lambda: [transfer.describe(path, sources[path]) for path in contested]
        )
        shards.check_agreement(described)
        return {path: sources[path] for path in shards.assign(offers)[self._group.rank]}

    def _gather_files(self, store: Callable[[], list[FileEntry]]) -> list[FileEntry]:
        return [entry for entries in run_and_allgather(self._group, self._call, store) for entry in entries]
