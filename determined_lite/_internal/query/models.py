"""The model registry as the commands and the client use it. Users' values are checked here."""

import logging
from collections.abc import Iterable
from typing import Any

from determined_lite import errors
from determined_lite._internal.checkpoint.catalog import Catalog
from determined_lite._internal.query import annotations
from determined_lite._internal.record import preparation
from determined_lite._internal.record.models.model_log import ModelLog, model_names
from determined_lite._internal.record.runs import identity, lookup
from determined_lite._internal.storage.store import ObjectStore, check_name
from determined_lite._internal.util import secrets, values

logger = logging.getLogger(__name__)


def open_model(store: ObjectStore, name: str) -> ModelLog:
    log = ModelLog(store, name)
    log.check_exists()
    return log


def list_models(store: ObjectStore) -> list[ModelLog]:
    """In the order of their names. One that cannot be read gets a warning."""

    def read(name: str) -> ModelLog | None:
        try:
            return ModelLog(store, name)
        except lookup.UNREADABLE as error:
            logger.warning("Leaving out model %r: %s", name, error)
            return None

    return [log for log in lookup.for_each(store, read, model_names(store)) if log and log.state.exists]


def create(
    store: ObjectStore, name: str, description: str = "", metadata: object = None, labels: Iterable[str] = ()
) -> ModelLog | None:
    """Return None if the model exists."""
    if check_name(name, "model name").isdecimal() or set(name) & set("@:"):
        raise ValueError(f"{name!r} is not a valid model name: it may not be a number, or contain @ or :.")
    about = {
        "description": annotations.long_text(description, "A description"),
        "metadata": checked_metadata(metadata),
        "labels": checked_labels(labels),
        "username": identity.user_name(),
    }
    preparation.share_folders(store)
    log = ModelLog(store, name)
    return log if log.create(about) else None


def register(store: ObjectStore, name: str, uuid: str, notes: str = "", *, creates: bool = True) -> int:
    """Make a checkpoint of this storage the model's next version, and return its number."""
    catalog, about = Catalog(store), {"notes": annotations.long_text(notes, "A note")}
    if (manifest := catalog.manifest(uuid)).run is None:
        raise errors.Error(
            f"Checkpoint {uuid} belongs to no run, so nothing could pin it. Use `det-lite import` first."
        )
    if (commit := catalog.log(manifest.run).state.checkpoints.get(uuid)) and commit.damaged:
        raise errors.CheckpointCorrupt(f"Checkpoint {uuid} is damaged. Choose another")
    log = (creates and create(store, name)) or ModelLog(store, name)
    return log.register(manifest.run, uuid, about)


def check_same_storage(store: ObjectStore, home: ObjectStore) -> None:
    if home is not store:
        raise ValueError(
            f"A model and its checkpoints share one storage. Register it in {home.url}, or bring its run "
            "here with `det-lite copy`."
        )


def checked_metadata(metadata: object) -> dict[str, Any]:
    secrets.remember_process()
    return dict(secrets.mask_report(values.plain_dict({} if metadata is None else metadata, "metadata")))


def checked_labels(labels: Iterable[str]) -> list[str]:
    listed = [labels] if isinstance(labels, str) else labels
    return list(dict.fromkeys(annotations.line(label, "A label") for label in listed))
