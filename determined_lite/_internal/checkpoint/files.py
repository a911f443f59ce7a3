"""`upload()` and `store_path()`: the write steps for checkpoints that hold the script's own files."""

import contextlib
import errno
import logging
import os
import pathlib
from collections.abc import Callable, Iterator, Mapping

from determined_lite import errors
from determined_lite._internal.checkpoint import shards
from determined_lite._internal.checkpoint.open_files import OpenFiles, flush_open_files
from determined_lite._internal.checkpoint.registry import (
    CheckpointRegistry,
    PendingCheckpoint,
    checked_metadata,
)
from determined_lite._internal.checkpoint.transaction import Transaction
from determined_lite._internal.ranks.agreement import run_and_allgather, run_on_all
from determined_lite._internal.ranks.group import Group, Solo
from determined_lite._internal.ranks.process_groups import ProcessGroups
from determined_lite._internal.stopping.interruptions import Interruptions
from determined_lite._internal.storage import staging, transfer
from determined_lite._internal.storage.stores import filesystem
from determined_lite._internal.storage.transfer import FileEntry, Selector
from determined_lite.constants import RECORD_ROOT

logger = logging.getLogger(__name__)

_DISCARDED = "sys.exit() inside a store_path block discards its checkpoint. Exit after the block."

WriteStep = Callable[[], list[FileEntry]]


class FileWriter:
    """Performs one `upload` or `store_path` call. An unsharded call uses a group of one rank."""

    def __init__(
        self,
        registry: CheckpointRegistry,
        groups: ProcessGroups,
        interruptions: Interruptions,
        open_files: OpenFiles,
        method: str,
        shard: bool,
    ) -> None:
        if not shard and groups.world.rank != 0:
            raise RuntimeError(
                f"Rank {groups.world.rank} called checkpoint.{method}(), but only rank 0 may. "
                "To store files from every rank, call it on all of them with shard=True."
            )
        self._pid = os.getpid()
        self._store = registry.store
        self._registry = registry
        self._groups = groups
        self._interruptions = interruptions
        self._open_files = open_files
        self._call = f"checkpoint.{method}(shard={bool(shard)})"
        self._group: Group = groups.world if shard else Solo()
        self._local: Group = groups.local if shard else Solo()

    def upload(
        self, folder: str | os.PathLike[str] | None, metadata: object, selector: Selector | None
    ) -> str:
        sources = run_on_all(self._group, self._call, lambda: self._scan_upload(folder, selector))
        with self._transaction(metadata) as transaction:
            uuid, mine = transaction.pending.uuid, self._my_share(sources, origin=self._group.rank)
            transaction.pending = self._with_health(transaction.pending)
            transaction.write(lambda: transfer.upload(self._store, uuid, mine))
            with self._interruptions.committing():
                transaction.commit()
        return uuid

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
        flush_open_files(sources.values())
        return sources

    @contextlib.contextmanager
    def store_path(self, metadata: object) -> Iterator[tuple[pathlib.Path, str]]:
        with self._transaction(metadata) as transaction:
            uuid = transaction.pending.uuid
            in_storage = self._store.local_path(uuid)
            folder = in_storage or self._staging_folder()
            with self._being_written(folder, transaction):
                yield folder, uuid
            if in_storage:
                transaction.keep_files()  # These files are the only copy, so a failure must not remove them.
            with self._interruptions.committing():
                with (
                    self._noticing_takeover(folder),
                    staging.keeping_on_failure(folder, until="the run's next start" if in_storage else ""),
                    staging.keeping_in_outage(folder, self._store.outages),
                ):
                    # The block may have added to the metadata, and reported metrics.
                    transaction.pending = self._with_health(self._pending(metadata)._replace(uuid=uuid))
                    transaction.write(
                        self._finish_in_place(folder) if in_storage else self._upload_staged(uuid, folder)
                    )
                    transaction.commit()
                if not in_storage and self._local.rank == 0:
                    staging.discard(folder)

    @contextlib.contextmanager
    def _noticing_takeover(self, folder: pathlib.Path) -> Iterator[None]:
        """Name the cause when files are missing because a newer attempt has removed them."""
        try:
            yield
        except errors.StorageError:
            if self._group.rank == 0 and not folder.exists():
                self._registry.check_live()
            raise

    def _staging_folder(self) -> pathlib.Path:
        """Make one folder per machine. Its ranks share it, as they would in a filesystem store."""
        return self._local.run_on_chief(self._call, lambda: staging.make_folder(self._store.temp_dir))

    @contextlib.contextmanager
    def _being_written(self, folder: pathlib.Path, transaction: Transaction) -> Iterator[None]:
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
                # Keep the intent, because other ranks may still be writing files.
                transaction.keep_files()
                self._groups.abort(error)
            staging.discard(folder)
            if type(error) is SystemExit:
                if not (error.code or self._interruptions.reason):  # The run would count as completed.
                    raise RuntimeError(_DISCARDED) from error
                logger.warning(_DISCARDED)
            if earlier and isinstance(error, FileNotFoundError):  # The rank that failed removed the folder.
                raise errors.RankFailed(str(earlier)) from error
            if type(error) is OSError and error.errno in (errno.ENOSPC, errno.EDQUOT):
                with filesystem.explained("write", error.filename or folder):
                    raise
            raise

    def _finish_in_place(self, folder: pathlib.Path) -> WriteStep:
        self._group.run_on_chief(self._call, lambda: transfer.replace_links(folder))
        mine = self._my_share(self._scan_written(folder), origin=0)
        return lambda: transfer.sync_and_describe(folder, mine)

    def _upload_staged(self, uuid: str, folder: pathlib.Path) -> WriteStep:
        mine = self._my_share(self._scan_written(folder), origin=self._groups.machine)
        return lambda: transfer.upload(self._store, uuid, mine)

    def _scan_written(self, folder: pathlib.Path) -> dict[str, pathlib.Path]:
        def scan() -> dict[str, pathlib.Path]:
            sources = transfer.scan(folder)
            with filesystem.explained("read", folder):
                self._open_files.complete(sources.values())
            return sources

        return run_on_all(self._group, self._call, scan)

    def _transaction(self, metadata: object) -> Transaction:
        return Transaction(self._registry, self._group, self._call, self._pending(metadata))

    def _with_health(self, pending: PendingCheckpoint) -> PendingCheckpoint:
        findings = self._group.gather(self._call, self._registry.monitor.finding())
        return self._registry.with_findings(pending, findings)

    def _pending(self, metadata: object) -> PendingCheckpoint:
        merged = shards.merge_metadata(
            run_and_allgather(self._group, self._call, lambda: checked_metadata(metadata))
        )
        return self._group.run_on_chief(self._call, lambda: self._registry.new("files", merged))

    def _my_share(self, sources: Mapping[str, pathlib.Path], origin: int) -> dict[str, pathlib.Path]:
        """Return the files that this rank stores. Ranks with the same `origin` share one folder."""
        if self._group.size == 1:
            return dict(sources)
        offers = self._group.allgather(self._call, shards.Offer(origin, list(sources)))
        contested = [path for path in shards.contested_paths(offers) if path in sources]
        described = run_and_allgather(
            self._group, self._call, lambda: [transfer.describe(path, sources[path]) for path in contested]
        )
        shards.check_agreement(described)
        return {path: sources[path] for path in shards.assign(offers)[self._group.rank]}
