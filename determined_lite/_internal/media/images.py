"""Turns arrays, Pillow images and figures into PNG files. NumPy and Pillow are imported on first use."""

import importlib
import io
import math
import sys
from collections.abc import Sequence
from typing import Any

_CHANNELS = (1, 3, 4)
_GAP = 2  # pixels between the images of a grid


def is_picture(value: object) -> bool:
    """Whether it is a Pillow image or a Matplotlib figure."""
    return _is_a(value, "PIL.Image", "Image") or _is_a(value, "matplotlib.figure", "Figure")


def _is_a(value: object, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def channel_axis(shape: Sequence[int]) -> int | None:
    """Where the channels are in the last three dimensions. If both ends fit, colour wins over grey."""
    first, last = shape[-3], shape[-1]
    if first in _CHANNELS and (last not in _CHANNELS or last == 1 or (first == 3 and last != 3)):
        return -3
    return -1 if last in _CHANNELS else None


def pixels_of(picture: Any) -> Any:
    """Copy a picture. A figure is drawn here, because Matplotlib is not safe to use from two threads."""
    import numpy

    if _is_a(picture, "PIL.Image", "Image"):
        if picture.mode in ("L", "F") or picture.mode.startswith("I"):
            return numpy.array(picture)[..., None]
        has_alpha = "A" in picture.getbands() or "transparency" in picture.info
        return numpy.array(picture.convert("RGBA" if has_alpha else "RGB"))
    agg = importlib.import_module("matplotlib.backends.backend_agg")
    own = picture.canvas
    try:
        canvas = agg.FigureCanvasAgg(picture)
        canvas.draw()
        return numpy.array(canvas.buffer_rgba())
    finally:
        picture.set_canvas(own)


def frames_of(array: Any, where: str) -> list[Any]:
    """Views of each image in the array, with the channels last."""
    import numpy

    if array.ndim == 2:
        return [array[..., None]]
    if array.ndim not in (3, 4) or (axis := channel_axis(array.shape)) is None:
        raise ValueError(
            f"{where} has the shape {array.shape}, which is no image. An image is (H, W), (C, H, W) or "
            "(H, W, C) with 1, 3 or 4 channels, and a batch is (N, C, H, W) or (N, H, W, C). For a "
            "histogram, pass its flatten()."
        )
    moved = numpy.moveaxis(array, axis, -1)
    return list(moved) if array.ndim == 4 else [moved]


def to_png(batches: Sequence[Sequence[Any]]) -> bytes:
    """Several frames make a grid. The frames of one batch share their scale."""
    from PIL import Image

    pictures = [
        Image.fromarray(frame[..., 0] if frame.shape[-1] == 1 else frame)
        for frames in batches
        for frame in _as_bytes(frames)
    ]
    whole = pictures[0]
    if len(pictures) > 1:
        columns = math.ceil(math.sqrt(len(pictures)))
        width, height = (max(sizes) + _GAP for sizes in zip(*(it.size for it in pictures), strict=True))
        size = columns * width - _GAP, math.ceil(len(pictures) / columns) * height - _GAP
        whole = Image.new(max((it.mode for it in pictures), key=len), size)
        for index, picture in enumerate(pictures):
            whole.paste(picture, (index % columns * width, index // columns * height))
    file = io.BytesIO()
    whole.save(file, "PNG", compress_level=3)
    return file.getvalue()


def _as_bytes(frames: Sequence[Any]) -> Any:
    """Floats run from 0 to 1, and integers to 255. Values beyond that widen the range, and NaN is black."""
    import numpy

    pixels = numpy.stack(frames)
    if pixels.dtype == numpy.uint8:
        return pixels
    white = 255.0 if pixels.dtype.kind in "iu" else 1.0
    pixels = pixels.astype(numpy.float64 if pixels.itemsize > 4 else numpy.float32)
    finite = numpy.isfinite(pixels)
    low, high = float(pixels.min(initial=0, where=finite)), float(pixels.max(initial=white, where=finite))
    with numpy.errstate(all="ignore"):
        scaled = (pixels / 2 - low / 2) / (high / 2 - low / 2)  # Halves cannot overflow.
    return (numpy.nan_to_num(scaled).clip(0, 1) * 255).round().astype(numpy.uint8)


def size_of(png: bytes) -> tuple[int, int]:
    """The width and the height."""
    return int.from_bytes(png[16:20], "big"), int.from_bytes(png[20:24], "big")


def check(png: bytes) -> None:
    """Raise `ValueError` unless the file's checksums match."""
    from PIL import PngImagePlugin

    try:
        PngImagePlugin.PngImageFile(io.BytesIO(png)).verify()
    except (OSError, SyntaxError) as error:
        raise ValueError(str(error)) from None
