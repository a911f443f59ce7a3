"""How media reach a tracker's client: as a file in the attempt's folder, and a value that names it."""

import pathlib
from typing import Any

from determined_lite._internal.hooks.client_process import MEDIA_FOLDER
from determined_lite._internal.media import items
from determined_lite._internal.record.history import MetricRow

_TAG = "$media"


def write(folder: pathlib.Path, row: MetricRow) -> dict[str, Any]:
    """Return the values that stand for the row's items."""
    values = {}
    for name, item in row.metrics.items():
        if (data := item.data()) is not None:
            (folder / MEDIA_FOLDER).mkdir(exist_ok=True)
            (folder / MEDIA_FOLDER / item.file).write_bytes(data)
            values[f"media/{name}"] = {_TAG: item.file}
    return values


def is_media(value: Any) -> bool:
    return isinstance(value, dict) and items.kind_of(value.get(_TAG)) is not None


def read(folder: pathlib.Path, value: dict[str, str]) -> tuple[str, Any]:
    """The kind, with an image's path or another item's content."""
    path = folder / MEDIA_FOLDER / value[_TAG]
    kind = path.name.partition("-")[0]
    return kind, str(path) if kind == items.IMAGE else items.document(path.read_bytes())
