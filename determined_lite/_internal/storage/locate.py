"""From what users write for `checkpoint_storage` to a store."""

import contextlib
import json
import os
import re
import urllib.parse
from collections.abc import Mapping
from typing import Any

import appdirs

from determined_lite._internal.storage.store import ObjectStore
from determined_lite._internal.storage.stores.filesystem import FilesystemStore
from determined_lite._internal.util import hydra_job, secrets

_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]*):(/+)(.*)", re.DOTALL)
_BUCKET_TYPES = {"s3": "s3", "gs": "gcs", "az": "azure"}

# For each type, its required key and then its optional ones.
KEYS = {
    "shared_fs": ("host_path", "storage_path", "checkpoint_path", "tensorboard_path"),
    "directory": ("container_path",),
    "s3": ("bucket", "prefix", "access_key", "secret_key", "endpoint_url"),
    "gcs": ("bucket", "prefix"),
    "azure": ("container", "connection_string", "account_url", "credential"),
}
# Determined's configs carry these, and they do not say where checkpoints are.
_IGNORED_KEYS = {
    "type",
    "base_path",
    "checkpoint_path",
    "container_path",
    "propagation",
    "save_experiment_best",
    "save_trial_best",
    "save_trial_latest",
    "tensorboard_path",
}


class BadConfig(ValueError, TypeError):
    """Determined raises one or the other for these mistakes, depending on the call and the release."""


def default_folder() -> str:
    return appdirs.user_data_dir("determined")


def open_store(location: Any = None) -> ObjectStore:
    """The store for a path, URL, config (a dict, or JSON text) or StorageManager. It makes no request.

    None means `DET_LITE_STORAGE`, else the user data folder.
    """
    if location is None:
        location = os.environ.get("DET_LITE_STORAGE") or default_folder()
    if isinstance(location, ObjectStore):
        return location
    if isinstance(location, str | os.PathLike):
        return open_config(parse_location(os.fsdecode(location)), None)
    if isinstance(location, Mapping):
        return open_config(location, None)
    store = getattr(location, "_store", None)
    if isinstance(store, ObjectStore):
        return store
    if hasattr(location, "store_path"):
        raise TypeError(
            f"{type(location).__name__} is a storage manager of your own, in which a run cannot keep its "
            "record. Give a path, URL or config, or derive from one of determined_lite.storage's managers."
        )
    raise TypeError(
        f"Storage must be a path, URL, config dict or StorageManager, not {type(location).__name__}."
    )


def location_text(location: Any = None) -> str:
    """Text for `DET_LITE_STORAGE` that opens the same storage in another process and working folder.

    It is a path or URL where that says it all, and else JSON, **with any secrets of the config**.
    """
    store = open_store(location)
    config = {key: value for key, value in {**store.config, "temp_dir": store.temp_dir}.items() if value}
    with contextlib.suppress(ValueError):
        if config.items() <= parse_location(store.url).items():
            return store.url
    return json.dumps(config)


def parse_location(text: str) -> dict[str, Any]:
    """The config that a path, URL or JSON text stands for."""
    if not text.strip():
        raise ValueError("The storage location is empty. Give a folder, or an s3://, gs:// or az:// URL.")
    if text.lstrip().startswith("{"):
        try:
            return dict(json.loads(text))
        except json.JSONDecodeError as error:
            raise ValueError(f"The storage location starts like JSON, but is not: {error}") from None
    url = _URL.fullmatch(text.strip())
    if url is None:
        return {"type": "directory", "container_path": text}
    scheme, slashes, rest = url[1].lower(), url[2], url[3]
    shown = secrets.mask_text(text)
    if scheme == "file":
        if len(slashes) == 2 and not rest.startswith("localhost/"):
            raise ValueError(
                f"{shown!r} names a host. For an absolute path, write three slashes: file:///{rest}"
            )
        if "#" in rest:
            raise ValueError(
                f"{shown!r} names a run or a checkpoint. Its storage is the part before the #. "
                "Write a # in a folder's name as %23."
            )
        path = rest.removeprefix("localhost/") if len(slashes) == 2 else rest
        return {"type": "directory", "container_path": f"/{urllib.parse.unquote(path)}"}
    if scheme not in _BUCKET_TYPES:
        raise ValueError(
            f"Unknown storage scheme in {shown!r}. Use s3://, gs://, az://, file:// or a plain path."
        )
    bucket, _, prefix = rest.partition("/")
    if len(slashes) != 2 or not bucket:
        raise ValueError(
            f"{shown!r} is not of the form {scheme}://bucket/prefix. Give it as a string, not a Path."
        )
    if "?" in rest or "#" in rest or "@" in bucket:
        raise ValueError(
            f"{shown!r} has more than a bucket and a prefix. Put other settings in a config dict."
        )
    if scheme == "az":
        return {"type": "azure", "container": rest.rstrip("/")}
    return {"type": _BUCKET_TYPES[scheme], "bucket": bucket, "prefix": prefix}


def check_config(config: Mapping[str, Any]) -> tuple[str, dict[str, str]]:
    """The type of a Determined storage config, and the settings that matter, as strings."""
    if not isinstance(config, Mapping):
        raise BadConfig(f"A storage config must be a dict, not {type(config).__name__}.")
    kinds = ", ".join(KEYS)
    if "type" not in config:
        raise BadConfig(f"Missing 'type' parameter in the storage config. Give one of {kinds}.")
    kind = config["type"]
    if not isinstance(kind, str):
        raise BadConfig(f"The 'type' of a storage config must be a string: one of {kinds}.")
    if kind not in KEYS:
        raise BadConfig(f"Unknown storage type: {kind}. Give one of {kinds}.")
    keys = (*KEYS[kind], "temp_dir")
    settings = {}
    for key, value in config.items():
        if key not in keys and key not in _IGNORED_KEYS:
            raise BadConfig(f"Unknown key {key!r} in the {kind} storage config. It takes {', '.join(keys)}.")
        if key in keys and value is not None:
            if not isinstance(value, str | os.PathLike):
                raise BadConfig(f"{key!r} in the {kind} storage config must be a string or a path.")
            settings[key] = os.fsdecode(value)
    if not settings.get(keys[0], "").strip():
        raise BadConfig(f"The {kind} storage config needs {keys[0]!r}, and it must not be empty.")
    if settings.get("temp_dir"):
        settings["temp_dir"] = os.path.abspath(os.path.expanduser(settings["temp_dir"]))
    return kind, settings


def shared_fs_folder(settings: Mapping[str, str], container_path: str | os.PathLike[str] | None) -> str:
    """Where a `shared_fs` config's checkpoints are: under `host_path`, or under its mount point."""
    host_path = settings["host_path"]
    if not os.path.isabs(host_path):
        raise ValueError(f"host_path must be an absolute path, not {host_path!r}.")
    inner = settings.get(
        "storage_path", settings.get("tensorboard_path", settings.get("checkpoint_path", ""))
    )
    relative = os.path.relpath(os.path.join(host_path, inner), host_path)
    if relative.split(os.sep)[0] == os.pardir:
        raise ValueError(f"storage_path {inner!r} must be a subdirectory of host_path {host_path!r}.")
    return os.path.normpath(os.path.join(container_path or host_path, relative))


def open_config(config: Mapping[str, Any], container_path: str | os.PathLike[str] | None) -> ObjectStore:
    """The store for a Determined config. `container_path` is where a cluster mounts `host_path`."""
    kind, settings = check_config(config)
    if kind == "shared_fs":
        return FilesystemStore(shared_fs_folder(settings, container_path), settings.get("temp_dir"))
    if kind == "directory":
        return FilesystemStore(hydra_job.lasting_path(settings["container_path"]), settings.get("temp_dir"))
    if kind == "s3":
        from determined_lite._internal.storage.stores.s3 import S3Store

        return S3Store(**settings)
    if kind == "gcs":
        from determined_lite._internal.storage.stores.gcs import GCSStore

        return GCSStore(**settings)
    from determined_lite._internal.storage.stores.azure import AzureStore

    return AzureStore(**settings)
