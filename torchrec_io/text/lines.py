"""Text files as a source of lines."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..arguments import whole_number
from ..blobs import Blobs
from ..columns import Column, Columns, objects
from ..errors import RowError
from ..features import Feature
from ..lazy import lazy
from ..native.delimiters import find_any
from ..native.jit import I64, U8, I64Out, gil_kernel
from ..native.memory import load8
from ..plan.order import groups
from ..storage.paths import DataFile, Files, find_files
from .decoding import codec_name, decoded, is_decodable
from .scanning import CR, LF, Chunk, Scanner, TextFault, TextSource, whole_lines

_INDEX_VERSION = 1


class TextLineSource(TextSource):
    def __init__(self, files: Sequence[DataFile], skip: int, comment: str | bytes | None, encoding: str | None) -> None:
        super().__init__(files)
        self._skip, self._comment, self.encoding = skip, comment, encoding

    @classmethod
    def open(
        cls,
        files: Files,
        skip: int = 0,
        comment: str | bytes | None = None,
        encoding: str | None = "utf-8",
        storage_options: Any = None,
    ) -> TextLineSource:
        if comment is not None and not (isinstance(comment, str | bytes) and comment):
            raise ValueError(f"comment must be the text that comment lines start with, or None, not {comment!r}")
        codec = None if encoding is None else codec_name(encoding)
        return cls(find_files(files, storage_options=storage_options), whole_number(skip, "skip"), comment, codec)

    @property
    def index_key(self) -> Any:
        return "lines", _INDEX_VERSION, self._skip, self._comment, self.encoding

    def scanner(self) -> Scanner:
        return _LineScanner(self._skip, self._comment, self.encoding)

    @lazy
    def features(self) -> dict[str, Feature]:
        return {"text": Feature("str" if self.encoding else "bytes")}

    def decode(self, ids: np.ndarray, names: Sequence[str]) -> Columns:
        files, starts, sizes = self.index.ranges(ids)
        records = self.index.reader.gather(files, starts, sizes)
        if self.encoding not in ("utf-16", "utf-32"):
            return {"text": Column(_lines(records, self.encoding))}
        texts, rows = np.empty(len(ids), object), np.arange(len(ids))
        for file, where in groups(files):  # Each file has its own byte order.
            try:
                texts[where] = _lines(records[where], self.index.summaries[file])
            except RowError as error:
                raise RowError(rows[where][error.row], error.cause, kind=error.kind) from None
        return {"text": Column(texts)}


class _LineScanner(Scanner):
    def __init__(self, skip: int, comment: str | bytes | None, codec: str | None) -> None:
        self._skip, self._comment, self._codec = skip, comment, codec

    def begin(self, codec: str | None) -> None:
        if codec and self._codec:
            if not codec.startswith(self._codec):
                raise TextFault(0, f"the file has the byte-order mark of {codec}; pass encoding={codec[:6]!r}")
            self._codec = codec

    def find(self, chunk: Chunk) -> tuple[np.ndarray, int]:
        if self._codec in ("utf-16", "utf-32"):
            if not chunk.size:
                return np.empty(0, np.int64), 0
            raise TextFault(0, f"the file has no byte-order mark; is its encoding '{self._codec}-le' or 'utf-8'?")
        starts, used = whole_lines(chunk, self._codec or "utf-8")
        starts, self._skip = starts[self._skip :], max(self._skip - len(starts), 0)
        if self._comment:
            prefix = self._comment.encode(self._codec or "utf-8") if isinstance(self._comment, str) else self._comment
            comments = np.flatnonzero(np.diff(starts, append=used) >= len(prefix))
            for at, byte in enumerate(prefix):
                comments = comments[chunk.buffer[starts[comments] + at] == byte]
            starts = np.delete(starts, comments)
        return starts, used

    def inspect(self, records: Blobs, base: int) -> None:
        if self._codec and not is_decodable(records.buffer[records.starts[0] : records.stops[-1]], self._codec):
            _lines(records, self._codec)

    def summary(self) -> Any:
        return self._codec


def _lines(records: Blobs, codec: str | None) -> np.ndarray:
    """The first line of each record, without its end. Raises `RowError`."""
    if codec and "\n".encode(codec) != b"\n":
        return objects([text.partition("\n")[0].rstrip("\r") for text in decoded(records, codec)])
    stops = np.empty(len(records), np.int64)
    _find_ends(records.buffer, records.starts, records.stops, stops)
    return decoded(Blobs(records.buffer, records.starts, stops), codec)


@gil_kernel
def _find_ends(buffer: U8, starts: I64, stops: I64, ends: I64Out) -> None:
    for i in range(len(starts)):
        end = find_any(buffer, starts[i], stops[i], LF, LF, LF)
        while end > starts[i] and load8(buffer, end - 1) == CR:
            end -= 1
        ends[i] = end
