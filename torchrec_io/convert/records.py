"""From any dataset to either format, with the records in their order and every value as it was."""

from __future__ import annotations

import os
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

from ..columns.column import Column, Columns
from ..errors import SchemaError
from ..features import Feature
from ..formats.mindrecord import storing
from ..formats.mindrecord.database import indexable
from ..formats.mindrecord.schema import NAME, schema_as_json
from ..formats.mindrecord.writer import FileWriter
from ..formats.tfrecord.reduce import is_listed
from ..formats.tfrecord.source import TFRecordSource
from ..formats.tfrecord.writer import TFRecordWriter
from ..sources.base import Source
from ..sources.subsets import Subset
from ..storage.runs import Runs
from .inputs import source_of
from .results import features_of, first_values, read, values_of

if TYPE_CHECKING:
    from ..dataset import Dataset, IndexedDataset

Data: TypeAlias = "Dataset | IndexedDataset | Source"

_INDEXED_FIELDS = 8
_PAYLOADS = {"record": Feature("bytes")}


class Converted(NamedTuple):
    """What a converter wrote. Given as `features`, `features` read it back with the input's dtypes and shapes.

    Example:
        >>> done = rio.convert.to_tfrecord(ds, "copy.tfrecord")
        >>> rio.TFRecordDataset(done.paths, done.features).num_records
        6
    """

    paths: list[str]
    num_records: int
    features: dict[str, Feature]


def to_tfrecord(
    data: Data, path: str | os.PathLike[str], shards: int = 1, compression: str | None = None, overwrite: bool = False
) -> Converted:
    """Write each record of a dataset once, in order and with every value as it is, as TFRecord files.

    They are named as `TFRecordWriter` names them. Records that come unchanged from TFRecord files are copied byte
    for byte.

    Example:
        >>> rio.convert.to_tfrecord(ds, "copy", shards=2).paths
        ['copy-00000-of-00002', 'copy-00001-of-00002']
    """
    source = source_of(data, "to_tfrecord", "TFRecordWriter", "write(record)")
    with TFRecordWriter(path, shards, compression, overwrite=overwrite, expected_records=len(source)) as writer:
        payloads, subsets = _payloads_of(source)
        raw = not payloads and source.features == _PAYLOADS
        features = dict(source.features)
        if not (payloads or raw):
            features = {name: _in_example(source, name, one) for name, one in features_of(source, "float32").items()}
        for ids in source.blocks("Converting"):
            if payloads or raw:
                for subset in subsets:
                    ids = subset.parent_ids(ids)
                writer.write_batch((payloads or source).read(ids)["record"].rows())
            else:
                columns = read(source, ids, features)
                writer.write_batch({name: _for_example(column, features[name]) for name, column in columns.items()})
                for name, column in columns.items():
                    if column.loose and any(value is None for value in column.values):
                        features[name] = replace(features[name], optional=True)
    return Converted(writer.paths, writer.num_records, features)


def to_mindrecord(data: Data, path: str | os.PathLike[str], shards: int = 1, overwrite: bool = False) -> Converted:
    """Write each record of a dataset once, in order and with every value as it is, as a MindRecord set.

    It is named as `FileWriter` names it. Features that the format cannot declare get extra fields, from which
    `MindRecordDataset` restores them.

    Example:
        >>> rio.convert.to_mindrecord(ds, "train.mindrecord").num_records
        6
    """
    source = source_of(data, "to_mindrecord", "mindrecord.FileWriter", "write_raw_data([record])")
    features = features_of(source, "float64")
    _check_names(features)
    stored = storing.plan_all(features)
    schema = storing.schema_for(stored)
    integers = [name for name in features if schema[name].type.startswith("int")]
    with FileWriter(path, shards, overwrite) as writer:
        writer.add_schema(schema_as_json(schema), storing.to_desc(stored))
        writer.add_index(indexable(integers, schema)[:_INDEXED_FIELDS])
        runs = Runs(len(source), shards)
        for ids in source.blocks("Converting"):
            rows = _as_rows(source, ids, read(source, ids, features), stored)
            for shard, own in runs.cut(len(rows)):
                writer.write_to_shard(shard, rows[own])
    return Converted(writer.paths, writer.num_records, {name: kept.feature for name, kept in stored.items()})


def converter_for(format: str) -> Any:
    if format not in ("tfrecord", "mindrecord"):
        raise ValueError(f"format must be 'tfrecord' or 'mindrecord', not {format!r}")
    return to_tfrecord if format == "tfrecord" else to_mindrecord


# TFRecord


def _payloads_of(source: Source) -> tuple[Source | None, list[Subset]]:
    """If the records are whole Examples from TFRecord files: their payloads, and the subsets that lead to those."""
    subsets = []
    while isinstance(source, Subset):
        subsets.append(source)
        source = source.parent
    if type(source) is TFRecordSource and (source.request is None or not source.request.named):
        return source.undecoded(), subsets
    return None, []


def _is_tfrecord(source: Source) -> bool:
    return any(isinstance(leaf, TFRecordSource) for leaf in source.leaves())


def _for_example(column: Column, feature: Feature) -> Any:
    if column.present is None and not column.offsets and column.values.dtype != object:
        return column.values
    values = values_of(column)
    if not (column.loose or feature.encoding or feature.is_text or isinstance(feature.shape, str)):
        if len(feature.shape) > 1:
            values = [[np.ravel(step) for step in steps] for steps in values]
    if column.present is not None:
        values = [value if present else None for value, present in zip(values, column.present)]
    return values


def _in_example(source: Source, name: str, feature: Feature) -> Feature:
    """How a feature is stored: as a plain list where one holds it exactly, and as a feature list if it was one."""
    shape = feature.shape
    if isinstance(shape, str) and len(source):  # A TensorProto holds its own shape.
        column = source.read(np.zeros(1, np.int64), [name])[name]
        shape = (None,) * np.ndim(first_values(source)[name] if column.loose else column.rows()[0])
    is_steps = len(shape) == 2 and shape[0] is None and shape[1] and not feature.encoding and _is_tfrecord(source)
    is_plain = (
        feature.is_text or feature.is_ragged or (is_listed(feature.numpy_dtype) and (len(shape) <= 1 or is_steps))
    )
    default, encoding = feature.default if feature.optional else None, None if is_plain else "tensor"
    return Feature(feature.dtype, shape, default, encoding, feature.optional, length=feature.length)


# MindRecord


def _check_names(features: dict[str, Feature]) -> None:
    if not features:
        raise SchemaError("there are no features to write")
    forbidden = [name for name in features if not isinstance(name, str) or not NAME.fullmatch(name)]
    if forbidden:
        mapping = {name: "_".join(NAME.findall(str(name))) or "value" for name in forbidden}
        cause = f"MindRecord allows only ASCII letters, digits and _ in a name; convert dataset.rename({mapping})"
        raise SchemaError(cause, feature=forbidden[0])


def _as_rows(source: Source, ids: np.ndarray, columns: Columns, stored: dict[str, storing.Stored]) -> list[Any]:
    fields: dict[str, list[Any]] = {}
    for name, column in columns.items():
        kept = stored[name]
        if not column.loose and kept.is_plain:
            fields[name] = column.values.tolist() if kept.feature.shape == () else column.rows()
        else:
            rows: list[dict[str, Any]] = []
            for record, value in zip(ids.tolist(), values_of(column)):
                try:
                    rows.append(kept.split(name, value))
                except (TypeError, ValueError) as error:
                    raise SchemaError(str(error), source.place(record), name) from None
            fields.update({key: [row[key] for row in rows] for key in rows[0]})
        if kept.present:
            fields[kept.present] = [1] * len(ids) if column.present is None else column.present.astype(int).tolist()
    return [dict(zip(fields, values)) for values in zip(*fields.values())]
