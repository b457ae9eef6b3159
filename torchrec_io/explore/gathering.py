"""Records as named columns of equal length, whatever the maps return, for tables and statistics."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ..columns.column import WHOLE, Column, Columns, concatenate, objects, side_name
from ..columns.typed import typed
from ..sources.base import Source


def by_name(columns: Columns) -> Columns:
    """What a map returned, if that is not dicts with the same keys, as a column for each key, with None in the gaps."""
    if WHOLE not in columns:
        return columns
    records = [record if isinstance(record, Mapping) else {"(record)": record} for record in columns[WHOLE].rows()]
    names = dict.fromkeys(name for record in records for name in record)
    return {name: Column(objects([record.get(name) for record in records]), loose=True) for name in names}


def gathered(source: Source) -> Columns:
    """Every record. A missing value is None in a loose column, and is marked by `present` in any other."""
    if not len(source):
        return {name: typed([], feature, name) for name, feature in source.features.items()}
    flags = _flags(source)
    blocks = [(len(ids), _unflagged(by_name(source.read(ids)), flags)) for ids in source.blocks("Reading")]
    names = dict.fromkeys(name for _, columns in blocks for name in columns)
    return {
        name: _joined([columns.pop(name) if name in columns else _nothing(count) for count, columns in blocks])
        for name in names
    }


def cells(column: Column) -> list[Any]:
    """The rows, with None for those that are missing."""
    rows = column.rows()
    return rows if column.present is None else [row if has else None for row, has in zip(rows, column.present.tolist())]


def _nothing(count: int) -> Column:
    return Column(np.full(count, None), loose=True)


def _joined(parts: Sequence[Column]) -> Column:
    is_loose = any(part.loose for part in parts)
    return concatenate([Column(objects(cells(part)), loose=True) for part in parts] if is_loose else parts)


def _flags(source: Source) -> dict[str, str]:
    """The keys by which maps are told that a value is missing, each with its feature. A map may pass them on."""
    given = [step.parents[0].features for step in source.lineage() if step.method == "map"]
    return {side_name(name, "present", each): name for each in given for name in each if each[name].optional}


def _unflagged(columns: Columns, flags: Mapping[str, str]) -> Columns:
    columns = dict(columns)
    for flag, name in flags.items():
        if flag in columns and name in columns:
            present = np.array([value is None or bool(value) for value in cells(columns.pop(flag))])
            known = columns[name].present
            columns[name] = replace(columns[name], present=present if known is None else present & known)
    return columns
