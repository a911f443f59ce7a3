"""`det-lite checkpoints`."""

import logging
import os
import pathlib
import time
from typing import Annotated, Any

import typer

from determined_lite import errors
from determined_lite._internal.checkpoint.catalog import Catalog
from determined_lite._internal.checkpoint.names import find_run, locate
from determined_lite._internal.query import annotations
from determined_lite._internal.record.log.run_state import Commit
from determined_lite._internal.record.manifest import Manifest
from determined_lite._internal.record.runs import lookup
from determined_lite._internal.storage import transfer
from determined_lite._internal.storage.locate import open_store
from determined_lite._internal.storage.store import ObjectStore
from determined_lite.cli import _naming, _options, _text

logger = logging.getLogger(__name__)

_ACTIONS = ("download", "export", "verify", "pin", "unpin")
_SHORT_ID = 8


def _complete(ctx: typer.Context, incomplete: str) -> list[str]:
    actions = [] if ctx.params.get("words") else [word for word in _ACTIONS if word.startswith(incomplete)]
    return actions + _naming.complete_run(ctx, incomplete)


def checkpoints(
    words: Annotated[
        list[str],
        typer.Argument(metavar="RUN | ACTION CHECKPOINT", autocompletion=_complete, show_default=False),
    ],
    storage: _options.Storage = None,
    as_json: _options.Json = False,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="download, export: replace files that are in the way.")
    ] = False,
    include: Annotated[
        list[str] | None,
        typer.Option(
            metavar="PATTERN", help="download: only these files or folders, as in '*.json'. Repeatable."
        ),
    ] = None,
    entry: Annotated[
        str | None, typer.Option(metavar="NAME", help="export: the entry of the saved state. Default: model.")
    ] = None,
    reason: Annotated[str | None, typer.Option(metavar="TEXT", help="pin: a note of why.")] = None,
    every_pin: Annotated[
        bool, typer.Option("--all", help="unpin: also the pins of warm starts and the like.")
    ] = False,
) -> None:
    """List a run's checkpoints, or download, export, verify, pin or unpin one.

    \b
      det-lite checkpoints RUN
      det-lite checkpoints download CHECKPOINT [FOLDER]
      det-lite checkpoints export CHECKPOINT FOLDER
      det-lite checkpoints verify CHECKPOINT
      det-lite checkpoints pin CHECKPOINT
      det-lite checkpoints unpin CHECKPOINT

    CHECKPOINT is an id, its unique start, RUN@STEP, RUN@latest, RUN@best, MODEL:VERSION or a URL.
    """
    action = words[0] if len(words) > 1 else None
    if action not in (None, *_ACTIONS) or len(words) > (3 if action in ("download", "export") else 2):
        raise ValueError(
            f"Give one run to list its checkpoints, or one of {', '.join(_ACTIONS)} and then one checkpoint. "
            "`det-lite gc` deletes checkpoints."
        )
    for flag, given, owner in (
        ("--overwrite", overwrite and action != "export", "download"),
        ("--include", include, "download"),
        ("--entry", entry is not None, "export"),
        ("--reason", reason is not None, "pin"),
        ("--all", every_pin, "unpin"),
    ):
        if given and action != owner:
            raise ValueError(f"{flag} belongs to `det-lite checkpoints {owner} CHECKPOINT`.")
    store = open_store(storage)
    if action is None:
        _list(store, words[0], as_json)
        return
    if action == "export":
        _export(store, words[1:], entry or "model", overwrite, as_json)
        return
    store, manifest = locate(Catalog(store), words[1], whole=False)
    if action == "download":
        manifest = manifest._replace(files=transfer.select(manifest.files, include or None))
        facts, line = _download(store, manifest, pathlib.Path(*words[2:] or [manifest.uuid]), overwrite)
    elif action == "verify":
        transfer.verify(store, manifest.uuid, manifest.files)
        facts, line = _contents(manifest)
        line = f"Checkpoint {manifest.uuid} has {line}."
    else:
        facts, line = _change_pins(store, manifest, action, reason, every_pin)
    _text.write([_text.to_json({"uuid": manifest.uuid, **facts}) if as_json else _text.plain(line)])


def _list(store: ObjectStore, typed: str, as_json: bool) -> None:
    try:
        name, log = find_run(store, typed, half_removed=True)
    except errors.RunNotFound:
        if typed in _ACTIONS:
            raise ValueError(f"Say which checkpoint: det-lite checkpoints {typed} CHECKPOINT") from None
        raise
    commits = list(log.state.checkpoints.values())
    if as_json:
        _text.write_json([_described(commit) for commit in commits])
    elif not commits:
        logger.info("Run %r has no checkpoints.", name)
    else:
        now = time.time()
        clashes = len({commit.uuid[:_SHORT_ID] for commit in commits}) < len(commits)
        rows = (
            (
                commit.uuid if clashes else commit.uuid[:_SHORT_ID],
                commit.step,
                _text.size(commit.size),
                _text.duration(now - commit.time),
                commit.attempt,
                commit.kind
                + ", set aside" * commit.set_aside
                + ", unhealthy" * bool(commit.unhealthy)
                + ", damaged" * commit.damaged
                + ", partly deleted" * commit.partial,
                " ".join(f"{metric}={_text.shown(value)}" for metric, value in commit.validation.items()),
                "; ".join(commit.pins),
            )
            for commit in commits
        )
        headings = ("ID", "STEP", "SIZE", "AGE", "ATTEMPT", "KIND", "SCORE", "PINS")
        _text.write(_text.table(headings, rows, right=(1, 2, 3, 4)))


def _described(commit: Commit) -> dict[str, Any]:
    hidden = ("position", "step", "suspect", "good_step")
    fields = {name: value for name, value in commit._asdict().items() if name not in hidden}
    return {**fields, "steps_completed": commit.step, "time": _text.iso_time(commit.time)}


def _contents(manifest: Manifest) -> tuple[dict[str, Any], str]:
    files = [entry for entry in manifest.files if not entry.path.endswith("/")]
    size, verified = sum(entry.size for entry in files), all(entry.digest for entry in files)
    line = f"{_text.counted(len(files), 'file')}, {_text.size(size)}, "
    line += "verified" if verified else "with no checksums to verify them against"
    line += "; others were deleted on purpose" * manifest.partial
    return {"files": len(files), "size": size, "verified": verified, "partial": manifest.partial}, line


def _download(
    store: ObjectStore, manifest: Manifest, folder: pathlib.Path, overwrite: bool
) -> tuple[dict[str, Any], str]:
    paths = (folder / entry.path for entry in manifest.files if not entry.path.endswith("/"))
    if not overwrite and (taken := next(filter(os.path.lexists, paths), None)):
        raise errors.Error(f"{taken} exists. Choose another folder, or give --overwrite.")
    transfer.download(store, manifest.uuid, manifest.files, folder)
    facts, line = _contents(manifest)
    return {**facts, "folder": str(folder.absolute())}, f"Downloaded {manifest.uuid} to {folder}: {line}."


def _export(store: ObjectStore, words: list[str], entry: str, overwrite: bool, as_json: bool) -> None:
    from determined_lite._internal.query.results.export import export

    if len(words) < 2:
        raise ValueError("Say where to write: det-lite checkpoints export CHECKPOINT FOLDER")
    done = export(store, words[0], pathlib.Path(words[1]), entry, overwrite=overwrite)
    contents = f"{_text.counted(done.tensors, 'tensor')}, {_text.size(done.size)}"
    line = f"Exported {entry!r} at step {done.steps_completed} to {done.path}: {contents}."
    facts = {**done._asdict(), "path": str(done.path.absolute())}
    _text.write([_text.to_json(facts) if as_json else _text.plain(line)])


def _change_pins(
    store: ObjectStore, manifest: Manifest, action: str, reason: str | None, every_pin: bool
) -> tuple[dict[str, Any], str]:
    uuid = manifest.uuid
    if manifest.run is None:
        raise errors.Error(f"Checkpoint {uuid} belongs to no run, so it has no pins and no retention.")
    log = lookup.open_for_writing(store, manifest.run)

    if action == "pin":
        annotations.pin(log, uuid, reason)
    else:
        annotations.unpin(log, uuid, every_pin=every_pin)
    commit = log.state.checkpoints.get(uuid)
    pins, is_registered = (commit.pins, commit.model_versions) if commit else ((), [])
    line = f"Checkpoint {uuid} is pinned: {'; '.join(pins)}." if pins else f"Checkpoint {uuid} is not pinned."
    hint = " `det-lite models remove` removes a version." if is_registered else " --all removes that too."
    return {"pins": pins}, line + hint * bool(pins and action == "unpin")
