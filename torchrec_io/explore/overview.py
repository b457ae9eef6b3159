"""What can be said about a source quickly, whatever its size and whatever is wrong with it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..columns import to_records
from ..errors import SchemaError
from ..features import Feature
from ..sources.base import Source
from ..sources.files import FileSource
from ..storage.paths import DataFile
from ..tfrecord.source import TFRecordSource

METHODS = {
    "Concatenated": "concat",
    "Enumerated": "enumerate",
    "Filter": "filter",
    "LengthFilter": "filter_length",
    "Mapped": "map",
    "Renamed": "rename",
    "Slice": "slice",
    "Split": "split",
    "Windows": "windows",
    "Zipped": "zip",
}
"""The method that makes each kind of derived source."""

_QUICK_RECORDS = {"filter": 20_000, "filter_length": 1_000_000, "windows": 1_000_000, "split": 10_000_000}
_QUICK_BYTES = 32 << 20


@dataclass
class Overview:
    """A source at a glance.

    Attributes:
        num_records: None if counting would take long.
        inferred_from: the number of records that the features were inferred from, if those were only the first few.
        before: a method that would take long. The features and records are those that go into it.
        raw: the payloads are not Examples, so the records hold them undecoded.
        problem: the error that reading gave.
    """

    files: list[DataFile]
    formats: list[str]
    compressions: list[str | None] = field(default_factory=list)
    num_records: int | None = None
    inferred_from: int | None = None
    before: str | None = None
    raw: bool = False
    features: dict[str, Feature] = field(default_factory=dict)
    records: list[Any] = field(default_factory=list)
    problem: Exception | None = None


def overview(source: Source, count: int) -> Overview:
    """The facts about a source and its first `count` records. It never raises for bad data."""
    origins = list(file_sources(source))
    formats = [type(origin).__name__.removesuffix("Source") for origin in origins]
    found = Overview([file for origin in origins for file in origin.files], list(dict.fromkeys(formats)))
    try:
        _look(source, count, found)
    except Exception as error:  # A map may raise anything.
        found.problem = error
        if isinstance(source, TFRecordSource) and is_not_example(error):
            with contextlib.suppress(Exception):
                _look(TFRecordSource(source.files, None), count, found)
                found.raw, found.problem = True, None
    return found


def is_not_example(error: Exception) -> bool:
    return isinstance(error, SchemaError) and "raw=True" in error.cause


def file_sources(source: Source) -> Iterator[FileSource]:
    if isinstance(source, FileSource):
        yield source
    else:
        for parent in source.parents:
            yield from file_sources(parent)


def _look(source: Source, count: int, found: Overview) -> None:
    while not _is_quick(source, count):
        found.before, source = METHODS.get(type(source).__name__), source.parents[0]
    start = source.preview(count)
    if start is not source:
        found.inferred_from = len(start)
    elif not found.before:
        found.num_records = len(start)
    found.compressions = list(dict.fromkeys(c for origin in file_sources(start) for c in origin.index.compressions))
    found.features = start.features
    ids = np.arange(min(count, len(start)))
    found.records = to_records(start.read(ids)) if len(ids) else []


def _is_quick(source: Source, count: int) -> bool:
    return not source.parents or (all(_is_quick(p, count) for p in source.parents) and _is_ready(source.preview(count)))


def _is_ready(source: Source) -> bool:
    """Whether its first records come without indexing, scanning or mapping much."""
    if isinstance(source, FileSource):
        return source.sampled is not None or source.preview(1) is source
    if not all(map(_is_ready, source.parents)):
        return False
    method = METHODS.get(type(source).__name__, "")
    if method not in _QUICK_RECORDS or "layout" in vars(source):
        return True
    parent = source.parents[0]
    scan_is_short = method == "split" or (parent.layout.size <= _QUICK_BYTES and not parent.has_maps)
    return scan_is_short and len(parent) <= _QUICK_RECORDS[method]
