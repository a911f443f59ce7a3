"""Media as the events of TensorBoard's Images, Text and Histograms tabs."""

import json
import re
from collections.abc import Container
from typing import Any

from determined_lite._internal.media import images, items
from determined_lite._internal.record.history import MEDIA, MetricRow
from determined_lite._internal.tensorboard import events
from determined_lite._internal.tensorboard.sequence import EventSequence

_MOST_ROWS = 1000  # of a table, which TensorBoard shows whole
_PUNCTUATION = re.compile(r"[!-/:-@\[-`{-~]|^ |(?<= ) ", re.MULTILINE)


def write(sequence: EventSequence, row: MetricRow, shown: Container[tuple[str, str]] = ()) -> None:
    for name, item in row.metrics.items():
        if (MEDIA, name) not in shown and (data := item.data()) is not None:
            tag, step = f"media/{name}", row.steps_completed
            sequence.add(events.summary(row.time, step, {"tag": tag, **_value(item.kind, data)}), step, [tag])


def _value(kind: str, data: bytes) -> dict[str, Any]:
    if kind == items.IMAGE:
        width, height = images.size_of(data)
        return {"image": {"width": width, "height": height, "encoded_image_string": data}}
    content = items.document(data)
    if kind == items.TEXT:
        return _strings([content["text"]], [])
    if kind == items.TABLE:
        rows = [content["columns"], *content["rows"][:_MOST_ROWS]]
        return _strings([cell for row in rows for cell in row], [len(rows), len(rows[0])])
    edges, counts = content["edges"], content["counts"]
    moments = {"num": sum(counts), "sum": content["sum"], "sum_squares": content["sum_of_squares"]}
    return {
        "histo": {"min": edges[0], "max": edges[-1], "bucket_limit": edges[1:], "bucket": counts, **moments}
    }


def _strings(values: list[Any], shape: list[int]) -> dict[str, Any]:
    tensor = {
        "dtype": "DT_STRING",
        "tensor_shape": {"dim": [{"size": size} for size in shape]},
        "string_val": [_as_markdown(value).encode(errors="backslashreplace") for value in values],
    }
    return {"metadata": {"plugin_data": {"plugin_name": "text"}}, "tensor": tensor}


def _as_markdown(value: Any) -> str:
    """TensorBoard renders Markdown and HTML, so a model's `<eos>` would vanish, and its links be loaded."""
    text = value if isinstance(value, str) else "" if value is None else json.dumps(value, ensure_ascii=False)
    escaped = _PUNCTUATION.sub(lambda found: "&nbsp;" if found[0] == " " else f"&#{ord(found[0])};", text)
    return "<br>".join(escaped.replace("\t", "&nbsp;" * 4).splitlines())
