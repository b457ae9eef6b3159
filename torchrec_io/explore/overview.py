"""What can be said about a source quickly, whatever its size and whatever is wrong with it."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..columns.column import to_records
from ..errors import NotExampleError
from ..features import Feature
from ..sources.base import Origin, Source
from ..storage.paths import DataFile

_QUICK_RECORDS = {
    "skip_damaged": 1000,
    "filter": 20_000,
    "filter_length": 1_000_000,
    "windows": 1_000_000,
    "split": 10_000_000,
}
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
    found = Overview(files_of(source), list(dict.fromkeys(stored.format for stored in _stored(source))))
    try:
        _look(source, count, found)
    except Exception as error:  # A map may raise anything.
        found.problem = error
        if isinstance(error, NotExampleError) and isinstance(source, Origin) and (payloads := source.undecoded()):
            with contextlib.suppress(Exception):
                _look(payloads, count, found)
                found.raw, found.problem = True, None
    return found


def files_of(source: Source) -> list[DataFile]:
    return [file for leaf in source.leaves() for file in leaf.files]


def start_of(source: Source, count: int) -> Source:
    """The source itself if all of it is at hand, and else its preview."""
    return source if _is_ready(source) else source.preview(count)


def _stored(source: Source) -> list[Source]:
    """The sources that stand for a format's files."""
    return [stored for parent in source.parents for stored in _stored(parent)] if source.method else [source]


def _look(source: Source, count: int, found: Overview) -> None:
    while not _is_quick(source, count):
        found.before, source = source.method, source.parents[0]
    start = start_of(source, 1)
    count = min(count, max(int(_QUICK_BYTES / start.layout.record_size), 1))
    start = start if len(start) >= count else start_of(source, count)
    if start is not source and not source.is_self_describing:
        found.inferred_from = len(start)
    elif not found.before:
        found.num_records = len(source)
    found.compressions = list(dict.fromkeys(kind for leaf in start.leaves() for kind in leaf.compressions))
    found.features = start.features
    ids = np.arange(min(count, len(start)))
    found.records = to_records(start.read(ids)) if len(ids) else []


def _is_quick(source: Source, count: int) -> bool:
    if not source.method:
        return True
    return all(_is_quick(parent, count) for parent in source.parents) and _is_ready(start_of(source, count))


def _is_ready(source: Source) -> bool:
    """Whether its records come without indexing, scanning or mapping much."""
    method = source.method
    if not method:
        return source.preview(1) is source
    if not all(map(_is_ready, source.parents)):
        return False
    if method not in _QUICK_RECORDS or "layout" in vars(source):
        return True
    parent = source.parents[0]
    scan_is_short = method == "split" or (parent.layout.size <= _QUICK_BYTES and not parent.has_maps)
    return scan_is_short and len(parent) <= _QUICK_RECORDS[method]
