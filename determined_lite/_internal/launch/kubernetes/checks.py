"""Checks on a finished Job manifest. They come last, because a patch can add volumes and variables."""

import pathlib
import posixpath
import urllib.parse
from collections.abc import Mapping
from typing import Any

from determined_lite._internal.launch.container_command import reveals_secret
from determined_lite._internal.launch.kubernetes.settings import Manifest, check_variable
from determined_lite._internal.schedulers.rank_layout import is_loopback
from determined_lite._internal.storage.locate import check_config, shared_fs_folder
from determined_lite._internal.util import secrets

# These kinds of volume end with their pod, or cannot be written.
_UNFIT_VOLUMES = {"emptyDir", "ephemeral", "configMap", "secret", "downwardAPI", "projected", "image"}
_WAY_OUT = "Give --storage an s3://, gs:// or az:// URL, or a folder under the /PATH of a --mount."


def check_job(job: Manifest, main: str, storage: Mapping[str, Any] | None) -> None:
    """`main` is the name of the container that runs the supervisor."""
    pod = job["spec"]["template"]["spec"]
    if storage is None:
        raise ValueError(f"No storage is set, so checkpoints would vanish with the pod. {_WAY_OUT}")
    if secrets.mask(storage) != storage:
        raise ValueError("The storage config holds credentials. Leave them out, and pass them with --secret.")
    for container in (*pod["containers"], *pod.get("initContainers", ())):
        if "image" not in container:
            raise ValueError(
                f"The patch adds a container {container.get('name')!r} with no image. "
                f"To change the one that trains, name it {main}."
            )
        _check_for_secrets(container)
        if container["name"] == main:
            _check_storage(storage, container, pod.get("volumes", []))


def _check_for_secrets(container: Manifest) -> None:
    for variable in container.get("env", ()):
        check_variable(str(variable.get("name")), str(variable.get("value", "")))
    words = list(map(str, (*container.get("command", ()), *container.get("args", ()))))
    if any(map(reveals_secret, words, secrets.mask_arguments(words))):
        raise ValueError(
            f"An argument of the container {container['name']!r} looks like a secret, and all who see the "
            "Job could read it. Pass it in a variable that comes from a Secret."
        )


def _check_storage(storage: Mapping[str, Any], container: Manifest, volumes: list[Manifest]) -> None:
    kind, config = check_config(storage)
    if is_loopback(urllib.parse.urlsplit(config.get("endpoint_url", "")).hostname or ""):
        raise ValueError("The storage's endpoint_url is on this machine's loopback, which pods cannot reach.")
    if kind not in ("directory", "shared_fs"):
        return
    path = config["container_path"] if kind == "directory" else shared_fs_folder(config, None)
    if not path.startswith("~"):
        path = posixpath.normpath(posixpath.join(container.get("workingDir", ""), path))
    folder = pathlib.PurePosixPath(path)
    around = [it for it in container.get("volumeMounts", ()) if folder.is_relative_to(it["mountPath"])]
    mount: Manifest = max(around, key=lambda mount: len(mount["mountPath"]), default={})
    volume = next((volume for volume in volumes if volume["name"] == mount.get("name")), None)
    if volume is None or _UNFIT_VOLUMES & volume.keys() or any(map(_is_read_only, (mount, *volume.values()))):
        raise ValueError(
            f"The storage {path} is neither a bucket nor on a writable volume that outlasts a pod. {_WAY_OUT}"
        )


def _is_read_only(part: object) -> bool:
    return isinstance(part, dict) and bool(part.get("readOnly"))
