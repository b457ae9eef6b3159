"""From a text file's stored bytes to `str`: its compression and its encoding."""

from __future__ import annotations

import codecs
import re
from typing import Any

import numpy as np
from isal import isal_zlib

from ...columns.blobs import Blobs, UndecodableError
from ...columns.column import objects
from ...errors import CorruptRecordError, Place, RowError
from ...storage.compression import compression_by_magic, refuse_other_codecs
from ...storage.paths import DataFile, refuse_lfs_pointer

_CONTROL = re.compile(rb"[\x00-\x08\x0e-\x1a]")
_ARCHIVE = re.compile(
    rb"(?P<bzip2>BZh\d1AY&SY)|(?P<xz>\xfd7zXZ\0)|(?P<zstd>\x28\xb5\x2f\xfd)|(?P<ZIP>PK\x03\x04)|(?P<Parquet>PAR1\x15)"
)
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
}


def detect_compression(file: DataFile) -> str | None:
    """By content. Text can start like a zlib stream ("x^", "80"), but it neither ends one nor has control bytes."""
    with file.open() as stream:
        start = stream.read(1024)
    refuse_lfs_pointer(file, start)
    refuse_other_codecs(file, start)
    if other := _ARCHIVE.match(start):
        cause = f"this is a {other.lastgroup} file; unpack or export it as plain text, or as gzip"
        raise CorruptRecordError(cause, Place(file.path))
    found = compression_by_magic(start)
    if found != "zlib":
        return found
    inflater = isal_zlib.decompressobj()
    try:
        inflater.decompress(start)
    except isal_zlib.IsalError:  # type: ignore[misc]
        return found if start.startswith(b"x") and _CONTROL.search(start) else None
    return found if inflater.eof or _CONTROL.search(start) else None


def codec_name(encoding: str) -> str:
    "".encode(encoding)  # Refuses what is not a text encoding.
    return codecs.lookup(encoding).name.removesuffix("-sig")


def byte_order_mark(start: bytes) -> tuple[int, str | None]:
    """The size of the mark that a file starts with, and the codec that it stands for."""
    return next(((len(mark), codec) for mark, codec in _MARKS.items() if start.startswith(mark)), (0, None))


def is_decodable(data: Any, codec: str) -> bool:
    try:
        str(data, codec)
    except UnicodeError:
        return False
    return True


def decoded(values: Blobs, codec: str | None) -> np.ndarray:
    """An object array of `str`, or of `bytes` if `codec` is None. Raises `RowError`."""
    texts: list[str] = []
    try:
        if codec in (None, "utf-8"):
            return values.objects(text=bool(codec))
        for value in values.objects():
            texts.append(str(value, str(codec)))
        return objects(texts)
    except UndecodableError as error:
        row, cause = error.index, error.cause
    except UnicodeError as error:
        row, cause = len(texts), f"is not {codec} text ({error})"
    raise RowError(row, f"{cause}; pass the file's encoding, such as encoding='cp1252'", kind=CorruptRecordError)


def excerpt(values: Blobs, i: int) -> str:
    """The start of a value, quoted for a message."""
    return repr(str(values.view(i)[:60], "utf-8", "replace"))
