"""Laying out Examples and SequenceExamples, many at once, from values that have been reduced to a form and bytes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ..._native.jit import I64, U8, I64Out, U8Out, gil_kernel, helper, kernel
from ..._native.memory import SLACK, copy, load64, with_slack
from ..._native.wire import FIELD_1, FIELD_2, FIELD_3, field_size, varint_size, write_field, write_varint
from ...columns.blobs import Blobs
from ...columns.column import offsets_of

# What a value's bytes are. The last three are in wire form already: a BytesList, a FeatureList and a whole record.
ABSENT, NO_KIND, BYTES, FLOATS, INTEGERS, FIELDS, STEPS, PAYLOAD = range(8)

_FRAMING = 32  # The most that the fields around one value, or one record, take.


class Cells(NamedTuple):
    """Value i has the form `forms[i]` and the bytes `data[offsets[i]:offsets[i + 1]]`."""

    forms: np.ndarray
    data: np.ndarray
    offsets: np.ndarray

    @classmethod
    def of(cls, forms: Sequence[int] | np.ndarray, parts: Sequence[bytes]) -> Cells:
        sizes = np.fromiter(map(len, parts), np.int64, len(parts))
        return cls(np.asarray(forms, np.int64), with_slack(*parts), offsets_of(sizes))


def encode_steps(steps: Cells) -> bytes:
    """A FeatureList."""
    out = _room(steps.data, _FRAMING * len(steps.forms))
    return out[: _lay_out_steps(*steps, out)].tobytes()


def encode_rows(names: Sequence[str], keys: np.ndarray, cells: Cells, bounds: np.ndarray) -> Blobs:
    """The payloads of records, each the cells between two `bounds`. Cell i is the feature `names[keys[i]]`."""
    return _encode(names, keys, cells.forms, cells.data, cells.offsets[:-1], cells.offsets[1:], bounds)


def encode_columns(columns: Mapping[str, Cells]) -> Blobs:
    """The payloads of records, each with one cell of every column."""
    all_cells = list(columns.values())
    bases = offsets_of([len(cells.data) for cells in all_cells])[:-1]
    offsets = np.column_stack([cells.offsets for cells in all_cells]) + bases
    forms = np.column_stack([cells.forms for cells in all_cells]).ravel()
    keys, bounds = np.tile(np.arange(len(columns)), len(offsets) - 1), np.arange(len(offsets)) * len(columns)
    data = with_slack(*(cells.data.data for cells in all_cells))
    return _encode(list(columns), keys, forms, data, offsets[:-1].ravel(), offsets[1:].ravel(), bounds)


def _encode(
    names: Sequence[str],
    keys: np.ndarray,
    forms: np.ndarray,
    data: np.ndarray,
    starts: np.ndarray,
    stops: np.ndarray,
    bounds: np.ndarray,
) -> Blobs:
    text = Blobs.of([name.encode() for name in names])[keys]
    out = _room(data, (text.stops - text.starts).sum() + _FRAMING * (len(keys) + len(bounds)))
    sizes, offsets = np.empty(len(keys), np.int64), np.zeros(len(bounds), np.int64)
    _lay_out(text.buffer, text.starts, text.stops, forms, data, starts, stops, bounds, sizes, offsets, out)
    return Blobs(out, offsets[:-1], offsets[1:])


def _room(data: np.ndarray, framing: int) -> np.ndarray:
    """The 8 bytes of an integer may become 10."""
    return np.empty(len(data) * 5 // 4 + framing + SLACK, np.uint8)


@helper
def _content_size(form: int, data: U8, start: int, stop: int) -> int:
    if form != INTEGERS:
        return stop - start
    size = 0
    for at in range(start, stop, 8):
        size += varint_size(load64(data, at))
    return size


@helper
def _list_size(form: int, content: int) -> int:
    return field_size(content) if form == BYTES or (form < FIELDS and content) else content


@helper
def _feature_size(form: int, content: int) -> int:
    return content if form in (NO_KIND, STEPS) else field_size(_list_size(form, content))


@helper
def _write_feature(out: U8Out, to: int, form: int, data: U8, start: int, stop: int, content: int) -> int:
    """Write a Feature, or bytes that are in wire form, and return the offset after them."""
    if NO_KIND < form < STEPS:
        listed = _list_size(form, content)
        to = write_field(out, to, FIELD_3 if form == INTEGERS else FIELD_2 if form == FLOATS else FIELD_1, listed)
        if listed > content:
            to = write_field(out, to, FIELD_1, content)
    if form != INTEGERS:
        copy(out, to, data, start, content)
        return to + content
    for at in range(start, stop, 8):
        to = write_varint(out, to, load64(data, at))
    return to


@gil_kernel
def _lay_out_steps(forms: I64, data: U8, offsets: I64, out: U8Out) -> int:
    to = 0
    for i in range(len(forms)):
        content = _content_size(forms[i], data, offsets[i], offsets[i + 1])
        to = write_field(out, to, FIELD_1, _feature_size(forms[i], content))
        to = _write_feature(out, to, forms[i], data, offsets[i], offsets[i + 1], content)
    return to


@kernel
def _lay_out(
    keys: U8,
    key_starts: I64,
    key_stops: I64,
    forms: I64,
    data: U8,
    starts: I64,
    stops: I64,
    bounds: I64,
    sizes: I64Out,
    offsets: I64Out,
    out: U8Out,
) -> None:
    """Write each record's context, and then its feature lists if it has any."""
    to = 0
    for record in range(len(bounds) - 1):
        context = lists = is_payload = 0
        for i in range(bounds[record], bounds[record + 1]):
            sizes[i] = _content_size(forms[i], data, starts[i], stops[i])
            entry = field_size(field_size(key_stops[i] - key_starts[i]) + field_size(_feature_size(forms[i], sizes[i])))
            if forms[i] == PAYLOAD:
                copy(out, to, data, starts[i], sizes[i])
                to, is_payload = to + sizes[i], 1
            elif forms[i] == STEPS:
                lists += entry
            elif forms[i] != ABSENT:
                context += entry
        for in_lists in range(lists > 0 and context == 0, 0 if is_payload else 1 + (lists > 0)):
            to = write_field(out, to, FIELD_2 if in_lists else FIELD_1, lists if in_lists else context)
            for i in range(bounds[record], bounds[record + 1]):
                if forms[i] != ABSENT and (forms[i] == STEPS) == in_lists:
                    key, feature = key_stops[i] - key_starts[i], _feature_size(forms[i], sizes[i])
                    to = write_field(out, to, FIELD_1, field_size(key) + field_size(feature))
                    to = write_field(out, to, FIELD_1, key)
                    copy(out, to, keys, key_starts[i], key)
                    to = write_field(out, to + key, FIELD_2, feature)
                    to = _write_feature(out, to, forms[i], data, starts[i], stops[i], sizes[i])
        offsets[record + 1] = to
