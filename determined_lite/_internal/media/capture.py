"""Checks and copies what the script reports as media. The slow work is left to `Item.data()`."""

import datetime
import decimal
import itertools
import math
import numbers
from collections.abc import Mapping
from typing import Any

from determined_lite._internal.media import images
from determined_lite._internal.media.items import HISTOGRAM, IMAGE, TABLE, TEXT, Item
from determined_lite._internal.record.log import codec
from determined_lite._internal.util import secrets
from determined_lite._internal.util.values import plain

_BINS = 64
_VALUES_AT_ONCE = 1 << 20
_BYTES_OF_A_CELL = 64
# Among metrics, only arrays this large are taken for images. Smaller ones are cheap, and may be numbers.
_LEAST_SIDE = 16
_LEAST_GREY_PIXELS = 224 * 224
_SHOWN_AS_TEXT = (datetime.timedelta, datetime.time, decimal.Decimal)
_SCALARS = frozenset({float, int, str, bool, type(None)})


def capture(media: Any) -> dict[str, Item]:
    if not isinstance(media, Mapping):
        raise TypeError(f'media must be a dict, such as {{"sample": image}}, not {type(media).__name__}')
    for name in media:
        if not (isinstance(name, str) and name):
            raise ValueError(f"Each name in media must be a string that is not empty, not {name!r}")
    return {_clean(name): _item(value, f"media[{name!r}]") for name, value in media.items()}


def _clean(name: str) -> str:
    return secrets.mask_text(name).encode(errors="backslashreplace").decode()


def _item(value: Any, where: str) -> Item:
    if isinstance(value, str):
        text = str(value)
        return Item.new(TEXT, lambda: codec.encode({"text": secrets.mask_text(text)}), len(text))
    if hasattr(value, "columns") and hasattr(value, "itertuples"):  # pandas
        return _data_frame(value, where)
    if images.is_picture(value):
        return _image([value], where)
    if isinstance(value, list | tuple):
        if all(isinstance(row, Mapping) for row in value):
            columns = list(dict.fromkeys(name for row in value for name in row))
            return _table(columns, [[row.get(name) for name in columns] for row in value], where)
        if all(isinstance(row, str) for row in value):
            return _table(["text"], [[row] for row in value], where)
        if all(images.is_picture(it) or len(_shape(it)) > 1 for it in value):
            return _image(value, where)
        if any(isinstance(it, list | tuple) for it in value):
            raise TypeError(
                f"{where} is a list of lists. For a table, make each row a dict. For an image, pass an array."
            )
    elif not _shape(value):
        raise TypeError(
            f"{where} is a {type(value).__name__}. Media are images, figures, strings, tables as lists of "
            "dicts, and arrays of one dimension for histograms. Report single numbers as metrics."
        )
    elif len(_shape(value)) > 1:
        return _image([value], where)
    values = _copy(value, where)
    return Item.new(HISTOGRAM, lambda: codec.encode(_histogram(values.ravel())), values.nbytes)


def _shape(value: Any) -> tuple[int, ...]:
    return () if isinstance(value, type) else tuple(getattr(value, "shape", ()))


def _copy(value: Any, where: str) -> Any:
    import numpy

    if hasattr(value, "detach"):  # torch
        if hasattr(value, "full_tensor"):
            raise TypeError(f"{where} is split among ranks. Pass its full_tensor() or its to_local().")
        tensor = value.detach().to_dense()
        if tensor.is_floating_point() and tensor.element_size() < 4:  # NumPy lacks most of these types.
            array = tensor.cpu().float().numpy()
        else:
            array = tensor.to("cpu", copy=True).numpy()
    elif isinstance(value, list | tuple):
        array = numpy.array(plain(value, where))
    else:
        array = numpy.array(value)
    if array.dtype.type.__module__ == "ml_dtypes":
        array = array.astype(numpy.float32)
    if array.dtype.kind not in "biuf":
        raise TypeError(f"{where} holds {array.dtype} values, and an image or histogram needs real numbers.")
    return array


def _image(values: Any, where: str) -> Item:
    batches = [
        [images.pixels_of(it)] if images.is_picture(it) else images.frames_of(_copy(it, where), where)
        for it in values
    ]
    if not all(frames and frames[0].size for frames in batches):
        raise ValueError(f"{where} is an image with no pixels.")
    size = sum(frame.nbytes for frames in batches for frame in frames)
    return Item.new(IMAGE, lambda: images.to_png(batches), size)


def _data_frame(frame: Any, where: str) -> Item:
    """The index is kept unless it only numbers the rows. After `groupby()` it says what each row is."""
    labels = list(frame.index.names)
    rows = list(frame.itertuples(index=True, name=None))
    if len(labels) > 1:
        rows = [(*row[0], *row[1:]) for row in rows]
    elif labels == [None] and all(isinstance(row[0], numbers.Integral) for row in rows):
        labels, rows = [], [row[1:] for row in rows]
    columns = [".".join(filter(None, map(str, it))) if isinstance(it, tuple) else it for it in frame.columns]
    return _table([*("index" if it is None else it for it in labels), *columns], rows, where)


def _distinct(columns: list[Any]) -> list[str]:
    """A row is read as a dict, so a repeated name gets a number."""
    names: dict[str, None] = {}
    for column in map(str, columns):
        numbered = itertools.chain([column], (f"{column}.{number}" for number in itertools.count(1)))
        names[next(name for name in numbered if name not in names)] = None
    return list(names)


def _table(columns: list[Any], rows: list[Any], where: str) -> Item:
    names = _distinct(columns)
    cells = [[_cell(it, f"{where}[{name!r}]") for name, it in zip(names, row, strict=True)] for row in rows]

    def encode() -> bytes:
        masked = [[secrets.mask_report(*pair) for pair in zip(row, names, strict=True)] for row in cells]
        return codec.encode({"columns": [*map(secrets.mask_text, names)], "rows": masked})

    return Item.new(TABLE, encode, len(names) * len(cells) * _BYTES_OF_A_CELL)


def _cell(value: Any, where: str) -> Any:
    if type(value).__name__ in ("NAType", "NaTType"):  # pandas' missing values
        return None
    if isinstance(value, _SHOWN_AS_TEXT) or type(value).__name__ in ("Interval", "Period"):
        return str(value)
    if _looks_like_image(value):
        raise TypeError(f"{where} is an image, which a table cannot hold. Report it under a name of its own.")
    return plain(value, where)


def _histogram(values: Any) -> dict[str, Any]:
    """Bins of equal width over the finite values. It works in pieces, since a tensor may be very large."""
    import numpy

    def pieces() -> Any:
        for start in range(0, values.size, _VALUES_AT_ONCE):
            piece = values[start : start + _VALUES_AT_ONCE].astype(numpy.float64)
            yield piece[numpy.isfinite(piece)]

    ends = [float(end) for piece in pieces() if piece.size for end in (piece.min(), piece.max())]
    low, high = min(ends, default=0.0), max(ends, default=0.0)
    edges = numpy.unique(numpy.linspace(low / 2, high / 2, _BINS + 1) * 2)  # Halves cannot overflow.
    edges = numpy.array([low, *edges[1:-1], high])
    counts, total, squares = numpy.zeros(len(edges) - 1, numpy.int64), 0.0, 0.0
    with numpy.errstate(all="ignore"):
        for piece in pieces():
            counts += numpy.histogram(piece, edges)[0]
            total, squares = total + float(piece.sum()), squares + float(numpy.square(piece).sum())
    return {
        "edges": edges.tolist(),
        "counts": counts.tolist(),
        "sum": total,
        "sum_of_squares": squares,
        "not_finite": int(values.size - counts.sum()),
    }


def without_images(metrics: Any, found: dict[str, Any], prefix: str = "") -> Any:
    """The metrics without their images, which go into `found`. Metrics that have none are not copied."""
    if not isinstance(metrics, Mapping) or _SCALARS.issuperset(map(type, metrics.values())):
        return metrics
    rest = {}
    for name, value in metrics.items():
        if _looks_like_image(value):
            found[f"{prefix}{name}"] = value
        elif isinstance(value, Mapping) and value:
            if inner := without_images(value, found, f"{prefix}{name}."):
                rest[name] = inner
        else:
            rest[name] = value
    return rest


def _looks_like_image(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return bool(value) and all(not isinstance(it, list | tuple) and _looks_like_image(it) for it in value)
    shape = _shape(value)
    if len(shape) == 2 and hasattr(value, "dtype"):
        is_counts = "int" in str(value.dtype) and "uint8" not in str(value.dtype)  # a confusion matrix, say
        return min(shape) >= _LEAST_SIDE and math.prod(shape) >= _LEAST_GREY_PIXELS and not is_counts
    if len(shape) in (3, 4) and all(shape) and (axis := images.channel_axis(shape)):
        return min(shape[-2:] if axis == -3 else shape[-3:-1]) >= _LEAST_SIDE
    return not shape and images.is_picture(value)
