"""Recognising images among values, and making thumbnails of them if Pillow is installed."""

from __future__ import annotations

import base64
import io
import re
import warnings
from typing import Any

import numpy as np

from ..columns.values import as_array, is_tensor
from .tables import Markup

_STARTS = {"JPEG": rb"\xff\xd8\xff", "PNG": rb"\x89PNG\r\n", "GIF": rb"GIF8[79]a", "WEBP": rb"RIFF....WEBP"}
_MOST_PIXELS = 50_000_000
_SIDE = 96
_MOST_FRAMES = 2
_MOST_CLASSES = 32
_CHANNELS = (1, 3, 4)


def image_format(data: bytes) -> str | None:
    return next((name for name, start in _STARTS.items() if re.match(start, data, re.DOTALL)), None)


def image_size(data: bytes) -> str | None:
    """The width and height, from the header alone."""
    try:
        return "{}×{}".format(*_opened(data).size)
    except Exception:  # Pillow is missing, or it raised one of its many errors for a broken image.
        return None


def thumbnails(value: Any) -> Markup:
    """`img` tags for an encoded image, an array of pixels, or the first few of a sequence of either."""
    is_sequence = isinstance(value, list) or (_is_array(value) and value.ndim == 4)
    frames = list(value[:_MOST_FRAMES]) if is_sequence else [value]
    return Markup(
        " ".join(filter(None, (_thumbnail(frame, _SIDE * 2 // 3 if frames[1:] else _SIDE) for frame in frames)))
    )


def _opened(data: bytes) -> Any:
    from PIL import Image

    with warnings.catch_warnings(action="ignore"):
        return Image.open(io.BytesIO(data), formats=list(_STARTS))


def _is_array(value: Any) -> bool:
    return isinstance(value, np.ndarray) or is_tensor(value)


def _decoded(data: bytes, side: int) -> np.ndarray | None:
    image = _opened(data)
    if image.width * image.height > _MOST_PIXELS:
        return None
    image.draft(None, (side, side))
    return np.atleast_3d(image if image.mode in ("L", "I", "I;16") else image.convert("RGB"))


def _channels_last(value: Any) -> np.ndarray | None:
    """An array or a tensor as `[height, width, channels]`, if it could be a picture."""
    if not _is_array(value) or value.ndim not in (2, 3):
        return None
    pixels = np.atleast_3d(as_array(value))
    pixels = pixels if pixels.shape[2] in _CHANNELS else np.moveaxis(pixels, 0, 2)
    return (
        pixels if pixels.dtype.kind in "biuf" and pixels.shape[2] in _CHANNELS and min(pixels.shape[:2]) >= 8 else None
    )


def _visible(pixels: np.ndarray) -> np.ndarray:
    """As `uint8`. The few values of a mask get evenly spaced greys, and what is not `uint8` is stretched to fit."""
    if (pixels == pixels[..., :1]).all():
        classes, ranks = np.unique(pixels, return_inverse=True)
        if 1 < len(classes) <= _MOST_CLASSES:
            return (ranks.reshape(pixels.shape) * 255 // (len(classes) - 1)).astype(np.uint8)
    if pixels.dtype == np.uint8:
        return pixels
    values = pixels.astype(np.float64)
    finite = values[np.isfinite(values)]
    low, high = finite.min(), finite.max()
    if low == high or (low >= 0 and high <= 1 and pixels.shape[2] == 3):
        low, high = 0, 1
    return (np.nan_to_num((values - low) / (high - low)).clip(0, 1) * 255).round().astype(np.uint8)


def _thumbnail(value: Any, side: int) -> str | None:
    try:
        pixels = _decoded(value, side) if isinstance(value, bytes) and image_format(value) else _channels_last(value)
        if pixels is None:
            return None
        from PIL import Image

        step = max(max(pixels.shape) // (4 * side), 1)
        pixels = _visible(pixels[::step, ::step, :3])
        image = Image.fromarray(pixels if pixels.shape[2] == 3 else pixels[..., 0])
        image.thumbnail((side, side))
        image.convert("RGB").save(out := io.BytesIO(), "JPEG", quality=80)
    except Exception:  # As in `image_size`.
        return None
    width = max(image.width * side // max(image.size), 1)
    data = base64.b64encode(out.getvalue()).decode()
    return f'<img alt="thumbnail" width="{width}" src="data:image/jpeg;base64,{data}">'
