"""Decoding image files into arrays of `[height, width, channels]`. The heavy work is done without the GIL.

simplejpeg takes ordinary JPEG files, since it costs a fifth of what Pillow does for a small one and reports damage
that Pillow passes over. `png` takes ordinary PNG files, and Pillow everything else.
"""

from __future__ import annotations

import io
import warnings
from typing import Any, TypeAlias

import numpy as np

from ..._native import libjpeg
from ...errors import CorruptRecordError, RowError
from ...features import Feature
from ..blobs import Blobs
from ..column import offsets_of
from ..resampling import Span, resample
from . import png

try:
    import simplejpeg
    from PIL import Image, UnidentifiedImageError
except ImportError as error:
    raise ImportError(f"decoding images needs {error.name}; run `pip install 'torchrec_io[images]'`") from error

MAX_PIXELS = 1 << 27

File: TypeAlias = bytes | bytearray | memoryview

_FORMATS = ("PNG", "JPEG", "WEBP", "BMP", "GIF")
_MODES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}
_COLOR_SPACES = {1: "GRAY", 3: "RGB"}
# For each colour type of a 16-bit PNG: its channels, and the raw modes in which Pillow yields all their bytes.
_DEEP_PNG = {0: (1, ["I;16B"]), 2: (3, ["RGB;16B", "RGB;16L"]), 4: (2, ["RGBA"]), 6: (4, ["RGBA;16B", "RGBA;16L"])}


class _MisfitError(Exception):
    """A sound image that the feature does not allow."""


def decode_all(blobs: Blobs, feature: Feature, most_bytes: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The pixels of all the images end to end, their offsets and their shapes. Raises `RowError`."""
    whole, wanted = blobs.buffer.data, feature.shape[-3:]
    files = [whole[start:stop] for start, stop in zip(blobs.starts.tolist(), blobs.stops.tolist())]
    dtype = np.dtype(np.uint8 if feature.dtype == "uint8" else np.uint16)
    at = 0
    try:
        found = [wanted] * len(files)
        if None in wanted:
            for at, file in enumerate(files):
                stored = _stored_shape(file)
                found[at] = (*(wanted if feature.resize else stored)[:2], wanted[2] or stored[2])
        elif files:
            _check_size(*wanted[:2])
        shapes = np.array(found, np.int64).reshape(len(files), 3)
        offsets = offsets_of(shapes.prod(axis=1))
        if offsets[-1] * dtype.itemsize > most_bytes:
            at = int((offsets * dtype.itemsize > most_bytes).argmax()) - 1
            raise _MisfitError(f"takes the images that are read together past the limit of {most_bytes} bytes")
        values = np.empty(offsets[-1], dtype)
        for at in png.decode_ordinary(files, found, values, offsets):
            _decode(files[at], values[offsets[at] : offsets[at + 1]], found[at], feature.resize)
    except Exception as error:
        raise fault(error, at, files[at]) from None
    return values, offsets, shapes


def fault(error: Exception, row: int, file: File, name: str | None = None) -> Exception:
    """What to raise for an error that came of decoding a file. Pillow's parsers raise many types."""
    if isinstance(error, MemoryError):
        return error
    if isinstance(error, _MisfitError):
        return RowError(row, str(error), name)
    if isinstance(error, Image.DecompressionBombError):
        return RowError(row, f"is an image past the limit of {MAX_PIXELS} pixels ({error})", name)
    cause = f"is a broken image ({error})"
    if isinstance(error, UnidentifiedImageError):
        cause = f"is not a sound {', '.join(_FORMATS)} file: it starts with {bytes(file[:12])!r}"
    return RowError(row, cause, name, CorruptRecordError)


def check(file: File, name: str) -> None:
    """Raise `RowError` for row 0 unless all of the file decodes."""
    try:
        picture = Picture(file)
        picture.decode(picture.height, shrink=8)
    except Exception as error:
        raise fault(error, 0, file, name) from None


class Picture:
    """An image file whose size has been read, and whose pixels have not. Pass what it raises to `fault`."""

    def __init__(self, file: File) -> None:
        self._file, jpeg = file, _jpeg_shape(file)
        self._is_jpeg = bool(jpeg)
        self.height, self.width, _ = jpeg or _stored_shape(file)

    def decode(self, rows: int, shrink: float = 1) -> tuple[np.ndarray, int]:
        """At least the first `rows` rows as uint8, and by what factor, at most `shrink`, they are smaller."""
        file, factor = self._file, next((n for n in (8, 4, 2) if n <= shrink and min(self.height, self.width) >= 8), 1)
        if self._is_jpeg:
            pixels = self._top(-(-rows // 16) * 16 if factor > 1 else rows, factor)
            if pixels is None:
                pixels = _jpeg(file, "RGB", **_at_least(self.height, self.width, factor))
            if pixels is not None:
                return pixels, factor
        pixels = _with_pillow(_open(file), file, (self.height, self.width, 3), None)
        return pixels if pixels.itemsize == 1 else (pixels >> 8).astype(np.uint8), 1

    def _top(self, rows: int, factor: int) -> np.ndarray | None:
        """The top of a JPEG, unless anything is wrong with it. A file that is cut short must fail for every crop."""
        rows += 2 * factor  # Colours are interpolated from the rows below.
        shorter = rows < self.height and self._file[-2:] == libjpeg.END and libjpeg.with_height(self._file, rows)
        if not shorter:
            return None
        pixels = np.empty((-(-rows // factor), -(-self.width // factor), 3), np.uint8)
        try:
            simplejpeg.decode_jpeg(shorter, "RGB", buffer=pixels, **_at_least(rows, self.width, factor))
        except ValueError as error:
            return pixels if libjpeg.has_spare_bytes(error) else None
        return pixels


def _at_least(height: int, width: int, factor: int) -> dict[str, Any]:
    """The options that make simplejpeg decode at a half, a quarter or an eighth of the size, which is faster."""
    return {"min_height": -(-height // factor), "min_width": -(-width // factor)} if factor > 1 else {}


def _jpeg(file: File, color_space: str, **options: Any) -> np.ndarray | None:
    """None leaves the file to Pillow, which takes quirks, and tells the size of an image that is too large."""
    try:
        return simplejpeg.decode_jpeg(file, color_space, **options)
    except ValueError as error:
        if libjpeg.lacks_end(error):
            try:
                return simplejpeg.decode_jpeg(bytes(file) + libjpeg.END, color_space, **options)
            except ValueError as other:
                if libjpeg.lost_pixels(other):
                    raise error from None
        elif libjpeg.lost_pixels(error):
            warnings.warn(f"a damaged JPEG is decoded as Pillow does, with pixels filled in ({error})", stacklevel=1)
    return None


def _check_size(height: int, width: int) -> None:
    if height * width > MAX_PIXELS:
        raise _MisfitError(f"is an image of {height} x {width}, past the limit of {MAX_PIXELS} pixels")


def _jpeg_shape(file: File) -> tuple[int, int, int] | None:
    """None unless this is a JPEG file whose header simplejpeg can read."""
    if file[:2] != libjpeg.START:
        return None
    try:
        height, width, color_space, _ = simplejpeg.decode_jpeg_header(file)
    except (ValueError, KeyError):
        return None
    _check_size(height, width)
    return height, width, 1 if color_space == "Gray" else 3


def _open(file: File) -> Any:
    image = Image.open(io.BytesIO(file), formats=_FORMATS)
    _check_size(image.height, image.width)
    return image


def _deep_png(image: Any, file: File) -> tuple[int, list[str]] | None:
    return _DEEP_PNG[file[25]] if image.format == "PNG" and file[24] == 16 else None


def _stored_shape(file: File) -> tuple[int, int, int]:
    if shape := _jpeg_shape(file):
        return shape
    image = _open(file)
    deep = _deep_png(image, file)
    channels = deep[0] if deep else (1 if image.mode in ("1", "L", "LA") else 3) + image.has_transparency_data
    return image.height, image.width, channels


def _decode(file: File, out: np.ndarray, shape: Any, method: str | None) -> None:
    """Fill `out`, which has one axis, with an image of this shape."""
    pixels = None
    if shape[2] in _COLOR_SPACES and file[:2] == libjpeg.START:
        if method or out.itemsize > 1:
            pixels = _scaled_jpeg(file, shape, method == "bilinear")
        elif (pixels := _jpeg(file, _COLOR_SPACES[shape[2]], buffer=out)) is not None and pixels.shape == shape:
            return
    if pixels is None:
        image = _open(file)
        pixels = _with_pillow(image, file, shape, method)
        if _gives_indices(image, shape):  # A blend of two classes would be a third.
            method = method and "nearest"
    if pixels.itemsize > out.itemsize:
        raise _MisfitError("is a 16-bit image, which uint8 cannot hold")
    if pixels.shape == shape:
        out.reshape(shape)[:] = pixels
    elif method and pixels.shape[2] == shape[2]:
        resize(pixels, out.reshape(shape), method)
    else:
        raise _wrong_shape(pixels.shape, shape)


def resize(pixels: np.ndarray, out: np.ndarray, method: str) -> None:
    """Fill `out` from `pixels`. Both are `[height, width, channels]`. `"bilinear"` is antialiased and takes uint8."""
    if method == "nearest":  # Torch has no such kernel for uint16.
        rows, columns = ((2 * np.arange(n) + 1) * old // (2 * n) for old, n in zip(pixels.shape[:2], out.shape))
        out[:] = pixels[rows].take(columns, axis=1)
        return
    resample(pixels, out, Span.of(0, pixels.shape[0]), Span.of(0, pixels.shape[1]))


def _wrong_shape(found: Any, wanted: Any) -> _MisfitError:
    advice = "" if found[:2] == wanted[:2] else "; use None for an axis that varies, or resize=True"
    return _MisfitError(f"is an image of shape {found}, but {wanted} is expected{advice}")


def _scaled_jpeg(file: File, shape: Any, may_shrink: bool) -> np.ndarray | None:
    """The image, at a half, quarter or eighth of its size if that is no smaller than `shape`: it decodes faster so."""
    if not (stored := _jpeg_shape(file)):
        return None
    height, width, _ = stored
    factor = next((n for n in (8, 4, 2) if may_shrink and height >= n * shape[0] and width >= n * shape[1]), 1)
    return _jpeg(file, _COLOR_SPACES[shape[2]], **_at_least(height, width, factor))


def _gives_indices(image: Any, shape: Any) -> bool:
    """A palette PNG that is read with one channel is a mask, whose classes are the indices and not their colours."""
    return shape[2] == 1 and image.format == "PNG" and image.mode == "P"


def _with_pillow(image: Any, file: File, shape: Any, method: str | None) -> np.ndarray:
    size = image.height, image.width
    if not method and size != shape[:2]:
        raise _wrong_shape((*size, shape[2]), shape)
    if getattr(image, "is_animated", False) and image.format != "MPO":
        raise _MisfitError("is an animation, not one image")
    if image.format == "PNG":
        _open(file).verify()  # Decoding alone does not check the CRCs of the pixels.
    if deep := _deep_png(image, file):
        planes = []
        for raw_mode in deep[1]:
            image = _open(file)
            image.tile = [image.tile[0]._replace(args=raw_mode)]
            planes.append(np.asarray(image))
        pixels = planes[0] if deep[0] == 1 else np.stack(planes, -1).reshape(*size, -1).view(">u2")
        return pixels.astype(np.uint16).reshape(*size, -1)
    if image.mode != _MODES[shape[2]] and not _gives_indices(image, shape):
        image = (image.convert("RGBA") if "transparency" in image.info else image).convert(_MODES[shape[2]])
    return np.asarray(image).reshape(*size, -1)
