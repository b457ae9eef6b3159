"""What can be said about a source quickly, whatever its size and whatever is wrong with it."""

from __future__ import annotations

import contextlib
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

_METHODS = {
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
_SELF_DESCRIBING = {"MindRecord", "TFDS"}  # Their headers have the count and the schema.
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
    """A source's facts and its first `count` records, or fewer if they are huge. It never raises for bad data."""
    names = [type(origin).__name__.removesuffix("Source") for origin in _origins(source)]
    formats = [{"Csv": "CSV", "TextLine": "text"}.get(name, name) for name in names]
    found = Overview(files_of(source), list(dict.fromkeys(formats)))
    try:
        _look(source, count, found)
    except Exception as error:  # A map may raise anything.
        found.problem = error
        if type(source) is TFRecordSource and is_not_example(error):
            with contextlib.suppress(Exception):
                _look(TFRecordSource(source.files, None, source.skip_damaged), count, found)
                found.raw, found.problem = True, None
    return found


def is_not_example(error: Exception) -> bool:
    return isinstance(error, SchemaError) and "raw=True" in error.cause


def method_of(source: Source) -> str | None:
    """The method that made a source, or None if it stands for a format's files."""
    return next((_METHODS[kind.__name__] for kind in type(source).__mro__ if kind.__name__ in _METHODS), None)


def files_of(source: Source) -> list[DataFile]:
    return [file for leaf in _leaves(source) for file in getattr(leaf, "files", ())]


def start_of(source: Source, count: int) -> Source:
    """The source itself if all of it is at hand, and else its preview."""
    return source if _is_ready(source) else source.preview(count)


def _origins(source: Source) -> list[Source]:
    return [origin for parent in source.parents for origin in _origins(parent)] if method_of(source) else [source]


def _leaves(source: Source) -> list[Source]:
    return [leaf for parent in source.parents for leaf in _leaves(parent)] or [source]


def _look(source: Source, count: int, found: Overview) -> None:
    while not _is_quick(source, count):
        found.before, source = method_of(source), source.parents[0]
    start = start_of(source, 1)
    count = min(count, max(int(_QUICK_BYTES / start.layout.record_size), 1))
    start = start if len(start) >= count else start_of(source, count)
    if start is not source and not (method_of(source) is None and set(found.formats) <= _SELF_DESCRIBING):
        found.inferred_from = len(start)
    elif not found.before:
        found.num_records = len(source)
    indexes = [leaf.index for leaf in _leaves(start) if isinstance(leaf, FileSource)]
    found.compressions = list(dict.fromkeys(kind for index in indexes for kind in index.compressions))
    found.features = start.features
    ids = np.arange(min(count, len(start)))
    found.records = to_records(start.read(ids)) if len(ids) else []


def _is_quick(source: Source, count: int) -> bool:
    if not method_of(source):
        return True
    return all(_is_quick(parent, count) for parent in source.parents) and _is_ready(start_of(source, count))


def _is_ready(source: Source) -> bool:
    """Whether its records come without indexing, scanning or mapping much."""
    method = method_of(source)
    if not method:
        return source.preview(1) is source
    if not all(map(_is_ready, source.parents)):
        return False
    if method not in _QUICK_RECORDS or "layout" in vars(source):
        return True
    parent = source.parents[0]
    scan_is_short = method == "split" or (parent.layout.size <= _QUICK_BYTES and not parent.has_maps)
    return scan_is_short and len(parent) <= _QUICK_RECORDS[method]
