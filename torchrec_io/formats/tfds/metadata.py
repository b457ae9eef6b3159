"""Reading the small files that describe a TFDS directory."""

from __future__ import annotations

import contextlib
import json
import operator
from collections.abc import Iterator
from typing import Any

from ...errors import CorruptRecordError, Place, RecordError
from ...storage.compression import compression_by_magic, plain_start
from ...storage.paths import DataFile, refuse_lfs_pointer

MAX_SIZE = 64 << 20


@contextlib.contextmanager
def understanding(file: DataFile) -> Iterator[None]:
    """Whatever goes wrong in taking a file's content apart is that file's fault."""
    try:
        yield
    except RecordError:
        raise
    except (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError) as error:
        cause = f"the field {error} is missing" if isinstance(error, KeyError) else str(error)
        raise CorruptRecordError(f"this is not what TFDS writes: {cause}", Place(file.path)) from None


def read_text(file: DataFile) -> str:
    if file.size > MAX_SIZE:
        raise RecordError(f"the file has {file.size} bytes, and the limit is {MAX_SIZE}", Place(file.path))
    with file.open(whole=True) as stream:
        content = stream.read(file.size)
    refuse_lfs_pointer(file, content)
    if compression_by_magic(content) == "gzip":  # As a store gives an object with `Content-Encoding: gzip`.
        content = plain_start(file, MAX_SIZE) or content
    with understanding(file):
        return content.decode("utf-8-sig")


def read_json(file: DataFile) -> Any:
    text = read_text(file)
    with understanding(file):
        return json.loads(text)


def field(message: Any, name: str, default: Any = None) -> Any:
    """A field of a protobuf message in JSON, which may spell `shard_lengths` that way or as `shardLengths`."""
    first, *rest = name.split("_")
    found = message.get(name, message.get(first + "".join(map(str.title, rest))))
    return default if found is None else found


def integer(value: Any) -> int:
    """Protobuf writes 64-bit integers as strings."""
    found = int(value) if isinstance(value, str) else operator.index(value)
    if not -1 <= found < 1 << 48:
        raise ValueError(f"the number {found} is out of range")
    return found
