"""A run's media as other processes see them."""

import dataclasses
import datetime
import hashlib
import json
import logging
import os
import pathlib
import re
from collections.abc import Iterable
from typing import Any

from determined_lite import errors
from determined_lite._internal.checkpoint import names
from determined_lite._internal.media import files, items, trial
from determined_lite._internal.record import history, layout
from determined_lite._internal.record.history import MetricRow
from determined_lite._internal.record.run_log import RunLog
from determined_lite._internal.storage.locate import open_store
from determined_lite._internal.storage.store import ObjectStore
from determined_lite._internal.storage.stores import filesystem
from determined_lite._internal.util.spelling import did_you_mean

logger = logging.getLogger(__name__)

_SUFFIXES = {items.IMAGE: "png", items.TEXT: "txt", items.TABLE: "json", items.HISTOGRAM: "json"}
_LONGEST_NAME = 100


@dataclasses.dataclass(frozen=True)
class Media:
    """One image, text, table or histogram that a run has reported.

    Attributes:
        name: The name that it was reported under.
        steps_completed: The report's step.
        kind: "image", "text", "table" or "histogram". A figure is an image.
        time: When it was reported.
        size: The number of bytes that it takes in storage.
    """

    name: str
    steps_completed: int
    kind: str
    time: datetime.datetime
    size: int
    _source: tuple[ObjectStore, str, str] = dataclasses.field(repr=False, compare=False)

    def read(self) -> Any:
        """An image as the bytes of a PNG file, a text as a string, or a table as one dict for each row.

        A histogram is a dict with `edges`, `counts`, `sum`, `sum_of_squares`, and `not_finite`, which is
        the number of values that are in no bin.

        Raises:
            RecordCorrupt: Its file is damaged, or has been removed.
        """
        data = files.read(*self._source)
        if self.kind == items.IMAGE:
            return data
        content = items.document(data)
        if self.kind == items.TABLE:
            return [dict(zip(content["columns"], row, strict=True)) for row in content["rows"]]
        return content["text"] if self.kind == items.TEXT else content

    def download(self, folder: str | os.PathLike[str]) -> pathlib.Path:
        """Write it to `folder/NAME/STEP` with the suffix .png, .txt or .json, and return that path.

        It raises the same errors as `read()`. In JSON, NaN and the infinities become null.
        """
        content = self.read()
        if self.kind in (items.TABLE, items.HISTOGRAM):
            content = json.dumps(json.loads(json.dumps(content), parse_constant=lambda _: None)) + "\n"
        path = pathlib.Path(folder, _folder_for(self.name), f"{self.steps_completed}.{_SUFFIXES[self.kind]}")
        path.parent.mkdir(parents=True, exist_ok=True)
        with filesystem.replacing(path) as file:
            file.write(content.encode(errors="backslashreplace") if isinstance(content, str) else content)
        return path


def _folder_for(name: str) -> str:
    """A name that had to be changed gets a digest, so that two names cannot share a folder."""
    safe = re.sub(r"^[.-]|[^\w.-]", "_", name, flags=re.ASCII)[:_LONGEST_NAME]
    digest = hashlib.sha256(name.encode(errors="backslashreplace")).hexdigest()
    return safe if safe == name else f"{safe}-{digest[:8]}"


def of_run(log: RunLog, name: str | None) -> list[Media]:
    from determined_lite._internal.query.metrics.rows import History

    rows = (
        MetricRow(it.group, it.steps_completed, it.time, it.metrics, None)
        for _, _, it in History(log).reports(history.MEDIA)
    )
    return _listed(log.store, log.name, rows, name, is_final=log.state.completed)


def find(store: ObjectStore, typed: str, name: str | None, *, whole: bool) -> list[Media]:
    if (rows := trial.read_rows(*(place := names.split_url(store, typed)))) is not None:
        return _listed(*place, rows, name, is_final=False)
    try:
        return of_run(names.find_run(store, typed, whole=whole)[1], name)
    except errors.RunNotFound:
        if re.fullmatch(r"trial-\d+", place[1]) and any(
            place[0].list_names(f"{layout.run(place[1])}/attempts")
        ):
            return []  # It is a master's trial that has reported none.
        raise


def _listed(
    store: ObjectStore, run: str, rows: Iterable[MetricRow], wanted: str | None, *, is_final: bool
) -> list[Media]:
    latest = {
        (row.steps_completed, name): (row.time, file)
        for row in rows
        if row.group == history.MEDIA
        for name, file in row.metrics.items()
    }
    known = {name for _, name in latest}
    # A name that resembles no other may just not have been reported yet.
    if wanted is not None and wanted not in known and ((hint := did_you_mean(wanted, known)) or is_final):
        hint = hint or f"It has {', '.join(map(repr, sorted(known))) or 'none'}."
        raise ValueError(f"Run {run!r} has no media named {wanted!r}. {hint}")
    sizes = {it.key.rpartition("/")[2]: it.size for it in store.list(layout.media(run))} if latest else {}
    found = []
    for (step, name), (time, file) in sorted(latest.items()):
        if wanted not in (None, name):
            continue
        if (kind := items.kind_of(file)) and file in sizes:
            moment = datetime.datetime.fromtimestamp(time, datetime.timezone.utc)
            found.append(Media(name, step, kind, moment, sizes[file], (store, run, file)))
        else:
            logger.warning("Leaving out %r of step %d, because its file is not in the storage.", name, step)
    return found


def list_media(run: str, checkpoint_storage: Any = None, *, name: str | None = None) -> list[Media]:
    """Like `Run.media()`, by a run's name or URL. It also takes a Determined master's trial, as "trial-ID".

    Raises:
        RunNotFound: The storage has no such run.
        ValueError: `name` is misspelt.
    """
    return find(open_store(checkpoint_storage), run, name, whole=True)
