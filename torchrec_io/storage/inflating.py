"""Inflating a file a range at a time. Where one ends is kept in the cache, for any process to go on from."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from isal import isal_zlib

from .._native.zlib import RAW, Inflation
from ..errors import CorruptRecordError, Place
from . import cache
from .arrays import read_arrays, write_arrays
from .compression import WINDOW_BITS, refuse_bomb
from .datafile import DataFile

_OUT = 1 << 18
_LEAST_REQUEST, _MOST_REQUEST = 1 << 10, 16 << 20
_MOST_HELD = 1 << 20
_POINTS = 8  # As many as there may be ranks of a machine in one file.
_ROOMY = 8 << 20
_TRAILERS = {"gzip": 8, "zlib": 4}


class _Point(NamedTuple):
    """A place between two blocks. Its first `bits` are the last of `byte`, which comes before the byte `stored`.

    Attributes:
        crc, own_crc: those of all the plain bytes before it, and of the ones in its own stream.
        held: stored bytes from there on that have been fetched already.
    """

    plain: int = 0
    stored: int = 0
    bits: int = 0
    byte: int = 0
    crc: int = 0
    own_crc: int = 0
    window: bytes = b""
    held: bytes = b""


class Inflater:
    """One file's, for one thread at a time. `crc` is that of all its plain bytes, if it is known."""

    def __init__(self, file: DataFile, compression: str, crc: int | None) -> None:
        self._file, self._compression, self._expected = file, compression, crc
        self._path = cache.entry(f"{cache.COPY}points", file)
        self._start_from(_Point())

    def _start_from(self, point: _Point) -> None:
        self._point, self._plain, self._crc, self._own_crc = point, point.plain, point.crc, point.own_crc
        self._held, self._base, self._at = bytearray(point.held), point.stored, point.stored
        self._is_raw = bool(point.stored)
        self._stream = Inflation(RAW, point.bits, point.byte, point.window) if self._is_raw else None

    def read(self, start: int, stop: int, write: Callable[[Any], None]) -> None:
        """Give the plain bytes from `start` to `stop`, or to the file's end if that comes first."""
        points = self._load()
        nearest = max((point for point in points if point.plain <= start), default=_Point())
        if not nearest.plain <= self._plain <= start:
            self._start_from(nearest)
        # A point that others may still need is kept, and one that this range simply follows on from is not.
        spent = self._point.plain if start - self._plain <= max(stop - start, _OUT) else -1
        try:
            self._advance(start, stop, lambda data: None)
            self._advance(stop, stop, write)
        except BaseException:
            self._start_from(nearest)
            raise
        held = self._held[self._point.stored - self._base :] if self._point.stored >= self._base else b""
        kept = [point for point in points if point.plain not in (spent, self._point.plain)]
        self._save([*kept, self._point._replace(held=bytes(held[:_MOST_HELD]))][-_POINTS:])

    def _advance(self, stop: int, wanted: int, write: Callable[[Any], None]) -> None:
        out = np.empty(_OUT, np.uint8)
        while self._plain < stop:
            if self._stream is None:
                if self._at == self._file.size:
                    break
                self._stream, self._is_raw, self._own_crc = Inflation(WINDOW_BITS[self._compression]), False, 0
            data = np.frombuffer(self._held, np.uint8)[self._at - self._base :]
            try:
                taken, made, is_over = self._stream.run(data, out[: stop - self._plain])
            except ValueError as error:
                raise self._error(f"is damaged, or followed by other bytes ({error})") from None
            del data
            self._at, self._plain = self._at + taken, self._plain + made
            self._crc, self._own_crc = (isal_zlib.crc32(out[:made].data, crc) for crc in (self._crc, self._own_crc))
            write(out[:made].data)
            refuse_bomb(self._file.path, self._compression, self._plain, self._at)
            if is_over:
                self._end_stream()
            elif taken and (found := self._stream.between_blocks()):
                byte = self._held[self._at - self._base - 1]
                self._point = _Point(self._plain, self._at, found[0], byte, self._crc, self._own_crc, found[1])
            elif not taken and not made and self._at == self._base + len(self._held):
                self._fetch(wanted - self._plain)

    def _end_stream(self) -> None:
        size, self._stream = _TRAILERS[self._compression] * self._is_raw, None
        while self._base + len(self._held) < self._at + size:
            self._fetch(0)
        trailer, self._at = self._held[self._at - self._base :][:4], self._at + size
        if self._is_raw and self._compression == "gzip" and int.from_bytes(trailer, "little") != self._own_crc:
            raise self._error("does not match its CRC")
        if self._at == self._file.size and self._expected not in (None, self._crc):
            raise self._error("is not the one that its index was made from; call save_index() again")

    def _fetch(self, plain: int) -> None:
        """About as many stored bytes as make so many plain ones."""
        start = self._base + len(self._held)
        if start >= self._file.size:
            raise self._error("is cut short")
        keep = (
            self._point.stored
            if self._point.stored - self._base >= 0 and len(self._held) < _MOST_REQUEST * 2
            else self._at
        )
        del self._held[: keep - self._base]
        self._base = keep
        size = int(plain * (self._at / self._plain if self._plain else 0.25) * 1.05)
        for piece in self._file.pieces(
            start, min(start + min(max(size, _LEAST_REQUEST), _MOST_REQUEST), self._file.size)
        ):
            self._held += piece

    def _error(self, cause: str) -> CorruptRecordError:
        return CorruptRecordError(f"the {self._compression} stream {cause}", Place(self._file.path, offset=self._plain))

    def _load(self) -> list[_Point]:
        found, points = read_arrays(self._path), []
        for number, (*numbers, window, held) in enumerate(found.note if found else ()):
            assert found
            data = found.arrays[str(number)].tobytes()
            points.append(_Point(*numbers, data[:window], data[window : window + held]))  # type: ignore[call-arg]
        return points

    def _save(self, points: list[_Point]) -> None:
        note = [[*point[:-2], len(point.window), len(point.held)] for point in points if point.stored]
        data = [point.window + point.held for point in points if point.stored]
        arrays = {str(n): np.frombuffer(each + bytes(-len(each) % 8), np.int64) for n, each in enumerate(data)}
        # In a tiny cache, the points of many small files would push out their data.
        is_worth_it = cache.limit() >= _ROOMY or 4 * self._file.size > cache.limit()
        if note and self._stream and is_worth_it:
            with contextlib.suppress(BlockingIOError), cache.lock(self._path), cache.writing(self._path) as out:
                write_arrays(out, note, arrays)
                out.publish()
