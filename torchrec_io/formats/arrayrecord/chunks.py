"""The headers of the chunks that make up a file, which tell where records lie without decompressing any."""

from __future__ import annotations

import struct
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

from ...errors import CorruptRecordError, Place
from ...storage.paths import DataFile, refuse_lfs_pointer
from ..tfrecord.framing import starts_a_record

SIGNATURE = b"\x83\xaf\x70\xd1\x0d\x88\x4a\x3f"
BLOCK = 1 << 16
_BLOCK_HEADER = 24
_HEADER = struct.Struct("<8sQ8xQQ")
_MAGIC = b"\x10\xde\xc0\xeb\xfe\x84\xce\xc3\xc9\x71"  # The field that follows the footer's offset in the postscript.
POSTSCRIPT = 256


class Chunk(NamedTuple):
    """A group of records. `digest` is the header's hash, which covers the content's."""

    start: int
    stop: int
    records: int
    digest: bytes


def is_arrayrecord(file: DataFile) -> bool:
    return b"".join(file.pieces(0, min(len(SIGNATURE), file.size))) == SIGNATURE


def chunks(stream: BinaryIO, start: int, stop: int) -> Iterator[Chunk]:
    """The chunks that have records, up to `stop` or the first that does not fit. Hashes are not checked."""
    while start < stop:
        stream.seek(start)
        header, to_block = stream.read(_HEADER.size + _BLOCK_HEADER), -start % BLOCK
        header = header[:to_block] + header[to_block + _BLOCK_HEADER :]
        if len(header) < _HEADER.size:
            return
        digest, size, kind_and_records, _ = _HEADER.unpack_from(header)
        size, records = size + _HEADER.size, kind_and_records >> 8
        usable = BLOCK - _BLOCK_HEADER
        end = start + size + (size + (start + usable - 1) % BLOCK) // usable * _BLOCK_HEADER
        padded = start + records  # A chunk has a byte for each record, and does not end in a block's header.
        end = max(end, padded + max(-padded % BLOCK - usable + 1, 0))
        if end > stop:
            return
        if records:
            yield Chunk(start, end, records, digest)
        start = end


def offset_of(stream: BinaryIO, size: int, record: int) -> int | None:
    """Where a record's group starts, or where the headers stop making sense."""
    end = None
    for chunk in chunks(stream, 0, size):
        if (record := record - chunk.records) < 0:
            return chunk.start
        end = chunk.stop
    return end


def check_start(file: DataFile, stream: BinaryIO) -> None:
    stream.seek(0)
    refuse_lfs_pointer(file, start := stream.read(64))
    if not start.startswith(SIGNATURE):
        if starts_a_record(start):
            raise CorruptRecordError("this is a TFRecord file; read it with TFRecordDataset", Place(file.path))
        found = f"it starts with {start[:16]!r}" if start else "it is empty"
        raise CorruptRecordError(f"this is not an ArrayRecord file: {found}", Place(file.path))


def footer_offset(file: DataFile, stream: BinaryIO) -> int:
    """Where the table of groups starts. Raises if the file does not end as an ArrayRecord file does."""
    stream.seek(last := max(file.size - BLOCK, 0))
    _, *fields = stream.read(POSTSCRIPT).split(_MAGIC)
    # The postscript is there three times, so the second lies between two magic numbers: a tag and a varint.
    offset = sum((byte & 127) << 7 * i for i, byte in enumerate(fields[0][1:])) if fields[1:] else 0
    if file.size % BLOCK or not 0 < offset < last:
        cause = "the file does not end in ArrayRecord's index: it is cut short or damaged, its writer was not closed"
        raise CorruptRecordError(f"{cause}, or it is a plain Riegeli file", Place(file.path, offset=last))
    return offset
