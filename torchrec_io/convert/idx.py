"""MNIST and its relatives, from IDX files."""

from __future__ import annotations

import math
import os
import re
from pathlib import Path

import numpy as np

from ..errors import CorruptRecordError, Place, SchemaError
from ..storage.compression import compression_by_magic, open_plain
from ..storage.datafile import DataFile
from .records import Converted, converter_for
from .table import Table

_DTYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_STEMS = {"train": "train", "test": "(t10k|test)"}
_IMAGES = r"images([-.])idx3"
_MAX_BYTES = 8 << 30
_CHUNK = 16 << 20


def mnist(
    input: str | os.PathLike[str],
    output: str | os.PathLike[str],
    format: str = "tfrecord",
    shards: int = 1,
    overwrite: bool = False,
    *,
    split: str = "train",
    labels: str | os.PathLike[str] | None = None,
) -> Converted:
    """Write records of `image` (uint8 `[28, 28]` for MNIST) and `label` (int64). The files may be gzipped.

    Args:
        input: the folder of the IDX files, or the file of images.
        split: which files of a folder to take: `"train"` or `"test"`.
        labels: the file of labels, if its name does not follow from that of the images.

    Example:
        >>> np.array([0x803, 1, 28, 28, *[0] * 196], ">u4").tofile("train-images-idx3-ubyte")  # One black image.
        >>> np.array([0, 0, 8, 1, 0, 0, 0, 1, 7], np.uint8).tofile("train-labels-idx1-ubyte")
        >>> rio.convert.mnist(".", "mnist.tfrecord").num_records
        1
    """
    convert, path = converter_for(format), Path(input).expanduser()
    if split not in _STEMS:
        raise ValueError(f"split must be 'train' or 'test', not {split!r}")
    path = _images_in(path, split) if path.is_dir() else path
    images = read_idx(path)
    labels = Path(labels).expanduser() if labels else _labels_beside(path)
    classes = read_idx(labels)
    if images.ndim < 2 or classes.dtype.kind == "f" or classes.shape != images.shape[:1]:
        cause = f"its array of {images.shape} does not go with the {classes.dtype} labels {classes.shape} in {labels}"
        raise SchemaError(cause, Place(str(path)))
    table = Table(str(path), {"image": images, "label": classes.astype(np.int64)}, images.nbytes)
    return convert(table, output, shards, overwrite=overwrite)


def _images_in(folder: Path, split: str) -> Path:
    pattern = re.compile(rf"(.*[-_])?{_STEMS[split]}-{_IMAGES}-ubyte(\.gz)?")
    found = sorted(path for path in folder.rglob("*idx3-ubyte*") if pattern.fullmatch(path.name) and path.is_file())
    if not found:
        raise FileNotFoundError(f"{str(folder)!r} has no {split} images, such as train-images-idx3-ubyte.gz")
    if len({str(path).removesuffix(".gz") for path in found}) > 1:
        raise ValueError(f"{str(folder)!r} has several files of {split} images; give one of {list(map(str, found))}")
    return found[0]


def _labels_beside(images: Path) -> Path:
    name = re.sub(_IMAGES, r"labels\1idx1", images.name).removesuffix(".gz")
    for path in (images.with_name(name), images.with_name(f"{name}.gz")):
        if re.search(_IMAGES, images.name) and path.is_file():
            return path
    raise FileNotFoundError(f"found no file of labels beside {str(images)!r}; name it with labels=")


def read_idx(path: Path) -> np.ndarray:
    """Two zero bytes, a type, the count of axes, each axis as a big-endian u32, and the values."""
    file = DataFile.at(str(path))
    with file.open() as stream:
        compression = compression_by_magic(stream.read(3))
    with open_plain(file, compression) as stream:
        magic = stream.read(4)
        if len(magic) < 4 or magic[:2] != b"\0\0" or magic[2] not in _DTYPES or not 0 < magic[3] <= 8:
            raise CorruptRecordError(f"this is not an IDX file: it starts with {magic!r}", Place(file.path, offset=0))
        shape = [int.from_bytes(stream.read(4).ljust(4, b"\1")) for _ in range(magic[3])]
        dtype, data = np.dtype(_DTYPES[magic[2]]), bytearray()
        size = math.prod(shape) * dtype.itemsize
        if size > _MAX_BYTES or 0 in shape[1:]:
            cause = f"its header is damaged, or the shape {shape} is over the limit of {_MAX_BYTES} bytes"
            raise CorruptRecordError(cause, Place(file.path, offset=4))
        while len(data) <= size and (chunk := stream.read(_CHUNK)):
            data += chunk
    if len(data) != size:
        cause = f"the file is {'cut short' if len(data) < size else 'too long'} for its shape {shape}"
        raise CorruptRecordError(cause, Place(file.path, offset=4 + 4 * len(shape) + min(len(data), size)))
    return np.frombuffer(data, dtype).astype(dtype.newbyteorder("="), copy=False).reshape(shape)
