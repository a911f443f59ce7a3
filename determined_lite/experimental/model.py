"""The model registry as Determined's client gives it."""

import copy
import functools
from collections.abc import Callable, Iterable
from typing import Any

from determined_lite._internal.checkpoint import names
from determined_lite._internal.checkpoint.catalog import Catalog
from determined_lite._internal.query import annotations, models
from determined_lite._internal.record.ids import id_of
from determined_lite._internal.record.models.model_log import ModelLog
from determined_lite.experimental import _support
from determined_lite.experimental._enums import ModelSortBy, OrderBy
from determined_lite.experimental.checkpoint import Checkpoint
from determined_lite.experimental.metrics import TrialMetrics

__all__ = ["Model", "ModelOrderBy", "ModelSortBy", "ModelVersion"]

ModelOrderBy = OrderBy


class ModelVersion:
    """A numbered version of a model. Nothing deletes its checkpoint until the version is deleted.

    Attributes:
        model_name: The model's name.
        model_id: The model's id.
        model_version: Its number, from 1.
        name: A name for people to read.
        notes: Its notes.
    """

    def __init__(self, log: ModelLog, number: int | None) -> None:
        self._log = log
        self.model_name, self.model_id, self.comment = log.name, id_of(log.name), ""
        self._describe(number)

    def _describe(self, number: int | None) -> None:
        with _support.finding():
            self._stored = stored = self._log.version(number)
        self.model_version: int = stored["version"]
        self.name: str = stored["about"].get("name", "")
        self.notes: str = stored["about"].get("notes", "")

    def reload(self) -> None:
        """Read it again."""
        self._log.refresh()
        vars(self).pop("checkpoint", None)
        self._describe(self.model_version)

    @functools.cached_property
    def checkpoint(self) -> Checkpoint:
        """The checkpoint that it names."""
        catalog, uuid = Catalog(self._log.store), self._stored["uuid"]
        with _support.finding():
            run = catalog.manifest(uuid).run
        return Checkpoint(catalog, uuid, catalog.log(run) if run else None)

    @property
    def metadata(self) -> dict[str, Any]:
        """The checkpoint's metadata."""
        return self.checkpoint.metadata

    def set_name(self, name: str) -> None:
        """Change its `name`."""
        self._set(name=annotations.line(name, "A version's name"))

    def set_notes(self, notes: str) -> None:
        """Change its `notes`."""
        self._set(notes=annotations.long_text(notes, "A note"))

    def _set(self, **about: str) -> None:
        with _support.finding():
            self._log.update_about(self.model_version, lambda _: about)
        self._describe(self.model_version)

    def delete(self) -> None:
        """Remove the version and its pin. Its number is never used again."""
        with _support.finding():
            self._log.remove_version(self.model_version)

    def iter_metrics(self, group: str | None = None) -> Iterable[TrialMetrics]:
        """The metrics of the runs that reported using it, or its checkpoint."""
        return self.checkpoint.get_metrics(group)

    get_metrics = iter_metrics

    def __repr__(self) -> str:
        return f"ModelVersion('{self.model_name}:{self.model_version}')"


class Model:
    """A name with numbered versions. Its attributes are as of the last change or `reload()`.

    Attributes:
        name: Its name.
        model_id: Its id.
        description: Its description.
        metadata: A dict of your own.
        labels: Its labels.
        archived: Whether it refuses changes and new versions.
        creation_time: When it was created.
        last_updated_time: When it or a version last changed.
        username: Who created it.
    """

    def __init__(self, log: ModelLog) -> None:
        self._log = log
        self.name, self.model_id, self.workspace_id = log.name, id_of(log.name), None
        self._describe()

    def _describe(self) -> None:
        state = self._log.state
        self.description: str = state.about.get("description", "")
        self.metadata: dict[str, Any] = copy.deepcopy(state.about.get("metadata", {}))
        self.labels: list[str] = list(state.about.get("labels", ()))
        self.archived: bool = state.about.get("archived", False)
        self.username: str = state.about.get("username", "")
        self.creation_time = _support.moment(state.created or 0)
        self.last_updated_time = _support.moment(state.updated)

    def reload(self) -> None:
        """Read it again."""
        self._log.refresh()
        with _support.finding():
            self._log.check_exists()
        self._describe()

    def register_version(self, checkpoint_uuid: str) -> ModelVersion:
        """Make a checkpoint of this storage the next version. Names such as `RUN@best` work too."""
        store = self._log.store
        with _support.finding():
            home, manifest = names.locate(Catalog(store), checkpoint_uuid, prefer="state")
            models.check_same_storage(store, home)
            number = models.register(store, self.name, manifest.uuid, creates=False)
        self.reload()
        return ModelVersion(self._log, number)

    def get_version(self, version: int = -1) -> ModelVersion | None:
        """One version. The default is the latest, or None if there is none."""
        self.reload()
        if version == -1:
            return ModelVersion(self._log, None) if self._log.state.versions else None
        return ModelVersion(self._log, int(version))

    def list_versions(self, order_by: OrderBy = OrderBy.DESC) -> list[ModelVersion]:
        """All versions, by default newest first."""
        self.reload()
        return [
            ModelVersion(self._log, it) for it in _support.ordered(self._log.state.versions, int, order_by)
        ]

    get_versions = list_versions

    def set_description(self, description: str) -> None:
        """Change its `description`."""
        text = annotations.long_text(description, "A description")
        self._change(lambda _: {"description": text})

    def set_labels(self, labels: list[str]) -> None:
        """Replace its `labels`."""
        checked = models.checked_labels(labels)
        self._change(lambda _: {"labels": checked})

    def add_metadata(self, metadata: dict[str, Any]) -> None:
        """Add or replace these keys of its `metadata`."""
        added = models.checked_metadata(metadata)
        self._change(lambda about: {"metadata": {**about.get("metadata", {}), **added}})

    def remove_metadata(self, keys: list[str]) -> None:
        """Remove these keys of its `metadata`."""
        gone = {keys} if isinstance(keys, str) else set(keys)

        def without(about: dict[str, Any]) -> dict[str, Any]:
            return {"metadata": {key: it for key, it in about.get("metadata", {}).items() if key not in gone}}

        self._change(without)

    def archive(self) -> None:
        """Make it refuse changes and new versions. Its checkpoints stay pinned."""
        self._change(lambda _: {"archived": True})

    def unarchive(self) -> None:
        """Undo `archive()`."""
        self._change(lambda _: {"archived": False})

    def _change(self, change: Callable[[dict[str, Any]], dict[str, Any]]) -> None:
        with _support.finding():
            self._log.update_about(None, change)
        self._describe()

    def delete(self) -> None:
        """Remove the model, its versions and their pins. It deletes no checkpoint."""
        with _support.finding():
            self._log.remove()

    move_to_workspace = _support.NeedsMaster(_support.NO_PLACES)

    def __repr__(self) -> str:
        return f"Model({self.name!r})"
