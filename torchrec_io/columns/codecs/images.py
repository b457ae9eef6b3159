"""Decoding image files into arrays of `[height, width, channels]`. The heavy work is done without the GIL.

simplejpeg takes ordinary JPEG files, since it costs a fifth of what Pillow does for a small one and reports damage
that Pillow passes over. `png` takes ordinary PNG files, and Pillow everything else.
"""

from __future__ import annotations

import io
from typing import Any

import numpy as np

from ..._native import libjpeg
from ...errors import CorruptRecordError, RowError
from ...features import Feature
from ..blobs import Blobs
from ..column import offsets_of
from . import png

try:
    import simplejpeg
    from PIL import Image, UnidentifiedImageError
except ImportError as error:
    raise ImportError(f"decoding images needs {error.name}; run `pip install 'torchrec_io[images]'`") from error

MAX_PIXELS = 1 << 27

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
    except _MisfitError as error:
        raise RowError(at, str(error)) from None
    except Image.DecompressionBombError as error:
        raise RowError(at, f"is an image past the limit of {MAX_PIXELS} pixels ({error})") from None
    except UnidentifiedImageError:
        cause = f"is not a sound {', '.join(_FORMATS)} file: it starts with {bytes(files[at][:12])!r}"
        raise RowError(at, cause, kind=CorruptRecordError) from None
    except MemoryError:
        raise
    except Exception as error:  # Pillow's parsers raise many types.
        raise RowError(at, f"is a broken image ({error})", kind=CorruptRecordError) from None
    return values, offsets, shapes


def _check_size(height: int, width: int) -> None:
    if height * width > MAX_PIXELS:
        raise _MisfitError(f"is an image of {height} x {width}, past the limit of {MAX_PIXELS} pixels")


def _jpeg_shape(file: memoryview) -> tuple[int, int, int] | None:
    """None unless this is a JPEG file whose header simplejpeg can read."""
    if file[:2] != b"\xff\xd8":
        return None
    try:
        height, width, color_space, _ = simplejpeg.decode_jpeg_header(file)
    except (ValueError, KeyError):
        return None
    _check_size(height, width)
    return height, width, 1 if color_space == "Gray" else 3


def _open(file: memoryview) -> Any:
    image = Image.open(io.BytesIO(file), formats=_FORMATS)
    _check_size(image.height, image.width)
    return image


def _deep_png(image: Any, file: memoryview) -> tuple[int, list[str]] | None:
    return _DEEP_PNG[file[25]] if image.format == "PNG" and file[24] == 16 else None


def _stored_shape(file: memoryview) -> tuple[int, int, int]:
    if shape := _jpeg_shape(file):
        return shape
    image = _open(file)
    deep = _deep_png(image, file)
    channels = deep[0] if deep else (1 if image.mode in ("1", "L", "LA") else 3) + image.has_transparency_data
    return image.height, image.width, channels


def _decode(file: memoryview, out: np.ndarray, shape: Any, method: str | None) -> None:
    """Fill `out`, which has one axis, with an image of this shape."""
    pixels = None
    if shape[2] in _COLOR_SPACES and file[:2] == b"\xff\xd8":
        try:
            if method or out.itemsize > 1:
                pixels = _scaled_jpeg(file, shape, method == "bilinear")
            elif simplejpeg.decode_jpeg(file, _COLOR_SPACES[shape[2]], buffer=out).shape == shape:
                return
        except ValueError as error:  # Pillow takes harmless quirks, and tells the size of an image that is too large.
            if libjpeg.lost_pixels(error):
                raise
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
    import torch  # The command line starts without it.

    image = torch.from_numpy(np.require(pixels, requirements="W"))[None].permute(0, 3, 1, 2)
    resized = torch.nn.functional.interpolate(image, out.shape[:2], mode="bilinear", antialias=True)
    out[:] = resized[0].permute(1, 2, 0).numpy()


def _wrong_shape(found: Any, wanted: Any) -> _MisfitError:
    advice = "" if found[:2] == wanted[:2] else "; use None for an axis that varies, or resize=True"
    return _MisfitError(f"is an image of shape {found}, but {wanted} is expected{advice}")


def _scaled_jpeg(file: memoryview, shape: Any, may_shrink: bool) -> np.ndarray | None:
    """The image, at a half, quarter or eighth of its size if that is no smaller than `shape`: it decodes faster so."""
    if not (stored := _jpeg_shape(file)):
        return None
    height, width, _ = stored
    factor = next((n for n in (8, 4, 2) if may_shrink and height >= n * shape[0] and width >= n * shape[1]), 0)
    least = {"min_height": -(-height // factor), "min_width": -(-width // factor)} if factor else {}
    return simplejpeg.decode_jpeg(file, _COLOR_SPACES[shape[2]], **least)


def _gives_indices(image: Any, shape: Any) -> bool:
    """A palette PNG that is read with one channel is a mask, whose classes are the indices and not their colours."""
    return shape[2] == 1 and image.format == "PNG" and image.mode == "P"


def _with_pillow(image: Any, file: memoryview, shape: Any, method: str | None) -> np.ndarray:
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
