"""From any dataset or iterable to either format, with the records in their order and every value as it was."""

from __future__ import annotations

import contextlib
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

from .._support.progress import progress_bar
from ..columns.column import Columns
from ..errors import RowError, SchemaError
from ..features import Feature
from ..formats.mindrecord import storing
from ..formats.mindrecord.database import indexable
from ..formats.mindrecord.schema import NAME, schema_as_json
from ..formats.mindrecord.writer import FileWriter
from ..formats.tfrecord.source import TFRecordSource
from ..formats.tfrecord.writer import TFRecordWriter
from ..sources.base import Source
from ..sources.subsets import Subset
from ..storage.runs import Runs
from .examples import AsWritten, check_keys, in_example
from .inputs import Input, Reader, Records, Steps, block_of, count_of, input_of
from .results import Guesses, values_of
from .workers import Workers

if TYPE_CHECKING:
    from ..dataset import Dataset, IndexedDataset

Data: TypeAlias = "Dataset | IndexedDataset | Source | Iterable[Mapping[str, Any]]"

_INDEXED_FIELDS = 8
_HELD_CHUNKS = 64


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
    data: Data,
    path: str | os.PathLike[str],
    shards: int = 1,
    compression: str | None = None,
    overwrite: bool = False,
    *,
    num_workers: int = 0,
    executor: Executor | None = None,
    storage_options: Mapping[str, object] | None = None,
) -> Converted:
    """Write what a dataset or an iterable of dicts yields, in order and with every value as it is, as TFRecord files.

    They are named as `TFRecordWriter` names them, and are the same for any workers. Records that come unchanged from
    TFRecord files are copied byte for byte. A map may drop a record by returning None.

    Args:
        path: a path or a URL.
        num_workers: how many processes read, map and encode. With `executor`, how many workers that has.
        executor: does that work instead, such as a Dask client's `get_executor()`.
        storage_options: for fsspec, if `path` is a URL.

    Example:
        >>> rio.convert.to_tfrecord(ds, "copy", shards=2).paths
        ['copy-00000-of-00002', 'copy-00001-of-00002']
    """
    given = input_of(data, "to_tfrecord")
    reader, workers = given.reader, Workers(num_workers, executor, given.threads)
    source = reader.source if isinstance(reader, Records) else None
    payloads = _payloads_of(reader.source) if type(reader) is Records else None
    keeps_steps = bool(source and any(isinstance(leaf, TFRecordSource) for leaf in source.leaves()))
    encode = AsWritten(Records(payloads) if payloads else reader, keeps_steps)
    count, found, missing = given.total if given.is_exact else None, Guesses(), set[str]()
    options: dict[str, Any] = {"overwrite": overwrite, "expected_records": count, "storage_options": storage_options}
    with TFRecordWriter(path, shards, compression, **options) as writer, _results(given, workers, encode) as results:
        for encoded in results:
            try:
                check_keys(encoded.features, found if reader.has_same_keys else {})
                writer._write_encoded(encoded.payloads, encoded.types)
            except RowError as error:
                raise error.at(reader.place(encoded.first)) from None
            missing |= encoded.missing | (
                found.keys() ^ encoded.features.keys() if found and encoded.features else set()
            )
            found.add(encoded.features)
    if source and (payloads or not found):
        features = {name: one if payloads else in_example(one) for name, one in source.features.items()}
    else:
        features = {n: replace(one.feature, optional=True) if n in missing else one.feature for n, one in found.items()}
    return Converted(
        writer.paths, writer.num_records, reader.fixed(features) if isinstance(reader, Steps) else features
    )


def to_mindrecord(
    data: Data,
    path: str | os.PathLike[str],
    shards: int = 1,
    overwrite: bool = False,
    *,
    num_workers: int = 0,
    executor: Executor | None = None,
) -> Converted:
    """Write what a dataset or an iterable of dicts yields, in order and with every value as it is, as a MindRecord set.

    It is named as `FileWriter` names it. Features that the format cannot declare get extra fields, from which
    `MindRecordDataset` restores them. `num_workers` and `executor` are as for `to_tfrecord`.

    Example:
        >>> rio.convert.to_mindrecord(ds, "train.mindrecord").num_records
        6
    """
    given = input_of(data, "to_mindrecord")
    workers = Workers(num_workers, executor, given.threads)
    given, features = _with_features(given)
    _check_names(features)
    stored = storing.plan_all(features)
    schema = storing.schema_for(stored)
    integers = [name for name in features if schema[name].type.startswith("int")]
    with FileWriter(path, shards, overwrite) as writer:
        writer.add_schema(schema_as_json(schema), storing.to_desc(stored))
        writer.add_index(indexable(integers, schema)[:_INDEXED_FIELDS])
        runs = Runs(given.total, shards) if given.is_exact and given.total is not None else None
        with _results(given, workers, _AsRows(given.reader, stored)) as results:
            for rows, _ in results:
                if not runs:
                    writer.write_raw_data(rows)
                for shard, own in runs.cut(len(rows)) if runs else ():
                    writer.write_to_shard(shard, rows[own])
    return Converted(writer.paths, writer.num_records, {name: kept.feature for name, kept in stored.items()})


def converter_for(format: str) -> Any:
    if format not in ("tfrecord", "mindrecord"):
        raise ValueError(f"format must be 'tfrecord' or 'mindrecord', not {format!r}")
    return to_tfrecord if format == "tfrecord" else to_mindrecord


@contextlib.contextmanager
def _results(given: Input, workers: Workers, fn: Callable[[Any], Any]) -> Iterator[Iterator[Any]]:
    """`fn` of each task, under a bar. A result has the `size` of its task."""

    def counted(results: Iterator[Any]) -> Iterator[Any]:
        for result in results:
            yield result
            progress.update(result.size)

    with workers.running(fn) as spread, progress_bar("Converting", given.total, " records") as progress:
        yield counted(spread(given.tasks))


# TFRecord


def _payloads_of(source: Source) -> Source | None:
    """If the records are whole Examples from TFRecord files: their payloads."""
    if isinstance(source, Subset):
        return (payloads := _payloads_of(source.parent)) and _Picked(payloads, source)
    is_whole = type(source) is TFRecordSource and (source.request is None or not source.request.named)
    return source.undecoded() if isinstance(source, TFRecordSource) and is_whole else None


class _Picked(Subset):
    """The payloads that a subset of the decoded records has chosen."""

    def __init__(self, payloads: Source, subset: Subset) -> None:
        super().__init__(payloads)
        self._subset = subset

    def parent_ids(self, ids: np.ndarray) -> np.ndarray:
        return self._subset.parent_ids(ids)


# MindRecord


def _with_features(given: Input) -> tuple[Input, dict[str, Feature]]:
    """The schema has to be known first. The tasks that are read for it are read again later."""
    reader = given.reader
    if type(reader) is Records and not (reader.source.has_maps and len(reader.source)):
        return given, dict(reader.source.features)
    tasks, ahead = itertools.tee(given.tasks)
    if type(reader) is Records:
        ahead = itertools.chain([block_of(0, 1)], ahead)
    each = map(reader.read, ahead if reader.has_same_keys else itertools.islice(ahead, _HELD_CHUNKS))
    found = Guesses.first(Guesses.of(columns, reader.known(columns), "float64") for columns in each)
    features = {name: guess.feature for name, guess in found.items()}
    return given._replace(tasks=tasks), reader.fixed(features) if isinstance(reader, Steps) else features


def _check_names(features: dict[str, Feature]) -> None:
    if not features:
        raise SchemaError("there are no features to write")
    forbidden = [name for name in features if not isinstance(name, str) or not NAME.fullmatch(name)]
    if forbidden:
        mapping = {name: "_".join(NAME.findall(str(name))) or "value" for name in forbidden}
        cause = f"MindRecord allows only ASCII letters, digits and _ in a name; convert dataset.rename({mapping})"
        raise SchemaError(cause, feature=forbidden[0])


class _Rows(NamedTuple):
    rows: list[dict[str, Any]]
    size: int


@dataclass(frozen=True)
class _AsRows:
    reader: Reader
    stored: dict[str, storing.Stored]

    def __call__(self, task: Any) -> _Rows:
        columns = self.reader.read(task)
        with self.reader.placing(task, columns):
            check_keys(columns, self.stored)
            return _Rows(_as_rows(columns, self.stored), self.reader.size(task))


def _as_rows(columns: Columns, stored: dict[str, storing.Stored]) -> list[Any]:
    fields: dict[str, list[Any]] = {}
    for name, column in columns.items():
        kept = stored[name]
        if not column.loose and kept.is_plain:
            fields[name] = column.values.tolist() if kept.feature.shape == () else column.rows()
        else:
            rows: list[dict[str, Any]] = []
            for row, value in enumerate(values_of(column)):
                try:
                    rows.append(kept.split(name, value))
                except (TypeError, ValueError) as error:
                    cause = "is missing or None, which MindRecord cannot store" if value is None else str(error)
                    raise RowError(row, cause, name) from None
            fields.update({key: [row[key] for row in rows] for key in rows[0]})
        if kept.present:
            present = np.ones(count_of(columns), int) if column.present is None else column.present.astype(int)
            fields[kept.present] = present.tolist()
    return [dict(zip(fields, values)) for values in zip(*fields.values())]
