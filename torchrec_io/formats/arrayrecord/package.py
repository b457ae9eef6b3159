"""Every use of the `array_record` package, which decompresses groups of records and checks their hashes."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Iterator
from typing import Any

from ...errors import CorruptRecordError, Place, RowError, printable

_RANDOM_ACCESS = "readahead_buffer_size:0,max_parallelism:0"
_BUFFER = 4096


def module() -> Any:
    try:
        from array_record.python import array_record_module
    except ImportError as error:
        advice = "pip install 'torchrec_io[arrayrecord]'"
        raise ImportError(f"reading ArrayRecord files needs the array_record package: {advice}") from error
    return array_record_module


class OpenFile:
    """Holds one descriptor until it is dropped. Thread-safe. `shown` is the file's name in messages."""

    def __init__(self, path: str, shown: str) -> None:
        make = module().ArrayRecordReader
        with _calls.one():
            self._reader = make(os.fsencode(path), _RANDOM_ACCESS, file_reader_buffer_size=_BUFFER)
        if not self._reader.ok():
            os.close(
                os.open(path, os.O_RDONLY | os.O_NONBLOCK)
            )  # If the operating system has a reason, that is raised.
            try:
                self._reader.close()
            except (RuntimeError, UnicodeError) as error:
                raise CorruptRecordError(f"the file's index is damaged ({_words(error)})", Place(shown)) from None
        self.count: int = self._reader.num_records()
        self._seeking = threading.Lock()

    def pick(self, records: list[int]) -> list[bytes]:
        """`read` in the caller's thread and under the GIL, for small records. After a fault every read fails.

        The package has a thread for each of the machine's cores, and to wake them takes longer than 50 such records.
        """
        seek, read = self._reader.seek, self._reader.read
        try:
            with _calls.one(), self._seeking:
                return [seek(record) or read() for record in records]
        except (RuntimeError, UnicodeError) as error:
            raise RowError(0, _words(error), kind=CorruptRecordError) from None

    def read(self, records: list[int], row: int = 0) -> list[bytes]:
        """In the package's threads. Raises `RowError` for the first that is damaged, counting from `row`."""
        try:
            with _calls.one():
                return self._reader.read(records)
        except (RuntimeError, UnicodeError) as error:
            if len(records) == 1:
                cause = f"the record's group is damaged ({_words(error)})"
                raise RowError(row, cause, kind=CorruptRecordError) from None
        half = len(records) // 2
        return self.read(records[:half], row) + self.read(records[half:], row + half)


def _words(error: Exception) -> str:
    """Without the path and position that follow, which may be those of a copy."""
    return printable(str(error).split(";")[0][:200])


class _Calls:
    """Makes a fork wait for calls into the package, whose locks a child would otherwise inherit held."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._gate, self._ended, self._running = threading.Lock(), threading.Condition(), 0

    @contextlib.contextmanager
    def one(self) -> Iterator[None]:
        with self._gate, self._ended:
            self._running += 1
        try:
            yield
        finally:
            with self._ended:
                self._running -= 1
                self._ended.notify()

    def hold(self) -> None:
        self._gate.acquire()
        with self._ended:
            self._ended.wait_for(lambda: not self._running)

    def release(self) -> None:
        self._gate.release()


_calls = _Calls()
os.register_at_fork(before=_calls.hold, after_in_parent=_calls.release, after_in_child=_calls.reset)
