"""Recognising images among values, and making thumbnails of them if Pillow is installed."""

from __future__ import annotations

import base64
import io
import re
import warnings
from typing import Any

import numpy as np

from .tables import Markup

_STARTS = {"JPEG": rb"\xff\xd8\xff", "PNG": rb"\x89PNG\r\n", "GIF": rb"GIF8[79]a", "WEBP": rb"RIFF....WEBP"}
_MOST_PIXELS = 50_000_000
_SIDE = 96
_MOST_FRAMES = 2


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
    is_sequence = isinstance(value, list) or (isinstance(value, np.ndarray) and value.ndim == 4)
    frames = list(value[:_MOST_FRAMES]) if is_sequence else [value]
    return Markup(
        " ".join(filter(None, (_thumbnail(frame, _SIDE * 2 // 3 if frames[1:] else _SIDE) for frame in frames)))
    )


def _opened(data: bytes) -> Any:
    from PIL import Image

    with warnings.catch_warnings(action="ignore"):
        return Image.open(io.BytesIO(data), formats=list(_STARTS))


def _is_pixels(value: Any) -> bool:
    if not isinstance(value, np.ndarray) or value.dtype != np.uint8 or value.ndim < 2:
        return False
    return min(value.shape[:2]) >= 8 and value.shape[2:] in ((), (1,), (3,), (4,))


def _thumbnail(value: Any, side: int) -> str | None:
    if not (_is_pixels(value) or (isinstance(value, bytes) and image_format(value))):
        return None
    try:
        from PIL import Image

        image = _opened(value) if isinstance(value, bytes) else Image.fromarray(value.squeeze())
        if image.width * image.height > _MOST_PIXELS:
            return None
        image.thumbnail((side, side))
        image.convert("RGB").save(out := io.BytesIO(), "JPEG", quality=80)
    except Exception:  # As in `image_size`.
        return None
    width = max(image.width * side // max(image.size), 1)
    data = base64.b64encode(out.getvalue()).decode()
    return f'<img alt="thumbnail" width="{width}" src="data:image/jpeg;base64,{data}">'
