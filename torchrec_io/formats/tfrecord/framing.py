"""TFRecord framing: a length, its CRC, the payload and its CRC."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ..._native.crc import crc32c, crc32c_fetching, crc32c_of_word, fill_long_crcs
from ..._native.jit import I64, U8, I64Out, U8Out, helper, kernel
from ..._native.memory import SLACK, bytes_at, copy, load32, load64, prefetch_range, store32, store64, with_slack
from ...columns.blobs import Blobs
from ...errors import CorruptRecordError, Place, RowError
from ...storage.compression import compression_by_magic, plain_start, refuse_other_codecs
from ...storage.gather import Checksums
from ...storage.index import Index
from ...storage.paths import DataFile, refuse_lfs_pointer

HEADER, FOOTER = 12, 4
MAX_PAYLOAD = (1 << 31) - 1  # Also protobuf's limit.
BLOCK_RECORDS, BLOCK_BYTES = 32, 32 << 10
"""Kernels take so many records at a time, or fewer that make so many bytes, which then stay in the cache."""

_CHUNK = 1 << 20
_MORE, _FULL, _BAD_LENGTH, _BAD_PAYLOAD = range(4)
_PAYLOAD_CRC = "the payload does not match its CRC"
_LENGTH_CRC = "the record's length does not match its CRC"
_OTHER_KINDS = {
    b"PAR1": "a Parquet file",
    b"PK\x03\x04": "a ZIP archive",
    b"\x28\xb5\x2f\xfd": "compressed with Zstandard",
    b"BZh": "compressed with bzip2",
    b"\xfd7zXZ": "compressed with xz",
    b"\x83\xaf\x70\xd1\x0d\x88\x4a\x3f": "an ArrayRecord or Riegeli file; try ArrayRecordDataset",
    b"\x89HDF": "an HDF5 file",
    b"SQLite format": "an SQLite database",
    b"<!DOCTYPE": "a web page",
    b"<html": "a web page",
    b"<?xml": "an XML document",
}


class Chunk(NamedTuple):
    """Whole records that follow one another. `payloads` lasts until the next chunk; `digest` covers all CRCs so far."""

    first: int
    offsets: np.ndarray
    payloads: Blobs
    digest: int

    @property
    def end(self) -> int:
        return int(self.offsets[-1] + self.payloads.stops[-1] - self.payloads.starts[-1]) + HEADER + FOOTER


class Damage(NamedTuple):
    """`size` bytes that hold no intact record, or None if the rest of the file cannot be read."""

    error: CorruptRecordError
    size: int | None

    @property
    def is_stretch(self) -> bool:
        """Whether the framing was lost, so that the bytes may have been many records."""
        return self.error.cause != _PAYLOAD_CRC


def detect_compression(file: DataFile) -> str | None:
    """By content. A plain file can start like a compressed one, but only it starts with a length and its CRC."""
    with file.open() as stream:
        start = stream.read(64)
    refuse_lfs_pointer(file, start)
    if starts_a_record(start):
        return None
    refuse_other_codecs(file, start)
    return compression_by_magic(start)


def first_bytes(file: DataFile, size: int) -> bytes:
    """The start of any file, inflated if it is compressed."""
    with file.open() as stream:
        start = stream.read(size)
    return start if starts_a_record(start) or not compression_by_magic(start) else plain_start(file, size) or start


def starts_a_record(start: bytes) -> bool:
    return len(start) >= HEADER and _find_header(with_slack(start), 0, HEADER) == 0


def scan(
    stream: Any, path: str, check_payloads: bool, chunk: int = _CHUNK, resume: bool = True
) -> Iterator[Chunk | Damage]:
    """The records of a plain stream, and any damage between them. With `resume` it finds the next intact record."""
    buffer, bounds = np.empty(chunk + SLACK, np.uint8), np.empty(chunk // 64 + 2, np.int64)
    base = at = filled = record = digest = 0
    ended, broken = False, None
    lost: CorruptRecordError | None = None  # Set while looking for the next record.

    def damage(cause: str) -> CorruptRecordError:
        return CorruptRecordError(cause, Place(path, record, base + at))

    while True:
        if lost is not None:
            if not resume:
                yield Damage(lost, None)
                return
            at = _find_header(buffer, at, filled)
            if at + HEADER <= filled or ended:
                at = at if at + HEADER <= filled else filled
                yield Damage(lost, base + at - (lost.offset or 0))
                lost, record = None, record + 1
        status, length = _MORE, 0
        if lost is None:
            count, status, digest = _frame(buffer, at, filled, check_payloads, digest, bounds)
            if count:
                starts, stops = bounds[:count], bounds[1 : count + 1]
                yield Chunk(record, starts + base, Blobs(buffer, starts + HEADER, stops - FOOTER), digest)
                at, record = int(bounds[count]), record + count
            if filled - at >= HEADER:
                length = int.from_bytes(buffer[at : at + 8].tobytes(), "little")
        if status == _FULL:
            continue
        if status == _BAD_LENGTH:
            lost = damage(_LENGTH_CRC if base + at else _not_tfrecord(buffer[: min(filled, 64)].tobytes()))
        elif status == _BAD_PAYLOAD:
            lost = damage(_PAYLOAD_CRC)
            after = at + HEADER + length + FOOTER
            # If no record follows, bytes may have been lost from this one, and the next starts within it.
            at = after if after + HEADER > filled or _find_header(buffer, after, after + HEADER) == after else at + 1
        elif length > MAX_PAYLOAD:
            lost, at = damage(f"the record claims {length} bytes, and the limit is {MAX_PAYLOAD}"), at + 1
        elif ended:
            if at == filled or broken:
                break
            if filled - at < HEADER:
                lost = damage(f"the file is cut short, {filled - at} bytes into a record's header")
            else:
                lost = damage(f"the file is cut short: the record has {filled - at} of its {length + 16} bytes")
            at += 1
        else:
            # The buffer doubles only as data arrives, so a false length allocates nothing.
            rest = buffer[at:filled]
            if 2 * len(rest) > len(buffer) - SLACK:
                buffer = np.empty(2 * len(buffer), np.uint8)
            buffer[: len(rest)] = rest
            base, at, filled = base + at, 0, len(rest)
            try:
                while filled < len(buffer) - SLACK and not ended:
                    got = stream.readinto1(buffer[filled:-SLACK].data)
                    filled, ended = filled + got, not got
            except CorruptRecordError as error:
                ended, broken = True, error
    if broken:
        yield Damage(damage(broken.cause), None)


def _not_tfrecord(start: bytes) -> str:
    kind = next((kind for magic, kind in _OTHER_KINDS.items() if start.startswith(magic)), None)
    if kind:
        return f"this is not a TFRecord file: it is {kind}"
    return f"this is not a TFRecord file, or its start is damaged: {_LENGTH_CRC} (it starts with {start[:16]!r})"


def gather_payloads(index: Index, ids: np.ndarray) -> tuple[Blobs, Blobs]:
    """These records and their payloads, with both CRCs of each checked. Raises `RowError`."""
    crcs = np.full(len(ids), -1)
    records = index.gather(ids, Checksums(HEADER, FOOTER, crcs))
    return records, checked_payloads(records, crcs)


def checked_payloads(records: Blobs, crcs: np.ndarray) -> Blobs:
    """`crcs` has that of each payload, or -1 where it is not known yet. Raises `RowError`."""
    starts, stops = records.starts + HEADER, records.stops - FOOTER
    fill_long_crcs(records.buffer, starts, stops, crcs)
    row, status = _check(records.buffer, records.starts, records.stops, crcs, stops)
    if row >= 0:
        raise RowError(row, _PAYLOAD_CRC if status == _BAD_PAYLOAD else _LENGTH_CRC, kind=CorruptRecordError)
    return Blobs(records.buffer, starts, stops)


def frame(values: Blobs) -> np.ndarray:
    """The bytes of a file whose payloads are these values."""
    out = np.empty((values.stops - values.starts + HEADER + FOOTER).sum(), np.uint8)
    fill_long_crcs(values.buffer, values.starts, values.stops, crcs := np.full(len(values), -1))
    _wrap(values.buffer, values.starts, values.stops, crcs, out)
    return out


@helper
def _mask(crc: int) -> int:
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


@helper
def _has_header(buffer: U8, at: int) -> bool:
    return _mask(crc32c_of_word(load64(buffer, at))) == load32(buffer, at + 8)


@helper
def is_intact(buffer: U8, start: int, stop: int, seal: int, upcoming: int) -> bool:
    """Whether a payload has the length in its header and the stored CRC `seal`. It fetches the address `upcoming`."""
    if not _has_header(buffer, start - HEADER) or load64(buffer, start - HEADER) != stop - start:
        return False
    return _mask(crc32c_fetching(buffer, start, stop, upcoming)) == seal


@helper
def copy_some(buffer: U8Out, starts: I64, stops: I64, origins: I64, first: int) -> int:
    """Copy a block of records from `first` on, whose payloads are at `origins`. Returns its end, or -1 for damage."""
    stop = first
    while stop < min(first + BLOCK_RECORDS, len(starts)) and starts[stop] - starts[first] < BLOCK_BYTES:
        stop += 1
    return stop if copy_checked(buffer, starts, stops, origins, first, stop) else -1


@helper
def copy_checked(buffer: U8Out, starts: I64, stops: I64, origins: I64, first: int, stop: int) -> bool:
    """Copy these records, and say whether they are intact. As many after them are fetched meanwhile."""
    # Random reads wait on memory. Asked for together, they wait together.
    for record in range(stop, min(2 * stop - first, len(starts))):
        prefetch_range(origins[record] - HEADER, origins[record] + stops[record] - starts[record] + FOOTER)
    for record in range(first, stop):
        size = HEADER + stops[record] - starts[record] + FOOTER
        copy(buffer, starts[record] - HEADER, bytes_at(origins[record] - HEADER, size), 0, size)
    for record in range(first, stop):
        is_long = stops[record] - starts[record] > 1024
        upcoming = origins[min(record + stop - first, len(starts) - 1)] + 1024 if is_long else origins[record]
        if not is_intact(buffer, starts[record], stops[record], load32(buffer, stops[record]), upcoming):
            return False
    return True


@kernel
def _find_header(buffer: U8, at: int, end: int) -> int:
    """The first place with a length and its CRC, or else the first too near `end` to tell."""
    while at + HEADER <= end and not _has_header(buffer, at):
        at += 1
    return at


@kernel
def _frame(buffer: U8, at: int, end: int, check_payloads: bool, digest: int, bounds: I64Out) -> tuple[int, int, int]:
    """List the whole, intact records from `at` on. Returns their count, why it stopped, and a digest."""
    count = 0
    bounds[0] = at
    while count + 1 < len(bounds):
        if end - at < HEADER:
            return count, _MORE, digest
        if not _has_header(buffer, at):
            return count, _BAD_LENGTH, digest
        length = load64(buffer, at)
        if not 0 <= length <= end - at - HEADER - FOOTER:
            return count, _MORE, digest
        stop = at + HEADER + length
        if check_payloads and _mask(crc32c(buffer, at + HEADER, stop)) != load32(buffer, stop):
            return count, _BAD_PAYLOAD, digest
        digest = (digest * 16381 + load32(buffer, stop)) % 0xFFFFFFFFFFC5
        at, count = stop + FOOTER, count + 1
        bounds[count] = at
    return count, _FULL, digest


@kernel
def _check(buffer: U8, starts: I64, stops: I64, crcs: I64, payload_stops: I64Out) -> tuple[int, int]:
    for row in range(len(starts)):
        at = starts[row]
        if stops[row] - at < HEADER + FOOTER or not _has_header(buffer, at):
            return row, _BAD_LENGTH
        length = load64(buffer, at)
        if not 0 <= length <= stops[row] - at - HEADER - FOOTER:
            return row, _BAD_LENGTH
        stop = at + HEADER + length
        is_known = crcs[row] >= 0 and stop + FOOTER == stops[row]
        if _mask(crcs[row] if is_known else crc32c(buffer, at + HEADER, stop)) != load32(buffer, stop):
            return row, _BAD_PAYLOAD
        payload_stops[row] = stop
    return -1, _MORE


@kernel
def _wrap(buffer: U8, starts: I64, stops: I64, crcs: I64, out: U8Out) -> None:
    to = 0
    for row in range(len(starts)):
        length = stops[row] - starts[row]
        store64(out, to, length)
        store32(out, to + 8, _mask(crc32c_of_word(length)))
        copy(out, to + HEADER, buffer, starts[row], length)
        crc = crcs[row] if crcs[row] >= 0 else crc32c(buffer, starts[row], stops[row])
        store32(out, to + HEADER + length, _mask(crc))
        to += HEADER + length + FOOTER
