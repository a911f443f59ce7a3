"""Refuses, at start-up, a storage that the job's next start is known not to find."""

import os
import pathlib

from determined_lite import errors
from determined_lite._internal.backends.base import Options
from determined_lite._internal.schedulers import beaker, kubernetes, slurm
from determined_lite._internal.storage.store import ObjectStore
from determined_lite._internal.util import hydra_job

_IN_MEMORY = ("tmpfs", "ramfs")
_ON_ONE_MACHINE = (*_IN_MEMORY, "overlay", "btrfs", "ext2", "ext3", "ext4", "f2fs", "xfs", "zfs")


class TemporaryStorage(errors.Error):
    """Starting again would be refused in the same way."""


def check_storage_lasts(options: Options, store: ObjectStore) -> None:
    if (folder := store.local_root) is None:
        return
    if hydra_job.is_timestamped(folder) and options.resume != "never":
        raise TemporaryStorage(
            f"The storage {folder} lies in Hydra's timestamped output folder, where the next start would not "
            'find this run. Give a path outside it, or pass resume="never" if the run need not continue.'
        )
    if kubernetes.job_uid() and _is_in_container(folder):
        raise TemporaryStorage(
            f"The storage {folder} is on no volume, so it vanishes with this pod. "
            "Give --storage a bucket, or a folder on a volume."
        )
    if options.storage is None:
        check_default_lasts(store)


def check_default_lasts(store: ObjectStore) -> None:
    """Check a store that was opened without a location."""
    folder = None if os.environ.get("DET_LITE_STORAGE") else store.local_root
    if folder and (cause := _why_lost(folder)):
        raise TemporaryStorage(
            f"No storage is set, and the default folder {folder} {cause}. Set checkpoint_storage= or "
            "DET_LITE_STORAGE to a shared folder or a bucket."
        )


def _why_lost(folder: pathlib.Path) -> str | None:
    if slurm.job_id():
        # Where jobs run on the machine that submits them, its own disk lasts.
        if _filesystem(folder) in (_ON_ONE_MACHINE if slurm.was_submitted_elsewhere() else _IN_MEMORY):
            return "is local to this node, so a requeued job would not find its checkpoints"
    elif beaker.task_id() and not beaker.in_session() and _filesystem(folder) in (*_ON_ONE_MACHINE, None):
        return "vanishes with this Beaker job's container"
    elif kubernetes.current_pod() and _is_in_container(folder):
        return "vanishes with this pod"
    return None


def _is_in_container(folder: pathlib.Path) -> bool:
    return _mount(folder)[0] in ("/", None)


def _filesystem(folder: pathlib.Path) -> str | None:
    return _mount(folder)[1]


def _mount(folder: pathlib.Path) -> tuple[str | None, str | None]:
    """The mount point that holds the folder, and the type of its filesystem."""
    import psutil

    path = folder.resolve()
    types = {mount.mountpoint: mount.fstype for mount in psutil.disk_partitions(all=True)}
    places = map(str, (path, *path.parents))
    return next(((place, types[place]) for place in places if place in types), (None, None))
