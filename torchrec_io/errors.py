"""The errors that bad data raises."""

from __future__ import annotations

import difflib
from collections.abc import Iterable
from typing import Any, NamedTuple


class Place(NamedTuple):
    """Where a record lies. `record` counts from 0 within the file; `line` counts from 1."""

    path: str
    record: int | None = None
    offset: int | None = None
    line: int | None = None

    def __str__(self) -> str:
        numbers = (("record", self.record), ("line", self.line), ("byte offset", self.offset))
        return ", ".join([printable(self.path), *(f"{word} {n}" for word, n in numbers if n is not None)])


class RecordError(ValueError):
    """Data that cannot be read or written. The message names the file, the place and the cause.

    >>> print(rio.RecordError("is cut short", rio.formats.Place("a.tfrecord", record=3), "ids"))
    a.tfrecord, record 3, feature 'ids': is cut short
    """

    # DataLoader rebuilds a worker's error from its message alone, so every other argument is optional.
    def __init__(self, cause: str, place: Place | None = None, feature: str | None = None) -> None:
        where = [str(place)] if place else []
        if feature is not None:
            where.append(f"feature {feature!r}")
        super().__init__(f"{', '.join(where)}: {cause}" if where else cause)
        self.cause = cause
        self.feature = feature
        self.path = place.path if place else None
        _, self.record, self.offset, self.line = place or Place("")


class CorruptRecordError(RecordError):
    """Bytes that are damaged, cut short or of another format.

    >>> np.arange(9).tofile("numbers.bin")
    >>> len(rio.TFRecordDataset("numbers.bin"))
    Traceback (most recent call last):
    torchrec_io.errors.CorruptRecordError: ...numbers.bin...
    """


class SchemaError(RecordError):
    """An intact record that does not fit the features asked for.

    >>> list(rio.TFRecordDataset("train.tfrecord", {"ids": rio.Feature("int64")}))
    Traceback (most recent call last):
    torchrec_io.errors.SchemaError: ...train.tfrecord, record 1, ...feature 'ids': ...
    """


class NotExampleError(SchemaError):
    """A TFRecord payload that can be read only as bytes."""


class RowError(Exception):
    """A fault in one row of a block. The source that read the block turns it into a `RecordError` with a place.

    >>> print(rio.transforms.RowError(0, "is negative", "label").at(rio.formats.Place("a.tfrecord", record=3)))
    a.tfrecord, record 3, feature 'label': is negative
    """

    def __init__(self, row: Any, cause: str, feature: str | None = None, kind: type[RecordError] = SchemaError) -> None:
        super().__init__(row, cause, feature, kind)
        self.row, self.cause, self.feature, self.kind = int(row), cause, feature, kind

    def at(self, place: Place | None) -> RecordError:
        """The error that users see."""
        return self.kind(self.cause, place, self.feature)


def printable(text: str) -> str:
    """`text` with control characters spelled out, so that it cannot drive a terminal."""
    return text if text.isprintable() else "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def nearest(name: str, known: Iterable[str]) -> str:
    """A hint that lists the known names most like `name`."""
    names = difflib.get_close_matches(name, list(known), n=5, cutoff=0)
    return f"the nearest names are {', '.join(map(repr, names))}" if names else "there are no features"


def unknown_feature(name: str, known: Iterable[str], place: Place | None = None) -> SchemaError:
    return SchemaError(f"no record has this feature; {nearest(name, known)}", place, name)
