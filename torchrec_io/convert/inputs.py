"""What a converter or a cache is given, as tasks that any process can turn into columns."""

from __future__ import annotations

import contextlib
import copy
import itertools
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from .._support.machine import usable_cores
from ..columns.column import WHOLE, Column, Columns, from_records, objects, side_name
from ..columns.labels import MODEL_ROWS
from ..columns.unpadding import Unpadder
from ..columns.values import check_yields_records, is_tensor
from ..errors import Place, RowError, SchemaError
from ..features import Feature
from ..plan.plan import Settings, Turns, Work
from ..plan.steps import Share
from ..sources.base import Source
from ..sources.combined import Concatenated
from ..sources.reading import Ask, Kept
from ..sources.transformed import Transformed
from .sifting import sifted

if TYPE_CHECKING:
    from ..runtime.pipeline import Pipeline

PARTS = 64
"""How many parts work is cut into, if there are records enough."""

_LEAST_MAPPED, _MOST_MAPPED = 16, 1000
_READ_BYTES, _MADE_BYTES = 4 << 20, 32 << 20


class Reader(ABC):
    """It can be sent to a worker."""

    has_same_keys = True

    @abstractmethod
    def read(self, task: Any) -> Columns:
        """The rows of a task, or no column if it has none."""

    @abstractmethod
    def number(self, task: Any, row: int = 0) -> int:
        """That of one of a task's records."""

    @abstractmethod
    def place(self, number: int) -> Place | None:
        """Where a record is from. It may take long to find out."""

    @abstractmethod
    def size(self, task: Any) -> int:
        """How many records a task reads."""

    def known(self, columns: Columns) -> Mapping[str, Feature]:
        """Describes the columns that are not loose."""
        return {}

    @contextlib.contextmanager
    def placing(self, task: Any, columns: Columns) -> Iterator[None]:
        """Gives a `RowError` about a task's columns its place."""
        try:
            yield
        except RowError as error:
            if count_of(columns) == self.size(task):
                raise error.at(self.place(self.number(task, error.row))) from None
            cause = f"{error.cause} (in row {error.row} of what was made from this record and those after it)"
            raise error.kind(cause, self.place(self.number(task)), error.feature) from None


class Block(NamedTuple):
    ids: np.ndarray
    seeds: np.ndarray


def block_of(start: int, stop: int) -> Block:
    return Block(ids := np.arange(start, stop), ids)


class Records(Reader):
    """A task is a `Block` of a source's records, which its maps may drop or multiply."""

    def __init__(self, source: Source) -> None:
        self.source = source

    def read(self, task: Any) -> Columns:
        source, ask = self.source, Ask(task.ids, task.seeds, resizes=True, kept=Kept())
        is_joined = any(isinstance(step, Concatenated) for step in source.lineage())
        if not (is_joined and (ask.ids[1:] < ask.ids[:-1]).any()):
            return self._named(task, source.answer(ask))
        # Parts give their rows in turn. Where maps have changed their number, they are spread as the records were.
        order = ask.ids.argsort(kind="stable")
        columns = self._named(task, source.answer(ask.of(order)))
        count = count_of(columns)
        back = order[np.arange(count) * len(order) // max(count, 1)].argsort(kind="stable")
        return {name: column.take(back) for name, column in columns.items()}

    def number(self, task: Any, row: int = 0) -> int:
        return int(task.ids[row])

    def place(self, number: int) -> Place | None:
        return self.source.place(number)

    def size(self, task: Any) -> int:
        return len(task.ids)

    def known(self, columns: Columns) -> Mapping[str, Feature]:
        return {} if all(column.loose for column in columns.values()) else self.source.features

    def _named(self, task: Any, columns: Columns) -> Columns:
        if WHOLE not in columns:
            return columns if count_of(columns) else {}
        records = columns[WHOLE].rows()
        with self.placing(task, columns):
            _check_dicts(records)
            for row, record in enumerate(records):
                if record.keys() != records[0].keys() or not record:
                    raise RowError(row, f"the map returns the keys {list(record)}, but {list(records[0])} before")
        return _columns_of(records)


class Steps(Records):
    """A task is the `Work` for some packed rows, or for some batches that a map follows."""

    def __init__(self, pipeline: Pipeline) -> None:
        super().__init__(pipeline.source)
        self._pipeline = pipeline if pipeline.maps else replace(pipeline, collate=None)

    def read(self, task: Work) -> Columns:
        pipeline = self._pipeline
        items = [item for item in pipeline.stage(task, Kept())(0, len(task.steps)) if item is not None]
        if not pipeline.maps:
            has_labels = pipeline.settings.packing and pipeline.settings.packing.labels
            return from_records([{name: row[name] for name in MODEL_ROWS} for row in items] if has_labels else items)
        if pipeline.collate:
            with self.placing(task, {}):
                items = [record for item in items for record in _unbatched(item, pipeline.collate.padding.side)]
        return self._named(task, from_records(items))

    def fixed(self, features: dict[str, Feature]) -> dict[str, Feature]:
        """The features that were guessed, with the size of a row where every row has it."""
        packing = self._pipeline.settings.packing
        if not packing or self._pipeline.maps:
            return features
        sides = [side_name(packing.names[0], suffix, self.source.features) for suffix in ("segment_ids", "positions")]
        full = features.keys() & (MODEL_ROWS if packing.labels else {*packing.names, *sides})
        return {n: replace(f, shape=(packing.size, *f.shape[1:])) if n in full else f for n, f in features.items()}


def _unbatched(batch: Any, side: Any) -> list[Any]:
    if not isinstance(batch, Mapping):
        return batch if isinstance(batch, list) else [batch]
    columns = Unpadder()(batch, side)
    sizes = {name: len(rows) if isinstance(rows, list) or np.ndim(rows) else None for name, rows in columns.items()}
    if None in sizes.values() or len(set(sizes.values())) > 1:
        raise RowError(0, f"the map after batch() must return a value for each row, but it returns {sizes}")
    return [dict(zip(columns, row)) for row in zip(*columns.values())]


class Chunk(NamedTuple):
    first: int
    records: list[Any]


class Dicts(Reader):
    """A task is a `Chunk` of what an iterable gave. A key that a record lacks counts as None."""

    has_same_keys = False

    def read(self, task: Chunk) -> Columns:
        with self.placing(task, {WHOLE: Column(objects(task.records))}):
            _check_dicts(task.records)
        if not (columns := _columns_of(task.records)):
            raise SchemaError("the record has no features", self.place(task.first))
        return columns

    def number(self, task: Chunk, row: int = 0) -> int:
        return task.first + row

    def place(self, number: int) -> Place:
        return Place("the iterable", number)

    def size(self, task: Chunk) -> int:
        return len(task.records)


def count_of(columns: Columns) -> int:
    return len(next(iter(columns.values()), ()))


def _check_dicts(records: list[Any]) -> None:
    for row, record in enumerate(records):
        if not isinstance(record, Mapping):
            example = "{'image': x, 'label': y}"
            raise RowError(row, f"a record must be a dict, as in {example}, and this is a {type(record).__name__}")


def _columns_of(records: list[Any]) -> Columns:
    names = dict.fromkeys(itertools.chain.from_iterable(records))
    return {name: Column(objects([record.get(name) for record in records]), loose=True) for name in names}


class Input(NamedTuple):
    """
    Attributes:
        total: about how many records the tasks read.
        is_exact: whether that is the number of rows that they give.
        threads: how many may read at once, if the user asks for no workers.
    """

    reader: Reader
    tasks: Iterator[Any]
    total: int | None
    is_exact: bool = False
    threads: int = 0


def input_of(data: Any, converter: str) -> Input:
    source, pipeline = getattr(data, "source", data), getattr(data, "_pipeline", None)
    if not isinstance(source, Source):
        return _of_iterable(data, converter)
    threads = threads_for(source, pipeline)
    if pipeline and _is_planned(pipeline := _with_what_counts(pipeline, converter)):
        return _of_plan(data, pipeline, threads)
    reader = Records(source := sifted(source))
    size, count = block_size(reader), len(source)
    tasks = (block_of(start, min(start + size, count)) for start in range(0, count, size))
    return Input(reader, tasks, count, not _has_steps(source), threads)


def threads_for(source: Source, pipeline: Pipeline | None) -> int:
    """Users' maps run in the caller's thread unless `threads` says otherwise. Transforms may run anywhere."""
    if pipeline and pipeline.threads is not None:
        return 0 if pipeline.waits else pipeline.threads
    return usable_cores() if _has_steps(source) and not (pipeline or source).has_maps else 0


def _has_steps(source: Source) -> bool:
    return source.has_maps or any(isinstance(step, Transformed) for step in source.lineage())


def block_size(reader: Records, made_bytes: float | None = None) -> int:
    """How many records to read at once. A batched map sees it, so it depends on the data alone."""
    source = reader.source
    if not len(source):
        return 1
    if not _has_steps(source):
        parts = 1 if made_bytes is None else min(PARTS, -(-len(source) // _LEAST_MAPPED))
        return next(source.spans(len(source), parts)).stop
    made = size_of(reader.read(block_of(0, 1))) if made_bytes is None else made_bytes
    wanted = min(max(-(-len(source) // PARTS), _LEAST_MAPPED), _MOST_MAPPED)
    return max(int(min(wanted, _READ_BYTES / source.layout.record_size, _MADE_BYTES / max(made, 1))), 1)


def size_of(value: Any) -> int:
    """About how many bytes a value, a record or some columns hold."""
    if isinstance(value, Column):
        return size_of(value.values.tolist() if value.values.dtype == object else value.values)
    if isinstance(value, Mapping):
        return sum(map(size_of, value.values()))
    if isinstance(value, list | tuple):
        return 8 * len(value) if not value or type(value[0]) in (int, float) else sum(map(size_of, value))
    return len(value) if isinstance(value, str | bytes) else getattr(value, "nbytes", 8)


def _with_what_counts(pipeline: Pipeline, converter: str) -> Pipeline:
    """Batches that no map sees are written as their rows, and nothing is repeated to keep ranks in step."""
    settings = pipeline.settings
    if settings.laps is None:
        raise ValueError(f"{converter} cannot write a dataset that repeats without end; give repeat() a number")
    if not pipeline.maps:
        size = settings.batch_size if settings.drop_last else None
        pipeline = replace(pipeline, settings=replace(settings, budget=None, batch_size=size), collate=None)
    is_whole = not pipeline.rank or pipeline.rank[1] == 1
    return replace(
        pipeline, listed=pipeline.listed and bool(pipeline.maps), tail="uneven" if not is_whole else "repeat"
    )


def _is_planned(pipeline: Pipeline) -> bool:
    return bool(pipeline.maps) or pipeline.tail == "uneven" or replace(pipeline.settings, spanning=False) != Settings()


def _of_plan(dataset: Any, pipeline: Pipeline, threads: int) -> Input:
    from ..runtime.starting import saved_of  # It needs torch, which a caller with a dataset has imported.

    start = saved_of(dataset._pipeline, dataset._passes).position.beginning()
    share, settings = Share(*pipeline.rank or (0, 1), pipeline.tail), pipeline.settings
    reader = Steps(pipeline) if pipeline.maps or settings.packing else Records(pipeline.source)
    size = block_size(Records(pipeline.source))
    with pipeline.kept_generators():
        steps = pipeline.plan.length(share, start) or 0
    walk = pipeline.plan.walk(start, share, Turns())
    tasks = (part for work in walk for part in work.cut(lambda records: int(size / max(records, 1))))
    if type(reader) is Records:
        return Input(reader, tasks, steps * (settings.batch_size or 1), not _has_steps(pipeline.source), threads)
    total = pipeline.plan.order.layout.count * (settings.laps or 0) // share.world
    return Input(reader, tasks, total, False, threads)


def _of_iterable(data: Any, converter: str) -> Input:
    check_yields_records(data, converter)
    kind, loaders = type(data).__name__, sys.modules.get("torch.utils.data")
    if kind == "Loader" or (loaders and isinstance(data, loaders.DataLoader) and data.batch_sampler is not None):
        raise TypeError(f"{converter} takes records, and a {kind} may yield batches; give it the dataset itself")
    is_indexed = not isinstance(data, Iterable) and hasattr(data, "__getitem__") and hasattr(data, "__len__")
    if isinstance(data, str | bytes | Mapping) or not (is_indexed or isinstance(data, Iterable)):
        raise TypeError(f"{converter} takes a dataset or an iterable of dicts, not a {kind}")
    total = None
    with contextlib.suppress(TypeError):
        total = len(data)
    records = map(data.__getitem__, range(len(data))) if is_indexed else data
    is_held = isinstance(data, list | tuple)
    return Input(Dicts(), _chunks(records if is_held else map(_copied, records)), total, is_held)


def _chunks(records: Iterable[Any]) -> Iterator[Chunk]:
    chunk, size = Chunk(0, []), 0
    for record in records:
        chunk.records.append(record)
        size += size_of(record)
        if size > _READ_BYTES or len(chunk.records) == _MOST_MAPPED:
            yield chunk
            chunk, size = Chunk(chunk.first + len(chunk.records), []), 0
    if chunk.records:
        yield chunk


def _copied(value: Any) -> Any:
    """An iterator may fill the same dict, list or array again for its next record."""
    if isinstance(value, Mapping):
        return {name: _copied(part) for name, part in value.items()}
    if isinstance(value, list):
        return value[:] if not value or type(value[0]) in (int, float, str, bytes) else list(map(_copied, value))
    if is_tensor(value):
        return value.detach().to("cpu", copy=True)
    return copy.copy(value) if isinstance(value, np.ndarray | bytearray) else value
