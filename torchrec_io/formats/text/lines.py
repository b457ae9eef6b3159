"""Text files as a source of lines."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, BinaryIO, Self

import numpy as np

from ..._native.delimiters import find_any
from ..._native.jit import I64, U8, I64Out, gil_kernel
from ..._native.memory import load8
from ..._support.arguments import whole_number
from ..._support.lazy import lazy
from ...columns.blobs import Blobs
from ...columns.column import Column, Columns, objects
from ...features import Feature
from ...sources.base import IndexPath
from ...storage.growing import Walk
from ...storage.paths import DataFile, Files, find_files
from .decoding import codec_name, decoded, is_decodable
from .scanning import CR, LF, Chunk, Scanner, TextFault, TextSource, whole_lines

_INDEX_VERSION = 1
_PART = re.compile(r"^part-\d|\d-of-\d+\.json$")
_LONGEST_LOOKED_AT = 1 << 20


class TextLineSource(TextSource):
    format = "text"

    def __init__(
        self,
        files: Files,
        skip: int = 0,
        comment: str | bytes | None = None,
        *,
        encoding: str | None = "utf-8",
        skip_damaged: int = 0,
        index: IndexPath | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        if comment is not None and not (isinstance(comment, str | bytes) and comment):
            raise ValueError(f"comment must be the text that comment lines start with, or None, not {comment!r}")
        self._skip, self._comment = whole_number(skip, "skip"), comment
        self.encoding = None if encoding is None else codec_name(encoding)
        super().__init__(find_files(files, storage_options=storage_options, is_data=_is_json_lines))
        self.skipping(skip_damaged).indexed_at(index, storage_options)

    @property
    def scanner_key(self) -> Any:
        return "lines", _INDEX_VERSION, self._skip, self._comment, self.encoding

    def scanner(self) -> Scanner:
        return _LineScanner(self._skip, self._comment, self.encoding)

    @property
    def can_stream(self) -> bool:
        return not _is_wide(self.encoding) and not self.skip_damaged

    def walker(self, start: Self) -> Walk:
        def walk(file: DataFile, stream: BinaryIO, size: int) -> Iterator[np.ndarray]:
            for starts, end in self.records_in(file, stream, self.scanner(), [], size):
                if len(starts):
                    yield np.append(starts, end)

        return walk

    @lazy
    def features(self) -> dict[str, Feature]:
        return {"text": Feature("str" if self.encoding else "bytes")}

    def decode(self, ids: np.ndarray, names: Sequence[str]) -> Columns:
        files, starts, sizes = self.index.ranges(ids)
        records = self.index.reader.gather(files, starts, sizes)
        if not _is_wide(self.encoding):
            return {"text": Column(decoded(_first_lines(records), self.encoding))}
        # Each file has its own byte order. The scan has checked the first lines, so only what follows can be replaced.
        texts = (str(data, self.summaries[file], "replace") for data, file in zip(records.objects(), files.tolist()))
        return {"text": Column(objects([text.partition("\n")[0].rstrip("\r") for text in texts]))}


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
            decoded(records if _is_wide(self._codec) else _first_lines(records), self._codec)

    def summary(self) -> Any:
        return self._codec


def _is_json_lines(file: DataFile) -> bool:
    """Whether a `.json` file is JSON Lines, as Spark and Beam write them, and not one document of metadata."""
    if not file.name.endswith(".json"):
        return False
    if _PART.search(file.name):
        return True
    with file.open() as stream:
        first, rest = stream.readline(_LONGEST_LOOKED_AT), stream.read(64)
    try:
        return isinstance(json.loads(first), dict | list) and bool(rest.strip())
    except (ValueError, RecursionError):
        return False


def _is_wide(codec: str | None) -> bool:
    return codec is not None and "\n".encode(codec) != b"\n"


def _first_lines(records: Blobs) -> Blobs:
    stops = np.empty(len(records), np.int64)
    _find_ends(records.buffer, records.starts, records.stops, stops)
    return Blobs(records.buffer, records.starts, stops)


@gil_kernel
def _find_ends(buffer: U8, starts: I64, stops: I64, ends: I64Out) -> None:
    for i in range(len(starts)):
        end = find_any(buffer, starts[i], stops[i], LF, LF, LF)
        while end > starts[i] and load8(buffer, end - 1) == CR:
            end -= 1
        ends[i] = end
