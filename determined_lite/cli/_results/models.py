"""`det-lite models`."""

import logging
import time
from typing import Annotated, Any

import typer

from determined_lite._internal.checkpoint import names
from determined_lite._internal.checkpoint.catalog import Catalog
from determined_lite._internal.query import models as registry
from determined_lite._internal.record.ids import id_of
from determined_lite._internal.record.models.model_log import ModelLog, split_version
from determined_lite._internal.record.models.state import Version
from determined_lite._internal.record.runs import lookup
from determined_lite._internal.storage.locate import open_store
from determined_lite._internal.storage.store import ObjectStore
from determined_lite.cli import _options, _text

logger = logging.getLogger(__name__)

# Each action, with the number of words that follow it.
_ACTIONS = {"list": 0, "show": 1, "register": 2, "remove": 1}


def _complete(ctx: typer.Context, incomplete: str) -> list[str]:
    return [] if ctx.params.get("words") else [word for word in _ACTIONS if word.startswith(incomplete)]


def models(
    words: Annotated[
        list[str] | None,
        typer.Argument(metavar="[ACTION ...]", autocompletion=_complete, show_default=False),
    ] = None,
    storage: _options.Storage = None,
    as_json: _options.Json = False,
    notes: Annotated[str | None, typer.Option(metavar="TEXT", help="register: the version's notes.")] = None,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="remove: do not ask.")] = False,
) -> None:
    """List the registered models, show one, or register or remove a version.

    \b
      det-lite models [list]
      det-lite models show NAME[:VERSION]
      det-lite models register NAME CHECKPOINT
      det-lite models remove NAME[:VERSION]

    A version's checkpoint is never deleted, and NAME:VERSION or NAME:latest names it in any command.
    """
    action, *rest = words or ["list"]
    if _ACTIONS.get(action) != len(rest):
        raise ValueError("Give list, show NAME[:VERSION], register NAME CHECKPOINT or remove NAME[:VERSION].")
    for flag, given, owner in (("--notes", notes is not None, "register"), ("--yes", yes, "remove")):
        if given and action != owner:
            raise ValueError(f"{flag} belongs to `det-lite models {owner}`.")
    store = open_store(storage)
    if action == "list":
        _list(store, as_json)
    elif action == "show":
        _show(*names.split_url(store, rest[0]), as_json)
    elif action == "register":
        _register(store, rest[0], rest[1], notes or "", as_json)
    else:
        _remove(*names.split_url(store, rest[0]), yes, as_json)


def _described(log: ModelLog) -> dict[str, Any]:
    state = log.state
    return {
        "name": log.name,
        "id": id_of(log.name),
        "description": state.about.get("description", ""),
        "labels": state.about.get("labels", []),
        "metadata": state.about.get("metadata", {}),
        "archived": state.about.get("archived", False),
        "created": _text.iso_time(state.created or 0),
        "updated": _text.iso_time(state.updated),
        "latest": max(state.versions, default=None),
    }


def _described_version(log: ModelLog, version: Version) -> dict[str, Any]:
    try:
        commit = Catalog(log.store).log(version["run"]).state.checkpoints.get(version["uuid"])
    except lookup.UNREADABLE as error:
        logger.warning("%s", error)
        commit = None
    return {
        "model": log.name,
        "version": version["version"],
        "url": names.url(log.store, f"{log.name}:{version['version']}"),
        "name": version["about"].get("name", ""),
        "notes": version["about"].get("notes", ""),
        "time": _text.iso_time(version["time"]),
        "uuid": version["uuid"],
        "run": version["run"],
        "steps_completed": commit and commit.step,
        "size": commit and commit.size,
        "validation": commit.validation if commit else {},
    }


def _list(store: ObjectStore, as_json: bool) -> None:
    logs = registry.list_models(store)
    if as_json:
        _text.write_json([{**_described(log), "versions": len(log.state.versions)} for log in logs])
    elif not logs:
        logger.info("There are no models in %s. `det-lite models register` makes one.", store.url)
    else:
        rows = (
            (
                log.name + " (archived)" * log.state.about.get("archived", False),
                len(log.state.versions),
                max(log.state.versions, default=""),
                _text.duration(time.time() - log.state.updated),
                ", ".join(log.state.about.get("labels", ())),
                log.state.about.get("description", "").partition("\n")[0],
            )
            for log in logs
        )
        headings = ("MODEL", "VERSIONS", "LATEST", "UPDATED", "LABELS", "DESCRIPTION")
        _text.write(_text.table(headings, rows, right=(1, 2, 3)))


def _show(store: ObjectStore, typed: str, as_json: bool) -> None:
    named = split_version(typed)
    log = registry.open_model(store, named[0] if named else typed)
    stored = [log.version(named[1])] if named else list(log.state.versions.values())
    model, versions = _described(log), lookup.for_each(store, lambda it: _described_version(log, it), stored)
    if as_json:
        _text.write_json(versions[0] if named else {**model, "versions": versions})
        return
    pairs = [
        ("Model", log.name + ", archived" * model["archived"]),
        ("Id", model["id"]),
        ("Description", model["description"]),
        ("Labels", ", ".join(model["labels"])),
        ("Metadata", model["metadata"] and _text.to_json(model["metadata"])),
    ]
    rows = [
        (
            it["version"],
            it["uuid"][: names.SHORT_ID],
            it["run"],
            it["steps_completed"],
            " ".join(f"{metric}={_text.shown(value)}" for metric, value in it["validation"].items()),
            ": ".join(filter(None, (it["name"], it["notes"]))),
        )
        for it in versions
    ]
    table = _text.table(("VERSION", "CHECKPOINT", "RUN", "STEP", "SCORE", "NOTES"), rows, right=(0, 3))
    _text.write([*_text.table((), [pair for pair in pairs if pair[1]]), *(["", *table] if rows else [])])


def _register(store: ObjectStore, name: str, checkpoint: str, notes: str, as_json: bool) -> None:
    store, name = names.split_url(store, name)
    home, manifest = names.locate(Catalog(store), checkpoint, prefer="state", whole=False)
    registry.check_same_storage(store, home)
    number = registry.register(store, name, manifest.uuid, notes)
    if as_json:
        _show(store, f"{name}:{number}", as_json)
    else:
        _text.write([_text.plain(f"Registered checkpoint {manifest.uuid} as {name}:{number}.")])


def _remove(store: ObjectStore, typed: str, yes: bool, as_json: bool) -> None:
    name, number = split_version(typed) or (typed, None)
    if number is None and name != typed:  # A repeated command would remove one version after another.
        raise ValueError(f"Give the version's number. `det-lite models show {typed}` has it.")
    log = ModelLog(store, name)
    if not log.state.releasing:  # Otherwise this may finish an interrupted removal.
        log.check_exists()
        if number is not None:
            log.version(number)
    numbers = list(log.state.versions) if number is None else [number]
    what = f"model {name}, with {_text.counted(len(numbers), 'version')}" if number is None else typed
    is_removed = yes or (not as_json and _text.is_confirmed(_text.plain(f"Remove {what}?")))
    if is_removed and number is not None:
        log.remove_version(number)
    elif is_removed:
        log.remove()
    if as_json:
        _text.write_json({"model": name, "versions": numbers, "removed": is_removed})
    elif is_removed:
        _text.write([_text.plain(f"Removed {what}. Checkpoints stay until retention or gc deletes them.")])
    if not is_removed:
        logger.info("Nothing was removed. --yes removes without asking.")
        raise typer.Exit(1)
