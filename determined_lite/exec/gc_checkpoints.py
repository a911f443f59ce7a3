"""Delete checkpoints and TensorBoard files: `python -m determined_lite.exec.gc_checkpoints --help`."""

import contextlib
import logging
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from determined_lite import errors, storage, tensorboard
from determined_lite._internal.backends.master.storage import mount_of
from determined_lite._internal.checkpoint import delete
from determined_lite._internal.checkpoint.catalog import Catalog
from determined_lite._internal.schedulers import determined
from determined_lite._internal.schedulers.determined import describe_task
from determined_lite._internal.storage import locate, paths
from determined_lite._internal.util import secrets
from determined_lite.constants import LOG_FORMAT
from determined_lite.exec import _gc_arguments

__all__ = ["DeletionFailed", "delete_checkpoints", "delete_tensorboards", "main"]

logger = logging.getLogger("determined_lite.exec.gc_checkpoints")

Survivors = dict[str, dict[str, int]]


class DeletionFailed(errors.StorageError):
    """Some checkpoints could not be deleted.

    Attributes:
        survivors: The result for the other checkpoints.
    """

    survivors: Survivors


def delete_checkpoints(
    manager: storage.StorageManager,
    to_delete: Sequence[str | Mapping[str, Any]],
    globs: Sequence[str] | bool | None = None,
    dry_run: bool = False,
) -> Survivors:
    """Delete checkpoints, update their runs' records, and return the paths and sizes left of each.

    Without `globs` whole checkpoints go, and with an empty list nothing does. One that is already
    gone is no error. A dry run only logs, and returns nothing. Every checkpoint is tried before
    `DeletionFailed` is raised.
    """
    if isinstance(globs, bool):  # older releases of Determined have dry_run in this place
        globs, dry_run = None, globs or dry_run
    ids = _gc_arguments.checked_ids(to_delete)
    patterns = [paths.EVERYTHING] if globs is None else paths.check_globs(globs)
    catalog = Catalog(locate.open_store(manager))
    survivors: Survivors = {}
    failed, freed = [], 0
    for storage_id in ids:
        try:
            before = {key[len(storage_id) + 1 :]: size for key, size in catalog.store.list(storage_id)}
            left = paths.survivors(before, patterns)
            if patterns and dry_run:
                delete.check_deletable(catalog, storage_id)
            elif patterns:
                left = _delete(catalog, storage_id, patterns)
        except (errors.Error, ValueError) as error:
            logger.error("Cannot delete checkpoint %s: %s", storage_id, error)
            failed.append(storage_id)
            continue
        size = sum(before.values()) - sum(left.values())
        freed += size
        if not before:
            logger.info("Checkpoint %s is already gone", storage_id)
        else:
            verb = "Would delete" if dry_run else "Deleted"
            logger.info(
                "%s %s checkpoint %s: %s bytes", verb, "from" if left else "all of", storage_id, f"{size:,}"
            )
        if not dry_run:
            survivors[storage_id] = left
    logger.info("%s %s bytes of checkpoints", "Would free" if dry_run else "Freed", f"{freed:,}")
    if failed:
        failure = DeletionFailed(
            f"{len(failed)} of {len(ids)} checkpoints were not deleted: {', '.join(failed)}"
        )
        failure.survivors = survivors
        raise failure
    return survivors


def _delete(catalog: Catalog, storage_id: str, patterns: Sequence[str]) -> dict[str, int]:
    try:
        if paths.EVERYTHING not in patterns:
            return delete.trim(catalog, storage_id, patterns)
        delete.delete_by_id(catalog, storage_id, any_folder=True)
    except errors.CheckpointNotFound:
        catalog.store.delete_tree(storage_id)  # an empty folder or an unfinished upload may be left
    return {}


def delete_tensorboards(manager: tensorboard.TensorboardManager, dry_run: bool = False) -> None:
    """Delete the stored TensorBoard files of the manager's experiment or trial."""
    size = sum(item.size for item in manager._store.list(manager.sync_path.as_posix()))
    if not dry_run:
        manager.delete()
    verb = "Would free" if dry_run else "Freed"
    logger.info("%s %s bytes of TensorBoard files in %s", verb, f"{size:,}", manager.sync_path)


def _mount(config: object, task: determined.Task | None) -> str | None:
    return None if task is None or not isinstance(config, Mapping) else mount_of(config, task)


def _tell_master(task: determined.Task, survivors: Survivors) -> None:
    from determined_lite._internal.backends.master.registry import report_survivors
    from determined_lite._internal.backends.master.session import Session

    with contextlib.closing(Session(describe_task(task))) as session:
        report_survivors(session, survivors)


def main(argv: Sequence[str] | None = None) -> None:
    """Run the command. It exits with 2 for bad input, having deleted nothing, and 1 if a deletion failed."""
    parser = _gc_arguments.make_parser()
    try:
        arguments = _gc_arguments.check(parser.parse_args(argv))
        task = determined.find_task()
        mount = _mount(arguments.storage_config, task)
        manager = storage.build(arguments.storage_config, mount)
        events = arguments.tensorboards and tensorboard.build(
            *arguments.tensorboards, None, arguments.storage_config, mount
        )
    except (ValueError, TypeError, errors.Error) as error:
        parser.error(str(error))

    # Set only our logger's level, because at DEBUG the cloud clients would log credentials.
    logging.basicConfig(format=LOG_FORMAT)
    logger.setLevel(arguments.log_level)
    logger.info("Storage: %s", secrets.mask(arguments.storage_config))
    if (store := manager._store).root_is_missing():
        parser.error(f"{store.url} is not a folder. Check the storage config, and that it is mounted.")

    succeeded = True
    try:
        survivors = delete_checkpoints(manager, arguments.ids, arguments.globs, arguments.dry_run)
    except errors.Error as error:
        logger.error("%s", error)
        survivors = error.survivors if isinstance(error, DeletionFailed) else {}
        succeeded = False
    try:
        if task is not None and arguments.ids:
            _tell_master(task, survivors)
    except errors.Error as error:
        logger.error("The master has not been told what was deleted, so run this again. %s", error)
        succeeded = False
    try:
        if events:
            delete_tensorboards(events, arguments.dry_run)
    except errors.Error as error:
        logger.error("Cannot delete the TensorBoard files: %s", error)
        succeeded = False
    if not succeeded:
        sys.exit(1)


if __name__ == "__main__":
    main()
