"""Finds the checkpoint to import among the files that another tool wrote, and its W&B id."""

import json
import logging
import os
import pathlib
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from determined_lite import errors
from determined_lite._internal.maintenance.foreign_files import Incomplete, check_whole, outline
from determined_lite._internal.record import trackers
from determined_lite._internal.storage import transfer
from determined_lite.constants import METADATA_FILE, RECORD_ROOT

logger = logging.getLogger(__name__)

_TRAINER_STATE = "trainer_state.json"
_STEP_FIELDS = {
    "state.json": "steps_completed",
    _TRAINER_STATE: "global_step",
    METADATA_FILE: "steps_completed",
}
_TRAINER_FOLDER = re.compile(r"checkpoint-\d+")
_ID_FILE = re.compile(r"\.?wandb[_-](run[_-])?id(\.txt)?", re.IGNORECASE)
_WANDB_FOLDER = re.compile(r"(?:offline-)?run-\d{8}_\d{6}-(.+)")


class Found(NamedTuple):
    path: pathlib.Path
    sources: dict[str, pathlib.Path]  # by their paths in the checkpoint
    step: int | None
    metadata: dict[str, Any]


def find_checkpoint(path: pathlib.Path) -> Found:
    """`path` itself, or the newest complete Lightning or Transformers checkpoint under it."""
    if not path.exists():
        raise ValueError(f"{path} does not exist. Give a checkpoint file, or a folder.")
    if (path / RECORD_ROOT).is_dir():
        raise ValueError(f"{path} is a storage of runs already. Give one checkpoint's folder inside it.")
    if path.is_dir() and path.suffix != ".ckpt":
        files = sorted(_lightning_files(path))
        folders = [item for item in path.iterdir() if _TRAINER_FOLDER.fullmatch(item.name) and item.is_dir()]
        if folders:
            ranked = sorted(folders, key=lambda item: int(item.name.partition("-")[2]), reverse=True)
            return _first_whole(path, ranked)
        if files and not any(
            _step_in(path / name, field) is not None for name, field in _STEP_FIELDS.items()
        ):
            return _first_whole(path, _newest_first(files))
    try:
        return _whole(path)
    except Incomplete as problem:
        raise errors.CheckpointCorrupt(f"{path} {problem}, so nothing was imported.") from None


def _lightning_files(root: pathlib.Path) -> Iterator[pathlib.Path]:
    for parent, folders, files in os.walk(root):
        # This folder is one of our stores, whose checkpoints belong to other runs.
        if RECORD_ROOT in folders:
            folders.clear()
            continue
        yield from (pathlib.Path(parent, name) for name in (*files, *folders) if name.endswith(".ckpt"))
        folders[:] = [
            name for name in folders if name not in ("wandb", ".git") and not name.endswith(".ckpt")
        ]


def _newest_first(files: list[pathlib.Path]) -> list[pathlib.Path]:
    ranks = {}
    for file in files:
        try:
            if file.is_dir():
                raise Incomplete("is sharded, and cannot be checked; to import it, name it")
            step, epoch, has_optimizer = outline(file)
            if step is None:
                raise Incomplete("has no global_step, so it is not Lightning's; to import it, name it")
        except Incomplete as problem:
            logger.warning("Passing over %s, which %s.", file, problem)
        else:
            ranks[file] = (has_optimizer, step, epoch, not file.name.startswith("last"), file.stat().st_mtime)
    ranked = sorted(ranks, key=ranks.__getitem__, reverse=True)
    for file in ranked:
        if ranks[file][1] > ranks[ranked[0]][1]:
            logger.warning("Passing over %s, which has only weights, and so cannot be resumed from.", file)
    return ranked


def _first_whole(root: pathlib.Path, candidates: list[pathlib.Path]) -> Found:
    for candidate in candidates:
        try:
            if candidate.is_dir() and _step_in(candidate / _TRAINER_STATE, "global_step") is None:
                raise Incomplete(f"lacks a whole {_TRAINER_STATE}")  # The trainer writes that last.
            return _whole(candidate)
        except Incomplete as problem:
            logger.warning("Passing over %s, which %s.", candidate, problem)
    raise errors.CheckpointCorrupt(f"{root} holds no complete checkpoint, so nothing was imported.")


def _whole(path: pathlib.Path) -> Found:
    if path.is_file():
        if not path.stat().st_size:
            raise Incomplete("is empty")
        check_whole(path)
        return Found(path, {path.name: path}, _step_of_file(path), {})
    sources = transfer.scan(path, lambda name: name.partition("/")[0] != "wandb")
    files = {name: source for name, source in sources.items() if not name.endswith("/")}
    if not files:
        raise Incomplete("holds no files")
    for name, source in files.items():
        try:
            check_whole(source)
        except Incomplete as problem:
            raise Incomplete(f"holds {name}, and that {problem}") from None
    if path.suffix == ".ckpt":  # A sharded Lightning checkpoint is loaded by its folder's name.
        step = _step_of_file(path / "meta.pt")
        return Found(path, {f"{path.name}/{name}": source for name, source in sources.items()}, step, {})
    steps = (_step_in(path / name, field) for name, field in _STEP_FIELDS.items())
    step = next((step for step in steps if step is not None), None)
    return Found(path, sources, step, _mapping_in(path / METADATA_FILE))


def _step_of_file(path: pathlib.Path) -> int | None:
    try:
        return outline(path).step
    except Incomplete:
        return None  # It has some other format.


def _mapping_in(path: pathlib.Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return {}
    return content if isinstance(content, dict) else {}


def _step_in(path: pathlib.Path, field: str) -> int | None:
    step = _mapping_in(path).get(field)
    return step if type(step) is int and step >= 0 else None


def find_wandb_id(given: pathlib.Path, found: Found) -> str | None:
    """Read the id from the nearest enclosing folder that has an id file or a `wandb` folder."""
    top = given if given.is_dir() else given.parent
    if top.name == "checkpoints":
        top = top.parent
    for folder in (found.path, *found.path.parents):
        if folder.is_dir() and (ids := _wandb_ids(folder)):
            # Lightning's logger stores checkpoints under <project>/<id>/checkpoints.
            ids = (ids & set(found.path.parts)) or ids
            if len(ids) > 1:
                raise ValueError(
                    f"{folder} has several W&B ids: {', '.join(sorted(ids))}. "
                    "Choose one with --wandb-id, or pass --no-wandb."
                )
            try:
                return trackers.check_id("wandb", ids.pop())
            except ValueError as error:
                raise ValueError(f"In {folder}, {error} Pass --wandb-id or --no-wandb.") from None
        if folder == top:
            break
    return None


def _wandb_ids(folder: pathlib.Path) -> set[str]:
    files = [path for path in folder.iterdir() if _ID_FILE.fullmatch(path.name) and path.is_file()]
    written = {path.read_text("utf-8-sig", errors="replace").strip() for path in files} - {""}
    runs = (_WANDB_FOLDER.fullmatch(path.name) for path in folder.glob("wandb/*run-*"))
    return written or {run[1] for run in runs if run}
