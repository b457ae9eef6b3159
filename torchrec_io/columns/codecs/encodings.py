"""Arrays stored in bytes values. Each decoder takes the values of a block and gives their numbers end to end."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from isal import isal_zlib

from ...errors import CorruptRecordError, RowError
from ...features import Feature, cast
from ..blobs import Blobs
from ..column import offsets_of
from . import tensor_proto

MAX_INFLATED = 1 << 31
MAX_TOGETHER = 8 << 30
"""The most bytes that the values of one feature in one read may be decompressed to."""


class Decoded(NamedTuple):
    """Bytes value i gave `values[offsets[i]:offsets[i + 1]]`, of shape `shapes[i]` if the encoding stores one."""

    values: np.ndarray
    offsets: np.ndarray
    shapes: np.ndarray | None = None


def _raw(blobs: Blobs, feature: Feature) -> Decoded:
    data, offsets = blobs.join()
    size = tensor_proto.item_size(feature.dtype)
    if np.bitwise_or.reduce(offsets) & (size - 1):
        i = int((offsets % size != 0).argmax()) - 1
        raise RowError(i, f"has {offsets[i + 1] - offsets[i]} bytes, which is no whole number of {feature.dtype}")
    return Decoded(tensor_proto.from_raw(data, feature.dtype), offsets // size)


def _zlib(blobs: Blobs, feature: Feature) -> Decoded:
    limit = feature.unit * tensor_proto.item_size(feature.dtype) if feature.is_fixed else MAX_INFLATED
    inflated, total = [], 0
    for i in range(len(blobs)):
        stream = isal_zlib.decompressobj()
        try:
            inflated.append(stream.decompress(blobs.view(i), limit + 1))
        except isal_zlib.IsalError as error:  # type: ignore[misc]
            raise RowError(i, f"is not a sound zlib stream ({error})", kind=CorruptRecordError) from None
        if len(inflated[-1]) > limit:
            raise RowError(i, f"inflates to more than the {limit} bytes that shape {feature.shape} allows")
        if (total := total + len(inflated[-1])) > MAX_TOGETHER:
            raise RowError(i, f"inflates the values that are read together past the limit of {MAX_TOGETHER} bytes")
        if not stream.eof or stream.unused_data:
            raise RowError(i, "is a zlib stream that is cut short or followed by other bytes", kind=CorruptRecordError)
    return _raw(Blobs.of(inflated), feature)


def _tensor(blobs: Blobs, feature: Feature) -> Decoded:
    codes, ranks, dims, contents = tensor_proto.read_headers(blobs)
    if len(blobs) and not feature.is_text and (codes == tensor_proto.CODES[feature.dtype]).all():
        sizes = dims.prod(axis=1) * tensor_proto.item_size(feature.dtype)
        if (ranks == ranks[0]).all() and (sizes == contents.stops - contents.starts).all():
            return _raw(contents, feature)._replace(shapes=dims[:, : ranks[0]])
    arrays = [tensor_proto.parse(blobs.view(i), i) for i in range(len(blobs))]
    dtypes = {array.dtype for array in arrays}
    if len(dtypes) > 1 and not feature.is_text and all(dtype.kind in "biufc" for dtype in dtypes):
        for i, array in enumerate(arrays):
            arrays[i], changed = cast(array, feature.numpy_dtype)
            if changed >= 0:
                raise RowError(i, feature.cannot_hold(array.flat[changed]))
    return from_arrays(arrays, feature)


def _image(blobs: Blobs, feature: Feature) -> Decoded:
    from .images import decode_all  # Its libraries are an extra.

    return Decoded(*decode_all(blobs, feature, MAX_TOGETHER)) if len(blobs) else from_arrays([], feature)


def from_arrays(arrays: list[np.ndarray], feature: Feature) -> Decoded:
    """One array for each bytes value, as `Decoded`."""
    if not arrays:
        return Decoded(np.empty(0, feature.numpy_dtype), np.zeros(1, np.int64))
    first = arrays[0]
    for i, array in enumerate(arrays):
        if (array.dtype, array.ndim) != (first.dtype, first.ndim):
            raise RowError(i, f"holds {array.dtype} {array.shape}, but another holds {first.dtype} {first.shape}")
    shapes = np.array([array.shape for array in arrays], np.int64).reshape(len(arrays), first.ndim)
    return Decoded(np.concatenate(arrays, axis=None), offsets_of(shapes.prod(axis=1)), shapes)


DECODERS: dict[str, Callable[[Blobs, Feature], Decoded]] = {
    "raw": _raw,
    "zlib": _zlib,
    "tensor": _tensor,
    "image": _image,
}
"""Each raises `RowError` with the index of the bytes value at fault."""
