"""The arguments of `gc_checkpoints`, from flags, variables and JSON files."""

import argparse
import json
import os
import pathlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from determined_lite._internal.storage import paths
from determined_lite._internal.storage.store import check_name
from determined_lite.constants import VERSION

_LOG_LEVELS = ("DEBUG", "INFO", "WARNING", "ERROR")
_LARGEST_FILE = 64 << 20


class Arguments(NamedTuple):
    storage_config: Any
    ids: list[str]
    globs: list[str] | None
    tensorboards: tuple[str, str] | None  # the cluster's and the experiment's ids
    dry_run: bool
    log_level: str


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m determined_lite.exec.gc_checkpoints",
        description="Delete checkpoints, or some of their files, and TensorBoard files.",
        allow_abbrev=False,
    )

    def add(flag: str, variable: str, meaning: str, **options: Any) -> None:
        options.setdefault("default", os.environ.get(variable) or None)
        parser.add_argument(flag, help=f"{meaning} (default: {variable})", **options)

    parser.add_argument("--version", action="version", version=f"determined_lite {VERSION}")
    add("--storage-config", "DET_STORAGE_CONFIG", "JSON file with a checkpoint_storage config")
    add("--delete", "DET_DELETE", "JSON file that lists checkpoint ids, or the ids with commas between")
    add("--globs", "DET_GLOB", "JSON file with a list of globs; without it, whole checkpoints go")
    add(
        "--delete-tensorboards",
        "DET_DELETE_TENSORBOARDS",
        "delete an experiment's TensorBoard files",
        action="store_true",
        default=False,
    )
    parser.add_argument("--experiment-id", help="the experiment whose TensorBoard files go")
    add(
        "--dry-run", "DET_DRY_RUN", "delete nothing", action="store_true", default="DET_DRY_RUN" in os.environ
    )
    add("--log-level", "DET_LOG_LEVEL", ", ".join(_LOG_LEVELS))
    return parser


def check(given: argparse.Namespace) -> Arguments:
    """Raises `ValueError` or `TypeError` for anything wrong, so that nothing is deleted on bad input."""
    level = (given.log_level or "INFO").upper()
    if level not in _LOG_LEVELS:
        raise ValueError(f"the log level must be one of {', '.join(_LOG_LEVELS)}, not {given.log_level!r}")
    if given.storage_config is None:
        raise ValueError("give --storage-config, a JSON file that says where the checkpoints are")
    tensorboards = None
    if given.delete_tensorboards or _is_true("DET_DELETE_TENSORBOARDS"):
        if given.experiment_id is None:
            raise ValueError("--delete-tensorboards needs --experiment-id")
        if not (cluster := os.environ.get("DET_CLUSTER_ID")):
            raise ValueError(
                "--delete-tensorboards needs DET_CLUSTER_ID; for runs with no master it is 'local'"
            )
        tensorboards = (check_name(cluster, "cluster id"), check_name(given.experiment_id, "experiment id"))
    return Arguments(
        storage_config=_read_json("--storage-config", given.storage_config),
        ids=_read_ids(given.delete),
        globs=None if given.globs is None else paths.check_globs(_read_json("--globs", given.globs)),
        tensorboards=tensorboards,
        dry_run=given.dry_run,
        log_level=level,
    )


def checked_ids(listing: object) -> list[str]:
    """The ids in a list of strings or of `{"uuid": ...}`, bare or under the key "checkpoints"."""
    if isinstance(listing, Mapping):
        listing = listing.get("checkpoints")
    if isinstance(listing, str) or not isinstance(listing, Sequence):
        raise TypeError(
            'the checkpoints to delete must be ["id", ...] or {"checkpoints": [{"uuid": "id"}, ...]}'
        )
    ids = (item.get("uuid") if isinstance(item, Mapping) else item for item in listing)
    return list(dict.fromkeys(check_name(item, "checkpoint id") for item in ids))


def _read_ids(argument: str | None) -> list[str]:
    if not argument:
        return []
    # A mistyped file name must not pass for an id that is already gone.
    if os.path.isfile(argument) or "/" in argument or argument.lower().endswith(".json"):
        return checked_ids(_read_json("--delete", argument))
    if argument.lstrip().startswith(("{", "[")):
        raise ValueError(
            "--delete takes the path of a JSON file, or ids with commas between, not JSON itself"
        )
    return checked_ids([item.strip() for item in argument.split(",")])


def _read_json(flag: str, path: str) -> Any:
    if path.lstrip().startswith(("{", "[")):  # The message omits the text, which may hold secrets.
        raise ValueError(f"{flag} takes the path of a JSON file, not JSON itself")
    try:
        with pathlib.Path(path).open("rb") as file:
            data = file.read(_LARGEST_FILE + 1)
        if len(data) > _LARGEST_FILE:
            raise ValueError(f"it is larger than {_LARGEST_FILE >> 20} MiB")
        # Given bytes, json tells UTF-8 from UTF-16 and skips a byte-order mark.
        return json.loads(data, object_pairs_hook=_without_repeats)
    except OSError as error:
        raise ValueError(f"cannot read {path}, given for {flag}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ValueError(f"{path}, given for {flag}, is in an unknown encoding; save it as UTF-8") from None
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path}, given for {flag}, is not valid JSON: {error}") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(pairs)
    if len(result) != len(pairs):
        keys = [key for key, _ in pairs]
        raise ValueError(f"the key {next(key for key in keys if keys.count(key) > 1)!r} appears twice")
    return result


def _is_true(variable: str) -> bool:
    text = os.environ.get(variable, "").strip().lower()
    if text not in ("", "0", "false", "no", "off", "1", "true", "yes", "on"):
        raise ValueError(f"{variable} must be true or false, not {text!r}")
    return text in ("1", "true", "yes", "on")
